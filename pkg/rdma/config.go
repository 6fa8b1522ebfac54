package rdma

import (
	"cmp"
	"context"
	"errors"
	"math"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Defaults of a [Config].
const (
	DefaultTimeout     = 10 * time.Second
	DefaultPeerTimeout = 20 * time.Second
	DefaultBacklog     = 1024
)

// MaxBacklog is the largest backlog.
const MaxBacklog = 1 << 16

// Config describes our end of a connection. The zero value is a good one.
type Config struct {
	// QP describes the queue pair. Unless it names a Domain to share, the connection has
	// one of its own, so the peer can reach only what is registered through the [Conn].
	QP qp.Config

	// Data is private data for the peer: up to [MaxDialData] bytes when dialling and
	// [MaxAcceptData] when accepting, less [OfferSize] if there is an Offer.
	Data []byte

	// Offer is memory that the peer may use as Access says. It is registered for the
	// life of the connection, and the peer finds it in [Conn.PeerMemory].
	Offer  []byte
	Access hca.Access

	// Prepare, if set, runs once the queue pair exists and before the peer hears of it. It
	// can register memory and post receives. A peer that sends sooner waits and repeats.
	Prepare func(ctx context.Context, c *Conn) error

	// Timeout is how long connecting waits for a silent peer. One that answers that
	// its application has yet to accept is given up to a minute more.
	Timeout time.Duration
	// PeerTimeout is the longest that a peer can be gone before the connection ends with
	// [ErrPeerLost]. The peer is asked after half of it. A negative one turns that off.
	PeerTimeout time.Duration

	// Backlog is how many requests may wait at a listener. More are refused with [NoResources].
	Backlog int
}

// withDefaults fills in what is left out, and checks the rest against the room for private data.
func (c Config) withDefaults(room int) (Config, error) {
	c.Timeout, c.PeerTimeout = cmp.Or(c.Timeout, DefaultTimeout), cmp.Or(c.PeerTimeout, DefaultPeerTimeout)
	c.Backlog = cmp.Or(c.Backlog, DefaultBacklog)
	if len(c.Offer) > 0 {
		room -= OfferSize
	}
	err := errors.Join(
		hca.CheckLimit("the length of private data", len(c.Data), 0, room),
		hca.CheckLimit("Timeout, in nanoseconds,", c.Timeout, 1, math.MaxInt64),
		hca.CheckLimit("Backlog", c.Backlog, 1, MaxBacklog))
	if (len(c.Offer) > 0) != (c.Access != hca.Local) {
		err = errors.Join(err, errors.New("an Offer and its Access must be set together"))
	}
	return c, err
}
