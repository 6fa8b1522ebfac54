package qp

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Template is the fastest way to post many sends, writes or reads of one length.
// What they have in common is checked and encoded once. It belongs to its queue's owner.
type Template struct {
	q      *RC
	form   form
	blocks int    // in each request
	shape  uint64 // the first word of each, in the host's order and without its index

	lastOffset    uint      // the largest at which the local data fits
	local, remote uint64    // the addresses that offsets count from
	keys          [2]uint64 // the words that follow the remote address

	op     operation
	length int
	region *hca.Region // or else
	source []byte
	at     hca.Remote
}

// Transfer is one request of a [Template].
type Transfer struct {
	ID     uint64
	Local  int // offset in the template's region or source
	Remote int // offset from the template's remote; a send ignores it
}

// NewTemplate describes requests (cq.OpSend, cq.OpWrite or cq.OpRead) of length bytes anywhere in a region.
func (q *RC) NewTemplate(op cq.Op, region *hca.Region, length int, remote hca.Remote) (*Template, error) {
	span := region.Span(0, length)
	t, err := q.newTemplate(op, len(region.Bytes()), length, min(length, 1), remote)
	if err = cmp.Or(span.Check(q.tag), err); err != nil {
		return nil, err
	}
	lengthAndKey, address, _ := span.Segment()
	t.region, t.keys[1], t.local = region, lengthAndKey, be.Swap64(address)
	switch {
	case length == 0:
	case op == cq.OpSend:
		t.form = spanSend
	default:
		t.form = spanTransfer
	}
	return t, nil
}

// NewInlineTemplate describes requests (cq.OpSend or cq.OpWrite) that each copy length bytes from anywhere in source.
func (q *RC) NewInlineTemplate(op cq.Op, source []byte, length int, remote hca.Remote) (*Template, error) {
	t, err := q.newTemplate(op, len(source), length, inlineSegments(length), remote)
	switch {
	case err != nil:
		return nil, err
	case op == cq.OpRead:
		return nil, ErrBadRequest
	case length > MaxInline:
		return nil, ErrInlineTooLong
	}
	t.source, t.keys[1] = source, be.Pair(inlineHeader(length), 0)
	switch {
	case length == 0 || length > maxShortInline:
	case op == cq.OpWrite && length == 8:
		t.form = wordWrite
	case op == cq.OpSend && length == 64:
		t.form = lineSend
	default:
		t.form = short
	}
	return t, nil
}

func (q *RC) newTemplate(op cq.Op, size, length, dataSegments int, remote hca.Remote) (*Template, error) {
	if op != cq.OpSend && op != cq.OpWrite && op != cq.OpRead {
		return nil, ErrBadRequest
	}
	if length < 0 || length > size {
		return nil, hca.ErrOutOfRange
	}
	segments := headerSegments(operation(op)) + uint32(dataSegments)
	t := &Template{
		q: q, shape: be.Swap64(q.sends.Head | shapeWord(operation(op), segments)), blocks: int(inflight.Blocks(segments)),
		lastOffset: uint(size - length), remote: uint64(remote.Address), op: operation(op), length: length, at: remote,
	}
	_, t.keys[0] = remoteWords(remote)
	return t, nil
}

// Post posts a batch in order. Only its last request gets the flags. It returns how
// many were posted: if that is not all, the error is why the next was refused.
func (t *Template) Post(batch []Transfer, flags Flags) (n int, err error) {
	return inlinedCount(func() (int, error) {
		if len(batch) > 0 && t.postRun(batch, flags) {
			return len(batch), nil
		}
		return t.postInParts(batch, flags)
	})
}

func inlinedCount(body func() (int, error)) (int, error) { return body() }

// postInParts is Post for a batch that crosses the ring's end, fills the queue or has a fault.
func (t *Template) postInParts(batch []Transfer, flags Flags) (n int, err error) {
	inRuns := true
	for n < len(batch) {
		run := min(len(batch)-n, t.q.sends.Room()/t.blocks)
		if !inRuns {
			run = 0
		}
		var own Flags
		if n+max(run, 1) == len(batch) {
			own = flags
		}
		if run > 0 {
			if inRuns = t.postRun(batch[n:n+run], own); inRuns {
				n += run
			}
		} else if err := t.postOne(batch[n], own); err != nil {
			return n, err
		} else {
			n++
		}
	}
	return n, nil
}

func (t *Template) postOne(r Transfer, flags Flags) error {
	if t.region != nil {
		return t.q.postSpan(r.ID, t.op, t.region.Span(r.Local, t.length), t.at.Add(r.Remote), flags)
	}
	if uint(r.Local) > t.lastOffset {
		return hca.ErrOutOfRange
	}
	return t.q.postInline(r.ID, t.op, t.source[r.Local:][:t.length], t.at.Add(r.Remote), flags)
}
