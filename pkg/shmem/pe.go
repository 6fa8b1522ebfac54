package shmem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mlx5/mlx5/internal/pmi"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

// PE is this program's part in a job. Its methods are safe from any goroutine,
// but for Finalize, which uses the default context.
type PE struct {
	rank, size int
	config     Config
	born       time.Time
	directory  directory
	launcher   *pmi.Client // nil without one

	port      *port.Port
	domain    *hca.Domain // of the job alone, so that its PEs reach nothing else on the card
	region    *hca.Region
	layout    layout
	heap      []byte
	allocator allocator
	context   *Context
	world     *Team
	listener  *listener
	owned     resources
	workers   sync.WaitGroup

	alive      context.Context // until the job ends
	stop       context.CancelCauseFunc
	ending     sync.Once
	cause      atomic.Pointer[error]
	finalizing atomic.Bool
	release    func() error
}

// layout is where things lie in a PE's region, after the heap. It is the same on every PE.
type layout struct {
	sink      int // for answers that no one reads
	mailboxes int // of the world team
	size      int
}

func newLayout(heapSize, pes int) layout {
	sink := aligned(heapSize)
	return layout{sink, sink + alignment, sink + alignment + roundsFor(pes)*mailboxSize}
}

// Init joins a job with the zero [Config].
func Init(ctx context.Context) (*PE, error) { return Config{}.Init(ctx) }

// Init joins a job, and returns once every PE has. ctx bounds only that.
// End with [PE.Finalize], and defer [PE.Close] for the other ways out.
func (c Config) Init(ctx context.Context) (*PE, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	if c.Goroutines != 0 {
		return nil, fmt.Errorf("%w: Goroutines is for Run, and Init makes one PE", ErrArgument)
	}
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel func()
		ctx, cancel = context.WithTimeoutCause(ctx, StartTimeout, fmt.Errorf("the job's PEs have not all started after %v", StartTimeout))
		defer cancel()
	}
	p := &PE{config: c, born: time.Now(), owned: resources{open: map[io.Closer]struct{}{}}}
	if err := p.findJob(ctx); err != nil {
		return nil, err
	}
	p.alive, p.stop = context.WithCancelCause(context.WithoutCancel(ctx))
	p.release = sync.OnceValue(p.tearDown)
	if err := p.start(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("starting PE %d of %d: %w", p.rank, p.size, err), p.Close())
	}
	return p, nil
}

// findJob settles the store and the PE's place.
func (p *PE) findJob(ctx context.Context) (err error) {
	c := &p.config
	if c.Store == nil && c.Size != 0 {
		return fmt.Errorf("%w: Size needs a Store; for PEs in this process, set Goroutines", ErrArgument)
	}
	if c.Store == nil {
		switch p.launcher, err = pmi.Inherit(ctx); {
		case errors.Is(err, pmi.ErrNoLauncher):
			c.Store, c.Rank, c.Size = newMemoryStore(1), 0, 1
		case err != nil:
			return err
		default:
			c.Store, c.Rank, c.Size, c.LocalRank = p.launcher, p.launcher.Rank, p.launcher.Size, p.launcher.LocalRank
		}
	}
	p.rank, p.size, p.directory.store = c.Rank, c.Size, c.Store
	return cmp.Or(hca.CheckLimit("the number of PEs", c.Size, 1, MaxPEs), checkRank(c.Rank, c.Size), hca.CheckLimit("LocalRank", c.LocalRank, 0, MaxPEs))
}

func (p *PE) start(ctx context.Context) error {
	// A PE that cannot start still goes to the meeting, so that the others learn of it.
	address, failure := absent, p.open(ctx)
	if failure == nil {
		address = formatAddress(p.listener.Addr())
	}
	mismatch, err := p.directory.meet(ctx, p.rank, address, p.config.HeapSize)
	if err := cmp.Or(failure, err); err != nil {
		p.ending.Do(func() {}) // it has no way to tell anyone
		return err
	}
	if mismatch != nil {
		return p.fail(mismatch)
	}
	p.workers.Go(p.listener.serve)
	defer context.AfterFunc(ctx, func() { _ = p.fail(context.Cause(ctx)) })()
	if err := p.startWatch(); err != nil {
		return err
	}
	return p.world.sync(tagOf(syncing))
}

