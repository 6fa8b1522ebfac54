package perf

import (
	"context"
	"encoding/binary"
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/pkg/qp"
)

// A request's id is its lane, and below that the lane's count of requests including it.
const countBits = 48

// post adds one request to a lane.
func (e *end) post(index int, flags qp.Flags) error {
	l := &e.lanes[index]
	l.posted++
	id, at, remote := uint64(index)<<countBits|l.posted, l.base+l.offset, l.theirs.buffer.Add(l.offset)
	if l.offset += e.stride; l.offset > e.page-e.stride || e.Latency {
		l.offset = 0
	}
	switch inline := e.size <= e.Inline; {
	case e.Op == Write && inline:
		return l.qp.WriteInline(id, e.source.Bytes()[at:][:e.size], remote, flags)
	case e.Op == Write:
		return l.qp.Write(id, e.source.Span(at, e.size), remote, flags)
	case e.Op == Send && inline:
		return l.qp.SendInline(id, e.source.Bytes()[at:][:e.size], flags)
	case e.Op == Send:
		return l.qp.Send(id, e.source.Span(at, e.size), flags)
	case e.Op == Read:
		return l.qp.Read(id, e.source.Span(at, e.size), remote, flags)
	case e.Op == FetchAdd:
		return l.qp.FetchAdd(id, e.source.Span(at, e.size), remote, 1, flags)
	}
	return l.qp.CompareSwap(id, e.source.Span(at, e.size), remote, 0, 0, flags)
}

func (e *end) postReceive(index uint64) error {
	l := &e.lanes[index]
	err := l.qp.Recv(index, e.target.Span(l.base, e.Size))
	l.qp.RingRecv()
	return err
}

// poll takes one completion, if there is one, and returns how many of our requests it has ended.
func (e *end) poll(ctx context.Context, maySleep bool) (ended uint64, took bool, err error) {
	done, took, err := e.cq.Next()
	if !took && err == nil {
		if !e.Sleep || !maySleep {
			return 0, false, e.idle(ctx)
		}
		done, err = e.cq.Wait(ctx)
	}
	if err != nil {
		return 0, false, err
	}
	if done.Op().IsRecv() {
		e.received++
		return 0, true, e.postReceive(done.ID)
	}
	l, count := &e.lanes[done.ID>>countBits], done.ID&(1<<countBits-1)
	ended, l.ended = count-l.ended, count
	return ended, true, nil
}

// idle lets other goroutines run now and then, but so seldom that a wait of a few microseconds is not disturbed.
func (e *end) idle(ctx context.Context) error {
	if e.emptyPolls++; e.emptyPolls%4096 != 0 {
		return nil
	}
	runtime.Gosched()
	return context.Cause(ctx)
}

// pacer is what a run does by the clock.
type pacer struct {
	start        time.Time
	nextProgress time.Duration
}

func newPacer() pacer { return pacer{time.Now(), time.Second} }

