package mad

import (
	"cmp"
	"fmt"
)

// The RMPP header follows the common one (struct ib_rmpp_hdr in Linux's ib_mad.h).
const (
	offRMPPVersion = 24
	offRMPPKind    = 25
	offRMPPFlags   = 26 // the low three bits; the rest is a response time
	offRMPPStatus  = 27
	offRMPPSegment = 28
	offRMPPLength  = 32
	rmppEnd        = 36

	// rmppPayload is what a segment adds to the payload length. It includes the
	// class's header, which every segment repeats.
	rmppPayload = Size - rmppEnd

	rmppVersion        = 1
	rmppNoResponseTime = 0x1f << 3
)

// Kinds of RMPP packet.
const (
	rmppData = iota + 1
	rmppAck
	rmppStop
	rmppAbort
)

// RMPP flags.
const (
	rmppActive = 1 << iota
	rmppFirst
	rmppLast
)

// rmppStatus is the reason for a STOP or an ABORT.
type rmppStatus uint8

const (
	rmppNoResources    rmppStatus = 1
	rmppTooSlow        rmppStatus = 118
	rmppBadLength      rmppStatus = 119
	rmppBadSegment     rmppStatus = 120
	rmppBadKind        rmppStatus = 121
	rmppWindowTooSmall rmppStatus = 122
	rmppSegmentTooBig  rmppStatus = 123
	rmppBadStatus      rmppStatus = 124
	rmppBadVersion     rmppStatus = 125
	rmppTooManyRetries rmppStatus = 126
	rmppUnspecified    rmppStatus = 127
)

var rmppStatusText = map[rmppStatus]string{
	rmppNoResources:    "no room for the message",
	rmppTooSlow:        "it took too long",
	rmppBadLength:      "the lengths disagree",
	rmppBadSegment:     "a segment's number and flags disagree",
	rmppBadKind:        "an unknown kind of packet",
	rmppWindowTooSmall: "the window ends before the segment acknowledged",
	rmppSegmentTooBig:  "a segment was acknowledged that had not been sent",
	rmppBadStatus:      "a status where none belongs",
	rmppBadVersion:     "an unknown RMPP version",
	rmppTooManyRetries: "too many retries",
}

// fault is the error of a transfer that we end.
func (s rmppStatus) fault() error {
	if s == rmppNoResources {
		return ErrTooLarge
	}
	return fmt.Errorf("%w: %s", ErrMalformed, rmppStatusText[s])
}

// abortError is a transfer that the peer ended.
type abortError rmppStatus

func (e abortError) Error() string {
	return fmt.Sprintf("%v by the peer: %s", ErrAborted, cmp.Or(rmppStatusText[rmppStatus(e)], fmt.Sprint("status ", uint8(e))))
}

func (abortError) Unwrap() error { return ErrAborted }

type rmppHeader struct {
	version, kind, flags uint8
	status               rmppStatus
	segment              uint32
	length               uint32 // of the payload; in an ACK, the last segment of the new window
}

func (m *MAD) isRMPP() bool { return m.Class().hasRMPP() && m[offRMPPFlags]&rmppActive != 0 }

func (m *MAD) rmpp() rmppHeader {
	return rmppHeader{
		version: m[offRMPPVersion],
		kind:    m[offRMPPKind],
		flags:   m[offRMPPFlags] & 7,
		status:  rmppStatus(m[offRMPPStatus]),
		segment: be.Uint32(m[offRMPPSegment:]),
		length:  be.Uint32(m[offRMPPLength:]),
	}
}

// withRMPP returns a datagram with d's address and other headers, and no data.
func (d *Datagram) withRMPP(h rmppHeader) Datagram {
	out := Datagram{Addr: d.Addr}
	b := &out.MAD
	from, _ := d.MAD.Class().data()
	copy(b[:from], d.MAD[:])
	b[offRMPPVersion], b[offRMPPKind], b[offRMPPStatus] = rmppVersion, h.kind, byte(h.status)
	b[offRMPPFlags] = rmppNoResponseTime | rmppActive | h.flags
	be.PutUint32(b[offRMPPSegment:], h.segment)
	be.PutUint32(b[offRMPPLength:], h.length)
	return out
}

// answerRMPP returns the control packet that answers the segment d. It travels
// the other way, so its response bit is the opposite.
func (d *Datagram) answerRMPP(h rmppHeader) Datagram {
	out := d.withRMPP(h)
	out.MAD[offMethod] ^= byte(responseBit)
	if out.Addr.QP != 0 && out.Addr.QKey == 0 {
		out.Addr.QKey = GeneralQKey
	}
	return out
}

func ending(s rmppStatus) rmppHeader {
	if s == rmppNoResources {
		return rmppHeader{kind: rmppStop, status: s}
	}
	return rmppHeader{kind: rmppAbort, status: s}
}

// transferKey names a transfer by its data packets.
type transferKey struct {
	peer     peer
	tid      TID
	class    Class
	response bool
}

// transferKey returns the key of a packet that we send or that we received. All
// of a peer's TID counts, but only the matched bits of one of ours.
func (a *Agent) transferKey(d *Datagram, received bool) transferKey {
	key := transferKey{d.Addr.peer(), d.MAD.tid(), d.MAD.Class(), d.MAD.Method()&responseBit != 0}
	if key.response == received {
		key.tid = a.tids.layout.matched(key.tid)
	}
	return key
}

// transferControl handles every RMPP packet but data.
func (a *Agent) transferControl(d *Datagram) {
	h, key := d.MAD.rmpp(), a.transferKey(d, true)
	ours := key
	ours.response = !key.response
	if control := a.outbound[ours]; control != nil {
		select {
		case control <- h:
		default: // as if it had been lost
		}
		return
	}
	switch {
	case h.kind == rmppAck: // a repeat, or the one that turns a two-sided transfer round
	case key.response:
		if c := a.callFor(d); c != nil {
			a.finish(c, abortError(h.status))
		}
	default:
		delete(a.inbound, key)
	}
}
