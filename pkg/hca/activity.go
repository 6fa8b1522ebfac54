package hca

import (
	"sync"
	"sync/atomic"
	"time"
)

// Load is how full some work queues are, in slots. A send takes one slot for each 64 bytes of its request.
type Load struct {
	Used, Capacity int
	Fullest        float64 // the share in use of the fullest queue, from 0 to 1
}

// Add counts one more queue.
func (l *Load) Add(used, capacity int) {
	l.Used, l.Capacity = l.Used+used, l.Capacity+capacity
	l.Fullest = max(l.Fullest, float64(used)/float64(max(capacity, 1)))
}

// Queues sums up the queues of a device.
type Queues struct {
	Sends, Receives Load
	Completions     uint64 // taken since the device was opened
}

// queueRegister lists the queues. Its maps let one close while another goroutine goes through them.
type queueRegister struct {
	work, completions sync.Map // of *func(*Queues), and of *completionCounter
	completed         atomic.Uint64
}

// completionCounter adds what one queue has taken to the device's total.
type completionCounter struct {
	mu    sync.Mutex
	taken func() uint32
	last  uint32
}

// maxLag is more than any completion queue holds, and so more than a reading can trail by.
const maxLag = 1 << 23

func (c *completionCounter) addTo(total *atomic.Uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now := c.taken(); c.last-now > maxLag {
		total.Add(uint64(now - c.last))
		c.last = now
	}
}

func (r *queueRegister) countCompletions() {
	for c := range r.completions.Range {
		c.(*completionCounter).addTo(&r.completed)
	}
}

// TrackWork is for those who build work queues. Until stop, [Device.Queues] calls add from any goroutine.
func (d *Device) TrackWork(add func(*Queues)) (stop func()) {
	work := &d.counters.queues.work
	work.Store(&add, nil)
	return func() { work.Delete(&add) }
}

// TrackCompletions is for those who build completion queues. Until stop, any goroutine may
// call taken for the number of completions so far, modulo 2^32. It may trail, but never lead.
func (d *Device) TrackCompletions(taken func() uint32) (stop func()) {
	r, c := &d.counters.queues, &completionCounter{taken: taken}
	r.completions.Store(c, nil)
	return func() {
		r.completions.Delete(c)
		c.addTo(&r.completed)
	}
}

// Queues looks at every queue without stopping its owner, who does no work for it.
// The figures are exact for queues that are at rest.
func (d *Device) Queues() (q Queues) {
	d.FollowCounters()
	r := &d.counters.queues
	for add := range r.work.Range {
		(*add.(*func(*Queues)))(&q)
	}
	r.countCompletions()
	q.Completions = r.completed.Load()
	return q
}

var latencyBounds = [...]time.Duration{
	100 * time.Microsecond, 300 * time.Microsecond, time.Millisecond, 3 * time.Millisecond, 10 * time.Millisecond,
	30 * time.Millisecond, 100 * time.Millisecond, 300 * time.Millisecond, time.Second, 10 * time.Second,
}

// CommandStats counts the firmware commands since the device was opened.
type CommandStats struct {
	Count, Failed uint64
	Time          time.Duration            // that they took in all
	Within        map[time.Duration]uint64 // how many took no longer than each of some bounds
}

type commandTimer struct {
	mu     sync.Mutex
	stats  CommandStats
	within [len(latencyBounds)]uint64
}

func (t *commandTimer) record(took time.Duration, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stats.Count++
	t.stats.Time += took
	if err != nil {
		t.stats.Failed++
	}
	for i, bound := range latencyBounds {
		if took <= bound {
			t.within[i]++
		}
	}
}

// CommandStats reports how firmware has answered.
func (d *Device) CommandStats() CommandStats {
	t := &d.commands.timer
	t.mu.Lock()
	defer t.mu.Unlock()
	stats := t.stats
	stats.Within = map[time.Duration]uint64{}
	for i, bound := range latencyBounds {
		stats.Within[bound] = t.within[i]
	}
	return stats
}
