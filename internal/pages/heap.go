package pages

import "os"

// Heap returns zeroed memory from the Go heap that shares no page with anything else,
// in huge pages from 1 MiB up where the host has them. Unlike Map's, it lasts for as long as any slice of it.
func Heap(size int) []byte {
	unit := os.Getpagesize()
	if size >= HugeSize/2 {
		unit = HugeSize
	}
	whole := RoundUp(size, unit)
	wide := make([]byte, whole+unit)
	b := wide[RoundUp(Address(wide), uintptr(unit))-Address(wide):][:whole]
	if unit == HugeSize {
		preferHuge(b)
	}
	return b[:size:size]
}
