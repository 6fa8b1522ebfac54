package inflight

import (
	"unsafe"

	"github.com/mlx5/mlx5/internal/be"
)

// Ring is a power-of-two number of slots in device memory, and a request id for each.
// Every index is masked, so the pointers below cannot leave it.
type Ring struct {
	slots unsafe.Pointer
	ids   unsafe.Pointer
	mask  uint32
}

func newRing(memory []byte, slotSize int) Ring {
	count := len(memory) / slotSize
	if count == 0 || count&(count-1) != 0 {
		panic("inflight: the size of a ring must be a power of two")
	}
	return Ring{unsafe.Pointer(&memory[0]), unsafe.Pointer(&make([]uint64, count)[0]), uint32(count - 1)}
}

// ID is where the id of the request that starts at an index is kept.
func (r Ring) ID(index uint32) *uint64 {
	return (*uint64)(unsafe.Add(r.ids, uintptr(index&r.mask)*8))
}

// Rest is how many slots there are from an index to the ring's end.
func (r Ring) Rest(index uint32) int { return int(^index&r.mask) + 1 }

// Slots is how many the ring has.
func (r Ring) Slots() int { return int(r.mask) + 1 }

// Block is one slot of a send queue, as words that are stored as they are.
type Block = [BlockSize / 8]uint64

// Block returns the slot at an index.
func (s *Sends) Block(index uint32) *Block {
	return (*Block)(unsafe.Add(s.slots, uintptr(index&s.mask)*BlockSize))
}

// From returns the ring's bytes from the slot at an index to its end.
func (s *Sends) From(index uint32) []byte {
	return unsafe.Slice((*byte)(s.slots), s.Slots()*BlockSize)[uintptr(index&s.mask)*BlockSize:]
}

// Segment is 16 bytes of a request, as words that are stored as they are.
type Segment = [SegmentSize / 8]uint64

// Narrow returns the slot at an index of a ring whose slots are one segment each.
func (r *Receives) Narrow(index uint32) *Segment {
	return (*Segment)(unsafe.Add(r.slots, uintptr(index&r.mask)*SegmentSize))
}

// LinkedSlot is a slot of a shared ring that holds one span. It starts with struct
// mlx5_wqe_srq_next_seg of Linux's include/linux/mlx5/device.h.
type LinkedSlot struct {
	_    uint16
	next uint16
	_    [12]byte
	Span Segment
}

// Link makes another slot follow this one.
func (s *LinkedSlot) Link(index uint16) { s.next = be.Swap16(index) }

// Linked returns the slot at an index of a shared ring of LinkedSlots.
func (r Ring) Linked(index uint32) *LinkedSlot {
	return (*LinkedSlot)(unsafe.Add(r.slots, uintptr(index&r.mask)*unsafe.Sizeof(LinkedSlot{})))
}

func (r *Receives) slot(index uint32) unsafe.Pointer {
	return unsafe.Add(r.slots, uintptr(index&r.mask)*uintptr(r.slotSize))
}

// Segments returns the room for buffers in the slot at an index.
func (r *Receives) Segments(index uint32) []Segment {
	all := unsafe.Slice((*Segment)(r.slot(index)), r.slotSize/SegmentSize)
	if r.Shared {
		return all[1:]
	}
	return all
}

func (r *Receives) link(index uint32) *uint16 { return &(*LinkedSlot)(r.slot(index)).next }

// InOrder is where a shared queue keeps the slot that the request with a count takes.
func (r *Receives) InOrder(count uint32) *uint16 {
	return (*uint16)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(r.order)), uintptr(count&r.mask)*2))
}

// Segment returns part of a send queue, counted from the start of the ring.
func (s *Sends) Segment(index uint32) *Segment {
	return (*Segment)(unsafe.Add(s.slots, uintptr(index&(s.mask*perBlock+perBlock-1))*SegmentSize))
}

// Step returns the element after the one at p. It must be in the same array.
func Step[T any](p *T) *T { return (*T)(unsafe.Add(unsafe.Pointer(p), unsafe.Sizeof(*p))) }
