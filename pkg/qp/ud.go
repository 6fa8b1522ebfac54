package qp

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

const (
	// DefaultQKey is the one that rdma-core's examples and perftest use.
	DefaultQKey = 0x11111111
	// HeaderSize is the bytes at the start of every datagram's receive buffer that are
	// kept for its routing header. They count in [cq.Completion.Bytes].
	HeaderSize = 40
)

// UD sends and receives datagrams: single packets, to and from any peer, that may
// be lost. One that arrives while no receive is posted is dropped.
type UD struct{ pair }

// NewUD makes a queue pair that is ready for use.
func NewUD(ctx context.Context, config Config) (*UD, error) {
	return newDatagram(ctx, prm.QPCStUD, config)
}

func newDatagram(ctx context.Context, service uint64, config Config) (*UD, error) {
	q := &UD{}
	if err := q.create(ctx, service, config, q.start); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *UD) start(ctx context.Context) error {
	if err := q.transition(ctx, prm.CmdOpInit2rtrQP, 0, func(_, _ []byte) {}); err != nil {
		return err
	}
	q.ready = true
	err := q.transition(ctx, prm.CmdOpRtr2rtsQP, 0, func(qpc, _ []byte) { prm.QPC.NextSendPSN.Set(qpc, uint64(randomPSN())) })
	if err != nil {
		return err
	}
	return q.queue.Open(q.openSends)
}

// Reset makes the queue pair work again after a failure. Otherwise it is as [RC.Reset].
func (q *UD) Reset(ctx context.Context) (abandoned []uint64, err error) {
	if abandoned, err = q.reset(ctx); err != nil {
		return abandoned, err
	}
	return abandoned, q.change(ctx, q.start)
}

// Endpoint returns what a peer needs in order to send here.
func (q *UD) Endpoint() Endpoint {
	e := q.endpoint()
	e.QKey = q.config.QKey
	return e
}

// Destination is the way to one peer's queue pair. Any UD of the same port can use it, from any goroutine.
type Destination struct {
	vector [3]inflight.Segment
	mtu    int
}

// MTU is the longest datagram that can be sent there.
func (d *Destination) MTU() int { return d.mtu }

// Destination finds the way to a peer.
func (q *UD) Destination(ctx context.Context, peer Endpoint) (*Destination, error) {
	path, err := q.route(ctx, peer)
	if err != nil {
		return nil, err
	}
	return q.DestinationPath(peer, path)
}

// DestinationPath is Destination for a caller that has found the path itself.
func (q *UD) DestinationPath(peer Endpoint, path Path) (*Destination, error) {
	if err := errors.Join(peer.check(), path.check()); err != nil {
		return nil, err
	}
	d := &Destination{mtu: min(path.MTU, peer.MTU)}
	vector := path.addressVector(q.caps.InfiniBand, peer.QPN, peer.QKey)
	for i := range 2 * len(d.vector) {
		d.vector[i/2][i%2] = binary.NativeEndian.Uint64(vector[8*i:])
	}
	return d, nil
}

// Send posts a datagram. It takes two slots.
func (q *UD) Send(id uint64, from hca.Span, to *Destination, flags Flags) error {
	return inlined(func() error {
		first, second, tag := from.Segment()
		if !q.gate.admits(tag) || to == nil || from.Len() > to.mtu || q.sends.Fills(2) {
			return q.postSpan(id, from, to, flags)
		}
		tail := q.sends.Block(q.sends.Next() + 1)
		putVector(q.begin(id, opSend, 5, flags, 0), to)
		tail[0], tail[1] = first, second
		return nil
	})
}

//go:noinline
func (q *UD) postSpan(id uint64, from hca.Span, to *Destination, flags Flags) error {
	return q.Post(&Request{ID: id, Op: cq.OpSend, Flags: flags, Spans: []hca.Span{from}, To: to})
}

// SendInline is Send for up to [MaxInline] bytes of any memory, which it copies into the request.
func (q *UD) SendInline(id uint64, data []byte, to *Destination, flags Flags) error {
	return q.Post(&Request{ID: id, Op: cq.OpSend, Flags: flags, Inline: data, To: to})
}

// Post posts a cq.OpSend or a cq.OpSendImmediate.
func (q *UD) Post(r *Request) error {
	if r.To == nil || r.To.mtu == 0 || r.Op != cq.OpSend && r.Op != cq.OpSendImmediate {
		return ErrBadRequest
	}
	general := request{
		id: r.ID, op: operation(r.Op), flags: r.Flags, header: r.To.vector[:], spans: r.Spans, inline: r.Inline, maxLength: r.To.mtu,
	}
	if r.Op == cq.OpSendImmediate {
		general.immediate = r.Immediate
	}
	return q.post(&general)
}

// Sender returns where a received datagram came from, given the start of its buffer.
// The answer is taken to share this queue pair's Q_Key and MTU.
func (q *UD) Sender(done cq.Completion, header []byte) Endpoint {
	source, own := done.Source(), q.Endpoint()
	sender := Endpoint{QPN: source.Queue, QKey: own.QKey, MTU: own.MTU}
	if q.caps.InfiniBand {
		sender.LID = source.LID
	}
	switch {
	case len(header) < HeaderSize || q.caps.InfiniBand && !source.Global:
	case !q.caps.InfiniBand && source.IPv4: // its header fills the last 20 bytes
		sender.IP = netip.AddrFrom4([4]byte(header[20+12:]))
	default:
		sender.IP = netip.AddrFrom16([16]byte(header[8:]))
	}
	return sender
}
