package vfiouser

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"golang.org/x/sys/unix"
)

// QEMU sends its C structures as they are.
var order = binary.NativeEndian

const (
	headerSize     = 16 // id u16, command u16, total size u32, flags u32, errno u32
	maxTransfer    = 1 << 20
	maxMessage     = headerSize + accessSize + maxTransfer
	maxDescriptors = 16

	typeMask    = 0x0f
	typeCommand = 0
	typeReply   = 1
	flagNoReply = 0x10
	flagError   = 0x20
)

// message is one request. Its buffers serve the next one too.
type message struct {
	header  [headerSize]byte
	body    []byte
	fds     []int // a handler that keeps one removes it from here
	control []byte
}

func (m *message) command() uint16 { return order.Uint16(m.header[2:]) }
func (m *message) flags() uint32   { return order.Uint32(m.header[8:]) }

func (m *message) u32(offset int) uint32 { return order.Uint32(m.body[offset:]) }
func (m *message) u64(offset int) uint64 { return order.Uint64(m.body[offset:]) }

func (m *message) closeDescriptors() {
	for _, fd := range m.fds {
		unix.Close(fd)
	}
	m.fds = m.fds[:0]
}

// read never goes past one message, because descriptors come with a message's first byte.
func (m *message) read(conn *net.UnixConn) error {
	if m.control == nil {
		m.control = make([]byte, unix.CmsgSpace(4*maxDescriptors))
	}
	n, controlSize, flags, _, err := conn.ReadMsgUnix(m.header[:], m.control)
	if err != nil {
		return err
	}
	controls, err := unix.ParseSocketControlMessage(m.control[:controlSize])
	if err != nil {
		return err
	}
	for i := range controls {
		fds, _ := unix.ParseUnixRights(&controls[i]) // other kinds carry no descriptor
		m.fds = append(m.fds, fds...)
	}
	if flags&unix.MSG_CTRUNC != 0 {
		return fmt.Errorf("%w: more descriptors than can be received", ErrProtocol)
	}
	if err := readRest(conn, m.header[n:]); err != nil {
		return err
	}
	size := order.Uint32(m.header[4:])
	if size < headerSize || size > maxMessage || m.flags()&typeMask != typeCommand {
		return fmt.Errorf("%w: header %x", ErrProtocol, m.header)
	}
	m.body = slices.Grow(m.body[:0], int(size))[:size-headerSize]
	return readRest(conn, m.body)
}

func readRest(conn *net.UnixConn, p []byte) error {
	_, err := io.ReadFull(conn, p)
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: the stream ends inside a message", ErrProtocol)
	}
	return err
}

// reply frames an answer to m.
func (m *message) reply(body []byte, errno unix.Errno) []byte {
	flags := uint32(typeReply)
	if errno != 0 {
		flags, body = flags|flagError, nil
	}
	return append(words(order.Uint32(m.header[:]), uint32(headerSize+len(body)), flags, uint32(errno)), body...)
}

func words(values ...uint32) []byte {
	b := make([]byte, 0, 64)
	for _, v := range values {
		b = order.AppendUint32(b, v)
	}
	return b
}
