package emu

import (
	"os"

	"golang.org/x/sys/unix"
)

func newEventFile() (*os.File, error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "interrupt"), nil
}
