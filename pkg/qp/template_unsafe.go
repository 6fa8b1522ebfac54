package qp

import (
	"unsafe"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
)

// form picks the loop that writes a template's requests. There is one for each common
// shape, so that none has a branch that it does not need.
type form uint8

const (
	noShortWay form = iota
	spanTransfer
	spanSend
	wordWrite // of 8 inline bytes
	lineSend  // of 64
	short     // any other inline length up to 64
)

// postRun posts all of a batch, which is not empty. If it reports false, the long way must do it, or say why not.
func (t *Template) postRun(batch []Transfer, flags Flags) bool {
	return inlinedTest(func() bool {
		first, n, word := unsafe.SliceData(batch), len(batch), flags.word(0)
		switch t.form {
		case spanTransfer:
			return t.postTransfers(first, n, word)
		case wordWrite:
			return t.postWords(first, n, word)
		case lineSend:
			return t.postLines(first, n, word)
		case spanSend:
			return t.postSends(first, n, word)
		}
		return t.form == short && t.postShort(first, n, word)
	})
}

//go:noinline
func (t *Template) postTransfers(batch *Transfer, n int, flags uint64) bool {
	return !t.region.Closed() && t.each(batch, n, 1, flags, func(block *inflight.Block, r *Transfer, local int) {
		block[2], block[5] = be.Swap64(t.remote+uint64(r.Remote)), be.Swap64(t.local+uint64(local))
		*(*[2]uint64)(block[3:]) = t.keys
	})
}

//go:noinline
func (t *Template) postSends(batch *Transfer, n int, flags uint64) bool {
	return !t.region.Closed() && t.each(batch, n, 1, flags, func(block *inflight.Block, _ *Transfer, local int) {
		block[2], block[3] = t.keys[1], be.Swap64(t.local+uint64(local))
	})
}

//go:noinline
func (t *Template) postWords(batch *Transfer, n int, flags uint64) bool {
	source := unsafe.Pointer(unsafe.SliceData(t.source))
	return t.each(batch, n, 1, flags, func(block *inflight.Block, r *Transfer, local int) {
		block[2] = be.Swap64(t.remote + uint64(r.Remote))
		*(*[2]uint64)(block[3:]) = t.keys
		*(*[8]byte)(unsafe.Add(unsafe.Pointer(block), 36)) = *(*[8]byte)(unsafe.Add(source, local))
	})
}

//go:noinline
func (t *Template) postLines(batch *Transfer, n int, flags uint64) bool {
	source := unsafe.Pointer(unsafe.SliceData(t.source))
	return t.each(batch, n, 2, flags, func(block *inflight.Block, _ *Transfer, local int) {
		putShortFrom(&block[2], unsafe.Add(source, local), 64)
	})
}

//go:noinline
func (t *Template) postShort(batch *Transfer, n int, flags uint64) bool {
	source := unsafe.Pointer(unsafe.SliceData(t.source))
	return t.each(batch, n, t.blocks, flags, func(block *inflight.Block, r *Transfer, local int) {
		data := &block[2]
		if t.op != opSend {
			block[2], block[3], data = be.Swap64(t.remote+uint64(r.Remote)), t.keys[0], &block[4]
		}
		putShortFrom(data, unsafe.Add(source, local), t.length)
	})
}

// each is the loop, into which body is inlined. It takes only a batch that neither fills the queue nor
// crosses the ring's end. So the index does not wrap either, since the ring's size divides 65536.
func (t *Template) each(r *Transfer, n, blocks int, flags uint64, body func(*inflight.Block, *Transfer, int)) bool {
	return inlinedTest(func() bool {
		s := &t.q.sends
		if t.q.gate.isShut() || n*blocks > s.Room() {
			return false
		}
		block, id := s.Block(s.Next()), s.ID(s.Next())
		first, left := t.shape|uint64(uint16(s.Next()))<<40, n
		for uint(r.Local) <= t.lastOffset {
			body(block, r, r.Local)
			*id = r.ID
			block[0], block[1] = be.Swap64(first), 0
			if left--; left == 0 {
				doorbell := &t.q.sends.Doorbell
				doorbell.Last, block[1] = block[0], flags
				doorbell.Cursor += uint32(n * blocks)
				return true
			}
			r, first = (*Transfer)(unsafe.Add(unsafe.Pointer(r), unsafe.Sizeof(*r))), first+uint64(blocks)<<40
			block, id = (*inflight.Block)(unsafe.Add(unsafe.Pointer(block), blocks*inflight.BlockSize)), (*uint64)(unsafe.Add(unsafe.Pointer(id), blocks*8))
		}
		return false
	})
}
