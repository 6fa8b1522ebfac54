package vfio

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
)

// quarantine is how many of the latest freed ranges stay unused while there is other
// room, so that a stale address faults in the IOMMU instead of reaching new memory.
const quarantine = 256

// Allocator hands out IOVAs. It is safe for concurrent use.
//
// It moves upwards through the free ranges, and now and then takes back what was
// freed and starts again from the bottom. Going on into fresh addresses for ever
// would be simpler, but some IOMMU drivers never release their page tables.
type Allocator struct {
	mu     sync.Mutex
	live   map[IOVA]uint64 // sizes
	ahead  []Range         // free, ascending
	passed []Range         // free, but too small for some request since the last sweep
	freed  []Range         // oldest first
	due    int             // the length of freed that calls for a sweep
}

// NewAllocator returns an Allocator of the given ranges, less the address 0.
func NewAllocator(ranges []Range) *Allocator {
	a := &Allocator{live: map[IOVA]uint64{}}
	for _, r := range ranges {
		if r.First = max(r.First, 1); r.First <= r.Last {
			a.passed = append(a.passed, r)
		}
	}
	a.sweep(0)
	return a
}

// Alloc reserves size bytes at a multiple of align, which is a power of two.
// The error wraps [ErrNoIOVA] if there is no room.
func (a *Allocator) Alloc(size, align uint64) (IOVA, error) {
	if size == 0 || align == 0 || align&(align-1) != 0 {
		return 0, fmt.Errorf("cannot allocate %d bytes of device addresses aligned to %d", size, align)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	iova, ok := a.take(size, align)
	for _, keep := range [...]int{quarantine, 1, 0} {
		if !ok {
			a.sweep(keep)
			iova, ok = a.take(size, align)
		}
	}
	if !ok {
		return 0, fmt.Errorf("%w for %d bytes", ErrNoIOVA, size)
	}
	a.live[iova] = size
	return iova, nil
}

// Free gives back the whole of one allocation. Anything else is ignored, so that
// a mistake cannot give one address two owners.
func (a *Allocator) Free(iova IOVA, size uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if size == 0 || a.live[iova] != size {
		return
	}
	delete(a.live, iova)
	a.freed = append(a.freed, Range{iova, iova + IOVA(size-1)})
	if len(a.freed) >= a.due {
		a.sweep(quarantine)
	}
}

func (a *Allocator) take(size, align uint64) (IOVA, bool) {
	for ; len(a.ahead) > 0; a.ahead = a.ahead[1:] {
		r := a.ahead[0]
		first := (r.First + IOVA(align-1)) &^ IOVA(align-1)
		if first < r.First || first > r.Last || uint64(r.Last-first) < size-1 {
			a.passed = append(a.passed, r)
			continue
		}
		if first > r.First {
			a.passed = append(a.passed, Range{r.First, first - 1})
		}
		if last := first + IOVA(size-1); last < r.Last {
			a.ahead[0].First = last + 1
		} else {
			a.ahead = a.ahead[1:]
		}
		return first, true
	}
	return 0, false
}

// sweep makes everything available again but the keep latest freed ranges.
func (a *Allocator) sweep(keep int) {
	old := max(len(a.freed)-keep, 0)
	all := slices.Concat(a.passed, a.ahead, a.freed[:old])
	slices.SortFunc(all, func(x, y Range) int { return cmp.Compare(x.First, y.First) })
	merged := all[:0]
	for _, r := range all {
		if n := len(merged) - 1; n >= 0 && r.First-1 <= merged[n].Last {
			merged[n].Last = max(merged[n].Last, r.Last)
		} else {
			merged = append(merged, r)
		}
	}
	a.ahead, a.passed, a.freed = merged, a.passed[:0], slices.Delete(a.freed, 0, old)
	a.due = 2*quarantine + len(merged)/2 // spreads the sort over as many calls as it has items
}
