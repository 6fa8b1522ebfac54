package rdma

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// closeWait is how long Close waits for the peer to confirm. The DREQ is repeated beyond that.
const closeWait = time.Second

// Conn is a connected queue pair. Posting to it has one owner, as package qp says;
// the methods here are safe from any goroutine, but for [Conn.Get] and [Conn.Put].
//
// When the connection ends, from either side, the queue pair stops and its owner's
// polling delivers what had arrived and flushes the rest. Memory stays until Close.
type Conn struct {
	config        Config
	local, remote Addr
	session       *session

	queue     *qp.RC
	ownDomain *hca.Domain
	offered   *hca.Region

	peerData   []byte
	mtu, reads int
	close      func() error
}

// newConn makes our end. On an error it leaves nothing behind.
func newConn(ctx context.Context, p *port.Port, config Config, local, remote Addr) (_ *Conn, err error) {
	c := &Conn{config: config, local: local, remote: remote}
	c.close = sync.OnceValue(c.shutDown)
	defer func() {
		if err != nil {
			_ = c.Close() // a failure to close fails the device, which reports it
		}
	}()
	if config.QP.Domain == nil {
		if c.ownDomain, err = p.Device().NewDomain(ctx); err != nil {
			return nil, err
		}
		config.QP.Domain = c.ownDomain
	}
	if c.queue, err = p.NewRC(ctx, config.QP); err != nil {
		return nil, err
	}
	if len(config.Offer) > 0 {
		if c.offered, err = c.Register(ctx, config.Offer, config.Access); err != nil {
			return nil, err
		}
	}
	if config.Prepare != nil {
		if err := config.Prepare(ctx, c); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// introduce fills in what a REQ and a REP have in common.
func (c *Conn) introduce(out *message, guid uint64, room int) {
	const forEver = 7
	own := c.queue.Endpoint()
	out.guid, out.qpn, out.psn = guid, own.QPN, own.PSN
	out.responderReads, out.initiatorReads = uint8(min(own.Reads, 255)), uint8(min(own.Reads, 255))
	out.notReadyRetries, out.flowControl = forEver, 1
	if c.config.QP.SRQ != nil {
		out.srq = 1
	}
	out.data = make([]byte, room)
	copy(out.data, c.config.Data)
	if c.offered != nil {
		Memory{c.offered.Remote(), int64(len(c.offered.Bytes()))}.put(out.data)
	}
}

// connect readies the queue pair on the terms of our message and the peer's.
func (c *Conn) connect(ctx context.Context, ours, theirs *message, path qp.Path) error {
	c.peerData, c.mtu, c.reads = theirs.data, path.MTU, int(min(ours.initiatorReads, theirs.responderReads))
	if class := c.config.QP.Class; class != nil {
		path.Class = *class
	}
	c.queue.SetFirstPSN(theirs.psn)
	return c.queue.ConnectPath(ctx, qp.Endpoint{Address: path.To, QPN: theirs.qpn, PSN: ours.psn, MTU: c.mtu, Reads: c.reads}, path)
}

// adopt ties the connection to an established session.
func (c *Conn) adopt(s *session) {
	c.session = s
	context.AfterFunc(s.life, func() { _ = c.queue.Abort(context.Cause(s.life)) }) // Close reports any error
	toSelf := slices.Contains(s.port.Sources(), c.remote.IP)
	if c.config.PeerTimeout > 0 && (!toSelf || !c.remote.IP.IsValid()) {
		s.watch(c.config.PeerTimeout)
	}
}

// QP returns the queue pair. Do not connect or reset it.
func (c *Conn) QP() *qp.RC { return c.queue }

// Alloc returns new registered memory in the connection's domain: see [hca.Domain.Alloc].
func (c *Conn) Alloc(ctx context.Context, size int, access hca.Access) (*hca.Region, error) {
	return c.queue.Domain().Alloc(ctx, size, access)
}

// Register registers the caller's memory in the connection's domain: see [hca.Domain.Register].
func (c *Conn) Register(ctx context.Context, memory []byte, access hca.Access) (*hca.Region, error) {
	return c.queue.Domain().Register(ctx, memory, access)
}

// LocalAddr returns our end.
func (c *Conn) LocalAddr() Addr { return c.local }

// RemoteAddr returns the peer's end.
func (c *Conn) RemoteAddr() Addr { return c.remote }

// PeerData returns the peer's private data. The protocol carries no length, so it is
// padded with zeros to [MaxDialData] or [MaxAcceptData] bytes.
func (c *Conn) PeerData() []byte { return c.peerData }

// MTU is the most payload in a packet, as both ends agreed.
func (c *Conn) MTU() int { return c.mtu }

// Reads is how many of our reads and atomics the peer answers at once. The card holds
// back any more. With 0, the peer allows none.
func (c *Conn) Reads() int { return c.reads }

// Context ends when the connection does. Its cause is [ErrDisconnected], [ErrPeerLost],
// [net.ErrClosed], a [*RejectedError] or the card's failure. It is not for use in [Config.Prepare].
func (c *Conn) Context() context.Context { return c.session.life }

// Close disconnects, and closes the queue pair and any domain of the connection's own,
// with its regions. Requests that have not ended are flushed. It waits up to a second
// for the peer to confirm. It is safe twice, and from any goroutine.
func (c *Conn) Close() error { return c.close() }

func (c *Conn) shutDown() (err error) {
	s := c.session
	if s != nil {
		s.locked(func() { s.leave(net.ErrClosed) })
	}
	if c.queue != nil {
		err = c.queue.Abort(net.ErrClosed)
	}
	if c.offered != nil {
		err = errors.Join(err, c.offered.Close())
	}
	if c.ownDomain != nil {
		err = errors.Join(err, c.ownDomain.Close())
	}
	if s != nil && !errors.Is(context.Cause(s.life), ErrPeerLost) {
		select {
		case <-s.forgotten:
		case <-s.manager.life.Done():
		case <-time.After(closeWait):
		}
	}
	return err
}
