package emu

import (
	"math"
	"runtime"
	"time"
)

const (
	never = time.Duration(math.MaxInt64)

	// Stores to a window do not trap, so the card looks for them: without a pause for
	// a moment after any activity, then ever more rarely.
	spinTime     = 150 * time.Microsecond
	longestPause = 40 * time.Millisecond

	// An idle Go runtime rounds sleeps up to about this, so shorter waits for a command are spun.
	timerGrain = 1500 * time.Microsecond

	// burst is the most packets or completions that one queue handles before the next has a turn.
	burst = 64
)

// A task is a queue that may have something to do.
type task struct {
	work   func() (more bool)
	queued bool
	dead   bool
}

func (c *Card) schedule(t *task) {
	if !t.queued {
		t.queued = true
		c.runnable = append(c.runnable, t)
	}
}

func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

// run is the card's one goroutine.
func (c *Card) run() {
	defer close(c.stopped)
	timer := time.NewTimer(never)
	var lastActive time.Duration
	for {
		c.lock()
		if c.closed {
			c.mu.Unlock()
			return
		}
		active := c.runFirmware()
		if active = !c.config.Manual && c.runDataPath() || active; active {
			lastActive = time.Since(c.born)
		}
		pause := c.pause(c.now - lastActive)
		c.mu.Unlock()
		if active || pause <= 0 {
			runtime.Gosched()
			continue
		}
		timer.Reset(pause)
		select {
		case <-c.wake:
		case <-timer.C:
		}
	}
}

// pause says how long the card may sleep when its data path has been idle for so long.
func (c *Card) pause(idle time.Duration) time.Duration {
	if c.halted() {
		return never
	}
	pause := c.port.linkDue - c.now
	for _, cmd := range c.pending {
		pause = min(pause, cmd.due-c.now-timerGrain)
	}
	if c.config.Manual {
		if c.awaitingEQDoorbell() {
			pause = min(pause, time.Millisecond)
		}
		return pause
	}
	switch {
	case len(c.runnable) > 0: // held back by a slow receiver
		return min(pause, spinTime)
	case len(c.polled) == 0 && len(c.flushing) == 0:
	case c.midMessage && idle < spinTime: // spinning would keep the runtime from reading the sockets
		pause = min(pause, spinTime)
	case idle < spinTime:
		return 0
	default:
		scan := time.Duration(len(c.polled)+len(c.flushing)) * 50 * time.Nanosecond
		pause = min(pause, idle/16, max(longestPause, 200*scan))
	}
	return min(pause, c.nextTimeout-c.now)
}

// Step runs the data path of a [Config.Manual] card until it has nothing to do, and reports
// whether it did anything. It does not wait for a timer or step the card's peers. No
// goroutine may be posting meanwhile, since Step holds each doorbell against its record.
func (c *Card) Step() (moved bool) {
	c.lock()
	defer c.mu.Unlock()
	for !c.closed && c.runDataPath() {
		moved = true
		c.now = time.Since(c.born)
	}
	signal(c.wake)
	return moved
}

// runDataPath gives everything one turn.
func (c *Card) runDataPath() (active bool) {
	if c.halted() {
		return false
	}
	for _, u := range c.polled {
		active = c.pollUAR(u) || active
	}
	c.midMessage = c.midMessage && !active
	active = c.receiveFrames() || active
	c.expireTimers()
	active = c.flushFailed() || active
	if len(c.runnable) > 0 && (c.config.Manual || !c.cable.congested()) {
		active = true
		c.runTasks()
	}
	return active
}

func (c *Card) runTasks() {
	for range len(c.runnable) {
		t := c.runnable[0]
		c.runnable, t.queued = c.runnable[1:], false
		if !t.dead && t.work() {
			c.schedule(t)
		}
		if c.inbox.crowded() || c.cable.congested() {
			return
		}
	}
}
