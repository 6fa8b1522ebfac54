package vfio

import (
	"encoding/binary"
	"iter"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

var hostOrder = binary.NativeEndian

// attributes is a run of netlink attributes: length u16, type u16, value, padding to 4.
type attributes []byte

func (a attributes) add(kind uint16, value []byte) attributes {
	a = hostOrder.AppendUint16(hostOrder.AppendUint16(a, uint16(4+len(value))), kind)
	return append(append(a, value...), make([]byte, -len(value)&3)...)
}

func (a attributes) all() iter.Seq2[uint16, attributes] {
	return func(yield func(uint16, attributes) bool) {
		for rest := a; len(rest) >= 4; {
			size, kind := int(hostOrder.Uint16(rest)), hostOrder.Uint16(rest[2:])&^(unix.NLA_F_NESTED|unix.NLA_F_NET_BYTEORDER)
			if size < 4 || size > len(rest) || !yield(kind, rest[4:size]) {
				return
			}
			rest = rest.after((size + 3) &^ 3)
		}
	}
}

func (a attributes) after(n int) attributes { return a[min(n, len(a)):] }

// get returns nil for a missing attribute.
func (a attributes) get(kind uint16) attributes {
	for k, value := range a.all() {
		if k == kind {
			return value
		}
	}
	return nil
}

func (a attributes) text(kind uint16) string { return unix.ByteSliceToString(a.get(kind)) }

// number reads a 16- or 32-bit attribute. A missing one is 0.
func (a attributes) number(kind uint16) int {
	switch value := a.get(kind); len(value) {
	case 2:
		return int(hostOrder.Uint16(value))
	case 4:
		return int(hostOrder.Uint32(value))
	}
	return 0
}

// askKernel sends one netlink request and returns the bodies of the answers.
func askKernel(protocol int, kind, flags uint16, body []byte) ([]attributes, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, protocol)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	defer socket.Close()
	header := unix.NlMsghdr{Len: uint32(unix.SizeofNlMsghdr + len(body)), Type: kind, Flags: flags | unix.NLM_F_REQUEST | unix.NLM_F_ACK}
	request, _ := binary.Append(nil, hostOrder, header)
	if _, err := socket.Write(append(request, body...)); err != nil {
		return nil, err
	}
	var answers []attributes
	for {
		buffer := make([]byte, 32<<10) // the most that the kernel puts in one datagram
		n, err := socket.Read(buffer)
		if err != nil {
			return nil, err
		}
		messages, err := syscall.ParseNetlinkMessage(buffer[:n])
		if err != nil {
			return nil, err
		}
		for _, m := range messages {
			switch {
			case m.Header.Type != unix.NLMSG_DONE && m.Header.Type != unix.NLMSG_ERROR:
				answers = append(answers, m.Data)
			case len(m.Data) >= 4 && hostOrder.Uint32(m.Data) != 0:
				return nil, unix.Errno(-hostOrder.Uint32(m.Data))
			default:
				return answers, nil
			}
		}
	}
}