func (p *PE) open(ctx context.Context) (err error) {
	if p.port = p.config.Port; p.port == nil {
		if p.port, err = openPort(ctx, p.config.Device, p.config.LocalRank); err != nil {
			return err
		}
	}
	if !p.port.Device().Capabilities().Atomics {
		return &hca.UnsupportedError{Feature: "an atomic on this card"}
	}
	if p.domain, err = p.port.Device().NewDomain(ctx); err != nil {
		return err
	}
	p.layout = newLayout(p.config.HeapSize, p.size)
	if p.region, err = p.domain.Alloc(ctx, p.layout.size, hca.RemoteRead|hca.RemoteWrite|hca.RemoteAtomic); err != nil {
		return fmt.Errorf("making a symmetric heap of %d bytes: %w", p.config.HeapSize, err)
	}
	p.heap, p.allocator = p.region.Bytes()[:p.layout.sink:p.layout.sink], newAllocator(p.layout.sink)
	p.context = p.newContext(p.config.Observer)
	p.world = p.newTeam(members{0, 1, p.size}, p.region.Bytes()[p.layout.mailboxes:])
	p.listener, err = p.listen(ctx)
	return err
}

// Rank is the PE's number in the job, from 0.
func (p *PE) Rank() int { return p.rank }

// Size is how many PEs the job has.
func (p *PE) Size() int { return p.size }

// Context returns the default context.
func (p *PE) Context() *Context { return p.context }

// World returns the team of all PEs.
func (p *PE) World() *Team { return p.world }

// Port returns the card that the PE uses, for its metrics or for other work.
func (p *PE) Port() *port.Port { return p.port }

// Err returns nil while the job runs, and then why it has ended.
func (p *PE) Err() error {
	if cause := p.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

// Done is closed when the job ends, so that a PE which only computes can notice.
func (p *PE) Done() <-chan struct{} { return p.alive.Done() }

// Finalize waits for every PE to call it, and closes this one. Close private contexts first.
func (p *PE) Finalize() error {
	return p.context.observed(p.context.now(), "Finalize", noTarget, 0, cmp.Or(p.finalize(), p.Close()))
}

func (p *PE) finalize() error {
	if err := p.world.barrier(tagOf(finalizing)); err != nil {
		return err
	}
	// No exchange between cards can tell both that the other needs no more answers, so the store has the last word.
	p.finalizing.Store(true)
	ctx, cancel := context.WithTimeout(p.alive, StartTimeout)
	defer cancel()
	if err := p.config.Store.Barrier(ctx); err != nil {
		return p.fail(err)
	}
	p.ending.Do(func() {})
	if p.launcher != nil {
		return p.launcher.Finalize(ctx)
	}
	return nil
}

// Close releases the heap, which then reads as zeros, the connections and the card. Unless
// Finalize has been called, that ends the job for the other PEs. It is safe twice, and from any goroutine.
func (p *PE) Close() error {
	_ = p.fail(ErrClosed)
	return p.release()
}

func (p *PE) tearDown() error {
	if first := p.Err(); first == nil {
		p.publish(ErrClosed)
	} else if !errors.Is(first, ErrClosed) {
		p.publish(fmt.Errorf("%w, and had ended before: %w", ErrClosed, first))
	}
	var err error
	if p.listener != nil {
		err = p.listener.Close()
	}
	err = errors.Join(err, p.owned.closeAll())
	p.workers.Wait()
	if p.domain != nil {
		err = errors.Join(err, p.domain.Close())
	}
	if p.port != nil && p.config.Port == nil {
		err = errors.Join(err, p.port.Close())
	}
	return err
}

func (p *PE) publish(cause error) {
	p.cause.Store(&cause)
	p.stop(cause)
}
