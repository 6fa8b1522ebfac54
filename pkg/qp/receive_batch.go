package qp

import (
	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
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
	address, lastOffset := be.Swap64(address), uint(len(region.Bytes())-length)
	for n < len(buffers) {
		filled, run := 0, buffers[n:][:min(len(buffers)-n, int(r.Depth-(r.Posted-r.Done)), r.Rest(r.Posted))]
		switch {
		case !q.single.admits(tag) || len(run) == 0:
		case r.Shared:
			filled = fillShared(r, run, lengthAndKey, address, lastOffset)
		default:
			filled = fillOwn(r, run, lengthAndKey, address, lastOffset)
		}
		if r.Posted += uint32(filled); filled == 0 {
			if err := q.recvSpan(buffers[n].ID, region.Span(buffers[n].Offset, length)); err != nil {
				return n, err
			}
			filled = 1
		}
		n += filled
	}
	return n, nil
}

// fillOwn writes receives, which do not cross the ring's end, up to one that is out of range. It returns how many.
//
//go:noinline
func fillOwn(r *inflight.Receives, buffers []Buffer, lengthAndKey, address uint64, lastOffset uint) int {
	slot, id, b := r.Narrow(r.Posted), r.ID(r.Posted), &buffers[0]
	for left := len(buffers); ; slot, id, b = inflight.Step(slot), inflight.Step(id), inflight.Step(b) {
		if uint(b.Offset) > lastOffset {
			return len(buffers) - left
		}
		slot[0], slot[1] = lengthAndKey, be.Swap64(address+uint64(b.Offset))
		if *id, left = b.ID, left-1; left == 0 {
			return len(buffers)
		}
	}
}

// fillShared is fillOwn for a ring whose slots are linked.
//
//go:noinline
func fillShared(r *inflight.Receives, buffers []Buffer, lengthAndKey, address uint64, lastOffset uint) int {
	ring, index, b := r.Ring, r.InOrder(r.Posted), &buffers[0]
	for left := len(buffers); ; index, b = inflight.Step(index), inflight.Step(b) {
		if uint(b.Offset) > lastOffset {
			return len(buffers) - left
		}
		slot, id := ring.Linked(uint32(*index)), ring.ID(uint32(*index))
		slot.Span[0], slot.Span[1] = lengthAndKey, be.Swap64(address+uint64(b.Offset))
		if *id, left = b.ID, left-1; left == 0 {
			return len(buffers)
		}
	}
}
