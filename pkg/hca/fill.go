package hca

import (
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/cpu"
)

// Fill is for those who build queues. It is a time during which the driver writes to a receive's buffer
// in the card's place. Closing a region or a work queue first keeps new ones from its memory, and then outwaits it.
type Fill struct {
	count atomic.Int32
	_     cpu.CacheLinePad
}

// BeginFill starts a [Fill] for the completion queue with a number. Those on different cores seldom share a count.
func (d *Device) BeginFill(queue uint32) *Fill {
	f := &d.fills[queue%uint32(len(d.fills))]
	f.count.Add(1)
	return f
}

// End must follow soon.
func (f *Fill) End() { f.count.Add(-1) }

// AwaitFills returns once every [Fill] that had begun has ended.
func (d *Device) AwaitFills() {
	for i := range d.fills {
		for d.fills[i].count.Load() != 0 {
			runtime.Gosched()
		}
	}
}
