package shmem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
)

// Run is [Config.Run] with the zero Config.
func Run(ctx context.Context, program func(*PE) error) error { return Config{}.Run(ctx, program) }

// Run joins a job, runs program and finalizes. If program fails or ctx ends, the job ends for all.
//
// With Goroutines set, the job is that many calls of program in this process, and Run
// returns the error of the PE that failed first.
func (c Config) Run(ctx context.Context, program func(*PE) error) (err error) {
	if c.Goroutines != 0 {
		return c.runHere(ctx, program)
	}
	p, err := c.Init(ctx)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, p.Close()) }()
	defer context.AfterFunc(ctx, func() { _ = p.fail(context.Cause(ctx)) })()
	if err := program(p); err != nil {
		return fmt.Errorf("PE %d: %w", p.rank, err)
	}
	return p.Finalize()
}

func (c Config) runHere(ctx context.Context, program func(*PE) error) (err error) {
	if c, err = c.withDefaults(); err != nil {
		return err
	}
	if c.Store != nil {
		return fmt.Errorf("%w: a job has either Goroutines or a Store", ErrArgument)
	}
	if c.Port == nil {
		if c.Port, err = openPort(ctx, c.Device, 0); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, c.Port.Close()) }()
	}
	c.Store, c.Size, c.Goroutines = newMemoryStore(c.Goroutines), c.Goroutines, 0
	var running sync.WaitGroup
	failures := make([]error, c.Size)
	for rank := range c.Size {
		own := c
		own.Rank = rank
		running.Go(func() { failures[rank] = own.Run(ctx, program) })
	}
	running.Wait()
	for _, failure := range failures {
		if gone, secondHand := errors.AsType[*PEError](failure); secondHand && failures[gone.PE] != nil {
			return failures[gone.PE]
		}
	}
	return cmp.Or(failures...)
}

// memoryStore is the Store of a job in one process.
type memoryStore struct {
	entries sync.Map

	mu            sync.Mutex
	size, waiting int
	released      chan struct{}
}

func newMemoryStore(size int) *memoryStore {
	return &memoryStore{size: size, released: make(chan struct{})}
}

func (s *memoryStore) Put(_ context.Context, key, value string) error {
	s.entries.Store(key, value)
	return nil
}

func (s *memoryStore) Get(_ context.Context, key string) (string, error) {
	if value, ok := s.entries.Load(key); ok {
		return value.(string), nil
	}
	return "", fmt.Errorf("no PE has put %s", key)
}

func (s *memoryStore) Barrier(ctx context.Context) error {
	s.mu.Lock()
	released := s.released
	if s.waiting++; s.waiting == s.size {
		close(released)
		s.waiting, s.released = 0, make(chan struct{})
	}
	s.mu.Unlock()
	select {
	case <-released:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
