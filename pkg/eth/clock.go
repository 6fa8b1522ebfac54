package eth

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
)

const (
	calibrationPeriod = time.Second
	// maxSlew is the largest error that is worked off smoothly. A greater one means that the host's clock was set.
	maxSlew = time.Millisecond
)

// wallClock turns the card's timestamps into the host's time of day. It compares the
// two clocks in the background, so that converting reads no register.
type wallClock struct {
	once sync.Once
	card hca.Clock
	line atomic.Pointer[timeLine]
}

// instant is one moment on both clocks.
type instant struct {
	ticks uint64
	nanos int64
}

// timeLine maps ticks to time.
type timeLine struct {
	instant
	nanosPerTick float64
}

func (l *timeLine) at(ticks uint64) int64 {
	return l.nanos + int64(float64(int64(ticks-l.ticks))*l.nanosPerTick)
}

// next returns a line that starts where l has got to, and meets the host's clock one period on.
func (l *timeLine) next(before, now instant, nominal float64) *timeLine {
	elapsed, reached := float64(now.nanos-before.nanos), l.at(now.ticks)
	behind := now.nanos - reached
	if time.Duration(behind).Abs() > maxSlew || elapsed < float64(calibrationPeriod/2) || now.ticks <= before.ticks {
		return &timeLine{now, nominal}
	}
	rate := elapsed / float64(now.ticks-before.ticks)
	return &timeLine{instant{now.ticks, reached}, rate * (1 + float64(behind)/float64(calibrationPeriod))}
}

func (c *wallClock) start(device *hca.Device) error {
	if device.Clock().Hertz == 0 {
		return &hca.UnsupportedError{Feature: "timestamps on a card that does not give its clock's rate"}
	}
	c.once.Do(func() {
		c.card = device.Clock()
		first := &timeLine{c.compare(), 1e9 / float64(c.card.Hertz)}
		c.line.Store(first)
		go c.follow(device, first)
	})
	return nil
}

func (c *wallClock) follow(device *hca.Device, first *timeLine) {
	for before := first.instant; ; {
		select {
		case <-device.Done():
			return
		case <-time.After(calibrationPeriod):
		}
		now := c.compare()
		if device.Err() == nil {
			c.line.Store(c.line.Load().next(before, now, first.nanosPerTick))
		}
		before = now
	}
}

// compare reads both clocks a few times, and keeps the reading that was least interrupted.
func (c *wallClock) compare() (best instant) {
	shortest := time.Duration(1<<63 - 1)
	for range 5 {
		start := time.Now()
		ticks := c.card.Now()
		if took := time.Since(start); took < shortest {
			shortest, best = took, instant{ticks, start.Add(took / 2).UnixNano()}
		}
	}
	return best
}

func (c *wallClock) at(timestamp uint64) time.Time {
	return time.Unix(0, c.line.Load().at(c.card.Ticks(timestamp)))
}
