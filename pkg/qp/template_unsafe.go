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
	shortWrite
	shortSend
)

// postRun posts all of a batch, which is not empty, into room that does not cross
// the ring's end. If it reports false, the long way must say why.
func (t *Template) postRun(batch []Transfer, flags Flags) bool {
	if t.q.gate.isShut() || t.region != nil && t.region.Closed() {
		return false
	}
	var last *inflight.Block
	switch local, source := t.local, unsafe.Pointer(unsafe.SliceData(t.source)); t.form {
	case spanTransfer:
		lengthAndKey, remote, remoteKey := t.lengthAndKey, t.remote, t.remoteKey
		last = t.each(batch, 1, func(block *inflight.Block, localOffset, remoteOffset int) {
			block[2], block[3] = be.Swap64(remote+uint64(remoteOffset)), remoteKey
			block[4], block[5] = lengthAndKey, be.Swap64(local+uint64(localOffset))
		})
	case spanSend:
		lengthAndKey := t.lengthAndKey
		last = t.each(batch, 1, func(block *inflight.Block, localOffset, _ int) {
			block[2], block[3] = lengthAndKey, be.Swap64(local+uint64(localOffset))
		})
	case wordWrite:
		remote, remoteKey := t.remote, t.remoteKey
		last = t.each(batch, 1, func(block *inflight.Block, localOffset, remoteOffset int) {
			block[2], block[3] = be.Swap64(remote+uint64(remoteOffset)), remoteKey
			putShortFrom(&block[4], unsafe.Add(source, localOffset), 8)
		})
	case lineSend:
		last = t.each(batch, 2, func(block *inflight.Block, localOffset, _ int) {
			putShortFrom(&block[2], unsafe.Add(source, localOffset), 64)
		})
	case shortWrite:
		last = t.each(batch, t.blocks, func(block *inflight.Block, localOffset, remoteOffset int) {
			block[2], block[3] = be.Swap64(t.remote+uint64(remoteOffset)), t.remoteKey
			putShortFrom(&block[4], unsafe.Add(source, localOffset), t.length)
		})
	case shortSend:
		last = t.each(batch, t.blocks, func(block *inflight.Block, localOffset, _ int) {
			putShortFrom(&block[2], unsafe.Add(source, localOffset), t.length)
		})
	}
	if last == nil {
		return false
	}
	doorbell := &t.q.sends.Doorbell
	doorbell.Cursor += uint32(len(batch) * t.blocks)
	doorbell.Last, last[1] = last[0], flags.word(0)
	return true
}

// each is the loop, into which body is inlined. It returns the last request, or nil at an offset
// that is out of range. The index cannot wrap within a run, since the ring's size divides 65536.
func (t *Template) each(batch []Transfer, blocks int, body func(block *inflight.Block, localOffset, remoteOffset int)) *inflight.Block {
	return inlinedBlock(func() *inflight.Block {
		s := &t.q.sends
		block, id := unsafe.Pointer(s.Block(s.Next())), unsafe.Pointer(s.ID(s.Next()))
		first, step, lastOffset := be.Swap64(t.shape|indexWord(s.Next())), t.step, t.lastOffset
		r := unsafe.SliceData(batch)
		for end := (*Transfer)(unsafe.Add(unsafe.Pointer(r), (len(batch)-1)*transferSize)); uint(r.Local) <= lastOffset; {
			words := (*inflight.Block)(block)
			body(words, r.Local, r.Remote)
			*(*uint64)(id) = r.ID
			words[0], words[1] = be.Swap64(first), 0
			if r == end {
				return words
			}
			r, first = (*Transfer)(unsafe.Add(unsafe.Pointer(r), transferSize)), first+step
			block, id = unsafe.Add(block, blocks*inflight.BlockSize), unsafe.Add(id, blocks*8)
		}
		return nil
	})
}

const transferSize = int(unsafe.Sizeof(Transfer{}))
