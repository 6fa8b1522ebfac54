package shmem

import (
	"errors"
	"io"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/mlx5/mlx5/pkg/cq"
)

// resources is what a PE must close although other goroutines have made it, and use it.
type resources struct {
	mu   sync.Mutex
	open map[io.Closer]struct{} // nil once all are closed
}

// add takes charge of something, and closes it if it comes too late.
func (r *resources) add(c io.Closer) error {
	r.mu.Lock()
	late := r.open == nil
	if !late {
		r.open[c] = struct{}{}
	}
	r.mu.Unlock()
	if late {
		return errors.Join(ErrClosed, c.Close())
	}
	return nil
}

func (r *resources) close(c io.Closer) error {
	r.mu.Lock()
	delete(r.open, c)
	r.mu.Unlock()
	return c.Close()
}

func (r *resources) closeAll() error {
	r.mu.Lock()
	open := r.open
	r.open = nil
	r.mu.Unlock()
	return r.closeEach(slices.Collect(maps.Keys(open)))
}

// closeEach closes them all at once, since a connection may wait for its peer.
func (r *resources) closeEach(all []io.Closer) error {
	var closing errgroup.Group
	for _, c := range all {
		closing.Go(func() error { return r.close(c) })
	}
	return closing.Wait()
}

const (
	leastDepth = 16 // of a send queue
	recvDepth  = 1  // nothing is ever received

	firstPlaces = 8
	largestCQ   = 1 << 18
)

// queuePool is the completion queues for some connections. Each has room for twice
// as many as the last, so memory follows the connections in use, and there are few to poll.
type queuePool struct {
	pe    *PE
	depth int
	all   []*pooledQueue
}

type pooledQueue struct {
	*cq.Queue
	places int // left
}

// take returns a completion queue with room for one more connection.
func (p *queuePool) take() (*pooledQueue, error) {
	for _, queue := range p.all {
		if queue.places > 0 {
			queue.places--
			return queue, nil
		}
	}
	each := p.depth + recvDepth
	places := min(firstPlaces<<min(len(p.all), 10), largestCQ/each)
	queue, err := p.pe.port.NewCQ(p.pe.alive, cq.Config{Capacity: places * each, Queues: places})
	if err == nil {
		err = p.pe.owned.add(queue)
	}
	if err != nil {
		return nil, err
	}
	p.all = append(p.all, &pooledQueue{queue, places - 1})
	return p.all[len(p.all)-1], nil
}

func (p *queuePool) close() (err error) {
	for _, queue := range p.all {
		err = errors.Join(err, p.pe.owned.close(queue.Queue))
	}
	return err
}