// tick returns the time since the start, and whether the run's duration is over.
func (p *pacer) tick(ctx context.Context, e *end, ended uint64) (now time.Duration, over bool, err error) {
	if now = time.Since(p.start); now >= p.nextProgress {
		if p.nextProgress = now + time.Second; e.Progress != nil {
			e.Progress(e.size, ended)
		}
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return now, e.Duration != 0 && now >= e.Duration, err
}

// fill posts what a lane has room for, and returns how many that was.
func (e *end) fill(index int, moderation uint64) (uint64, error) {
	l := &e.lanes[index]
	room := min(l.limit, l.ended+uint64(e.SendDepth)) - l.posted
	for left := room; left > 0; {
		list := min(left, uint64(e.PostList))
		for range list {
			var flags qp.Flags
			if l.unsignalled++; l.unsignalled == moderation || l.posted+1 == l.limit {
				flags, l.unsignalled = qp.Signalled, 0
			}
			if err := e.post(index, flags); err != nil {
				return 0, err
			}
		}
		l.qp.Ring()
		left -= list
	}
	return room, nil
}

// setLimits gives each lane some more requests to post, and returns the sum.
func (e *end) setLimits(more uint64) (total uint64) {
	for i := range e.lanes {
		e.lanes[i].limit = e.lanes[i].posted + more
		total += more
	}
	return total
}

func (e *end) bandwidth(ctx context.Context) (Result, error) {
	total, timed := e.setLimits(uint64(e.Iterations)), e.Duration != 0
	if timed {
		total = e.setLimits(1 << (countBits - 1))
	}
	var (
		moderation, stretch = e.moderation(e.size), 4 * uint64(e.SendDepth) * uint64(e.QueuePairs)
		posted, ended, mark uint64 // mark is what had been posted at markTime
		now, markTime       time.Duration
		peak                float64
	)
	for pace := newPacer(); ended < total; {
		for i := range e.lanes {
			n, err := e.fill(i, moderation)
			if posted += n; err != nil {
				return Result{}, err
			}
		}
		n, err := e.awaitSome(ctx)
		if ended += n; err != nil {
			return Result{}, err
		}
		var over bool
		if now, over, err = pace.tick(ctx, e, ended); err != nil {
			return Result{}, err
		}
		if over && timed { // one more each, whose completion ends the rest
			total, timed = posted+e.setLimits(1), false
		}
		if ended >= mark+stretch {
			peak, mark, markTime = max(peak, rate(ended-mark, now-markTime)), posted, now
		}
	}
	average, size := rate(ended, now), float64(e.size)
	return Result{Size: e.size, Iterations: ended, Bandwidth: &Bandwidth{max(peak, average) * size, average * size, average}}, nil
}

func rate(count uint64, elapsed time.Duration) float64 {
	return float64(count) / max(elapsed, 1).Seconds()
}

// awaitSome waits until a request has ended, takes the other completions that are there, and counts the requests.
func (e *end) awaitSome(ctx context.Context) (ended uint64, err error) {
	for more := e.RecvDepth; more > 0; { // the other end's sends must not keep us from our own
		n, took, err := e.poll(ctx, ended == 0)
		if ended += n; err != nil || ended > 0 && !took {
			return ended, err
		}
		if ended > 0 {
			more--
		}
	}
	return ended, nil
}

func (e *end) latency(ctx context.Context) (Result, error) {
	count := e.Iterations
	samples := make([]time.Duration, 0, count)
	if e.Duration != 0 {
		count = MaxSamples
	}
	for pace, over := newPacer(), false; len(samples) < count && !over; {
		e.emptyPolls = 0
		before := time.Since(pace.start)
		if err := e.ping(); err != nil {
			return Result{}, err
		}
		err := e.awaitEnded(ctx)
		if err == nil && e.echoes() {
			err = e.awaitMessage(ctx, e.lanes[0].posted)
		}
		var now time.Duration
		if err == nil {
			now, over, err = pace.tick(ctx, e, uint64(len(samples)+1))
		}
		if err != nil {
			return Result{}, err
		}
		if took := now - before; e.echoes() {
			samples = append(samples, took/2)
		} else {
			samples = append(samples, took)
		}
	}
	return Result{Size: e.size, Iterations: uint64(len(samples)), Latency: summarise(samples)}, nil
}

// ping posts one request. Its last byte counts it, which shows the other end that a write has arrived.
func (e *end) ping() error {
	l := &e.lanes[0]
	e.source.Bytes()[e.size-1] = byte(l.posted + 1)
	err := e.post(0, qp.Signalled)
	l.qp.Ring()
	return err
}

func (e *end) awaitEnded(ctx context.Context) (err error) {
	for l := &e.lanes[0]; err == nil && l.ended < l.posted; {
		_, _, err = e.poll(ctx, true)
	}
	return err
}

// awaitMessage waits for the other end's nth send or write.
func (e *end) awaitMessage(ctx context.Context, n uint64) (err error) {
	for err == nil && !e.arrived(n) {
		_, _, err = e.poll(ctx, true)
	}
	return err
}

func (e *end) arrived(n uint64) bool {
	if e.Op == Send {
		return e.received >= n
	}
	var word [4]byte
	last := e.size - 1
	binary.NativeEndian.PutUint32(word[:], atomic.LoadUint32(mmio.Word32(e.target.Bytes(), last&^3)))
	return word[last&3] == byte(n)
}

var errMet = errors.New("the other end has finished")

// answerUntilMet keeps receives posted, and as a server of latency echoes each message, until the other end has finished.
func (e *end) answerUntilMet(ctx context.Context) error {
	until, finish := context.WithCancelCause(ctx)
	go func() {
		if err := e.meet(); err != nil {
			finish(err)
		}
		finish(errMet)
	}()
	var err error
	for echo := e.echoes() && !e.exchange.client; err == nil; {
		if !echo {
			_, _, err = e.poll(until, true)
		} else if err = e.awaitMessage(until, e.lanes[0].posted+1); err == nil {
			e.emptyPolls = 0
			if err = e.ping(); err == nil {
				err = e.awaitEnded(ctx)
			}
		}
	}
	if errors.Is(err, errMet) {
		return nil
	}
	return err
}
