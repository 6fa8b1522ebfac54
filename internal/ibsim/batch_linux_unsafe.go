//go:build linux

package ibsim

import (
	"net"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A system call for each frame would cost more than everything else in a discovery.
const batchSize = 32

// mmsghdr is the kernel's struct of that name.
type mmsghdr struct {
	header unix.Msghdr
	_      uint32 // the length, which is always that of a frame
}

// send waits for room for at least one frame, and returns how many it sent.
func send(c *net.UnixConn, frames []Frame) (int, error) {
	return transfer(c, unix.SYS_SENDMMSG, frames)
}

// receive waits for a frame, and takes those behind it too.
func receive(c *net.UnixConn, frames []Frame) (int, error) {
	return transfer(c, unix.SYS_RECVMMSG, frames)
}

func transfer(c *net.UnixConn, call uintptr, frames []Frame) (int, error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return 0, err
	}
	wait := raw.Read
	if call == unix.SYS_SENDMMSG {
		wait = raw.Write
	}
	var (
		n     uintptr
		errno unix.Errno
	)
	err = wait(func(fd uintptr) bool {
		var (
			vectors [batchSize]unix.Iovec
			headers [batchSize]mmsghdr
		)
		count := min(len(frames), batchSize)
		for i := range count {
			vectors[i].Base = &frames[i][0]
			vectors[i].SetLen(len(frames[i]))
			headers[i].header.Iov = &vectors[i]
			headers[i].header.SetIovlen(1)
		}
		// The socket never blocks, so the scheduler need not hear of the call.
		n, _, errno = unix.RawSyscall6(call, fd, uintptr(unsafe.Pointer(&headers)), uintptr(count), 0, 0, 0)
		return errno != unix.EAGAIN
	})
	if err == nil && errno != 0 {
		err = errno
	}
	if err != nil {
		return 0, err
	}
	return int(n), nil
}
