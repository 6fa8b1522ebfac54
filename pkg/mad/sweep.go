package mad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	maxRedirects = 4
	// maxStalls is how many timeouts a response that has begun may stay silent
	// before it is asked for afresh. Linux repeats a segment after two seconds, if
	// its user asked for retries at all.
	maxStalls = 3
)

// call is one place in a client's window, and the request that holds it.
type call struct {
	slot int
	progress

	// While the call is in Agent.calls, the agent's lock guards what follows.
	sent     Datagram
	finished chan<- *call
	answered bool
	segments *assembly
	received Datagram
	reply    Message
	err      error
}

// progress is the part of a call that only its sweep uses.
type progress struct {
	request                     Message
	deadline                    time.Time
	attempts, redirects, stalls int
	segmentsSeen                uint32
	segmented                   bool // the request went by RMPP
	busy                        bool // waiting to ask again; not in Agent.calls
	holdsTID                    bool
}

// sweep is the state of one [Sweep]. Timers, retries and callbacks all run on the
// caller's goroutine; the agent's receiver only pairs responses with calls.
type sweep struct {
	*Client
	next     func(*call) bool
	done     func(*call, *Message, error)
	finished chan *call

	active []*call
	outbox []Datagram
	now    time.Time
	timer  *time.Timer
	alarm  time.Time // when the timer fires, or zero
}

func (s *sweep) run(ctx context.Context) error {
	s.timer = time.NewTimer(time.Hour)
	defer s.timer.Stop()
	for {
		if err := s.fill(ctx); err != nil || len(s.active) == 0 {
			return err
		}
		if err := s.agent.send(ctx, s.outbox); err != nil {
			return err
		}
		s.outbox = s.outbox[:0]
		expired := false
		select {
		case k := <-s.finished:
			s.conclude(ctx, k)
		case <-s.timer.C:
			expired = true
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-s.agent.Done():
			return s.agent.Err()
		}
		for range len(s.finished) {
			s.conclude(ctx, <-s.finished)
		}
		if expired {
			s.expire(ctx)
		}
	}
}

