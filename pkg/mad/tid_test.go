package mad

import (
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"
)

func TestNextKeepsTheOwner(t *testing.T) {
	for _, c := range []struct {
		layout    TIDLayout
		tid, next TID
	}{
		{Counter32, 0xaabbccdd_ffffffff, 0xaabbccdd_00000000},
		{Owner24, 0xaabbcc_ffff_123456, 0xaabbcc_0000_123456},
		{Owner24, Owner24.TID(0xaabbcc, 0x00ff), 0xaabbcc_0100_000000},
	} {
		if got := c.layout.Next(c.tid); got != c.next {
			t.Errorf("after %#x came %#x, want %#x", c.tid, got, c.next)
		}
	}
	rapid.Check(t, func(t *rapid.T) {
		l, tid := TIDLayout(rapid.IntRange(0, 1).Draw(t, "layout")), TID(rapid.Uint64().Draw(t, "tid"))
		if next := l.Next(tid); l.Owner(next) != l.Owner(tid) || uint16(l.Counter(next)-l.Counter(tid)) != 1 {
			t.Fatalf("after %#x came %#x", tid, next)
		}
	})
}

func TestTIDsRunOut(t *testing.T) {
	a := NewTIDAllocator(Owner24, 0)
	for range MaxTIDs {
		if _, err := a.Acquire(); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := a.Acquire(); !errors.Is(err, ErrTIDsExhausted) {
		t.Fatalf("got %v", err)
	}
	free := Owner24.TID(0, 777)
	a.Release(free)
	if got, err := a.Acquire(); got != free || err != nil {
		t.Fatalf("got %#x, %v; want the only free id", got, err)
	}
}

// churn keeps a few ids from start to end, which every wrap must pass over, and a
// moving window of others.
func churn(t *testing.T, a *TIDAllocator, draws int, mark func(TID) *atomic.Bool) {
	t.Helper()
	const kept, moving = 8, 32
	var held [kept + moving]TID
	for i := range draws {
		slot := &held[kept+i%moving]
		if i < kept {
			slot = &held[i]
		}
		if *slot != 0 {
			mark(*slot).Store(false)
			a.Release(*slot)
		}
		tid, err := a.Acquire()
		if err != nil || a.layout.Owner(tid) != a.layout.Owner(a.first) || mark(tid).Swap(true) {
			t.Errorf("draw %d gave %#x, %v", i, tid, err)
			return
		}
		*slot = tid
	}
}

func TestTIDsInFlightAreDistinct(t *testing.T) {
	const goroutines = 64
	draws := 10_000_000
	if testing.Short() {
		draws /= 20
	}
	for name, layout := range map[string]TIDLayout{"Counter32": Counter32, "Owner24": Owner24} {
		t.Run(name, func(t *testing.T) {
			const owner = 0xabcdef
			first := layout.TID(owner, ^uint32(0)-100_000) // both counters wrap
			a, marks := NewTIDAllocator(layout, first), make([]atomic.Bool, 2*draws)
			mark := func(tid TID) *atomic.Bool {
				if layout == Owner24 {
					return &marks[layout.Counter(tid)]
				}
				return &marks[layout.Counter(tid)-layout.Counter(first)]
			}
			var (
				all   sync.WaitGroup
				start = make(chan struct{})
			)
			for range goroutines {
				all.Go(func() {
					<-start
					churn(t, a, draws/goroutines, mark)
				})
			}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			close(start)
			all.Wait()
			runtime.ReadMemStats(&after)
			t.Logf("%d draws by %d goroutines; the process allocated %d times", draws, goroutines, after.Mallocs-before.Mallocs)
			if n := testing.AllocsPerRun(MaxTIDs+1, func() { tid, _ := a.Acquire(); a.Release(tid) }); n != 0 || after.Mallocs-before.Mallocs > 1000 {
				t.Errorf("%v allocations a draw", n)
			}
		})
	}
}

func BenchmarkTID(b *testing.B) {
	a := NewTIDAllocator(Counter32, 0)
	for b.Loop() {
		tid, _ := a.Acquire()
		a.Release(tid)
	}
}
