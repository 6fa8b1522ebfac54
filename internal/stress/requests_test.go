package stress

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// side is one end of a simulated connection.
type side struct {
	host      *host
	conn      *connection
	peer      *side
	qp        *qp.RC
	shares    bool // the host's receives
	recvSpans int

	window *hca.Region // which only the peer's requests touch
	model  []byte      // the window, after those of them that have succeeded

	open, doubtful []*request
	receives       []receive
	messages       []*request // ours that the peer has not seen arrive
	owed           int        // those that have succeeded, less those seen; a reset may hide some
}

type receive struct {
	id   uint64
	slot int
}

func (d *side) awaitsCompletion() bool {
	return slices.ContainsFunc(d.open, func(r *request) bool { return r.signalled })
}

func (h *host) slotBytes(slot int) []byte { return h.local.Bytes()[slot*slotSize:][:slotSize] }

// nextSlot is the one that the next accepted request takes.
func (h *host) nextSlot() int { return h.freeSlots[len(h.freeSlots)-1] }
func (h *host) takeSlot()     { h.freeSlots = h.freeSlots[:len(h.freeSlots)-1] }

// spans cuts the start of a slot into pieces, of which some may be empty.
func (s *simulation) spans(h *host, slot, length, pieces int) (spans []hca.Span) {
	for at := 0; pieces > 0; pieces-- {
		n := length - at
		if pieces > 1 {
			n = s.random.IntN(n/2 + 1)
		}
		spans, at = append(spans, h.local.Span(slot*slotSize+at, n)), at+n
	}
	return spans
}

// accepted checks the verdict on a post.
func (s *simulation) accepted(d *side, err error) bool {
	if _, stopped := errors.AsType[*qp.StoppedError](err); stopped && d.conn.excused {
		d.conn.broken = true
	} else if !errors.Is(err, qp.ErrFull) {
		porttest.Check(s.t, err)
	}
	return err == nil
}

func (s *simulation) postReceives(d *side, count int) {
	h := d.host
	var queue interface {
		Recv(uint64, hca.Span) error
		RecvList(uint64, []hca.Span) error
		RingRecv()
	} = d.qp
	if d.shares {
		queue = h.pool
	}
	defer queue.RingRecv()
	for ; count > 0 && len(h.freeSlots) > 0; count-- {
		s.lastID++
		r := receive{s.lastID, h.nextSlot()}
		var err error
		if spans := s.spans(h, r.slot, slotSize, 1+s.random.IntN(d.recvSpans)); len(spans) == 1 {
			err = queue.Recv(r.id, spans[0])
		} else {
			err = queue.RecvList(r.id, spans)
		}
		if !s.accepted(d, err) {
			return
		}
		if h.takeSlot(); d.shares {
			h.pooled[r.id] = r
		} else {
			d.receives = append(d.receives, r)
		}
	}
}

var simulatedOps = []cq.Op{
	cq.OpWrite, cq.OpWrite, cq.OpWrite, cq.OpRead, cq.OpRead, cq.OpSend, cq.OpSend, cq.OpSendImmediate, cq.OpWriteImmediate,
	cq.OpFetchAdd, cq.OpCompareSwap, cq.OpMaskedFetchAdd, cq.OpMaskedCompareSwap,
}

func (s *simulation) newRequest(d *side) *request {
	s.lastID++
	r := &request{id: s.lastID, op: simulatedOps[s.random.IntN(len(simulatedOps))], signalled: s.chance(3), slot: d.host.nextSlot()}
	if !r.isAtomic() {
		r.length = s.random.IntN([]int{8, 70, 70, 300, 1100, slotSize}[s.random.IntN(6)] + 1)
		r.at, r.immediate = s.random.IntN(windowSize-r.length+1), s.random.Uint32()
		r.poisoned = r.length > 0 && (r.op == cq.OpWrite || r.op == cq.OpRead) && s.chance(1500)
		if r.op != cq.OpRead {
			r.data = make([]byte, r.length)
			_, _ = s.bytes.Read(r.data)
		}
		return r
	}
	r.length, r.operand, r.compareMask = 8, s.random.Uint64(), ^uint64(0)
	if r.op == cq.OpCompareSwap {
		r.mask = ^uint64(0)
	} else if r.op != cq.OpFetchAdd {
		r.length, r.mask, r.compareMask = 4<<s.random.IntN(2), s.random.Uint64(), s.random.Uint64()&s.random.Uint64()
	}
	r.at = r.length * s.random.IntN(16) // few places, so that they build on each other
	if r.compare = binary.NativeEndian.Uint64(d.peer.model[r.at:]); r.length == 4 {
		r.compare = uint64(binary.NativeEndian.Uint32(d.peer.model[r.at:]))
		r.compareMask &= 1<<32 - 1
	}
	return r
}

