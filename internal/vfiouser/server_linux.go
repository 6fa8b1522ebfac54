package vfiouser

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// Commands are numbered in QEMU's docs/interop/vfio-user.rst. The indexes and
// flags inside them are those of linux/vfio.h.
const (
	commandVersion    = 1
	commandMap        = 2
	commandUnmap      = 3
	commandDeviceInfo = 4
	commandRegionInfo = 5
	commandIRQInfo    = 7
	commandSetIRQs    = 8
	commandRead       = 9
	commandWrite      = 10
	commandReset      = 13

	regionBAR0, regionConfig, regionCount = 0, 7, 9
	irqMSIX, irqCount                     = 2, 5

	deviceResettablePCI = 3
	regionReadWrite     = 3
	mapWritable         = 2
	unmapAll            = 2
	irqInfoEventfd      = 1
	irqDataEventfd      = 0x04
	irqTrigger          = 0x20

	accessSize = 16 // offset u64, region u32, count u32
)

var handlers = map[uint16]struct {
	minimumSize int
	run         func(*session, *message) ([]byte, unix.Errno)
}{
	commandVersion:    {4, (*session).version},
	commandMap:        {32, (*session).mapDMA},
	commandUnmap:      {24, (*session).unmapDMA},
	commandDeviceInfo: {0, (*session).deviceInfo},
	commandRegionInfo: {12, (*session).regionInfo},
	commandIRQInfo:    {12, (*session).irqInfo},
	commandSetIRQs:    {20, (*session).setIRQs},
	commandRead:       {accessSize, (*session).read},
	commandWrite:      {accessSize, (*session).write},
	commandReset:      {0, (*session).reset},
}

type session struct {
	function Function
	barSize  uint64
	vectors  []*os.File
	memory   addressSpace
}

func newSession(f Function) *session {
	barSize, vectors := f.Shape()
	return &session{f, uint64(barSize), make([]*os.File, vectors), addressSpace{function: f, files: map[fileKey]*file{}}}
}

func (s *session) close() {
	s.memory.unmap(0, math.MaxUint64)
	for vector := range s.vectors {
		s.setVector(vector, nil)
	}
}

func serve(conn *net.UnixConn, f Function) error {
	s := newSession(f)
	defer s.close()
	var m message
	defer m.closeDescriptors()
	for {
		err := m.read(conn)
		if err == nil {
			body, errno := s.handle(&m)
			m.closeDescriptors()
			if m.flags()&flagNoReply == 0 {
				_, err = conn.Write(m.reply(body, errno))
			}
		}
		switch {
		case errors.Is(err, io.EOF), errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
			return nil
		case err != nil:
			return fmt.Errorf("serving vfio-user: %w", err)
		}
	}
}

func (s *session) handle(m *message) ([]byte, unix.Errno) {
	handler, known := handlers[m.command()]
	switch {
	case !known:
		return nil, unix.ENOTSUP
	case len(m.body) < handler.minimumSize:
		return nil, unix.EINVAL
	}
	return handler.run(s, m)
}

// version reads major u16, minor u16, and capabilities that we need not know.
func (*session) version(m *message) ([]byte, unix.Errno) {
	if major := order.Uint16(m.body); major != 0 {
		return nil, unix.ENOTSUP
	}
	return fmt.Appendf(words(0), `{"capabilities":{"max_msg_fds":%d,"max_data_xfer_size":%d}}`+"\x00", maxDescriptors, maxTransfer), 0
}

// mapDMA reads argsz, flags, file offset u64, IOVA u64, size u64.
func (s *session) mapDMA(m *message) ([]byte, unix.Errno) {
	offset, iova, size := m.u64(8), m.u64(16), m.u64(24)
	switch {
	case size == 0 || iova+size-1 < iova || len(m.fds) > 1:
		return nil, unix.EINVAL
	case len(m.fds) == 0: // a ROM or another device's BAR, which DMA cannot reach
		s.memory.unmap(iova, iova+size-1)
		return nil, 0
	}
	return nil, s.memory.mapFile(m.fds[0], offset, iova, size, m.u32(4)&mapWritable != 0)
}

