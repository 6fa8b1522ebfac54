package pmi

import (
	"os"

	"golang.org/x/sys/unix"
)

// adopt takes over an inherited socket, and keeps it from our own children.
func adopt(descriptor int) (*os.File, error) {
	// A variable that has outlived its socket must not have us write into some file.
	if _, err := unix.GetsockoptInt(descriptor, unix.SOL_SOCKET, unix.SO_TYPE); err != nil {
		return nil, err
	}
	unix.CloseOnExec(descriptor)
	return os.NewFile(uintptr(descriptor), "pmi"), nil
}
