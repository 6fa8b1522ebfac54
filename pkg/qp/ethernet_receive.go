package qp

import (
	"context"
	"errors"

	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/uar"
)

// Every card with striding queues takes this many strides to a buffer, and contexts count from it.
// The least stride is likewise what they count from (MLX5_MPWQE_LOG_* in Linux's include/linux/mlx5/device.h).
const (
	StridesPerBuffer = 512
	leastStrideSize  = 64
)

// EthRecvConfig describes an [EthRecv].
type EthRecvConfig struct {
	Domain *hca.Domain
	// Region is filled with frames from start to end, and round again. It is a
	// power-of-two number of strides, and must outlive the queue.
	Region *hca.Region
	// StrideSize is the room for one frame. With Striding it is a power of two from 64 to
	// 8192, of which a frame takes as many as it needs.
	StrideSize  int
	Striding    bool
	Compression cq.Compression
	// Counters is the set that counts frames for which there was no room, or nil.
	Counters *hca.Object
}

// EthRecv is an Ethernet receive ring, for package eth. Its requests are written once,
// since each slot always names the same buffer: posting again only moves a counter.
type EthRecv struct {
	*cq.Frames
	record       *uint32
	posted, lead uint32 // buffers; the card is kept lead ahead of those that are released
	logStrides   uint8  // in a buffer
	buffers      []*hca.Buffer
	object       *hca.Object
}

// NewEthRecv makes a receive ring with a completion queue of its own. Frames reach it once steering leads there.
func NewEthRecv(ctx context.Context, config EthRecvConfig) (*EthRecv, error) {
	device, memory := config.Domain.Device(), config.Region.Bytes()
	if err := config.Region.Span(0, 1).Check(config.Domain.Tag()); err != nil {
		return nil, err
	}
	frames, err := cq.NewFrames(ctx, device, cq.FramesConfig{
		Memory: memory, StrideSize: config.StrideSize, Striding: config.Striding, Compression: config.Compression,
	})
	if err != nil {
		return nil, err
	}
	q := &EthRecv{Frames: frames}
	ring := ethRing{domain: config.Domain, kind: prm.WQTypeCyclic, slotSize: inflight.SegmentSize}
	if config.Striding { // its slots start with a segment that only linked lists use
		ring.kind, ring.slotSize, q.logStrides = prm.WQTypeCyclicStridingRQ, 2*inflight.SegmentSize, uint8(log2(StridesPerBuffer))
	}
	bufferSize := config.StrideSize << q.logStrides
	ring.slots = len(memory) / bufferSize
	q.lead = uint32(ring.slots - 1)
	uses := []*hca.Object{config.Domain.Object(), frames.Object()}
	if config.Counters != nil {
		uses = append(uses, config.Counters)
	}
	q.object, err = device.Create(ctx, hca.ObjectSpec{
		Kind:    "Ethernet receive queue",
		Uses:    uses,
		Buffers: []int{hca.RecordSize, max(ring.slots*ring.slotSize, leastRing)},
		Prepare: func(buffers []*hca.Buffer) ([]byte, error) {
			if err := hca.CheckLimit("the number of receive buffers", ring.slots, 2, device.Capabilities().MaxQueueDepth); err != nil {
				return nil, err
			}
			q.buffers, q.record = buffers, mmio.Word32(buffers[0].Bytes(), 4*prm.RcvDbr)
			ring.record, ring.ring = buffers[0], buffers[1]
			for i := range ring.slots {
				at := (i+1)*ring.slotSize - inflight.SegmentSize
				first, second, _ := config.Region.Span(i*bufferSize, bufferSize).Segment()
				*mmio.Word64(ring.ring.Bytes(), at), *mmio.Word64(ring.ring.Bytes(), at+8) = first, second
			}
			return config.command(ring, frames), nil
		},
		Start: func(ctx context.Context, o *hca.Object) error {
			err := readyRQ(ctx, device, o.Number())
			q.Release(0)
			return err
		},
		Destroy: prm.CmdOpDestroyRQ,
		Stopped: frames.End,
	})
	if err != nil {
		return nil, errors.Join(err, frames.Object().Close())
	}
	return q, nil
}

// command follows create_rq in Linux's infiniband/hw/mlx5/qp.c.
func (c EthRecvConfig) command(ring ethRing, frames *cq.Frames) []byte {
	in, rqc, wq := ring.command(prm.CmdOpCreateRQ)
	prm.RQC.Vsd.Set(rqc, 1) // VLAN tags stay in the frame
	prm.RQC.FlushInErrorEn.Set(rqc, 1)
	prm.RQC.CQN.Set(rqc, uint64(frames.Object().Number()))
	if c.Counters != nil { // named at once, as by mlx5e_create_rq and DPDK: old firmware cannot add it later
		prm.RQC.CounterSetID.Set(rqc, uint64(c.Counters.Number()))
	}
	prm.RQC.TsFormat.Set(rqc, timestampFormat(prm.CmdHCACap.RQTsFormat.Get(c.Domain.Device().Capabilities().General())))
	if c.Striding {
		prm.WQ.LogWQEStrideSize.Set(wq, log2(c.StrideSize/leastStrideSize)&7)
	}
	return in
}

// Release gives the card the memory before a position that Settle has returned.
func (q *EthRecv) Release(position uint32) {
	if posted := (position>>(q.logStrides&31) + q.lead) & 0xffff; posted != q.posted {
		q.posted = posted
		uar.Publish(q.record, posted)
	}
}

// Object is for steering to stand on.
func (q *EthRecv) Object() *hca.Object { return q.object }

// Close stops the queue. It is safe twice, and from any goroutine.
func (q *EthRecv) Close() error { return q.Frames.Object().Close() }