// unmapDMA reads argsz, flags, IOVA u64, size u64.
func (s *session) unmapDMA(m *message) ([]byte, unix.Errno) {
	switch flags, iova, size := m.u32(4), m.u64(8), m.u64(16); {
	case flags == unmapAll:
		s.memory.unmap(0, math.MaxUint64)
	case flags != 0 || size == 0 || iova+size-1 < iova:
		return nil, unix.EINVAL
	default:
		s.memory.unmap(iova, iova+size-1)
	}
	return m.body[:24], 0
}

func (*session) deviceInfo(*message) ([]byte, unix.Errno) {
	return words(16, deviceResettablePCI, regionCount, irqCount), 0
}

func (s *session) regionSize(index uint32) uint64 {
	switch index {
	case regionBAR0:
		return s.barSize
	case regionConfig:
		return ConfigSize
	}
	return 0
}

// regionInfo reads argsz, flags, index, and adds a capability offset, size u64 and mmap offset u64.
func (s *session) regionInfo(m *message) ([]byte, unix.Errno) {
	index := m.u32(8)
	if index >= regionCount {
		return nil, unix.EINVAL
	}
	var flags uint32
	if s.regionSize(index) > 0 {
		flags = regionReadWrite
	}
	return order.AppendUint64(order.AppendUint64(words(32, flags, index, 0), s.regionSize(index)), 0), 0
}

// irqInfo reads argsz, flags, index, and adds a count.
func (s *session) irqInfo(m *message) ([]byte, unix.Errno) {
	switch index := m.u32(8); {
	case index == irqMSIX:
		return words(16, irqInfoEventfd, index, uint32(len(s.vectors))), 0
	case index < irqCount:
		return words(16, 0, index, 0), 0
	}
	return nil, unix.EINVAL
}

// setIRQs reads argsz, flags, index, start, count.
func (s *session) setIRQs(m *message) ([]byte, unix.Errno) {
	flags, index, start, count := m.u32(4), m.u32(8), uint64(m.u32(12)), uint64(m.u32(16))
	switch {
	case index != irqMSIX && count == 0: // turning off a kind that we lack
		return nil, 0
	case index != irqMSIX || flags&irqTrigger == 0 || start+count > uint64(len(s.vectors)),
		len(m.fds) != 0 && uint64(len(m.fds)) != count,
		count != 0 && flags&irqDataEventfd == 0:
		return nil, unix.EINVAL
	case count == 0:
		start, count = 0, uint64(len(s.vectors))
	}
	for i := range int(count) {
		var eventfd *os.File
		if len(m.fds) > 0 {
			eventfd = os.NewFile(uintptr(m.fds[i]), "MSI-X")
		}
		s.setVector(int(start)+i, eventfd)
	}
	m.fds = m.fds[:0]
	return nil, 0
}

func (s *session) setVector(vector int, eventfd *os.File) {
	old := s.vectors[vector]
	if old == nil && eventfd == nil {
		return
	}
	s.vectors[vector] = eventfd
	s.function.SetInterrupt(vector, eventfd)
	if old != nil {
		old.Close()
	}
}

func (s *session) access(m *message) (region uint32, offset, count int, ok bool) {
	start, length, size := m.u64(0), uint64(m.u32(12)), s.regionSize(m.u32(8))
	return m.u32(8), int(start), int(length), length > 0 && length <= maxTransfer && start <= size && length <= size-start
}

func (s *session) read(m *message) ([]byte, unix.Errno) {
	region, offset, count, ok := s.access(m)
	if !ok {
		return nil, unix.EINVAL
	}
	reply := slices.Concat(m.body[:accessSize], make([]byte, count))
	if region == regionBAR0 {
		s.function.ReadBAR(offset, reply[accessSize:])
	} else if s.function.ReadConfig(offset, reply[accessSize:]) != nil {
		return nil, unix.EIO
	}
	return reply, 0
}

func (s *session) write(m *message) ([]byte, unix.Errno) {
	region, offset, count, ok := s.access(m)
	data := m.body[accessSize:]
	if !ok || count != len(data) {
		return nil, unix.EINVAL
	}
	if region == regionBAR0 {
		s.function.WriteBAR(offset, data)
	} else if s.function.WriteConfig(offset, data) != nil {
		return nil, unix.EIO
	}
	return m.body[:accessSize], 0
}

func (s *session) reset(*message) ([]byte, unix.Errno) {
	s.function.Reset()
	return nil, 0
}
