package cq

import (
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
)

// plainReceive reports whether the card has written an entry, for a message that needs no more work.
// The state is that kind with the owner bit of this pass.
func (e *entry) plainReceive(state uint32) bool {
	return atomic.LoadUint32(&e.tail)&be.Byte(3, kindBits|formatBits|ownerBit) == state
}

// takeReceives takes a run of plain receives of one work queue, which is how they mostly come.
// It stops short of the ends of the stride and of the work queue's ring.
func (c *Queue) takeReceives(done []Completion) (n int) {
	e, state := c.current(), c.owner|be.Byte(3, prm.CQERespSend<<4)
	if !e.plainReceive(state) {
		return 0
	}
	mmio.Acquire()
	r := c.receives.get(be.Swap32(e.userIndex) & c.mask)
	if r == nil {
		return 0
	}
	switch most := min(len(done), c.leftInStride()-1, r.Rest(r.Done)); {
	case most == 0:
	case !r.Shared:
		n = most - takeInOrder(&done[0], most, e, c.step, state, r.ID(r.Done))
	case r.Compact():
		n = most - takeShared(&done[0], most, e, c.step, state, r)
	}
	r.Done += uint32(n)
	c.next += uintptr(n) * c.step
	return n
}

// takeInOrder fills up to left completions, starting with an entry that is known to belong. It returns how many it did not.
//
//go:noinline
func takeInOrder(done *Completion, left int, e *entry, step uintptr, state uint32, id *uint64) int {
	for userIndex := e.userIndex; ; done, id = inflight.Step(done), inflight.Step(id) {
		e.complete(done, *id)
		if left, e = left-1, e.after(step); left == 0 || !e.plainReceive(state) {
			return left
		}
		if mmio.Acquire(); e.userIndex != userIndex {
			return left
		}
	}
}

// takeShared is takeInOrder for a shared queue. It frees each slot as [inflight.Receives.End] does.
//
//go:noinline
func takeShared(done *Completion, left int, e *entry, step uintptr, state uint32, r *inflight.Receives) int {
	place, tail := r.InOrder(r.Done), r.Linked(r.Tail)
	for userIndex := e.userIndex; ; done, place = inflight.Step(done), inflight.Step(place) {
		index := e.counter()
		e.complete(done, *r.ID(index))
		tail.Link(uint16(index))
		tail, *place = r.Linked(index), uint16(index)
		if left, e = left-1, e.after(step); left == 0 || !e.plainReceive(state) {
			break
		}
		if mmio.Acquire(); e.userIndex != userIndex {
			break
		}
	}
	r.Tail = uint32(*place)
	return left
}
