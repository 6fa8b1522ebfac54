//go:build linux

package ibsim

import (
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

// transfer calls sendmmsg or recvmmsg.
func transfer(call uintptr, fd int, frames []Frame, flags uintptr) (int, error) {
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
	for {
		switch n, _, errno := unix.Syscall6(call, uintptr(fd), uintptr(unsafe.Pointer(&headers)), uintptr(count), flags, 0, 0); errno {
		case 0:
			return int(n), nil
		case unix.EINTR:
		default:
			return 0, errno
		}
	}
}
