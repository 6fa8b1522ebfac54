package mmio

import "unsafe"

// Word32 returns the word at an aligned offset in b. It panics if that is not all inside b.
func Word32(b []byte, offset int) *uint32 {
	return (*uint32)(unsafe.Pointer(unsafe.SliceData(b[offset : offset+4 : len(b)])))
}

// Word64 is Word32 for 64 bits.
func Word64(b []byte, offset int) *uint64 {
	return (*uint64)(unsafe.Pointer(unsafe.SliceData(b[offset : offset+8 : len(b)])))
}
