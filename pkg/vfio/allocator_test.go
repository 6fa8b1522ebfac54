package vfio

import (
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"pgregory.net/rapid"
)

const span = 256

type bitmap [span]bool

func (b *bitmap) fits(at, size uint64) bool {
	return at+size <= span && !slices.Contains(b[at:at+size], false)
}

func (b *bitmap) set(first, last uint64, to bool) {
	for i := first; i <= last; i++ {
		b[i] = to
	}
}

// The model is one flag for each address of a small space, at either end of the 64 bits.
func TestAllocatorAgreesWithBitmap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		base := rapid.SampledFrom([]IOVA{0, math.MaxUint64 - span + 1}).Draw(t, "base")
		a := NewAllocator([]Range{{base, base + 99}, {base + 120, base + span - 1}})
		var free bitmap
		mark := func(r Range, to bool) { free.set(uint64(r.First-base), uint64(r.Last-base), to) }
		mark(Range{max(base, 1), base + 99}, true)
		mark(Range{base + 120, base + span - 1}, true)
		var live []Range
		t.Repeat(map[string]func(*rapid.T){
			"alloc": func(t *rapid.T) {
				size, align := rapid.Uint64Range(1, 140).Draw(t, "size"), uint64(1)<<rapid.IntRange(0, 6).Draw(t, "shift")
				iova, err := a.Alloc(size, align)
				if err != nil {
					for at := uint64(0); at < span; at += align {
						if free.fits(at, size) || !errors.Is(err, ErrNoIOVA) {
							t.Fatalf("%v, with room at %d", err, at)
						}
					}
					return
				}
				if uint64(iova)%align != 0 || iova < base || !free.fits(uint64(iova-base), size) {
					t.Fatalf("got %#x", iova)
				}
				live = append(live, Range{iova, iova + IOVA(size-1)})
				mark(live[len(live)-1], false)
			},
			"free twice": func(t *rapid.T) {
				if len(live) == 0 {
					t.Skip()
				}
				i := rapid.IntRange(0, len(live)-1).Draw(t, "index")
				r := live[i]
				a.Free(r.First, uint64(r.Last-r.First)+1)
				a.Free(r.First, uint64(r.Last-r.First)+1)
				mark(r, true)
				live = append(live[:i], live[i+1:]...)
			},
		})
	})
}

func TestAllocatorDelaysReuseAndStaysLow(t *testing.T) {
	a := NewAllocator([]Range{{0, 1<<48 - 1}})
	lastUse := map[IOVA]int{}
	for i := range 20 * quarantine {
		iova, err := a.Alloc(4096, 4096)
		if before, used := lastUse[iova]; err != nil || used && i-before <= quarantine {
			t.Fatalf("round %d got %#x, last used in round %d (%v)", i, iova, before, err)
		}
		lastUse[iova] = i
		a.Free(iova, 4096)
	}
	if len(lastUse) > 4*quarantine {
		t.Errorf("one live page wandered over %d addresses", len(lastUse))
	}
}

func TestAllocatorIsConcurrent(t *testing.T) {
	a := NewAllocator([]Range{{0, 1<<20 - 1}})
	var owners sync.Map
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			for range 2000 {
				iova, err := a.Alloc(4096, 4096)
				if _, taken := owners.LoadOrStore(iova, true); taken || err != nil {
					t.Errorf("got %#x, %v", iova, err)
				}
				owners.Delete(iova)
				a.Free(iova, 4096)
			}
		})
	}
	wg.Wait()
}

func TestAllocatorRefusesNonsense(t *testing.T) {
	a := NewAllocator([]Range{{0, math.MaxUint64}})
	for _, c := range [][2]uint64{{0, 1}, {1, 0}, {1, 3}, {math.MaxUint64, 2}} {
		if iova, err := a.Alloc(c[0], c[1]); err == nil {
			t.Errorf("Alloc(%d, %d) = %#x", c[0], c[1], iova)
		}
	}
}

func BenchmarkAllocatorWith60000Live(b *testing.B) {
	a := NewAllocator([]Range{{0, 1<<39 - 1}})
	random := rand.New(rand.NewPCG(1, 2))
	live := make([]struct {
		iova IOVA
		size uint64
	}, 60000)
	replace := func(i int) {
		a.Free(live[i].iova, live[i].size)
		live[i].size = 4096 << random.IntN(10)
		var err error
		if live[i].iova, err = a.Alloc(live[i].size, live[i].size); err != nil {
			b.Fatal(err)
		}
	}
	for i := range live {
		replace(i)
	}
	for b.Loop() {
		replace(random.IntN(len(live)))
	}
}
