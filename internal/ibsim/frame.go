package ibsim

import (
	"fmt"
	"slices"
)

// Frame is a MAD with its addresses. There is no GRH, SL, P_Key or Q_Key.
type Frame [madAt + 256]byte

const madAt = 32

// Address fills in the frame's header. The simulator supplies the source LID.
func (f *Frame) Address(lid uint16, qp uint32) {
	clear(f[:madAt])
	be.PutUint16(f[0:], lid)
	if lid == 0xffff {
		be.PutUint16(f[4:], lid)
	}
	be.PutUint32(f[8:], qp)
	be.PutUint32(f[12:], min(qp, 1))
	be.PutUint64(f[24:], 256)
}

// MAD returns the datagram in the frame.
func (f *Frame) MAD() *[256]byte { return (*[256]byte)(f[madAt:]) }

// Destination returns the LID to which a frame was sent.
func (f *Frame) Destination() uint16 { return be.Uint16(f[0:]) }

// Source returns where a received frame came from.
func (f *Frame) Source() (lid uint16, qp uint32) { return be.Uint16(f[4:]), be.Uint32(f[12:]) }

// Offsets and values in a MAD of subnet administration.
const (
	classAdministration = 3
	offClass            = 1
	offStatus           = 4
	offRMPP             = 24 // version, kind, flags, status, segment, length
	offRecords          = 56

	rmppData          = 1
	rmppActive        = 1
	rmppOnlySegment   = rmppActive | 2 | 4 // first and last
	statusNoResources = 1 << 8
)

func (f *Frame) isAdministrationRMPP() bool {
	m := f.MAD()
	return m[offClass] == classAdministration && m[offRMPP+2]&rmppActive != 0
}

// Send sends frames, and may change the slice. It leaves out RMPP acknowledgements
// to the subnet administrator: they are meant for a kernel, and OpenSM runs on the
// simulator without one.
func (c *Conn) Send(frames []Frame) error {
	frames = slices.DeleteFunc(frames, func(f Frame) bool { return f.isAdministrationRMPP() && f.MAD()[offRMPP+1] != rmppData })
	for len(frames) > 0 {
		n, err := c.data.send(frames)
		if err != nil {
			return fmt.Errorf("ibsim: %w", err)
		}
		frames = frames[n:]
	}
	return nil
}

// Receive waits for frames, and returns how many it stored. The simulator's
// notices of lost packets are dropped, as a fabric sends none.
func (c *Conn) Receive(frames []Frame) (int, error) {
	for {
		n, err := c.data.receive(frames)
		if err != nil {
			return 0, fmt.Errorf("ibsim: %w", err)
		}
		kept := 0
		for i := range frames[:n] {
			if f := &frames[i]; be.Uint32(f[16:]) == 0 {
				f.frameTable()
				frames[kept] = *f
				kept++
			}
		}
		if kept > 0 {
			return kept, nil
		}
	}
}

// frameTable does the part of the missing kernel for a table from OpenSM, which
// comes with an empty RMPP header and cut to one MAD. A table that lost records
// becomes a failure, so that nobody takes it for the whole.
func (f *Frame) frameTable() {
	m := f.MAD()
	if !f.isAdministrationRMPP() || m[offRMPP] != 0 {
		return
	}
	length := min(max(be.Uint64(f[24:]), offRecords), uint64(len(m)))
	if length == uint64(len(m)) {
		be.PutUint16(m[offStatus:], statusNoResources)
	}
	copy(m[offRMPP:], []byte{1, rmppData, rmppOnlySegment, 0})
	be.PutUint32(m[offRMPP+4:], 1)
	be.PutUint32(m[offRMPP+8:], uint32(length-offRMPP-12))
}
