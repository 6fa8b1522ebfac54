// Package inflight is the record of a work queue's requests that have not ended.
// Package qp adds to it as it posts, and package cq takes from it as it polls.
// Both run in the queue's owner, so nothing in Sends or Receives is locked.
package inflight

import (
	"sync"

	"github.com/mlx5/mlx5/pkg/hca"
)

// Queue is a queue pair, or a shared receive queue, as its completion queues see it.
type Queue struct {
	Sends    *Sends    // nil if it has none
	Receives *Receives // nil if it has none
	Borrowed bool      // Receives is a shared queue's, which outlives this one
	Lender   *Queue    // that shared queue
	Domain   *hca.Domain

	// Index is the user index that the card repeats in each completion. Attaching sets it.
	Index uint32
	// Number is what the card calls the queue.
	Number uint32
	// Shut makes the queue refuse further posts. Fail calls it.
	Shut func()
	// Failed, if set, is told when Fail has taken a cause that is not tentative. It must not block.
	Failed func(cause error)

	mu        sync.Mutex
	cause     error
	tentative bool
}

// Fail shuts the queue and notes why, unless a cause is known. A flush is tentative:
// it shows that something failed, and the report of what may come later.
func (q *Queue) Fail(cause error, tentative bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.cause == nil || q.tentative && !tentative {
		if q.cause, q.tentative = cause, tentative; q.Failed != nil && !tentative {
			q.Failed(cause)
		}
	}
	q.Shut()
}

// Cause is the first reason that Fail was given, or nil.
func (q *Queue) Cause() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.cause
}

// Open runs open, which lets the queue accept posts, unless it has failed. It returns the cause if so.
func (q *Queue) Open(open func()) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.cause == nil {
		open()
	}
	return q.cause
}

// Forgive forgets the failure of a queue that has been reset.
func (q *Queue) Forgive() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.cause = nil
}
