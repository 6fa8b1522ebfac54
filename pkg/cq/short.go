package cq

import (
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
)

// The card leaves a short message inside its entry, for us to copy to the receive's buffer.
// Polling does that, until closing the work queue takes over: after Close the buffer is the
// application's again, and yet the message must not be lost. Whoever has dealt with an entry
// marks it, so that a Close which looks behind the owner's place copies nothing twice.

// spent is a format that no card writes.
const spent = inFirst32 | inFirstHalf

func (e *entry) markSpent() { e.tail |= be.Byte(3, spent) }

// holdsMessage reports whether an entry with a tail is of a send that the card has not put in a buffer.
func holdsMessage(tail uint32) bool {
	last := uint8(be.Swap32(tail))
	return last&formatBits != 0 && last>>4 >= prm.CQERespSend && last>>4 <= prm.CQERespSendInv
}

// deliver sees to it that any message inside the current entry is in the buffers of a slot.
func (c *Queue) deliver(e *entry, queue *inflight.Queue, slot uint32) (syndrome Syndrome) {
	if !holdsMessage(e.tail) {
		return 0
	}
	fill := c.device.BeginFill(c.number)
	if !queue.Receives.Released.Load() {
		syndrome = c.copyOut(c.taken(), queue, slot)
		e.markSpent()
		fill.End()
		return syndrome
	}
	fill.End()
	c.mu.Lock() // which Release holds until it has finished
	defer c.mu.Unlock()
	if be.Swap32(e.tail)&formatBits != spent {
		e.markSpent() // or it could go to the next work queue with this index
		return LocalProtection
	}
	return 0
}

// copyOut does the card's work for the entry after count others. It must be called during a fill.
func (c *Queue) copyOut(count uint32, queue *inflight.Queue, slot uint32) Syndrome {
	var room []byte
	e := c.at(count)
	switch format := be.Swap32(e.tail) & formatBits; {
	case format == inFirst32:
		room = e.bytes()[:32]
	case format == inFirstHalf && c.step > entrySize:
		room = c.whole(count)[:entrySize]
	}
	length := be.Swap32(e.length)
	if length > uint32(len(room)) {
		return BadResponse
	}
	switch left, gone := queue.Receives.Deliver(slot, room[:length], queue.Domain); {
	case gone:
		return LocalProtection
	case left > 0:
		return LocalLength
	}
	return 0
}

// Release is for package qp, and any goroutine. It copies out the messages that wait for some
// receives, which the card must have finished with. Polling touches their buffers no more.
func (c *Queue) Release(r *inflight.Receives) {
	c.mu.Lock()
	defer c.mu.Unlock()
	r.Released.Store(true)
	c.device.AwaitFills()
	// The owner polls on meanwhile, but stops at the first of those messages.
	for count, left := c.seen(), c.entries; left > 0; count, left = count+1, left-1 {
		e := c.at(count)
		tail := atomic.LoadUint32(&e.tail)
		if (tail^c.ownerAt(count))&be.Byte(3, ownerBit) != 0 {
			now := c.seen()
			if int32(now-count) <= 0 {
				return
			}
			count, left = now-1, c.entries+1 // the owner has passed us, and the card may have come round
			continue
		}
		mmio.Acquire()
		if index := be.Swap32(e.userIndex) & c.mask; holdsMessage(tail) && c.receives.get(index) == r {
			// The counter names the slot also in a queue that is not shared, as UCX's ud_mlx5.c asserts.
			fill := c.device.BeginFill(c.number)
			if be.Swap32(tail)&formatBits != spent && c.copyOut(count, c.queues.get(index), e.counter()) == 0 {
				e.markSpent()
			}
			fill.End()
		}
	}
}
