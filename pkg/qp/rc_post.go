package qp

import (
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Send posts a message for the peer's next receive.
func (q *RC) Send(id uint64, from hca.Span, flags Flags) error {
	return inlined(func() error {
		first, second, tag := from.Segment()
		if !q.gate.admits(tag) || q.sends.Fills(1) {
			return q.postSpan(id, opSend, from, hca.Remote{}, flags)
		}
		block := q.begin(id, opSend, 2, flags, 0)
		block[2], block[3] = first, second
		return nil
	})
}

// Write posts a write of local memory to the peer's.
func (q *RC) Write(id uint64, from hca.Span, to hca.Remote, flags Flags) error {
	return q.transfer(id, opWrite, from, to, flags)
}

// Read posts a read of the peer's memory into ours.
func (q *RC) Read(id uint64, into hca.Span, from hca.Remote, flags Flags) error {
	return q.transfer(id, opRead, into, from, flags)
}

func (q *RC) transfer(id uint64, op operation, local hca.Span, remote hca.Remote, flags Flags) error {
	return inlined(func() error {
		first, second, tag := local.Segment()
		if !q.gate.admits(tag) || q.sends.Fills(1) {
			return q.postSpan(id, op, local, remote, flags)
		}
		block := q.begin(id, op, 3, flags, 0)
		block[2], block[3] = remoteWords(remote)
		block[4], block[5] = first, second
		return nil
	})
}

//go:noinline
func (q *RC) postSpan(id uint64, op operation, local hca.Span, remote hca.Remote, flags Flags) error {
	return q.postSpans(id, op, []hca.Span{local}, remote, flags)
}

// SendInline is Send for up to [MaxInline] bytes of any memory, which it copies into
// the request. That spares the card a read, so small messages arrive sooner.
func (q *RC) SendInline(id uint64, data []byte, flags Flags) error {
	return q.inline(id, opSend, data, hca.Remote{}, flags)
}

// WriteInline is Write for up to [MaxInline] bytes of any memory, which it copies into the request.
func (q *RC) WriteInline(id uint64, data []byte, to hca.Remote, flags Flags) error {
	return q.inline(id, opWrite, data, to, flags)
}

func (q *RC) inline(id uint64, op operation, data []byte, remote hca.Remote, flags Flags) error {
	return inlined(func() error {
		header := headerSegments(op)
		segments := header + filledSegments(len(data))
		blocks := inflight.Blocks(segments)
		if uint(len(data)-1) >= MaxInline || q.gate.isShut() || q.sends.Fills(blocks) || q.sends.Wraps(blocks) {
			return q.postInline(id, op, data, remote, flags)
		}
		block := q.begin(id, op, segments, flags, 0)
		if op != opSend {
			block[2], block[3] = remoteWords(remote)
		}
		putInline(&block[header*2], data)
		return nil
	})
}

//go:noinline
func (q *RC) postInline(id uint64, op operation, data []byte, remote hca.Remote, flags Flags) error {
	return q.Post(&Request{ID: id, Op: cq.Op(op), Flags: flags, Inline: data, Remote: remote})
}

func inlinedTest(body func() bool) bool { return body() }

// headerSegments is how many come before a request's data.
func headerSegments(op operation) uint32 {
	if op == opSend {
		return 1
	}
	return 2
}

// SendList is Send of up to [MaxSpans] spans, one after the other.
func (q *RC) SendList(id uint64, from []hca.Span, flags Flags) error {
	return q.postList(id, opSend, from, hca.Remote{}, flags)
}

// WriteList is Write of up to [MaxSpans] spans, one after the other.
func (q *RC) WriteList(id uint64, from []hca.Span, to hca.Remote, flags Flags) error {
	return q.postList(id, opWrite, from, to, flags)
}

// ReadList is Read into up to [MaxSpans] spans, one after the other.
func (q *RC) ReadList(id uint64, into []hca.Span, from hca.Remote, flags Flags) error {
	return q.postList(id, opRead, into, from, flags)
}

func (q *RC) postList(id uint64, op operation, spans []hca.Span, remote hca.Remote, flags Flags) error {
	return inlined(func() error {
		header := headerSegments(op)
		segments := header + uint32(len(spans))
		blocks := inflight.Blocks(segments)
		if uint(len(spans)-1) >= MaxSpans || q.sends.Fills(blocks) || q.sends.Wraps(blocks) ||
			putSpans(&q.sends.Block(q.sends.Next())[header*2], spans, q.gate.holds()) != 0 {
			return q.postSpans(id, op, spans, remote, flags)
		}
		if block := q.begin(id, op, segments, flags, 0); op != opSend {
			block[2], block[3] = remoteWords(remote)
		}
		return nil
	})
}

//go:noinline
func (q *RC) postSpans(id uint64, op operation, spans []hca.Span, remote hca.Remote, flags Flags) error {
	return q.Post(&Request{ID: id, Op: cq.Op(op), Flags: flags, Spans: spans, Remote: remote})
}

// Request is a send, write or read in its general form, which can also carry
// an immediate or revoke a key. Nothing refers to it once it has been posted.
type Request struct {
	ID    uint64
	Op    cq.Op // one of the sends, one of the writes, or cq.OpRead
	Flags Flags

	// The local data is up to [MaxSpans] spans, or else up to [MaxInline] bytes. A read takes only spans.
	Spans  []hca.Span
	Inline []byte

	Remote     hca.Remote    // for writes and reads
	Immediate  uint32        // for cq.OpSendImmediate and cq.OpWriteImmediate
	Invalidate hca.RemoteKey // for cq.OpSendInvalidate
	To         *Destination  // for datagrams
}

// Post posts a request.
func (q *RC) Post(r *Request) error {
	general := request{id: r.ID, op: operation(r.Op), flags: r.Flags, spans: r.Spans, inline: r.Inline, maxLength: hca.MaxMessage}
	switch r.Op {
	case cq.OpSend:
	case cq.OpSendImmediate:
		general.immediate = r.Immediate
	case cq.OpSendInvalidate:
		general.immediate = uint32(r.Invalidate)
	case cq.OpWriteImmediate:
		general.immediate = r.Immediate
		fallthrough
	case cq.OpWrite, cq.OpRead:
		if r.Op == cq.OpRead && len(r.Inline) > 0 {
			return ErrBadRequest
		}
		general.header = []inflight.Segment{remoteSegment(r.Remote)}
	default:
		return ErrBadRequest
	}
	return q.post(&general)
}
