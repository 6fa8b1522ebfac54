// Package vfio gives user space one PCI function: its configuration space, its
// first BAR, DMA mappings, interrupts and reset.
package vfio

import "os"

// IOVA is an address as the device sees it, behind the IOMMU.
type IOVA uint64

// Range is the IOVAs from First to Last, both included.
type Range struct{ First, Last IOVA }

// Access says what a device may do with mapped memory.
type Access uint8

// The kinds of Access.
const (
	ReadOnly Access = iota + 1
	ReadWrite
)

// Info is what does not change while a function is open.
type Info struct {
	Name     string  // a PCI address, or the name of an emulated card
	Emulated bool    // for labelling output only: no driver may act on it
	NUMANode int     // -1 if unknown
	BARSize  int     // bytes in BAR0
	Vectors  int     // MSI-X vectors on offer
	PageSize int     // the unit in which memory is pinned and mapped
	Ranges   []Range // usable IOVAs, ascending
}

// Device is an open PCI function. Its methods are safe from any goroutine.
type Device interface {
	Info() Info

	// ReadConfig and WriteConfig access configuration space, which is little-endian.
	// The kernel's Device keeps memory decoding on, without which a window would fault.
	ReadConfig(offset int, p []byte) error
	WriteConfig(offset int, p []byte) error

	// ReadRegister and WriteRegister access a big-endian word of BAR0, in one
	// access. A write reaches the device after all earlier stores to memory.
	// A function that is closed or gone reads as all ones and ignores writes.
	ReadRegister(offset int) uint32
	WriteRegister(offset int, value uint32)

	// MapBAR maps whole host pages of BAR0, uncached, for doorbells. The window
	// stays safe to store to for as long as it is reachable: Close puts plain
	// memory in its place.
	MapBAR(offset, size int) (*Window, error)

	// MapDMA pins the pages that hold memory and lets the device reach it at iova,
	// which must lie as far into its page as memory does. Callers do not round
	// memory out to whole pages: in the Go heap that would point at other objects.
	MapDMA(iova IOVA, memory []byte, access Access) error
	// UnmapDMA undoes one MapDMA, given its iova and len(memory).
	// When it returns, the device cannot reach that memory.
	UnmapDMA(iova IOVA, size int) error

	// Interrupts enables the first n MSI-X vectors, once, and returns a non-blocking
	// eventfd for each. They belong to the Device, and Close closes them.
	Interrupts(n int) ([]*os.File, error)

	// Reset resets the function, which forgets everything its firmware knew.
	// DMA mappings, windows, interrupts and the command register stay as they are.
	Reset() error

	// Close stops the function's DMA and releases it with all its mappings.
	Close() error
}
