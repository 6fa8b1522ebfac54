package cq

import (
	"fmt"
	"runtime"
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
)

// Next takes one completion if there is one, and never waits.
//
// A request that failed or was flushed comes as an [*Error], after which there may
// be more to take. Any other error means that the queue is closed or has failed,
// and has delivered all it had.
func (c *Queue) Next() (done Completion, ok bool, err error) {
	return inlined(func() (done Completion, ok bool, err error) {
		e := c.current()
		tail := atomic.LoadUint32(&e.tail)
		state, next := tail^c.owner, c.next+c.step
		if state&be.Byte(3, ownerBit) != 0 {
			if c.notice.Load() == 0 {
				return Completion{}, false, nil
			}
		} else if next != c.turn {
			mmio.Acquire()
			counter := be.Swap32(tail) >> 16
			if state&be.Byte(3, kindBits|formatBits) == be.Byte(3, prm.CQEReq<<4) {
				sends := c.recent
				if e.userIndex != c.recentIndex {
					sends = c.sends.get(be.Swap32(e.userIndex) & c.mask)
				}
				if sends != nil {
					done = e.completion(*sends.ID(counter), 0)
					sends.Done, c.next = counter, next
					return done, true, nil
				}
			} else if receives := c.receives.get(be.Swap32(e.userIndex) & c.mask); receives != nil && state&be.Byte(3, kindBits|formatBits) == be.Byte(3, prm.CQERespSend<<4) {
				done = e.completion(*receives.ID(receives.End(counter)), be.Swap32(e.length))
				c.next = next
				return done, true, nil
			}
		}
		return c.nextRare()
	})
}

// inlined gets body into its caller's caller although that is over the compiler's
// budget, which charges a closure a flat price. Losing this would cost speed only.
func inlined(body func() (Completion, bool, error)) (Completion, bool, error) { return body() }

// Poll fills done with as many completions as there are, and never waits. It stops
// at an error, which is as for [Queue.Next] and comes after the first n.
func (c *Queue) Poll(done []Completion) (n int, err error) {
	for {
		if n += c.takeReceives(done[n:]); n == len(done) {
			return n, nil
		}
		next, ok, err := c.Next()
		if !ok {
			return n, err
		}
		done[n] = next
		n++
	}
}

// nextRare is Next for all but a sent request or a plain receive, and for the last entry of a stride.
//
//go:noinline
func (c *Queue) nextRare() (done Completion, ok bool, err error) {
	e := c.current()
	if !c.ready() {
		// A queue stops in firmware before it is listed. So if the ring is still
		// empty after that, the card has nothing more to say of it.
		stopped, ended := c.firstStopped()
		switch {
		case c.ready():
		case stopped == nil:
			return Completion{}, false, ended
		default:
			return Completion{}, false, c.flush(stopped)
		}
	}
	mmio.Acquire()
	done, err = c.decode(e)
	c.advance()
	runtime.KeepAlive(c)
	return done, err == nil, err
}

func (c *Queue) ready() bool {
	return (atomic.LoadUint32(&c.current().tail)^c.owner)&be.Byte(3, ownerBit) == 0
}

func (c *Queue) decode(e *entry) (Completion, error) {
	index := be.Swap32(e.userIndex) & c.mask
	queue, sends, receives := c.queues.get(index), c.sends.get(index), c.receives.get(index)
	switch kind := e.kind(); {
	case sends != nil && (kind == prm.CQEReq || kind == prm.CQEReqErr):
		c.recent, c.recentIndex = sends, e.userIndex
		sends.Done = e.counter()
		done := e.completion(*sends.ID(sends.Done), 0)
		if kind == prm.CQEReq {
			return done, nil
		}
		failure := e.failure()
		failure.Op = Op(sends.Opcode(sends.Done)) // the card may leave it out of a flush
		return Completion{}, blame(queue, done.ID, failure)
	case receives != nil && kind == prm.CQERespErr:
		return Completion{}, blame(queue, *receives.ID(receives.End(e.counter())), e.failure())
	case receives != nil && kind >= prm.CQERespWrImm && kind <= prm.CQERespSendInv:
		slot := receives.End(e.counter())
		done := e.completion(*receives.ID(slot), be.Swap32(e.length))
		if syndrome := c.deliver(e, queue, slot); syndrome != 0 {
			return Completion{}, blame(queue, done.ID, &Error{Queue: done.Queue(), Op: OpRecv, Syndrome: syndrome})
		}
		return done, nil
	}
	return Completion{}, fmt.Errorf("%w: % x", ErrUnexpected, e.bytes()[32:])
}

// blame completes the account of a failed request, and shuts its queue.
func blame(queue *inflight.Queue, id uint64, failure *Error) error {
	failure.ID = id
	if queue.Sends == nil && queue.Receives.Shared { // left by a queue pair that has since been reset
		if failure.Syndrome == Flushed {
			failure.Cause = ErrQueueFailed
		}
		return failure
	}
	if failure.Syndrome != Flushed {
		queue.Fail(failure, false)
		return failure
	}
	queue.Fail(ErrQueueFailed, true)
	failure.Cause = queue.Cause()
	return failure
}
