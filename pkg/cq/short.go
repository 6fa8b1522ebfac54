package cq

import (
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
)

// The card leaves a short message inside its entry, for us to copy to the receive's buffer.
// Polling does that, unless closing a work queue comes first: after Close the buffer is the
// application's again, and yet the message must not be lost. Whoever has dealt with an entry
// marks it, so that nothing is copied twice.

// spent is a format that no card writes. Such an entry has the copy's outcome where a failure has its syndrome.
const spent = inFirst32 | inFirstHalf

func (e *entry) markSpent(outcome Syndrome) {
	e.syndromes[3] = uint8(outcome)
	e.tail |= be.Byte(3, spent)
}

func isSpent(tail uint32) bool { return be.Swap32(tail)&formatBits == spent }

// holdsMessage reports whether an entry with a tail is of a send that the card has not put in a buffer.
func holdsMessage(tail uint32) bool {
	last := uint8(be.Swap32(tail))
	return last&formatBits != 0 && last>>4 >= prm.CQERespSend && last>>4 <= prm.CQERespSendInv
}

// deliver sees to it that any message inside the current entry is in the buffers of a slot.
func (c *Queue) deliver(e *entry, queue *inflight.Queue, slot uint32) Syndrome {
	if !holdsMessage(e.tail) {
		return 0
	}
	fill := c.device.BeginFill(c.number)
	if c.settling.Load() {
		fill.End()
		c.mu.Lock() // which Settle holds until it has finished
		defer c.mu.Unlock()
		fill = c.device.BeginFill(c.number)
	}
	defer fill.End()
	if !isSpent(e.tail) {
		e.markSpent(c.copyOut(c.taken(), queue, slot))
	}
	return Syndrome(e.syndromes[3])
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

// Settle is for package qp, and any goroutine. It copies out every message that waits in the ring,
// of whichever work queue, so that closing many of them looks at each entry only once.
func (c *Queue) Settle() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.settling.Store(true)
	defer c.settling.Store(false)
	c.device.AwaitFills()

	// The owner polls on meanwhile, but stops at the first message.
	count := c.seen()
	if stale := c.halfWrapped.Swap(false); !stale && c.settled-count <= c.entries {
		count = c.settled
	}
	for left := c.entries; left > 0; {
		e := c.at(count)
		if tail := atomic.LoadUint32(&e.tail); (tail^c.ownerAt(count))&be.Byte(3, ownerBit) == 0 {
			if holdsMessage(tail) && !isSpent(tail) {
				c.settleOne(e, count)
			}
			count, left = count+1, left-1
		} else if now := c.seen(); int32(now-count) > 0 { // the owner has passed us, and the card may have come round
			count, left = now, c.entries
		} else {
			break
		}
	}
	c.settled = count
}

func (c *Queue) settleOne(e *entry, count uint32) {
	mmio.Acquire()
	if index := be.Swap32(e.userIndex) & c.mask; c.receives.get(index) != nil {
		defer c.device.BeginFill(c.number).End()
		// The counter names the slot also in a queue that is not shared, as UCX's ud_mlx5.c asserts.
		e.markSpent(c.copyOut(count, c.queues.get(index), e.counter()))
	}
}
