package main

import (
	"encoding/binary"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// instructionCounter counts what the calling thread runs outside the kernel.
type instructionCounter struct{ *os.File }

func countInstructions() (instructionCounter, error) {
	attr := unix.PerfEventAttr{
		Type: unix.PERF_TYPE_HARDWARE, Config: unix.PERF_COUNT_HW_INSTRUCTIONS, Bits: unix.PerfBitExcludeKernel | unix.PerfBitExcludeHv,
	}
	attr.Size = uint32(unsafe.Sizeof(attr))
	fd, err := unix.PerfEventOpen(&attr, 0, -1, -1, unix.PERF_FLAG_FD_CLOEXEC)
	if err != nil {
		return instructionCounter{}, fmt.Errorf("this machine offers no instruction counter: %w", err)
	}
	return instructionCounter{os.NewFile(uintptr(fd), "instructions")}, nil
}

func (c instructionCounter) read() float64 {
	var count [8]byte
	if _, err := c.Read(count[:]); err != nil {
		panic(err)
	}
	return float64(binary.NativeEndian.Uint64(count[:]))
}
