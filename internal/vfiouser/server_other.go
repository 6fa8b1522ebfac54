//go:build !linux

package vfiouser

import (
	"errors"
	"net"
)

func serve(*net.UnixConn, Function) error { return errors.ErrUnsupported }
