package laps

import (
	"context"
	"errors"
	"net/netip"

	"golang.org/x/sync/errgroup"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Lane is our driver, set up for one workload.
type Lane struct {
	*Workload
	*Player
	Local, Remote hca.Remote // the address and key of our buffers, and of the peer's

	region      *hca.Region
	cq          *cq.Queue
	rc          *qp.RC
	rcs         []*qp.RC
	ud          *qp.UD
	destination *qp.Destination
	template    *qp.Template
	receiver    receiver
	spans       [Buffers]hca.Span
	lists       [Buffers][3]hca.Span
	buffers     [32]qp.Buffer
}

// Where datagrams go.
var (
	Peer = qp.Endpoint{
		Address: qp.Address{IP: netip.MustParseAddr("fe80::2"), MAC: hca.MAC{2, 0, 0, 0, 0, 2}}, QPN: 0x1a2b, QKey: qp.DefaultQKey, MTU: 1024,
	}
	PeerPath = qp.Path{To: Peer.Address, MTU: 1024, HopLimit: 64, FlowLabel: 0x12345}
)

// NewLane makes a workload's queues.
func (s *Stand) NewLane(ctx context.Context, w *Workload) (l *Lane, err error) {
	l = &Lane{Workload: w, Remote: hca.Remote{Address: 0x7f0000000000, Key: 0xc0ffee}}
	if l.region, err = s.Alloc(ctx, Buffers*Page, hca.Local); err != nil {
		return nil, err
	}
	l.Local, l.rcs = l.region.Remote(), make([]*qp.RC, max(1, w.Queues)+w.Idle)
	for i := range l.spans {
		l.spans[i] = l.region.Span(i*Page, w.Length)
		for k := range l.lists[i] {
			l.lists[i][k] = l.region.Span(i*Page+k*w.Length, w.Length)
		}
	}
	config := qp.Config{SendDepth: w.Depth}
	capacity := max(w.Depth, qp.DefaultSendDepth) + qp.DefaultRecvDepth
	if len(l.rcs) > 1 {
		config.RecvDepth = 1
		if w.Idle == 0 {
			config.SendDepth = 48
		}
		capacity = max(capacity, len(l.rcs)*49)
	}
	if l.cq, err = s.NewCQ(ctx, cq.Config{Capacity: capacity}); err != nil {
		return nil, err
	}
	config.CQ, l.Player = l.cq, s.Player(l.cq.Object().Number())

	switch w.Verb {
	case Datagram:
		if l.ud, err = s.NewUD(ctx, config); err != nil {
			return nil, err
		}
		l.Player.Queues = []*Queue{s.Queue(l.ud.Number())}
		l.destination, err = l.ud.DestinationPath(Peer, PeerPath)
		return l, err
	case SharedReceive:
		if config.SRQ, err = s.NewSRQ(ctx, qp.SRQConfig{CQ: l.cq, Depth: 255}); err != nil {
			return nil, err
		}
	}
	if err := l.connect(ctx, s, config); err != nil {
		return nil, err
	}
	switch op := cq.Op(opcodes[w.Verb]); {
	case w.Verb == SharedReceive:
		l.receiver = config.SRQ
	case w.Verb == Receive:
		l.receiver = l.rc
	case w.Batch > 1 && w.Inline:
		l.template, err = l.rc.NewInlineTemplate(op, Payload[:], w.Length, l.Remote)
	case w.Batch > 1:
		l.template, err = l.rc.NewTemplate(op, l.region, w.Length, l.Remote)
	}
	return l, err
}

func (l *Lane) connect(ctx context.Context, s *Stand, config qp.Config) error {
	var group errgroup.Group
	group.SetLimit(32)
	for i := range l.rcs {
		group.Go(func() (err error) {
			own := config
			if i > 0 && l.Idle > 0 {
				own.SendDepth = 16
			}
			if l.rcs[i], err = s.NewRC(ctx, own); err != nil {
				return err
			}
			return l.rcs[i].ConnectPath(ctx, Peer, PeerPath)
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	for _, q := range l.rcs[:max(1, l.Workload.Queues)] {
		l.Player.Queues = append(l.Player.Queues, s.Queue(q.Number()))
	}
	l.rc = l.rcs[0]
	return nil
}

// Lap runs the operations from first to end, whose completions must have been played.
func (l *Lane) Lap(first, end uint64) uint64 { return l.lap(l, first, end) }

// Close closes the workload's queues.
func (l *Lane) Close() error { return errors.Join(l.cq.Close(), l.region.Close()) }
