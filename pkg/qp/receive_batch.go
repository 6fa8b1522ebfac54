package qp

import (
	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Buffer is one receive of a batch.
type Buffer struct {
	ID     uint64
	Offset int // in the batch's region
}

// RecvBatch is the fastest way to post many receives of one length in one region. It
// returns how many were posted: if that is not all, the error is why the next was refused.
func (q *receiveQueue) RecvBatch(region *hca.Region, length int, buffers []Buffer) (n int, err error) {
	r := &q.receives
	lengthAndKey, address, tag := region.Span(0, length).Segment()
	for n < len(buffers) {
		if q.single.admits(tag) {
			run := buffers[n:][:min(len(buffers)-n, int(r.Depth-(r.Posted-r.Done)))]
			filled, lastOffset := 0, uint(len(region.Bytes())-length)
			if r.Shared {
				filled = q.fillShared(run, lengthAndKey, be.Swap64(address), lastOffset)
			} else {
				filled = q.fillOwn(run, lengthAndKey, be.Swap64(address), lastOffset)
			}
			if filled > 0 {
				r.Posted += uint32(filled)
				n += filled
				continue
			}
		}
		if err := q.recvSpan(buffers[n].ID, region.Span(buffers[n].Offset, length)); err != nil {
			return n, err
		}
		n++
	}
	return n, nil
}

// fillOwn writes receives up to the ring's end, or to one that is out of range, and returns how many.
func (q *receiveQueue) fillOwn(buffers []Buffer, lengthAndKey, address uint64, lastOffset uint) int {
	r := &q.receives
	ids := r.IDs(r.Posted, len(buffers))
	slots, buffers := r.Narrows(r.Posted, len(ids))[:len(ids)], buffers[:len(ids)]
	for i := range ids {
		b, slot := &buffers[i], &slots[i]
		if uint(b.Offset) > lastOffset {
			return i
		}
		ids[i], slot[0], slot[1] = b.ID, lengthAndKey, be.Swap64(address+uint64(b.Offset))
	}
	return len(ids)
}

// fillShared is fillOwn for a ring whose slots are linked.
func (q *receiveQueue) fillShared(buffers []Buffer, lengthAndKey, address uint64, lastOffset uint) int {
	ring, order := q.receives.Ring, q.receives.Order(q.receives.Posted, len(buffers))
	buffers = buffers[:len(order)]
	for i, index := range order {
		b, slot := &buffers[i], ring.Linked(uint32(index))
		if uint(b.Offset) > lastOffset {
			return i
		}
		*ring.ID(uint32(index)), slot.Span[0], slot.Span[1] = b.ID, lengthAndKey, be.Swap64(address+uint64(b.Offset))
	}
	return len(order)
}
