package rdma

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Sizes of a stream's rings.
const (
	MinBuffer     = 4 << 10
	DefaultBuffer = 256 << 10
	MaxBuffer     = 2 << 20
)

const (
	streamMark = "stream/1"
	// streamAckTimeout is about TCP's least. With seven retries, a stream outlasts 2 s without a network.
	streamAckTimeout = timeUnit << 16
)

// StreamConfig describes our end of a [Stream]. The zero value is a good one.
type StreamConfig struct {
	// Buffer is the size of each of the two rings: a power of two from [MinBuffer] to
	// [MaxBuffer]. The smaller of the two ends' is how far a writer can get ahead of its reader.
	Buffer int

	// As in [qp.Config]. The default AckTimeout is 268 ms.
	Class      *qp.TrafficClass
	AckTimeout time.Duration

	// As in [Config].
	Timeout, PeerTimeout time.Duration
	Backlog              int
}

// DialStream connects to "host:port" with the zero [StreamConfig].
func DialStream(ctx context.Context, p *port.Port, address string) (net.Conn, error) {
	return StreamConfig{}.Dial(ctx, p, address)
}

// ListenStream listens at ":port" or "address:port" with the zero [StreamConfig].
func ListenStream(ctx context.Context, p *port.Port, address string) (net.Listener, error) {
	return StreamConfig{}.Listen(ctx, p, address)
}

// Dial is [Config.Dial] for a [*Stream].
func (c StreamConfig) Dial(ctx context.Context, p *port.Port, address string) (net.Conn, error) {
	if err := c.check(); err != nil {
		return nil, failed("dial", nil, nil, err)
	}
	return c.open("dial", func(config Config) (*Conn, error) { return config.Dial(ctx, p, address) })
}

// Listen is [Config.Listen] for a listener that accepts each connection as a [*Stream].
func (c StreamConfig) Listen(ctx context.Context, p *port.Port, address string) (net.Listener, error) {
	if err := c.check(); err != nil {
		return nil, failed("listen", nil, nil, err)
	}
	l, err := Config{Timeout: c.Timeout, Backlog: c.Backlog}.Listen(ctx, p, address)
	if err != nil {
		return nil, err
	}
	return streamListener{newAcceptor(l, func(ctx context.Context, r *Request) (net.Conn, error) {
		if _, err := peerRing(r.Data()); err != nil {
			return nil, cmp.Or(r.Reject([]byte("this listener takes only "+streamMark)), err)
		}
		return c.open("accept", func(config Config) (*Conn, error) { return r.Accept(ctx, config) })
	})}, nil
}

func validBuffer(size int64) bool {
	return size >= MinBuffer && size <= MaxBuffer && size&(size-1) == 0
}

func (c *StreamConfig) check() error {
	if c.Buffer = cmp.Or(c.Buffer, DefaultBuffer); !validBuffer(int64(c.Buffer)) {
		return fmt.Errorf("a Buffer of %d is not a power of two from %d to %d", c.Buffer, MinBuffer, MaxBuffer)
	}
	return nil
}

func peerRing(data []byte) (Memory, error) {
	ring, ok := offerIn(data)
	if !ok || !bytes.HasPrefix(data, []byte(streamMark+"\x00")) || !validBuffer(ring.Size) {
		return Memory{}, fmt.Errorf("%w: its private data does not open a stream", ErrProtocol)
	}
	return ring, nil
}

// open makes a stream of the connection that connect makes. The rings are Go's memory,
// so they last for as long as the stream can be read, and are then used again.
func (c *StreamConfig) open(op string, connect func(Config) (*Conn, error)) (net.Conn, error) {
	s := &Stream{kick: make(chan struct{}, 1)}
	s.incoming, s.credits = make([]byte, c.Buffer), messageCredits
	conn, err := connect(Config{
		QP:   qp.Config{SendDepth: sendDepth, RecvDepth: messageCredits + finishReserve, Class: c.Class, AckTimeout: cmp.Or(c.AckTimeout, streamAckTimeout)},
		Data: []byte(streamMark), Offer: s.incoming, Access: hca.RemoteWrite,
		Timeout: c.Timeout, PeerTimeout: c.PeerTimeout,
		Prepare: func(ctx context.Context, conn *Conn) (err error) {
			s.outgoing, err = conn.Register(ctx, make([]byte, c.Buffer), hca.Local)
			for i := 0; i < messageCredits+finishReserve && err == nil; i++ {
				err = conn.queue.RecvList(0, nil)
			}
			conn.queue.RingRecv()
			return err
		},
	})
	if err != nil {
		return nil, err
	}
	ring, err := peerRing(conn.peerData)
	if err != nil {
		_ = conn.Close() // a failure to close fails the device, which reports it
		return nil, failed(op, conn.local, conn.remote, err)
	}
	s.conn, s.queue, s.completions = conn, conn.queue, conn.queue.CQ()
	s.peer, s.window = ring.Remote, uint32(min(c.Buffer, int(ring.Size)))
	s.woken.L, s.flusher, s.close = &s.mu, s.flush, sync.OnceValue(s.shutDown)
	return s, nil
}

type streamListener struct{ *acceptor[net.Conn] }

func (l streamListener) Accept() (net.Conn, error) { return l.accept(context.Background()) }
func (l streamListener) Close() error              { return l.listener.Close() }
func (l streamListener) Addr() net.Addr            { return l.listener.addr }