func (s *simulation) post(d *side) {
	if len(d.host.freeSlots) == 0 {
		return
	}
	r, flags := s.newRequest(d), qp.Flags(0)
	if r.signalled {
		flags = qp.Signalled
	}
	// A read that is sent again would see what has been written since.
	if slices.ContainsFunc(d.open, func(o *request) bool { return o.op == cq.OpRead && o.at < r.at+r.length && r.at < o.at+o.length }) {
		flags |= qp.Fence
	}
	remote := d.peer.window.Remote().Add(r.at)
	if r.poisoned {
		remote.Key ^= 1
	}
	post := s.postTransfer
	if r.isAtomic() {
		post = s.postAtomic
	}
	if !s.accepted(d, post(d, r, remote, flags)) {
		return
	}
	s.tally.Posted++
	d.host.takeSlot()
	d.open, d.conn.excused = append(d.open, r), d.conn.excused || r.poisoned
	if r.usesReceive() {
		d.messages = append(d.messages, r)
	}
}

func (s *simulation) postTransfer(d *side, r *request, remote hca.Remote, flags qp.Flags) error {
	general := qp.Request{ID: r.id, Op: r.op, Flags: flags, Remote: remote, Immediate: r.immediate}
	memory := d.host.slotBytes(r.slot)[:r.length]
	copy(memory, r.data)
	if r.op != cq.OpRead && r.length <= qp.MaxInline && s.chance(2) {
		defer clear(memory) // which is ours again at once
		switch r.op {
		case cq.OpWrite:
			return d.qp.WriteInline(r.id, memory, remote, flags)
		case cq.OpSend:
			return d.qp.SendInline(r.id, memory, flags)
		}
		general.Inline = memory
		return d.qp.Post(&general)
	}
	general.Spans = s.spans(d.host, r.slot, r.length, []int{1, 1, 1, 2, 3, qp.MaxSpans}[s.random.IntN(6)])
	switch one := general.Spans[0]; {
	case len(general.Spans) > 1:
	case r.op == cq.OpWrite:
		return d.qp.Write(r.id, one, remote, flags)
	case r.op == cq.OpRead:
		return d.qp.Read(r.id, one, remote, flags)
	case r.op == cq.OpSend:
		return d.qp.Send(r.id, one, flags)
	}
	return d.qp.Post(&general)
}

func (s *simulation) postAtomic(d *side, r *request, at hca.Remote, flags qp.Flags) error {
	switch old := s.spans(d.host, r.slot, r.length, 1)[0]; {
	case r.op == cq.OpFetchAdd:
		return d.qp.FetchAdd(r.id, old, at, r.operand, flags)
	case r.op == cq.OpCompareSwap:
		return d.qp.CompareSwap(r.id, old, at, r.compare, r.operand, flags)
	case r.op == cq.OpMaskedFetchAdd && r.length == 8:
		return d.qp.MaskedFetchAdd64(r.id, old, at, qp.MaskedAdd[uint64]{Add: r.operand, Boundary: r.mask}, flags)
	case r.op == cq.OpMaskedFetchAdd:
		return d.qp.MaskedFetchAdd32(r.id, old, at, qp.MaskedAdd[uint32]{Add: uint32(r.operand), Boundary: uint32(r.mask)}, flags)
	case r.length == 8:
		return d.qp.MaskedCompareSwap64(r.id, old, at, qp.MaskedSwap[uint64]{Compare: r.compare, CompareMask: r.compareMask, Swap: r.operand, SwapMask: r.mask}, flags)
	default:
		swap := qp.MaskedSwap[uint32]{Compare: uint32(r.compare), CompareMask: uint32(r.compareMask), Swap: uint32(r.operand), SwapMask: uint32(r.mask)}
		return d.qp.MaskedCompareSwap32(r.id, old, at, swap, flags)
	}
}

func (s *simulation) drain(h *host) {
	for _, q := range h.cqs {
		porttest.Check(s.t, s.poll(h, q, 1<<20))
	}
}

// poll takes up to some completions, and returns the error of a queue that has ended.
func (s *simulation) poll(h *host, q *cq.Queue, most int) error {
	for range most {
		done, ok, err := q.Next()
		failure, failed := errors.AsType[*cq.Error](err)
		switch {
		case failed:
			s.history = append(binary.AppendUvarint(s.history, failure.ID), byte(failure.Syndrome))
			s.failed(h, failure)
		case !ok:
			return err
		case done.Op().IsRecv():
			s.history = binary.AppendUvarint(s.history, done.ID)
			s.arrived(s.sideOf(h, done.Queue()), done)
		default:
			s.history = binary.AppendUvarint(s.history, done.ID)
			d := s.sideOf(h, done.Queue())
			s.succeeded(d, s.reach(d, done.ID, done.Op()))
		}
	}
	return nil
}

func (s *simulation) sideOf(h *host, queue uint32) *side {
	if h.sides[queue] == nil {
		s.t.Fatalf("a completion names queue %#x, which is gone", queue)
	}
	return h.sides[queue]
}

