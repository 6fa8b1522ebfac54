package inflight

import "unsafe"

//go:linkname memmove runtime.memmove
//go:noescape
func memmove(to, from unsafe.Pointer, n uintptr)

// copyAsCard is copy, hidden from the race detector as the card's own writes are. The detector cannot
// see that a post comes before its completion, and would blame a goroutine that closes a queue.
func copyAsCard(to, from []byte) int {
	n := min(len(to), len(from))
	memmove(unsafe.Pointer(unsafe.SliceData(to)), unsafe.Pointer(unsafe.SliceData(from)), uintptr(n))
	return n
}
