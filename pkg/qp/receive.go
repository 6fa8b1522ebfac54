package qp

import (
	"math/bits"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/uar"
)

// receiveQueue writes receives, for a queue pair or for a shared queue.
type receiveQueue struct {
	single   gate // open only if each slot holds one span
	receives inflight.Receives
	record   *uint32

	list       gate
	owner      *inflight.Queue
	domain     hca.Tag
	maxSpans   int
	terminator uint64 // the first word of a segment that ends a short list
}

// recvGeometry returns the sizes of a ring of at least some slots of at least some segments.
func recvGeometry(slots, segments int) (ringSize, slotSize int) {
	slotSize = ceilPowerOfTwo(segments * inflight.SegmentSize)
	return max(ceilPowerOfTwo(slots)*slotSize, leastRing), slotSize
}

// leastRing is one of the card's pages.
const leastRing = 4096

func ceilPowerOfTwo(n int) int { return 1 << bits.Len(uint(n-1)) }
func log2(n int) uint64        { return uint64(bits.TrailingZeros(uint(n))) }

func (q *receiveQueue) setUp(flight *inflight.Queue, tag hca.Tag, maxSpans int, terminator hca.LocalKey) {
	q.owner, q.domain, q.maxSpans, q.terminator = flight, tag, maxSpans, be.Pair(0, be.Swap32(uint32(terminator)))
	q.shutReceives()
}

func (q *receiveQueue) openReceives() {
	q.list.open(q.domain)
	if q.receives.Compact() {
		q.single.open(q.domain)
	}
}

func (q *receiveQueue) shutReceives() {
	q.single.shut()
	q.list.shut()
}

//go:noinline
func (q *receiveQueue) recvSpan(id uint64, into hca.Span) error {
	return q.RecvList(id, []hca.Span{into})
}

// RecvList posts a receive that fills several spans in turn, up to the queue's limit.
// With none, it takes an empty message or a write's immediate.
func (q *receiveQueue) RecvList(id uint64, into []hca.Span) error {
	if q.list.isShut() {
		if cause := q.owner.Cause(); cause != nil {
			return &StoppedError{cause}
		}
		return ErrBadRequest // its receives are a shared queue's
	}
	switch spans, _, err := measure(into, q.domain); {
	case err != nil:
		return err
	case spans > q.maxSpans:
		return ErrTooManySpans
	case q.receives.Full():
		return ErrFull
	}
	room := q.receives.Segments(q.receives.Begin(id))
	for _, span := range into {
		if first, second, tag := span.Segment(); tag == q.domain {
			room[0], room = inflight.Segment{first, second}, room[1:]
		}
	}
	if len(room) > 0 {
		room[0] = inflight.Segment{q.terminator}
	}
	return nil
}

// RingRecv tells the card of all receives posted so far. It writes only to memory.
func (q *receiveQueue) RingRecv() { uar.Publish(q.record, q.receives.Posted&0xffff) }

// Recv posts a buffer for one message. Receives are filled in order, and may be posted before connecting.
func (q *pair) Recv(id uint64, into hca.Span) error {
	return inlined(func() error {
		first, second, tag := into.Segment()
		r := &q.receives
		if !q.single.admits(tag) || r.Full() {
			return q.recvSpan(id, into)
		}
		slot, idSlot := r.Narrow(r.Posted), r.ID(r.Posted)
		r.Posted++
		slot[0], slot[1], *idSlot = first, second, id
		return nil
	})
}
