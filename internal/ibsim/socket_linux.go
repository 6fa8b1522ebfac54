package ibsim

import (
	"cmp"
	"errors"
	"net"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// dataSocket blocks, and so stays out of Go's poller. There, each frame that the
// simulator reads or writes would make it wake us, and its time is the limit.
type dataSocket struct {
	file   *os.File
	closed atomic.Bool
}

func listen(at *net.UnixAddr) (*dataSocket, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	s := &dataSocket{file: os.NewFile(uintptr(fd), "ibsim")}
	timeout := unix.NsecToTimeval(controlTimeout.Nanoseconds())
	if err := cmp.Or(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &timeout), unix.Bind(fd, &unix.SockaddrUnix{Name: at.Name})); err != nil {
		return nil, errors.Join(err, s.file.Close())
	}
	return s, nil
}

// use runs f on the descriptor, which stays open until f returns.
func (s *dataSocket) use(f func(fd int) error) error {
	raw, err := s.file.SyscallConn()
	if err != nil {
		return err
	}
	var failure error
	err = raw.Control(func(fd uintptr) { failure = f(int(fd)) })
	if s.closed.Load() {
		return net.ErrClosed
	}
	return cmp.Or(err, failure)
}

func (s *dataSocket) connect(to *net.UnixAddr) error {
	return s.use(func(fd int) error { return unix.Connect(fd, &unix.SockaddrUnix{Name: to.Name}) })
}

// send waits for room for at least one frame, and returns how many it sent.
func (s *dataSocket) send(frames []Frame) (n int, err error) {
	err = s.use(func(fd int) error {
		n, err = transfer(unix.SYS_SENDMMSG, fd, frames, unix.MSG_NOSIGNAL)
		return err
	})
	return n, err
}

// receive waits for a frame, and takes those behind it too.
func (s *dataSocket) receive(frames []Frame) (n int, err error) {
	err = s.use(func(fd int) error {
		n, err = transfer(unix.SYS_RECVMMSG, fd, frames, unix.MSG_WAITFORONE)
		return err
	})
	return n, err
}

// Close also ends the calls that are waiting.
func (s *dataSocket) Close() error {
	s.closed.Store(true)
	_ = s.use(func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) }) // which now reports it closed
	return s.file.Close()
}
