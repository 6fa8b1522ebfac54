package qp

import (
	"cmp"
	"context"
	"errors"

	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	// Domain holds the buffers, and the queue pairs. A port supplies its own.
	Domain *hca.Domain
	// CQ takes the completions. It is required.
	CQ *cq.Queue
	// Depth is how many receives may be posted. The default is 1023.
	Depth int
	// Spans is the most in one receive. The default is 1.
	Spans int
}

// SRQ is a shared receive queue: one pool of buffers for many queue pairs, which
// saves keeping some ready for each. Its receives may complete in any order.
type SRQ struct {
	receiveQueue

	queue   inflight.Queue
	cq      *cq.Queue
	object  *hca.Object
	buffers []*hca.Buffer
}

// NewSRQ makes a shared receive queue. At ISSI 1 firmware calls it a receive memory pool.
func NewSRQ(ctx context.Context, config SRQConfig) (*SRQ, error) {
	if config.Domain == nil || config.CQ == nil {
		return nil, errors.New("a shared receive queue needs a Domain and a CQ")
	}
	device, depth, spans := config.Domain.Device(), cmp.Or(config.Depth, 1023), cmp.Or(config.Spans, 1)
	caps := device.Capabilities()
	if err := errors.Join(hca.CheckLimit("Depth", depth, 1, caps.MaxSRQDepth-1), hca.CheckLimit("Spans", spans, 1, MaxSpans)); err != nil {
		return nil, err
	}
	ringSize, slotSize := recvGeometry(depth+1, spans+1) // a slot that ends the list, and a link in each

	s := &SRQ{cq: config.CQ}
	s.queue = inflight.Queue{Receives: &s.receives, Domain: config.Domain, Shut: s.shutReceives}
	s.setUp(&s.queue, config.Domain.Tag(), spans, caps.TerminatorKey)
	member := membership{flight: &s.queue, sends: s.cq, receives: s.cq}
	object, err := device.Create(ctx, hca.ObjectSpec{
		Kind:    "shared receive queue",
		Uses:    []*hca.Object{config.Domain.Object(), s.cq.Object()},
		Buffers: []int{ringSize, hca.RecordSize},
		Prepare: func(buffers []*hca.Buffer) ([]byte, error) {
			s.buffers, s.record = buffers, mmio.Word32(buffers[1].Bytes(), 0)
			s.receives.Init(buffers[0].Bytes(), slotSize, depth, true)
			return s.createCommand(slotSize), member.attach()
		},
		Start: func(_ context.Context, o *hca.Object) error {
			member.watch(hca.SubjectSRQ, o.Number(), nil)
			return member.open(s.openReceives)
		},
		Destroy: prm.CmdOpDestroyRMP,
		Stopped: member.stopped,
		Release: member.release,
	})
	if err != nil {
		return nil, err
	}
	s.object = object
	return s, nil
}

// createCommand follows create_rmp_cmd in Linux's infiniband/hw/mlx5/srq_cmd.c.
func (s *SRQ) createCommand(slotSize int) []byte {
	in, logPageSize := hca.AppendPages(hca.NewCommand(prm.CmdOpCreateRMP, 0, prm.CreateRMPIn.ByteSize), s.buffers[0])
	pool := prm.CreateRMPIn.Ctx.Bytes(in)
	prm.RMPC.State.Set(pool, prm.RMPCStateRdy)
	wq := prm.RMPC.WQ.Bytes(pool)
	prm.WQ.WQType.Set(wq, prm.WQTypeLinkedList)
	prm.WQ.PD.Set(wq, uint64(s.queue.Domain.Object().Number()))
	prm.WQ.DbrAddr.Set(wq, uint64(s.buffers[1].IOVA()))
	prm.WQ.LogWQStride.Set(wq, log2(slotSize))
	prm.WQ.LogWQPgSz.Set(wq, logPageSize)
	prm.WQ.LogWQSz.Set(wq, log2(s.receives.Slots()))
	return in
}

// Recv posts a buffer for one message to any of the queue pairs.
func (s *SRQ) Recv(id uint64, into hca.Span) error {
	return inlined(func() error {
		first, second, tag := into.Segment()
		r := &s.receives
		if !s.single.admits(tag) || r.Full() {
			return s.recvSpan(id, into)
		}
		index := r.SlotFor(r.Posted)
		slot, idSlot := r.Linked(index), r.ID(index)
		r.Posted++
		slot.Span[0], slot.Span[1], *idSlot = first, second, id
		return nil
	})
}

// Err returns nil while the queue works, and otherwise what stopped it.
func (s *SRQ) Err() error { return s.queue.Cause() }

// Close closes the queue pairs that use the queue, and then the queue. Polling flushes its receives.
func (s *SRQ) Close() error { return s.object.Close() }
