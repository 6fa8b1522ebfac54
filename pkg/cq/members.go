package cq

import (
	"cmp"
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

// members are the work queues that report to a completion queue. Any goroutine may
// add or stop one, but only the owner, who knows what it has in flight, removes it.
type members struct {
	// The tables are under half full, so that some index is free in any two of them.
	sends    table[inflight.Sends]
	receives table[inflight.Receives]
	queues   table[inflight.Queue]
	mask     uint32
	notice   atomic.Uint32 // not 0 while stopped or ended is set

	mu              sync.Mutex
	room, places    int // for completions, and for queues
	capacity, limit int
	cursor          uint32
	stopped         []*inflight.Queue
	ended           error
}

func (m *members) init(capacity, queues int) {
	size := 2 << bits.Len(uint(queues-1))
	m.sends, m.receives, m.queues = newTable[inflight.Sends](size), newTable[inflight.Receives](size), newTable[inflight.Queue](size)
	m.mask, m.room, m.capacity, m.places, m.limit = uint32(size-1), capacity, capacity, queues, queues
}

// share returns the parts of a work queue that report to c, and how many completions they can have waiting.
func share(w *inflight.Queue, sends, receives bool) (s *inflight.Sends, r *inflight.Receives, room int) {
	if sends && w.Sends != nil {
		s, room = w.Sends, int(w.Sends.Depth)
	}
	if receives && w.Receives != nil {
		if r = w.Receives; !w.Borrowed {
			room += int(r.Depth)
		}
	}
	return s, r, room
}

// Attach is for package qp. It has a work queue's sends and receives report to two
// completion queues of one device, which may be the same, and sets its index.
func Attach(w *inflight.Queue, sends, receives *Queue) error {
	if sends.device != receives.device {
		return hca.ErrOtherDevice
	}
	both := []*Queue{sends}
	if receives.number > sends.number {
		both = []*Queue{sends, receives}
	} else if receives != sends {
		both = []*Queue{receives, sends}
	}
	larger := sends
	for _, c := range both {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.ended != nil {
			return c.ended
		}
		if _, _, room := share(w, c == sends, c == receives); room > c.room || c.places == 0 {
			return &RoomError{Wanted: room, Free: c.room, Capacity: c.capacity, Queues: c.limit - c.places, MaxQueues: c.limit, Closed: len(c.stopped)}
		}
		if c.mask > larger.mask {
			larger = c
		}
	}
	for sends.queues.get(larger.cursor&sends.mask) != nil || receives.queues.get(larger.cursor&receives.mask) != nil {
		larger.cursor++
	}
	w.Index = larger.cursor & larger.mask
	for _, c := range both {
		s, r, room := share(w, c == sends, c == receives)
		c.place(w.Index, w, s, r)
		c.room -= room
		c.places--
	}
	return nil
}

func (m *members) place(index uint32, w *inflight.Queue, s *inflight.Sends, r *inflight.Receives) {
	index &= m.mask
	m.queues.set(index, w)
	m.sends.set(index, s)
	m.receives.set(index, r)
}

// Detach is for package qp. It removes a work queue that never accepted a request.
func (c *Queue) Detach(w *inflight.Queue) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.remove(w)
}

func (m *members) remove(w *inflight.Queue) {
	_, _, room := share(w, m.sends.get(w.Index&m.mask) != nil, m.receives.get(w.Index&m.mask) != nil)
	m.room += room
	m.places++
	m.place(w.Index, nil, nil, nil)
}

// Retire is for package qp. It says that a work queue has failed and that the card
// has finished with it. The owner's polling flushes what is in flight, and removes it.
func (c *Queue) Retire(w *inflight.Queue) {
	c.announce(func() { c.stopped = append(c.stopped, w) })
}

func (c *Queue) end(cause error) { c.announce(func() { c.ended = cmp.Or(c.ended, cause) }) }

func (c *Queue) announce(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	c.notice.Store(1)
	c.wake()
}

// firstStopped removes the stopped queues at the front that have nothing in flight, and
// so nothing in the ring. It returns the first that has, or else why the queue has ended.
func (c *Queue) firstStopped() (*inflight.Queue, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.stopped) > 0 {
		w := c.stopped[0]
		if sends, receives := c.own(w); sends != nil && !sends.Idle() || receives != nil && !receives.Idle() {
			return w, nil
		}
		if w.Borrowed && c.ready() { // it may have left completions of the shared queue
			return w, nil
		}
		c.remove(w)
		c.recent = nil
		c.stopped[0], c.stopped = nil, c.stopped[1:]
	}
	if c.ended == nil {
		c.notice.Store(0)
	}
	return nil, c.ended
}

// own returns the parts of a work queue that report here and end with it.
func (c *Queue) own(w *inflight.Queue) (*inflight.Sends, *inflight.Receives) {
	if w.Borrowed {
		return c.sends.get(w.Index & c.mask), nil
	}
	return c.sends.get(w.Index & c.mask), c.receives.get(w.Index & c.mask)
}

// flush ends one request of a stopped queue, which firstStopped has found to have some.
func (c *Queue) flush(w *inflight.Queue) error {
	flushed := &Error{Queue: w.Number, Op: OpRecv, Syndrome: Flushed, Cause: w.Cause()}
	if sends, receives := c.own(w); sends != nil && !sends.Idle() {
		id, opcode := sends.Abandon()
		flushed.ID, flushed.Op = id, Op(opcode)
	} else {
		flushed.ID = receives.Abandon()
	}
	return flushed
}

// Forget is for package qp, and the owner. It removes the completions that a work
// queue has left in the ring, by moving older entries up over them. Those of a shared
// receive queue stay, and pass to that. The card must have finished with the work queue.
func (c *Queue) Forget(w *inflight.Queue) {
	c.mu.Lock() // against Settle
	defer c.mu.Unlock()
	first := c.taken()
	end := first
	for end-first < c.entries && c.written(end) {
		end++
	}
	var removed uint32
	for count := end - 1; count != first-1; count-- {
		e := c.at(count)
		sent := e.kind() == prm.CQEReq || e.kind() == prm.CQEReqErr
		its := be.Swap32(e.userIndex)&c.mask == w.Index&c.mask
		if its && !sent && w.Borrowed { // so that a failure is not taken for one of its next life
			e.userIndex, its = be.Swap32(w.Lender.Index), false
		}
		if its {
			removed++
		} else if to := count + removed; to != count {
			copy(c.whole(to), c.whole(count))
			c.at(to).tail = e.tail&^be.Byte(3, ownerBit) | c.ownerAt(to)
		}
	}
	for range removed {
		c.current().markSpent(Flushed)
		c.advance()
	}
}
