package shmem

import (
	"time"

	"golang.org/x/sys/unix"
)

func sleepExactly(d time.Duration) {
	length := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&length, nil) // a signal only makes it shorter
}
