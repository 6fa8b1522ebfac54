package inflight

import (
	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Receives is a receive queue. A queue pair's own ends its requests in order. A
// shared one ends them in any order, so its slots form a list: those posted, then
// from Head to tail those that are free, of which there is always at least one.
type Receives struct {
	Ring
	slotSize     uint32
	Depth        uint32
	Posted, Done uint32 // counts of requests
	Shared       bool
	Head, tail   uint32

	abandoned []uint32    // slots of a stopped shared queue that are yet to be reported
	recent    *hca.Region // the last that Deliver copied to
}

// Init adopts a ring.
func (r *Receives) Init(memory []byte, slotSize, depth int, shared bool) {
	*r = Receives{Ring: newRing(memory, slotSize), slotSize: uint32(slotSize), Depth: uint32(depth), Shared: shared}
	if shared {
		r.tail = r.mask
		for i := range r.mask + 1 {
			*r.link(i) = be.Swap16(uint16((i + 1) & r.mask))
		}
	}
}

// Full reports whether there is no room for a request.
func (r *Receives) Full() bool { return r.Posted-r.Done >= r.Depth }

// Begin records a request and returns the index of its slot.
func (r *Receives) Begin(id uint64) uint32 {
	index := r.Posted
	if r.Shared {
		index = r.Head
		r.Head = r.After(index)
	}
	r.Posted++
	*r.ID(index) = id
	return index
}

// After returns the slot that follows another in a shared queue's list.
func (r *Receives) After(index uint32) uint32 { return uint32(be.Swap16(*r.link(index))) }

// End frees the slot of a request, given the counter in its completion, and returns its index.
func (r *Receives) End(counter uint32) uint32 {
	r.Done++
	if !r.Shared {
		return r.Done - 1
	}
	return r.Free(counter)
}

// Free puts a slot of a shared queue at the end of its list, and returns it. The caller counts it as done.
func (r *Receives) Free(index uint32) uint32 {
	*r.link(r.tail), r.tail = be.Swap16(uint16(index)), index
	return index
}

// Idle reports whether no request is in flight.
func (r *Receives) Idle() bool { return r.Done == r.Posted }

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
	for index, n := r.Head, r.mask+1-(r.Posted-r.Done); n > 0; index, n = r.After(index), n-1 {
		free[index&r.mask] = true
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
		message = message[copy(buffer, message):]
	}
	return len(message), false
}
