package emu

import (
	"sync/atomic"
	"unsafe"
)

// A device's accesses are nothing to the race detector, so these functions hide from it.

// The compiler instruments copy even in a go:norace function, but not the runtime's own routine.
//
//go:linkname memmove runtime.memmove
//go:noescape
func memmove(to, from unsafe.Pointer, n uintptr)

func move(to, from []byte) {
	memmove(unsafe.Pointer(unsafe.SliceData(to)), unsafe.Pointer(unsafe.SliceData(from)), uintptr(min(len(to), len(from))))
}

// loadWord reads four aligned bytes in one access.
//
//go:norace
//go:noinline
func loadWord(from []byte) (word [4]byte) {
	v := *(*uint32)(unsafe.Pointer(&from[:4][0]))
	return *(*[4]byte)(unsafe.Pointer(&v))
}

// storeWord writes four aligned bytes in one access.
//
//go:norace
//go:noinline
func storeWord(to []byte, word [4]byte) {
	var v uint32
	*(*[4]byte)(unsafe.Pointer(&v)) = word
	*(*uint32)(unsafe.Pointer(&to[:4][0])) = v
}

// takeDoorbell reads and clears eight aligned bytes of a window, if a store has come.
//
//go:norace
//go:noinline
func takeDoorbell(register []byte) (doorbell [8]byte, rung bool) {
	p := (*uint64)(unsafe.Pointer(&register[:8][0]))
	// A 32-bit host stores the second word last, and it is never 0.
	if (*[2]uint32)(unsafe.Pointer(p))[1] == 0 {
		return doorbell, false
	}
	v := atomic.SwapUint64(p, 0)
	return *(*[8]byte)(unsafe.Pointer(&v)), true
}

// takeWord is takeDoorbell for a register of four bytes.
func takeWord(register []byte) uint32 {
	if loadWord(register) == [4]byte{} {
		return 0
	}
	v := atomic.SwapUint32((*uint32)(unsafe.Pointer(&register[0])), 0)
	return be.Uint32((*[4]byte)(unsafe.Pointer(&v))[:])
}
