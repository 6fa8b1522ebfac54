package mmio

import (
	"sync"
	"unsafe"
)

// doorbells keeps the halves of two doorbells from mixing (Linux, include/linux/mlx5/doorbell.h).
var doorbells sync.Mutex

// Store64 writes a doorbell as two words, lower address first, after all earlier writes.
func Store64(p *uint64, v uint64) {
	doorbells.Lock()
	defer doorbells.Unlock()
	Store32((*uint32)(unsafe.Pointer(p)), uint32(v))
	Store32((*uint32)(unsafe.Add(unsafe.Pointer(p), 4)), uint32(v>>32))
}