// reach takes the request with an id from those that are open. All before it have succeeded.
func (s *simulation) reach(d *side, id uint64, op cq.Op) *request {
	i := slices.IndexFunc(d.open, func(r *request) bool { return r.id == id })
	if i < 0 || d.open[i].op != op {
		s.t.Fatalf("%v %d has ended, which is not open", op, id)
	}
	for _, r := range d.open[:i] {
		if r.signalled {
			s.t.Fatalf("%+v was signalled, and got no completion", r)
		}
		s.succeeded(d, r)
	}
	r := d.open[i]
	d.open = d.open[i+1:]
	return r
}

func (s *simulation) succeeded(d *side, r *request) {
	s.tally.Done++
	if r.poisoned || len(d.doubtful) > 0 {
		s.t.Fatalf("%v %d has succeeded with a wrong key, or after a failure", r.op, r.id)
	}
	memory := d.host.slotBytes(r.slot)
	read, old := r.apply(d.peer.model)
	if !bytes.HasPrefix(memory, read) {
		s.t.Fatalf("read %d brought wrong bytes", r.id)
	}
	if r.isAtomic() {
		s.tally.Atomics++
		if r.length == 8 && d.qp.Old64(memory) != old || r.length == 4 && uint64(d.qp.Old32(memory)) != old {
			s.t.Fatalf("%+v brought %x, and the model has %#x", r, memory[:r.length], old)
		}
	}
	if r.usesReceive() {
		d.owed++
	}
	d.host.freeSlots = append(d.host.freeSlots, r.slot)
}

// endReceive returns the slot of a receive, which on a queue pair of its own must be the oldest.
func (s *simulation) endReceive(h *host, d *side, id uint64) int {
	r, pooled := h.pooled[id]
	switch {
	case pooled:
		delete(h.pooled, id)
	case d == nil || len(d.receives) == 0 || d.receives[0].id != id:
		s.t.Fatalf("receive %d has ended, which is not the next", id)
	default:
		r, d.receives = d.receives[0], d.receives[1:]
	}
	h.freeSlots = append(h.freeSlots, r.slot)
	return r.slot
}

func (s *simulation) arrived(d *side, done cq.Completion) {
	s.tally.Messages++
	memory, from := d.host.slotBytes(s.endReceive(d.host, d, done.ID)), d.peer
	if len(from.messages) == 0 {
		s.t.Fatalf("receive %d has a message that nobody sent", done.ID)
	}
	r := from.messages[0]
	from.messages, from.owed = from.messages[1:], from.owed-1
	immediate, has := done.Immediate()
	if int(done.Bytes) != r.length || has != (r.op != cq.OpSend) || has && immediate != r.immediate ||
		r.isWrite() != (done.Op() == cq.OpRecvWrite) || !r.isWrite() && !bytes.HasPrefix(memory, r.data) {
		s.t.Fatalf("%v %d of %d bytes is not %v %d of %d", done.Op(), done.ID, done.Bytes, r.op, r.id, r.length)
	}
}

func (s *simulation) failed(h *host, failure *cq.Error) {
	d := h.sides[failure.Queue] // none if it is the shared queue's flush
	if failure.Op.IsRecv() {
		s.endReceive(h, d, failure.ID)
	} else {
		d = s.sideOf(h, failure.Queue)
		r := s.reach(d, failure.ID, failure.Op)
		s.tally.Failed++
		s.doubt(d, r)
		if failure.Syndrome == cq.RemoteAccess && r.poisoned || failure.Syndrome == cq.RetriesExhausted {
			failure = &cq.Error{Syndrome: cq.Flushed}
		}
	}
	if failure.Syndrome != cq.Flushed || d != nil && (!d.conn.excused || d.qp.Err() == nil && !d.shares) {
		s.t.Fatalf("for no reason: %v", failure)
	}
	if d != nil {
		d.conn.broken = true
	}
}

func (s *simulation) doubt(d *side, r *request) {
	d.doubtful, d.host.freeSlots = append(d.doubtful, r), append(d.host.freeSlots, r.slot)
}

// abandon checks that a reset has ended all that was open.
func (s *simulation) abandon(d *side, ids []uint64) {
	var want []uint64
	for _, r := range d.open {
		want = append(want, r.id)
		s.doubt(d, r)
	}
	s.tally.Abandoned += len(d.open)
	for d.open = nil; len(d.receives) > 0; d.peer.owed-- {
		want = append(want, d.receives[0].id)
		s.endReceive(d.host, d, d.receives[0].id)
	}
	if !slices.Equal(ids, want) {
		s.t.Fatalf("a reset has ended %v, not %v", ids, want)
	}
}

// review checks the end of a connection's life.
func (s *simulation) review(c *connection) {
	for _, d := range c.sides {
		if len(d.open)+len(d.receives) > 0 || d.owed > 0 {
			s.t.Fatalf("%d requests and %d receives never ended, and %d messages never arrived", len(d.open), len(d.receives), d.owed)
		}
		porttest.Check(s.t, settle(d.peer.model, d.peer.window.Bytes(), d.doubtful))
		d.doubtful, d.messages, d.owed = nil, nil, 0
	}
}
