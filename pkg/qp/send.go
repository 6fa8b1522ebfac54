package qp

import (
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

// gate lets one comparison stand for all of a post's checks of queue and span. It
// holds the domain's tag while the queue accepts a kind of post, and else one that no span has.
type gate struct{ tag atomic.Uint64 }

const shutTag = ^hca.Tag(0)

func (g *gate) admits(tag hca.Tag) bool { return g.tag.Load() == uint64(tag) }
func (g *gate) holds() hca.Tag          { return hca.Tag(g.tag.Load()) }
func (g *gate) isShut() bool            { return g.admits(shutTag) }
func (g *gate) shut()                   { g.tag.Store(uint64(shutTag)) }
func (g *gate) open(tag hca.Tag)        { g.tag.Store(uint64(tag)) }

// sendQueue writes requests. The layouts are the mlx5_wqe_*_seg structures in
// Linux's include/linux/mlx5/qp.h. Any request can go through post; the common ones
// have short cuts, small enough to be inlined, that leave all else to it.
type sendQueue struct {
	sends inflight.Sends
	gate  gate

	flight *inflight.Queue
	tag    hca.Tag
}

// operation is an opcode in the low byte, and its modifier in the high one.
type operation uint16

// inlined gets body into its caller's caller although that is over the compiler's
// budget, which charges a closure a flat price. Constant arguments then fold. Losing
// this would cost speed only.
func inlined(body func() error) error { return body() }

// begin writes a control segment and takes the request's blocks. The caller has checked for room.
func (q *sendQueue) begin(id uint64, op operation, segments uint32, flags Flags, immediate uint32) *inflight.Block {
	return inlinedBlock(func() *inflight.Block {
		s := &q.sends
		index := s.Next()
		s.Doorbell.Cursor = index + inflight.Blocks(segments)
		block, idSlot := s.Block(index), s.ID(index)
		first := indexWord(index) | s.Head | shapeWord(op, segments)
		s.Doorbell.Last = first
		*idSlot = id
		block[0], block[1] = first, flags.word(immediate)
		return block
	})
}

// word is a request's second, given an immediate in the card's order.
func (f Flags) word(immediate uint32) uint64 {
	return be.Pair(be.Byte(3, uint8(f&allFlags)), immediate)
}

// indexWord and shapeWord are two parts of a request's first word. The queue's number is the third.
func indexWord(index uint32) uint64 { return be.Swap64(uint64(uint16(index)) << 40) }

func shapeWord(op operation, segments uint32) uint64 {
	return be.Pair(be.Byte(0, uint8(op>>8))|be.Byte(3, uint8(op)), be.Byte(3, uint8(segments)))
}

func inlinedBlock(body func() *inflight.Block) *inflight.Block { return body() }

// Ring tells the card of all sends, writes, reads and atomics posted so far, with
// one write to the device. It does nothing if there are no new ones.
func (q *sendQueue) Ring() { q.sends.Doorbell.Ring() }

// inlineSegments is how many some inline bytes take, with the word that counts them.
func inlineSegments(length int) int {
	if length == 0 {
		return 0
	}
	return int(filledSegments(length))
}

// filledSegments is inlineSegments for a length that is not 0.
func filledSegments(length int) uint32 {
	return uint32(4+length+inflight.SegmentSize-1) / inflight.SegmentSize
}

// inlineHeader is the word that counts inline bytes, in the card's order.
func inlineHeader(length int) uint32 {
	return be.Byte(0, 0x80) | be.Byte(2, uint8(length>>8)) | be.Byte(3, uint8(length))
}

// request is any request, in the terms of the ring.
type request struct {
	id        uint64
	op        operation
	flags     Flags
	immediate uint32
	header    []inflight.Segment // what follows the control segment
	spans     []hca.Span
	inline    []byte
	maxLength int
}

// refusal says why the gate is shut.
func (q *sendQueue) refusal() error {
	if cause := q.flight.Cause(); cause != nil {
		return &StoppedError{cause}
	}
	return ErrNotConnected
}

// StoppedError refuses a post to a queue that has failed or been closed.
type StoppedError struct{ Cause error }

func (e *StoppedError) Error() string { return "the queue has stopped: " + e.Cause.Error() }

// Unwrap returns Cause.
func (e *StoppedError) Unwrap() error { return e.Cause }

// measure checks spans, and returns how many are not empty and their total length.
func measure(spans []hca.Span, domain hca.Tag) (count int, length int64, err error) {
	for _, span := range spans {
		if _, _, tag := span.Segment(); tag == domain {
			count++
			length += int64(span.Len())
		} else if err := span.Check(domain); err != nil {
			return 0, 0, err
		}
	}
	if length > hca.MaxMessage {
		return 0, 0, hca.ErrTooLong
	}
	return count, length, nil
}

func (q *sendQueue) post(r *request) error {
	if q.gate.isShut() {
		return q.refusal()
	}
	spans, length, err := measure(r.spans, q.tag)
	switch {
	case err != nil:
		return err
	case spans > MaxSpans:
		return ErrTooManySpans
	case len(r.inline) > MaxInline:
		return ErrInlineTooLong
	case len(r.inline) > 0 && spans > 0:
		return ErrBadRequest
	case length+int64(len(r.inline)) > int64(r.maxLength):
		return ErrOverMTU
	case q.sends.Fills(0):
		return ErrFull
	}
	segments, flags := uint32(1+len(r.header)+spans+inlineSegments(len(r.inline))), r.flags
	if q.sends.Fills(inflight.Blocks(segments)) {
		flags |= Signalled // or nothing might ever complete and make room
	}

	// at counts segments from the start of the ring, around whose end a request may wrap.
	const perBlock = inflight.BlockSize / inflight.SegmentSize
	at := q.sends.Next()*perBlock + 1
	q.begin(r.id, r.op, segments, flags, be.Swap32(r.immediate))
	for _, segment := range r.header {
		*q.sends.Segment(at) = segment
		at++
	}
	for _, span := range r.spans {
		if first, second, tag := span.Segment(); tag == q.tag {
			*q.sends.Segment(at) = inflight.Segment{first, second}
			at++
		}
	}
	if len(r.inline) > 0 {
		q.sends.Segment(at)[0] = be.Pair(inlineHeader(len(r.inline)), 0)
		copied := copy(q.sends.From(at / perBlock)[at%perBlock*inflight.SegmentSize+4:], r.inline)
		copy(q.sends.From(0), r.inline[copied:])
	}
	return nil
}

func remoteWords(at hca.Remote) (address, key uint64) {
	return be.Swap64(uint64(at.Address)), be.Pair(be.Swap32(uint32(at.Key)), 0)
}

func remoteSegment(at hca.Remote) (s inflight.Segment) {
	s[0], s[1] = remoteWords(at)
	return s
}

const (
	opSend  = operation(cq.OpSend)
	opWrite = operation(cq.OpWrite)
	opRead  = operation(cq.OpRead)
)
