package hca

import (
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/cpu"
)

// fills counts the calls of [Region.Fill] that are under way, so that closing a region can
// outwait them. It has many counts so that queues on different cores seldom share one.
type fills [64]struct {
	count atomic.Int32
	_     cpu.CacheLinePad
}

// await returns once every fill that had begun has ended.
func (f *fills) await() {
	for i := range f {
		for f[i].count.Load() != 0 {
			runtime.Gosched()
		}
	}
}

// Region returns the domain's open region that has a key, or nil.
func (p *Domain) Region(key LocalKey) *Region {
	if found, ok := p.device.regions.Load(key); ok && found.(*Region).domain == p {
		return found.(*Region)
	}
	return nil
}

// Fill is for those who build queues. It writes data at an address as the card would, on behalf
// of the completion queue with a number. It refuses unless the length bytes there, which are no
// fewer than data's, are all inside this region, and that is open. [Region.Close] waits for it.
func (r *Region) Fill(queue uint32, key LocalKey, address uint64, length int, data []byte) (ok bool) {
	offset := address - r.address
	if key != r.key || offset > uint64(len(r.bytes)) || uint(length) > uint(len(r.bytes)-int(offset)) {
		return false
	}
	fills := &r.domain.device.fills
	count := &fills[queue%uint32(len(fills))].count
	count.Add(1)
	if ok = !r.Closed(); ok {
		copy(r.bytes[offset:][:length], data)
	}
	count.Add(-1)
	return ok
}
