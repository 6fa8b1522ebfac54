package shmem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// Each PE watches the next one. Whoever finds a PE gone tells those 1, 2, 4... places
// on, who do the same, and only then tells its own program, which may exit at once.

// startWatch connects to the next PE, and has its card answer a read at intervals.
func (p *PE) startWatch() error {
	if p.size == 1 {
		return nil
	}
	c := p.newContext(nil)
	c.queues.depth = leastDepth
	l, err := c.linkTo((p.rank + 1) % p.size)
	if err != nil {
		return err
	}
	p.workers.Go(func() { _ = p.watch(c, l) }) // the error is the job's
	return nil
}

// watch keeps time itself, since a card may take four times as long to give up as it is asked
// to. It counts ticks and not seconds, so that a pause of this process is not held against the other.
func (p *PE) watch(c *Context, l *link) error {
	const ticks = 16
	for silent := 0; p.sleep(p.config.Timeout / ticks); {
		err := c.poll(l.cq)
		if silent++; err == nil && l.done == l.posted {
			silent, err = 0, c.probe(l)
		}
		if err != nil {
			return err
		}
		if silent == ticks {
			return p.suspect(l.rank, fmt.Errorf("its card has been silent for %v", p.config.Timeout))
		}
	}
	return nil
}

// newsTime is how long news is given to spread.
func (p *PE) newsTime() time.Duration { return max(time.Second, p.config.Timeout/8) }

// sleep reports whether the job is still running after some time.
func (p *PE) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-p.alive.Done():
		return false
	}
}

// suspect ends the job over a failure to reach a PE, and returns why it has ended.
func (p *PE) suspect(rank int, cause error) error {
	if own := p.port.Device().Err(); own != nil || rank == p.rank {
		return p.fail(cmp.Or(own, cause))
	}
	if errors.Is(cause, ErrLeft) {
		return p.end(obituary{rank, left}, &PEError{rank, cause})
	}
	// That PE may have gone because of another, whose name is on its way here. Or it has just got out of Finalize.
	if p.sleep(p.newsTime()) && p.finalizing.Load() {
		p.sleep(p.config.Timeout)
	}
	return p.end(obituary{rank, lost}, &PEError{rank, fmt.Errorf("%w: %w", ErrLost, cause)})
}

// fail ends the job over a fault of this PE, and returns why it has ended.
func (p *PE) fail(cause error) error { return p.end(obituary{p.rank, left}, cause) }

// hear ends the job on another PE's word.
func (p *PE) hear(news obituary) {
	cause := ErrLost
	if news.kind == left {
		cause = ErrLeft
	}
	p.workers.Go(func() { _ = p.end(news, &PEError{news.rank, cause}) })
}

// obituary says which PE has gone, and how.
type obituary struct {
	rank int
	kind greetingKind
}

func (p *PE) end(news obituary, cause error) error {
	p.ending.Do(func() {
		ctx, cancel := context.WithTimeout(p.alive, p.newsTime())
		defer cancel()
		var telling sync.WaitGroup
		for places := 1; places < p.size; places *= 2 {
			if rank := (p.rank + places) % p.size; rank != news.rank {
				telling.Go(func() { p.tell(ctx, rank, news) })
			}
		}
		telling.Wait()
		p.publish(cause)
	})
	return cmp.Or(p.Err(), cause)
}
