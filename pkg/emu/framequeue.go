package emu

import (
	"encoding/binary"
	"iter"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A sender that can wait does so at crowdedBytes. Frames past fullBytes are dropped.
	crowdedBytes = 256 << 10
	fullBytes    = 16 << 20

	// patience is how long a receiver that takes nothing can hold up its senders.
	patience = 500 * time.Millisecond
)

// An origin is the way by which a frame came.
type origin uint32

const (
	fromWire origin = iota
	looped          // from this card, to one of its addresses
	forced          // from this card, with no addresses
)

// loopedFrom is the origin of what a raw queue of this card sent to it.
func loopedFrom(transportDomain *object) origin { return looped | origin(transportDomain.number)<<8 }

// frameQueue passes frames from any goroutine to one, and never blocks.
type frameQueue struct {
	wake chan struct{}
	size atomic.Int64

	mu      sync.Mutex
	frames  []byte // each after its length and origin
	since   time.Time
	dropped uint64

	spare []byte // the receiver's
}

func newFrameQueue(wake chan struct{}) *frameQueue { return &frameQueue{wake: wake} }

func (q *frameQueue) push(frame []byte, from origin) {
	q.mu.Lock()
	defer q.mu.Unlock()
	before := len(q.frames)
	if before >= fullBytes {
		q.dropped++
		return
	}
	q.frames = append(binary.NativeEndian.AppendUint64(q.frames, uint64(from)<<32|uint64(len(frame))), frame...)
	q.size.Store(int64(len(q.frames)))
	if before < crowdedBytes && len(q.frames) >= crowdedBytes {
		q.since = time.Now()
	}
	if before == 0 {
		signal(q.wake)
	}
}

// drain yields the frames that are waiting now. Each is valid until the next drain.
func (q *frameQueue) drain() iter.Seq2[[]byte, origin] {
	return func(yield func([]byte, origin) bool) {
		if q.size.Load() == 0 {
			return
		}
		q.mu.Lock()
		q.frames, q.spare = q.spare[:0], q.frames
		q.size.Store(0)
		q.mu.Unlock()
		for rest := q.spare; len(rest) > 0; {
			header := binary.NativeEndian.Uint64(rest)
			end := 8 + int(uint32(header))
			if !yield(rest[8:end:end], origin(header>>32)) {
				return
			}
			rest = rest[end:]
		}
	}
}

// crowded reports whether a sender should wait.
func (q *frameQueue) crowded() bool {
	if q.size.Load() < crowdedBytes {
		return false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return time.Since(q.since) < patience
}

func (q *frameQueue) overflows() uint64 {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.dropped
}
