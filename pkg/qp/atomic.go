package qp

import (
	"encoding/binary"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

// The masked forms are laid out as in UCX's uct_rc_mlx5_txqp_dptr_post. Their modifier gives the operand's size.
const (
	opCompareSwap   = operation(cq.OpCompareSwap)
	opFetchAdd      = operation(cq.OpFetchAdd)
	opCompareSwap32 = 0x08<<8 | operation(cq.OpMaskedCompareSwap)
	opFetchAdd32    = 0x08<<8 | operation(cq.OpMaskedFetchAdd)
	opCompareSwap64 = 0x09<<8 | operation(cq.OpMaskedCompareSwap)
	opFetchAdd64    = 0x09<<8 | operation(cq.OpMaskedFetchAdd)
)

// FetchAdd posts an atomic addition to 8 aligned bytes of the peer's memory, which
// holds them in its own byte order. The value they had goes to old; read it with [RC.Old64].
//
// Atomics are atomic among those that go through the peer's card, and not against its processor.
func (q *RC) FetchAdd(id uint64, old hca.Span, at hca.Remote, add uint64, flags Flags) error {
	return q.atomic(id, opFetchAdd, old, at, add, 0, flags)
}

// CompareSwap is like FetchAdd, but stores swap if the value equals compare.
func (q *RC) CompareSwap(id uint64, old hca.Span, at hca.Remote, compare, swap uint64, flags Flags) error {
	return q.atomic(id, opCompareSwap, old, at, swap, compare, flags)
}

// MaskedAdd is an addition in separate fields. No carry leaves a bit that is set in
// Boundary: so with none set it is a plain addition, and with all set an exclusive or.
type MaskedAdd[T uint32 | uint64] struct{ Add, Boundary T }

// MaskedSwap stores the bits of Swap that SwapMask selects, if the value equals Compare in the
// bits that CompareMask selects. With a CompareMask of 0 it is a swap, an and, or an or.
type MaskedSwap[T uint32 | uint64] struct{ Compare, CompareMask, Swap, SwapMask T }

// MaskedFetchAdd32 is FetchAdd in fields, on 4 bytes. Read old with [RC.Old32].
func (q *RC) MaskedFetchAdd32(id uint64, old hca.Span, at hca.Remote, m MaskedAdd[uint32], flags Flags) error {
	return inlinedMasked(func() error { return q.atomic(id, opFetchAdd32, old, at, join(m.Add, m.Boundary), 0, flags) })
}

// MaskedCompareSwap32 is CompareSwap with masks, on 4 bytes. Read old with [RC.Old32].
func (q *RC) MaskedCompareSwap32(id uint64, old hca.Span, at hca.Remote, m MaskedSwap[uint32], flags Flags) error {
	return inlinedMasked(func() error {
		return q.atomic(id, opCompareSwap32, old, at, join(m.Swap, m.Compare), join(m.SwapMask, m.CompareMask), flags)
	})
}

// MaskedFetchAdd64 is FetchAdd in fields.
func (q *RC) MaskedFetchAdd64(id uint64, old hca.Span, at hca.Remote, m MaskedAdd[uint64], flags Flags) error {
	return q.atomic(id, opFetchAdd64, old, at, m.Add, m.Boundary, flags)
}

// MaskedCompareSwap64 is CompareSwap with masks. It takes two slots.
func (q *RC) MaskedCompareSwap64(id uint64, old hca.Span, at hca.Remote, m MaskedSwap[uint64], flags Flags) error {
	return q.postAtomic(id, opCompareSwap64, old, at, flags, m.Swap, m.Compare, m.SwapMask, m.CompareMask)
}

func join(first, second uint32) uint64 { return uint64(first)<<32 | uint64(second) }

// inlinedMasked is inlined under another name, since the compiler does not inline a function into itself.
func inlinedMasked(body func() error) error { return body() }

func (op operation) masked() bool { return op > 0xff }

func (op operation) operandSize() uint8 {
	if op>>8 == 0x08 {
		return 4
	}
	return 8
}

// atomic posts one whose operands, a and b, fill one segment.
func (q *RC) atomic(id uint64, op operation, old hca.Span, at hca.Remote, a, b uint64, flags Flags) error {
	return inlined(func() error {
		g, size := &q.atomics, op.operandSize()
		if op.masked() {
			g = &q.maskedAtomics
		}
		first, second, tag := old.Segment()
		if !g.admits(tag) || !old.HasLen(size) || at.Address&hca.RemoteAddress(size-1) != 0 || q.sends.Fills(1) {
			return q.postAtomic(id, op, old, at, flags, a, b, 0, 0)
		}
		block := q.begin(id, op, 4, flags, 0)
		block[2], block[3] = remoteWords(at)
		block[4], block[5], block[6], block[7] = be.Swap64(a), be.Swap64(b), first, second
		return nil
	})
}

//go:noinline
func (q *RC) postAtomic(id uint64, op operation, old hca.Span, at hca.Remote, flags Flags, a, b, c, d uint64) error {
	size := op.operandSize()
	switch err := old.Check(q.tag); {
	case !op.masked() && !q.caps.Atomics:
		return &hca.UnsupportedError{Feature: "an atomic on this card"}
	case op.masked() && !q.caps.MaskedAtomics:
		return &hca.UnsupportedError{Feature: "a masked atomic on this card"}
	case err != nil:
		return err
	case !old.HasLen(size):
		return ErrAtomicSize
	case at.Address&hca.RemoteAddress(size-1) != 0:
		return ErrMisaligned
	}
	header := []inflight.Segment{remoteSegment(at), {be.Swap64(a), be.Swap64(b)}, {be.Swap64(c), be.Swap64(d)}}
	if op != opCompareSwap64 {
		header = header[:2]
	}
	return q.post(&request{id: id, op: op, flags: flags, header: header, spans: []hca.Span{old}, maxLength: int(size)})
}

// Old64 reads the value that a completed 8-byte atomic has left in memory. Cards differ in its byte order.
func (q *RC) Old64(memory []byte) uint64 {
	if q.caps.HostOrderAtomics {
		return binary.NativeEndian.Uint64(memory)
	}
	return binary.BigEndian.Uint64(memory)
}

// Old32 reads the value that a completed 4-byte atomic has left in memory.
func (q *RC) Old32(memory []byte) uint32 { return binary.BigEndian.Uint32(memory) }
