// Package pages maps memory outside the Go heap, for a device to use.
//
// Such memory has two ends. Retire gives up its pages and keeps its addresses, so
// that a late access neither faults nor reaches memory given to another. Unmap
// gives up both, and is for memory that nothing can refer to any more.
package pages

import "unsafe"

// HugeSize is the size and alignment that lets the kernel use huge pages.
const HugeSize = 2 << 20

// Address returns where b starts in this process.
func Address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// RoundUp rounds n up to a multiple of size, which is a power of two.
func RoundUp[N ~int | ~uint64 | ~uintptr](n, size N) N { return (n + size - 1) &^ (size - 1) }
