package inflight

import (
	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Receives is a receive queue. A queue pair's own ends its requests in order. A
// shared one ends them in any order, so the card follows links from slot to slot:
// those posted, then those that are free, of which there is always at least one. We
// keep the same order in an array, which can be read without waiting for each link.
type Receives struct {
	Ring
	slotSize     uint32
	Depth        uint32
	Posted, Done uint32 // counts of requests
	Shared       bool
	order        []uint16 // of a shared queue: the slot for the request with each count, modulo their number
	Tail         uint32   // the last in order

	abandoned []uint32    // slots of a stopped shared queue that are yet to be reported
	recent    *hca.Region // the last that Deliver copied to
}

// Init adopts a ring.
func (r *Receives) Init(memory []byte, slotSize, depth int, shared bool) {
	*r = Receives{Ring: newRing(memory, slotSize), slotSize: uint32(slotSize), Depth: uint32(depth), Shared: shared}
	if shared {
		r.order, r.Tail = make([]uint16, r.Slots()), r.mask
		for i := range r.mask + 1 {
			r.order[i] = uint16(i)
			*r.link(i) = be.Swap16(uint16((i + 1) & r.mask))
		}
	}
}

// Compact reports whether each slot holds one span.
func (r *Receives) Compact() bool {
	return r.slotSize == SegmentSize || r.Shared && r.slotSize == 2*SegmentSize
}

// Full reports whether there is no room for a request.
func (r *Receives) Full() bool { return r.Posted-r.Done >= r.Depth }

// Begin records a request and returns the index of its slot.
func (r *Receives) Begin(id uint64) uint32 {
	index := r.Posted
	if r.Shared {
		index = r.SlotFor(index)
	}
	r.Posted++
	*r.ID(index) = id
	return index
}

// SlotFor returns the slot of a shared queue that the request with a count takes.
func (r *Receives) SlotFor(count uint32) uint32 { return uint32(*r.InOrder(count)) }

// End frees the slot of a request, given the counter in its completion, and returns its index.
// A shared queue's goes to the end of the list.
func (r *Receives) End(counter uint32) uint32 {
	return inlined(func() uint32 {
		if r.Done++; !r.Shared {
			return r.Done - 1
		}
		*r.link(r.Tail), *r.InOrder(r.Done - 1), r.Tail = be.Swap16(uint16(counter)), uint16(counter), counter
		return counter
	})
}

// inlined gets body past the compiler's budget for inlining, as in package qp.
func inlined(body func() uint32) uint32 { return body() }

// Idle reports whether no request is in flight, also after a faulty card has ended more than were posted.
func (r *Receives) Idle() bool { return int32(r.Posted-r.Done) <= 0 }

// Abandon ends one request that the card will never report, and returns its id.
func (r *Receives) Abandon() uint64 {
	var index uint32
	if r.Shared {
		if r.abandoned == nil {
			r.abandoned = r.posted()
		}
		index, r.abandoned = r.abandoned[0], r.abandoned[1:]
	}
	return *r.ID(r.End(index))
}

// posted lists the slots of a shared queue that are not free.
func (r *Receives) posted() (slots []uint32) {
	free := make([]bool, r.Slots())
	for count := r.Posted; count != r.Done+r.mask+1; count++ {
		free[r.SlotFor(count)&r.mask] = true
	}
	for index, isFree := range free {
		if !isFree {
			slots = append(slots, uint32(index))
		}
	}
	return slots
}

// Deliver copies a message that came inside its completion to the buffers in a slot.
// It returns how many bytes did not fit, and whether a buffer's region has gone.
func (r *Receives) Deliver(index uint32, message []byte, domain *hca.Domain) (left int, gone bool) {
	for _, segment := range r.Segments(index) {
		lengthAndKey, address := be.Swap64(segment[0]), be.Swap64(segment[1])
		length, key := int(lengthAndKey>>32), hca.LocalKey(lengthAndKey)
		if len(message) == 0 || length == 0 {
			break
		}
		var buffer []byte
		if r.recent != nil {
			buffer = r.recent.Locate(key, address, length)
		}
		if buffer == nil {
			if r.recent = domain.Region(key); r.recent != nil {
				buffer = r.recent.Locate(key, address, length)
			}
		}
		if buffer == nil {
			return len(message), true
		}
		message = message[copyAsCard(buffer, message):]
	}
	return len(message), false
}
