//go:build !linux

package ibsim

import (
	"errors"
	"net"
)

func connect(*net.UnixConn, *net.UnixAddr) error  { return errors.ErrUnsupported }
func receive(*net.UnixConn, []Frame) (int, error) { return 0, errors.ErrUnsupported }
func send(*net.UnixConn, []Frame) (int, error)    { return 0, errors.ErrUnsupported }
