package qp

import (
	"context"
	"errors"

	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

// InlineMode says which of a frame's headers a card must find inside the request. Its values are a vport's.
type InlineMode uint8

// headerBytes is enough for each InlineMode: nothing, Ethernet with a VLAN tag, IPv6
// too, and TCP too (MLX5_INLINE_HSIZE_* in DPDK's common/mlx5/mlx5_prm.h).
var headerBytes = [...]int{0, linkHeader, linkHeader + 40, linkHeader + 60}

const linkHeader = 18

// EthSendConfig describes an [EthSend].
type EthSendConfig struct {
	Domain *hca.Domain
	// Interface is the transport interface (TIS) that the frames leave through.
	Interface *hca.Object
	// Depth is the room for requests in flight, in slots of 64 bytes, and at least 16.
	Depth    int
	MaxFrame int
	// Inline is what the card needs. With InlineFromVport, the queue's context repeats it.
	Inline          InlineMode
	InlineFromVport bool
	// MultiPacket packs many frames into one request. The card must need no header inline.
	MultiPacket bool
	// Checksums has the card fill in those of IPv4, TCP and UDP.
	Checksums bool
}

// EthSend is an Ethernet send ring, for package eth. The id of each request is the
// number of frames posted up to its end, so counting them is all the record there is.
type EthSend struct {
	queue            sendQueue
	posted, finished uint64
	offloads         uint64 // the first word of every Ethernet segment
	maxFrame, header int
	multiPacket      bool

	cq      *cq.Queue
	flight  inflight.Queue
	buffers []*hca.Buffer
}

// NewEthSend makes a send ring with a completion queue of its own.
func NewEthSend(ctx context.Context, config EthSendConfig) (*EthSend, error) {
	device := config.Domain.Device()
	err := errors.Join(
		hca.CheckLimit("the depth of a send queue", config.Depth, inflight.MaxBlocks, device.Capabilities().MaxQueueDepth-inflight.MaxBlocks),
		hca.CheckLimit("the card's inline mode", int(config.Inline), 0, len(headerBytes)-1))
	if err != nil {
		return nil, err
	}
	page, err := device.UAR(ctx)
	if err != nil {
		return nil, err
	}
	q := &EthSend{}
	q.setUp(config, config.Domain.Tag())
	if q.cq, err = cq.New(ctx, device, cq.Config{Capacity: config.Depth, Queues: 1}); err != nil {
		return nil, err
	}
	sends, member := &q.queue.sends, membership{flight: &q.flight, sends: q.cq, receives: q.cq}
	_, err = device.Create(ctx, hca.ObjectSpec{
		Kind:    "Ethernet send queue",
		Uses:    []*hca.Object{config.Domain.Object(), q.cq.Object(), config.Interface},
		Buffers: []int{hca.RecordSize, max(ceilPowerOfTwo(config.Depth+inflight.MaxBlocks)*inflight.BlockSize, leastRing)},
		Prepare: func(buffers []*hca.Buffer) ([]byte, error) {
			q.buffers = buffers
			sends.Init(buffers[1].Bytes(), config.Depth)
			sends.Doorbell.Bind(page, mmio.Word32(buffers[0].Bytes(), 4*prm.SndDbr))
			err := member.attach()
			return q.command(config, page.Number()), err
		},
		Start: func(ctx context.Context, o *hca.Object) error {
			q.flight.Number = o.Number()
			sends.Rewind(o.Number(), 0)
			if err := readySQ(ctx, device, o.Number()); err != nil {
				return err
			}
			return member.open(func() { q.queue.gate.open(q.queue.tag) })
		},
		Stop: func(context.Context) error {
			q.flight.Fail(hca.ErrClosed, false)
			sends.Doorbell.Mute()
			return nil
		},
		Destroy: prm.CmdOpDestroySQ,
		Stopped: func(cause error) {
			sends.Doorbell.Mute()
			member.stopped(cause)
		},
	})
	if err != nil {
		return nil, errors.Join(err, closeSoon(ctx, q.cq))
	}
	return q, nil
}

func (q *EthSend) setUp(config EthSendConfig, tag hca.Tag) {
	q.maxFrame, q.header = config.MaxFrame, headerBytes[config.Inline]
	q.multiPacket, q.offloads = config.MultiPacket && q.header == 0, offloadWord(config.Checksums)
	q.flight = inflight.Queue{Sends: &q.queue.sends, Domain: config.Domain, Shut: q.queue.gate.shut}
	q.queue.flight, q.queue.tag = &q.flight, tag
	q.queue.gate.shut()
}

// command follows mlx5e_create_sq in Linux's mlx5/core/en_main.c.
func (q *EthSend) command(config EthSendConfig, page uint32) []byte {
	in, sqc, wq := ethRing{
		domain: config.Domain, kind: prm.WQTypeCyclic, slots: q.queue.sends.Slots(), slotSize: inflight.BlockSize,
		record: q.buffers[0], ring: q.buffers[1],
	}.command(prm.CmdOpCreateSQ)
	prm.WQ.UARPage.Set(wq, uint64(page))
	prm.SQC.FlushInErrorEn.Set(sqc, 1)
	prm.SQC.UserIndex.Set(sqc, uint64(q.flight.Index))
	prm.SQC.CQN.Set(sqc, uint64(q.cq.Object().Number()))
	prm.SQC.TISLstSz.Set(sqc, 1)
	prm.SQC.TISNum0.Set(sqc, uint64(config.Interface.Number()))
	prm.SQC.TsFormat.Set(sqc, timestampFormat(prm.CmdHCACap.SQTsFormat.Get(config.Domain.Device().Capabilities().General())))
	if config.InlineFromVport {
		prm.SQC.MinWQEInlineMode.Set(sqc, uint64(config.Inline))
	}
	return in
}

// MultiPacket reports whether the queue packs many frames into one request.
func (q *EthSend) MultiPacket() bool { return q.multiPacket }

// Posted is how many frames the queue has accepted.
func (q *EthSend) Posted() uint64 { return q.posted }

// Poll returns how many frames the card has finished with: sent or, once Err is set, given up.
func (q *EthSend) Poll() uint64 {
	for q.finished != q.posted {
		switch done, ok, err := q.cq.Next(); {
		case ok:
			q.finished = done.ID
		case err == nil:
			return q.finished
		default:
			q.giveUp(err)
		}
	}
	return q.finished
}

func (q *EthSend) giveUp(err error) {
	if failure, ok := errors.AsType[*cq.Error](err); ok {
		q.finished = failure.ID
		return
	}
	q.flight.Fail(err, false)
	q.finished = q.posted
}

// Arm is as [cq.Queue.Arm].
func (q *EthSend) Arm() <-chan struct{} { return q.cq.Arm() }

// Err returns nil while the queue works, and otherwise the first thing that stopped it.
func (q *EthSend) Err() error { return q.flight.Cause() }

// Close stops the queue. It is safe twice, and from any goroutine.
func (q *EthSend) Close() error { return q.cq.Close() }
