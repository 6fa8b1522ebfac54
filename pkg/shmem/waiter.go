package shmem

import (
	"runtime"
	"sync/atomic"
	"time"
)

// A wait spins, then lets other goroutines run, then sleeps so that other processes can.
const (
	spins     = 64
	yieldTime = 200 * time.Microsecond
)

// waiter paces one wait, and ends it if the job fails.
type waiter struct {
	c     *Context
	turns int
	since time.Time
}

func (w *waiter) pause() error {
	if w.turns++; w.turns < spins {
		return nil
	}
	if w.since.IsZero() {
		w.since = time.Now()
	}
	if err := w.c.err(); err != nil {
		return err
	}
	waited := time.Since(w.since)
	if waited < yieldTime {
		runtime.Gosched()
		return nil
	}
	nap(waited / 8)
	// What this wait is for may depend on a request of ours that has failed unseen.
	for _, queue := range w.c.queues.all {
		if err := w.c.poll(queue.Queue); err != nil {
			return err
		}
	}
	return nil
}

// timerGrain is what an idle Go runtime rounds a sleep up to. If short waits took that
// long, PEs that had once slept in a barrier would make each other sleep in every later one.
const timerGrain = time.Millisecond

// napping is set while a goroutine sleeps in the kernel. That takes a thread, and
// one is enough: each time it wakes, the runtime looks at the others' timers.
var napping atomic.Bool

func nap(d time.Duration) {
	if d >= timerGrain || napping.Swap(true) {
		time.Sleep(min(d, timerGrain))
		return
	}
	sleepExactly(d)
	napping.Store(false)
	runtime.Gosched()
}
