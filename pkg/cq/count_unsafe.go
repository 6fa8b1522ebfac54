package cq

import (
	"unsafe"

	"github.com/mlx5/mlx5/internal/mmio"
)

// counter returns taken for any goroutine. It must be called before the owner starts.
func (r *reader) counter() func() uint32 {
	first := uintptr(unsafe.Pointer(r.at(0)))
	return func() uint32 { return r.takenSeen(first) }
}

// takenSeen reads the owner's two words as they change, so that the owner need publish
// nothing. If they are from different strides, the count of whole strides has to do.
//
//go:norace
func (r *reader) takenSeen(first uintptr) uint32 {
	counted := r.countedFirst()
	if more := (uint32((r.next-first)/r.step) - counted) % r.entries; more < r.stride {
		return counted + more
	}
	return counted
}

// countedFirst keeps the compiler and the processor from reading next before counted.
// An old place in the ring, added to a newer count, could lie ahead of the owner.
//
//go:norace
//go:noinline
func (r *reader) countedFirst() uint32 {
	counted := r.counted
	mmio.Acquire()
	return counted
}
