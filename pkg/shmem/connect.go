package shmem

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/rdma"
)

// connection describes our end of one. A nil queue gives it one of its own.
func (p *PE) connection(queue *pooledQueue, depth int, message any) rdma.Config {
	config := rdma.Config{
		QP:          qp.Config{Domain: p.domain, SendDepth: depth, RecvDepth: recvDepth, AckTimeout: p.config.Timeout / 32},
		Data:        p.directory.secret.seal(message),
		Timeout:     2 * p.config.Timeout,
		PeerTimeout: -1, // watching one PE each is enough
	}
	if queue != nil {
		config.QP.CQ = queue.Queue
	}
	return config
}

func (p *PE) dial(ctx context.Context, g greeting, queue *pooledQueue, depth int) (*rdma.Conn, error) {
	to, err := p.directory.lookUp(ctx, int(g.To))
	if err != nil {
		return nil, err
	}
	return p.connection(queue, depth, g).DialAddr(ctx, p.port, to)
}

// connect gives a link its connection. Failing that, it ends the job.
func (p *PE) connect(l *link, pool *queuePool) error {
	queue, err := pool.take()
	if err != nil {
		return p.fail(err)
	}
	g := newGreeting(hello, l.rank, 0)
	conn, err := p.dial(p.alive, g, queue, pool.depth)
	if err == nil {
		err = p.owned.add(conn)
	}
	if err != nil {
		return p.suspect(l.rank, err)
	}
	var answer welcome
	if p.directory.secret.open(conn.PeerData(), &answer) != nil || answer.Nonce != g.Nonce {
		return p.suspect(l.rank, errors.Join(errStranger, p.owned.close(conn)))
	}
	l.connection, l.qp, l.cq = conn, conn.QP(), queue.Queue
	l.heap, l.masked = answer.Heap, answer.Masked && p.port.Device().Capabilities().MaskedAtomics
	return nil
}

// tell takes news to a PE in a request that it will refuse. If that fails, another PE gets through.
func (p *PE) tell(ctx context.Context, rank int, news obituary) {
	if conn, err := p.dial(ctx, newGreeting(news.kind, rank, news.rank), nil, leastDepth); err == nil {
		_ = conn.Close() // a failure to close fails the device, which reports it
	}
}

// listener answers the other PEs on a goroutine of its own, so the program need not call us.
type listener struct {
	*rdma.Listener
	pe   *PE
	seen map[nonce]bool // so that a recorded greeting is no use to another

	mu     sync.Mutex // makes its holder the queues' owner
	queues queuePool
}

func (p *PE) listen(ctx context.Context) (*listener, error) {
	if device := p.port.Device(); device.InfiniBand() != nil { // its address comes from the subnet manager
		if err := device.WaitLink(ctx); err != nil {
			return nil, err
		}
	}
	inner, err := rdma.Config{Backlog: rdma.MaxBacklog}.Listen(ctx, p.port, ":0")
	if err != nil {
		return nil, err
	}
	return &listener{Listener: inner, pe: p, seen: map[nonce]bool{}, queues: queuePool{pe: p, depth: leastDepth}}, nil
}

func (l *listener) serve() {
	p := l.pe
	for {
		request, err := l.Next(context.WithoutCancel(p.alive)) // until Close
		if err != nil {
			_ = p.fail(err)
			return
		}
		// A refusal that fails leaves the dialler to time out.
		var g greeting
		if p.directory.secret.open(request.Data(), &g) != nil || int(g.To) != p.rank || l.seen[g.Nonce] {
			_ = request.Reject([]byte("this port belongs to a job of which you are no part"))
			continue
		}
		if l.seen[g.Nonce] = true; g.Kind == hello {
			p.workers.Go(func() { l.host(request, g) })
		} else {
			p.hear(obituary{int(g.About), g.Kind})
			_ = request.Reject(nil)
		}
	}
}

// host keeps the passive end of a connection for as long as that lasts. The card does all its work.
func (l *listener) host(request *rdma.Request, g greeting) {
	p := l.pe
	l.mu.Lock()
	queue, err := l.queues.take()
	l.mu.Unlock()
	if err != nil {
		_ = p.fail(fmt.Errorf("accepting a connection: %w", err))
		_ = request.Reject(nil)
		return
	}
	answer := welcome{g.Nonce, p.region.Remote(), p.port.Device().Capabilities().MaskedAtomics}
	// If this fails, the dialler finds out and ends the job.
	if conn, err := request.Accept(p.alive, p.connection(queue, leastDepth, answer)); err == nil && p.owned.add(conn) == nil {
		<-conn.Context().Done()
		_ = p.owned.close(conn) // a failure to close fails the device, which reports it
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	_, _, _ = queue.Next() // it is empty, and looking frees the connection's room
	queue.places++
}
