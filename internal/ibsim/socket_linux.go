package ibsim

import (
	"cmp"
	"errors"
	"net"

	"golang.org/x/sys/unix"
)

// connect gives a bound socket its peer, which package net can only do at once.
func connect(c *net.UnixConn, to *net.UnixAddr) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	err = raw.Control(func(fd uintptr) { failure = unix.Connect(int(fd), &unix.SockaddrUnix{Name: to.Name}) })
	return cmp.Or(err, failure)
}

// receive waits for a frame and takes those behind it too.
func receive(c *net.UnixConn, frames []Frame) (n int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	var failure error
	err = raw.Read(func(fd uintptr) bool {
		for n < len(frames) {
			size, err := unix.Read(int(fd), frames[n][:])
			switch {
			case errors.Is(err, unix.EAGAIN):
				return n > 0
			case err != nil:
				failure = err
				return true
			case size == len(frames[n]):
				n++
			}
		}
		return true
	})
	return n, cmp.Or(err, failure)
}
