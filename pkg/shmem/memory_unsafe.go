package shmem

import (
	"sync/atomic"
	"unsafe"
)

func sizeOf[T any]() int { return int(unsafe.Sizeof(*new(T))) }

// addressOf and startOf give numbers that are only ever compared with the heap's bounds.
func addressOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
func startOf[T any](s []T) uintptr  { return uintptr(unsafe.Pointer(unsafe.SliceData(s))) }

// The types below hold no pointers: the heap has no others, and the collectives check.

func bytesOf[T any](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(s[0])))
}

func bytesAt[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }

// sliceOf takes memory that is aligned for T.
func sliceOf[T any](memory []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), len(memory)/sizeOf[T]())
}

func bitsOf[T Word](v T) uint64 {
	if unsafe.Sizeof(v) == 4 {
		return uint64(*(*uint32)(unsafe.Pointer(&v)))
	}
	return *(*uint64)(unsafe.Pointer(&v))
}

func fromBits[T Word](bits uint64) (v T) {
	if unsafe.Sizeof(v) == 4 {
		*(*uint32)(unsafe.Pointer(&v)) = uint32(bits)
	} else {
		*(*uint64)(unsafe.Pointer(&v)) = bits
	}
	return v
}

// load reads an aligned word that a card may be writing.
func load[T Integer](p *T) T {
	if unsafe.Sizeof(*p) == 4 {
		return T(atomic.LoadUint32((*uint32)(unsafe.Pointer(p))))
	}
	return T(atomic.LoadUint64((*uint64)(unsafe.Pointer(p))))
}
