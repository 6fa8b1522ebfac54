//go:build !linux

package shmem

import "time"

func sleepExactly(d time.Duration) { time.Sleep(d) }
