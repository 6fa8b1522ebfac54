//go:build !linux

package ibsim

import (
	"errors"
	"net"
)

type dataSocket struct{}

func listen(*net.UnixAddr) (*dataSocket, error)  { return nil, errors.ErrUnsupported }
func (*dataSocket) connect(*net.UnixAddr) error  { return errors.ErrUnsupported }
func (*dataSocket) send([]Frame) (int, error)    { return 0, errors.ErrUnsupported }
func (*dataSocket) receive([]Frame) (int, error) { return 0, errors.ErrUnsupported }
func (*dataSocket) Close() error                 { return nil }
