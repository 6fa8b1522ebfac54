package ibsim

import (
	"cmp"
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