// fill starts requests until the window is full or there are no more.
func (s *sweep) fill(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	s.now = time.Now()
	for {
		var k *call
		select {
		case k = <-s.idle:
		default:
			if len(s.active) > 0 {
				return nil
			}
			select { // others hold the whole window
			case k = <-s.idle:
				s.now = time.Now()
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		k.progress = progress{}
		s.active = append(s.active, k)
		if !s.next(k) {
			s.release(k)
			return nil
		}
		switch m := &k.request; {
		case m.Class.IsSubnetManagement():
			m.Key = cmp.Or(m.Key, s.options.MKey)
		case m.Class == ClassSubnetAdmin:
			m.Key = cmp.Or(m.Key, s.options.SMKey)
		}
		s.start(ctx, k)
	}
}

// start sends k's request under a new TID, so that no answer to an earlier try can be taken for its own.
func (s *sweep) start(ctx context.Context, k *call) {
	a := s.agent
	s.withdraw(k)
	tid, err := a.tids.Acquire()
	if err == nil {
		k.request.TID, k.holdsTID = tid, true
		k.segmented, err = k.request.encode(&k.sent)
	}
	if err != nil {
		s.fail(k, err)
		return
	}
	k.finished, k.answered, k.segments = s.finished, false, nil
	k.busy, k.stalls, k.segmentsSeen = false, 0, 0
	a.mu.Lock()
	a.calls[a.tids.layout.matched(tid)] = k
	a.mu.Unlock()
	k.attempts++
	if k.segmented {
		s.startSegmented(ctx, k)
		return
	}
	s.outbox = append(s.outbox, k.sent)
	s.wait(k)
}

func (s *sweep) startSegmented(ctx context.Context, k *call) {
	err := s.agent.sendSegments(ctx, &k.sent, k.request.Data, s.options.Timeout, s.options.Attempts)
	s.now = time.Now()
	if err != nil && s.withdraw(k) {
		s.fail(k, err)
		return
	}
	// This acknowledgement turns the transfer round, and opens the window for the response.
	s.outbox = append(s.outbox, k.sent.withRMPP(rmppHeader{kind: rmppAck, length: 1}))
	s.wait(k)
}

// wait sets k's deadline.
func (s *sweep) wait(k *call) {
	timeout := s.options.Timeout
	switch {
	case k.request.Class == ClassSubnetAdmin:
		timeout *= 4
	case k.request.Method == MethodGet && k.attempts < min(3, s.options.Attempts):
		timeout >>= 3 - k.attempts
	}
	k.deadline = s.now.Add(timeout)
	s.wakeAt(k.deadline)
}

func (s *sweep) wakeAt(t time.Time) {
	if s.alarm.IsZero() || t.Before(s.alarm) {
		s.alarm = t
		s.timer.Reset(t.Sub(s.now))
	}
}

// conclude acts on a call that the receiver has handed back.
func (s *sweep) conclude(ctx context.Context, k *call) {
	status := k.reply.Status
	again := k.err == nil && status&StatusBusy != 0 || errors.Is(k.err, abortError(rmppTooManyRetries))
	switch {
	case again && k.attempts < s.options.Attempts:
		k.busy, k.answered, k.segments, s.now = true, false, nil, time.Now()
		s.wait(k)
	case k.err != nil:
		s.fail(k, k.err)
	case status == 0:
		s.done(k, &k.reply, nil)
		s.release(k)
	case status&StatusRedirect != 0 && k.redirects < maxRedirects && !k.request.Class.IsSubnetManagement():
		var to ClassPortInfo
		if err := Unmarshal(k.reply.Data, &to); err != nil {
			s.fail(k, err)
			return
		}
		to.redirect(&k.request.Addr)
		k.redirects++
		k.attempts, s.now = 0, time.Now()
		s.start(ctx, k)
	default:
		s.fail(k, StatusError{k.reply.Class, status})
	}
}

// expire acts on every call whose deadline has passed.
func (s *sweep) expire(ctx context.Context) {
	s.now, s.alarm = time.Now(), time.Time{}
	for _, k := range slices.Clone(s.active) {
		if k.deadline.After(s.now) {
			s.wakeAt(k.deadline)
		} else {
			s.retry(ctx, k)
		}
	}
}

func (s *sweep) retry(ctx context.Context, k *call) {
	a := s.agent
	a.mu.Lock()
	answered, begun := k.answered, k.segments != nil && k.segments.have > 0
	var acknowledgement Datagram
	if begun {
		acknowledgement = k.segments.acknowledgement()
	}
	a.mu.Unlock()
	if answered {
		return // it is waiting in s.finished
	}
	if begun {
		if have := acknowledgement.MAD.rmpp().segment; have > k.segmentsSeen {
			k.segmentsSeen, k.stalls = have, 0
		}
		if k.stalls++; k.stalls <= maxStalls || k.segmented && k.stalls <= s.options.Attempts {
			s.outbox = append(s.outbox, acknowledgement)
			s.wait(k)
			return
		}
		s.outbox = append(s.outbox, acknowledgement.withRMPP(ending(rmppTooSlow)))
	}
	switch {
	case k.attempts >= s.options.Attempts:
		if s.withdraw(k) {
			a.count(&a.stats.Timeouts, 1)
			s.fail(k, fmt.Errorf("%w in %d attempts", ErrTimeout, k.attempts))
		}
	case begun || k.busy:
		if s.withdraw(k) {
			a.count(&a.stats.Retries, 1)
			s.start(ctx, k)
		}
	default:
		// The TID stays, so a slow answer to any try counts. A segmented request has
		// been acknowledged, and is only waited for.
		if k.attempts++; !k.segmented {
			a.count(&a.stats.Retries, 1)
			s.outbox = append(s.outbox, k.sent)
		}
		s.wait(k)
	}
}

// withdraw stops listening for k's response and gives up its TID. It returns false
// if the response has already come, and so is or was in s.finished.
func (s *sweep) withdraw(k *call) bool {
	if !k.holdsTID {
		return true
	}
	a := s.agent
	a.mu.Lock()
	delete(a.calls, a.tids.layout.matched(k.request.TID))
	answered := k.answered
	a.mu.Unlock()
	a.tids.Release(k.request.TID)
	k.holdsTID = false
	return !answered
}

func (s *sweep) fail(k *call, err error) {
	s.done(k, nil, k.request.failed(err))
	s.release(k)
}

// release gives k's place in the window back.
func (s *sweep) release(k *call) {
	s.withdraw(k)
	k.request.Data, k.reply.Data, k.segments = nil, nil, nil
	i, last := slices.Index(s.active, k), len(s.active)-1
	s.active[i] = s.active[last]
	s.active = s.active[:last]
	s.idle <- k
}

func (s *sweep) abandon() {
	for len(s.active) > 0 {
		s.release(s.active[0])
	}
}
