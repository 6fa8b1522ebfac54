package shmem

import (
	"errors"
	"io"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Context is a stream of puts, gets and atomics that is ordered and completed apart from
// all others. It has its own connections, each made on first use. One goroutine at a time may use it.
type Context struct {
	// What the short cuts need comes first.
	links        []*link // by PE; nil until connected
	base, size   uintptr // of the heap
	sink8, sink4 hca.Span
	region       *hca.Region

	pe       *PE
	observer func(Call)
	queues   queuePool
	dirty    []*link // with requests since the last Quiet
	unfenced []*link // with requests since the last Fence or Quiet
	staging
	closed bool
}

// NewContext returns a context for another goroutine. It is safe from any goroutine.
func (p *PE) NewContext() (*Context, error) {
	if err := p.Err(); err != nil {
		return nil, err
	}
	return p.newContext(p.config.Observer), nil
}

func (p *PE) newContext(observer func(Call)) *Context {
	return &Context{
		links: make([]*link, p.size), base: startOf(p.heap), size: uintptr(len(p.heap)),
		sink8: p.region.Span(p.layout.sink, 8), sink4: p.region.Span(p.layout.sink, 4),
		region: p.region, pe: p, observer: observer, queues: queuePool{pe: p, depth: p.config.QueueDepth},
	}
}

// Close waits as Quiet does, and gives up the context's connections. The default context ends only with its PE.
func (c *Context) Close() error {
	if c.closed || errors.Is(c.pe.Err(), ErrClosed) {
		return nil
	}
	if c == c.pe.context {
		return c.Quiet()
	}
	var connections []io.Closer
	for _, l := range c.links {
		if l == nil {
			continue
		}
		if connections = append(connections, l.connection); !l.dirty { // it may still carry a collective's notice
			c.dirty = append(c.dirty, l)
		}
	}
	err := c.Quiet()
	c.closed = true
	clear(c.links)
	return errors.Join(err, c.pe.owned.closeEach(connections), c.queues.close(), c.closeBuffer())
}

func (c *Context) err() error {
	if c.closed {
		return ErrClosed
	}
	return c.pe.Err()
}

// Fence has the puts and atomics made so far reach each PE before any later ones to that PE. It does not wait.
func (c *Context) Fence() error {
	start := c.now()
	c.fence()
	return c.observed(start, "Fence", noTarget, 0, c.err())
}

func (c *Context) fence() {
	for _, l := range c.unfenced {
		l.fenceNext, l.unfenced = true, false
		l.revoke()
	}
	c.unfenced = c.unfenced[:0]
}

// Quiet waits until all of the context's puts and atomics are in their targets' memory,
// and its non-blocking gets and fetches have delivered.
func (c *Context) Quiet() error { return c.observed(c.now(), "Quiet", noTarget, 0, c.quiet()) }

func (c *Context) quiet() error {
	if err := c.err(); err != nil {
		return err
	}
	// An acknowledgement shows only that a write has reached the other card. The
	// answer to a read shows that earlier writes have left it for memory too.
	for _, l := range c.dirty {
		if err := c.probe(l); err != nil {
			return err
		}
	}
	for _, l := range c.dirty {
		if err := c.await(l); err != nil {
			return err
		}
		l.dirty, l.unfenced, l.fenceNext = false, false, false
		l.revoke()
	}
	c.dirty, c.unfenced = c.dirty[:0], c.unfenced[:0]
	return c.deliver()
}

// probe posts a read whose answer no one needs.
func (c *Context) probe(l *link) error {
	return c.post(l, &request{verb: read, local: c.sink8, remote: l.heap.Add(c.pe.layout.sink), awaited: true})
}

// await waits for the link's newest signalled request.
func (c *Context) await(l *link) error {
	for w := (waiter{c: c}); ; {
		if err := c.poll(l.cq); err != nil || l.done == l.posted {
			return err
		}
		if err := w.pause(); err != nil {
			return err
		}
	}
}

// poll takes all the completions in one of the context's queues.
func (c *Context) poll(queue *cq.Queue) error {
	for {
		done, ok, err := queue.Next()
		switch {
		case err != nil:
			return c.failed(err)
		case !ok:
			return nil
		case done.ID != 0:
			c.links[done.ID%MaxPEs].done = done.ID
		}
	}
}

// failed ends the job over a request that did not succeed.
func (c *Context) failed(err error) error {
	if failure, ok := errors.AsType[*cq.Error](err); ok {
		for _, l := range c.links {
			if l != nil && l.qp.Number() == failure.Queue {
				return c.pe.suspect(l.rank, err)
			}
		}
	}
	return c.pe.suspect(c.pe.rank, err)
}
