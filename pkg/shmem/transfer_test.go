package shmem_test

import (
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/mlx5/mlx5/internal/laps"
	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/shmem"
)

func TestPutAndGet(t *testing.T) {
	const most = 600_000 // more than twice the staging buffer
	job{pes: 2, apart: true, config: shmem.Config{HeapSize: 2 << 20}}.run(t, func(pe *shmem.PE, c *shmem.Context) {
		other, target := 1-pe.Rank(), get(shmem.Make[byte](pe, most+2))
		for _, local := range [][]byte{make([]byte, most), get(shmem.Make[byte](pe, most))} {
			for _, length := range []int{0, 1, 28, 29, 65, 220, 221, 8192, 8193, 32769, most} {
				for mode := range 2 {
					data, local := pattern(length, pe.Rank(), length, mode), local[:length]
					clear(target)
					must(pe.World().Barrier())
					if copy(local, data); mode == 0 {
						must(shmem.Put(c, target[1:], local, other))
						clear(local)
					} else { // the second half takes the short cut
						must(shmem.PutNBI(c, target[1:], local[:length/2], other))
						must(shmem.PutNBI(c, target[1+length/2:], local[length/2:], other))
					}
					must(pe.World().Barrier())
					same(target[:length+2], slices.Concat([]byte{0}, pattern(length, other, length, mode), []byte{0}))

					if clear(local); mode == 0 {
						must(shmem.Get(c, local, target[1:][:length], other))
					} else {
						must(shmem.GetNBI(c, local, target[1:][:length], other))
						must(c.Quiet())
					}
					same(local, data)
					must(pe.World().Sync())
				}
			}
		}
	})
}

func TestValuesAndStrides(t *testing.T) {
	type particle struct {
		Position [3]float64
		Charge   int8
	}
	job{pes: 2}.run(t, func(pe *shmem.PE, c *shmem.Context) {
		other, p, big := 1-pe.Rank(), get(shmem.New[particle](pe)), get(shmem.New[[300]byte](pe))
		must(shmem.PutValue(c, p, particle{[3]float64{1, 2, 3}, int8(other)}, other))
		must(shmem.PutValue(c, big, [300]byte{299: 7}, other))
		row := get(shmem.Make[int16](pe, 7))
		must(shmem.PutStrided(c, row, []int16{1, 2, 3, 4, 5}, shmem.Stride{Dst: 3, Src: 2, Count: 3}, other))
		must(pe.World().Barrier())
		same(*p, particle{[3]float64{1, 2, 3}, int8(pe.Rank())})
		same(get(shmem.GetValue(c, big, other))[299], 7)
		same(row, []int16{1, 0, 0, 3, 0, 0, 5})
		back := make([]int16, 5)
		must(shmem.GetStrided(c, back, row, shmem.Stride{Dst: 2, Src: 3, Count: 3}, other))
		same(back, []int16{1, 0, 3, 0, 5})
	})
}

func TestSignalsAndWaits(t *testing.T) {
	const length = 40_000
	job{pes: 3, apart: true}.run(t, func(pe *shmem.PE, c *shmem.Context) {
		data, signals := get(shmem.Make[byte](pe, 3*length)), get(shmem.Make[uint64](pe, 3))
		raised := func(_ int, word uint64) bool { return word == 7 }
		same(get(shmem.TestAny(c, signals, raised)), -1)
		same(get(shmem.Test(c, &signals[1], shmem.Greater, 0)), false)
		same(get(shmem.WaitAny(c, signals[:0], raised)), -1)
		must(pe.World().Sync())
		own, signal := data[pe.Rank()*length:], shmem.Signal{Word: &signals[pe.Rank()], Value: 7}
		switch pe.Rank() {
		case 1:
			must(shmem.PutSignal(c, own, pattern(length, 1), signal, 0))
		case 2:
			signal.Op, signal.Value = shmem.SignalAdd, 3
			must(shmem.PutSignalNBI(c, own, nil, signal, 0))
			signal.Value = 4
			must(shmem.PutSignalNBI(c, own, pattern(length, 2), signal, 0))
		default:
			first := get(shmem.WaitAny(c, signals, raised))
			same(data[first*length:][:length], pattern(length, first))
			same(len(get(shmem.WaitSome(c, nil, signals, raised))) > 0, true)
			must(shmem.WaitAll(c, signals[1:], raised))
			same(data[length:], append(pattern(length, 1), pattern(length, 2)...))
			same(get(shmem.TestSome(c, []int{9}, signals, raised)), []int{9, 1, 2})
			same(get(shmem.TestAll(c, signals, raised)), false)
			for comparison, want := range []string{"-+-", "+-+", "+--", "++-", "--+", "-++"} {
				for i := range 3 {
					same(get(shmem.Test(c, &signals[1], shmem.Comparison(comparison), uint64(6+i))), want[i] == '+')
				}
			}
		}
	})
}

func TestPrivateContexts(t *testing.T) {
	job{pes: 3}.run(t, func(pe *shmem.PE, _ *shmem.Context) {
		total, failures := get(shmem.New[int64](pe)), make([]error, 4)
		var running sync.WaitGroup
		for i := range failures {
			c := get(pe.NewContext())
			running.Go(func() {
				for n := range 300 {
					failures[i] = errors.Join(failures[i], shmem.AtomicInc(c, total, n%3))
				}
				failures[i] = errors.Join(failures[i], c.Close(), c.Close())
				if err := shmem.AtomicInc(c, total, 0); !errors.Is(err, shmem.ErrClosed) {
					failures[i] = errors.Join(errors.New("a closed context is not refused"), err)
				}
			})
		}
		running.Wait()
		must(errors.Join(failures...))
		must(pe.World().Sync())
		same(*total, 1200)
	})
}

func TestObserver(t *testing.T) {
	var calls []shmem.Call
	observe := func(call shmem.Call) { calls = append(calls, call) }
	job{pes: 1, config: shmem.Config{Observer: observe}}.run(t, func(pe *shmem.PE, c *shmem.Context) {
		word := get(shmem.New[int32](pe))
		for range 2 {
			must(shmem.AtomicInc(c, word, 0))
			must(shmem.PutValue(c, word, 1, 0))
		}
		refused(shmem.AtomicXor(c, word, 1, 5), shmem.ErrNoSuchPE)
		must(pe.World().Barrier())
	})
	var names []string
	for _, call := range calls {
		names = append(names, call.Name)
	}
	if want := []string{"New", "AtomicInc", "PutValue", "AtomicInc", "PutValue", "AtomicXor", "Barrier", "Finalize"}; !slices.Equal(names, want) {
		t.Fatalf("saw %v, want %v", names, want)
	}
	if bad := calls[5]; bad.Target != 5 || bad.Bytes != 4 || bad.Err == nil || bad.Start.Before(calls[4].Start) || calls[6].Duration <= 0 {
		t.Errorf("saw %+v", calls[4:7])
	}
}

// stopped runs a program on a card that stands still meanwhile, and shows it the send ring.
func stopped(t *testing.T, program func(c *shmem.Context, words []int64, ring []byte)) {
	t.Helper()
	const slots = 1024
	stand, err := laps.NewStand(t.Context())
	porttest.Check(t, err)
	defer stand.Close()
	var (
		pe    *shmem.PE
		words []int64
	)
	porttest.Check(t, stand.Running(t.Context(), func() (err error) {
		if pe, err = (shmem.Config{Port: stand.Port, HeapSize: 1 << 16, QueueDepth: slots - 16}).Init(t.Context()); err != nil {
			return err
		}
		if words, err = shmem.Make[int64](pe, 512); err != nil {
			return err
		}
		return errorOf(shmem.GetValue(pe.Context(), &words[0], 0))
	}))
	program(pe.Context(), words, stand.PlayerOf(slots).Queues[0].Sends[64:])
	porttest.Check(t, stand.Running(t.Context(), pe.Finalize))
}

func TestPostingAllocatesNothing(t *testing.T) {
	stopped(t, func(c *shmem.Context, words []int64, _ []byte) {
		allocations := testing.AllocsPerRun(100, func() {
			var local [40]int64
			porttest.Check(t, errors.Join(
				shmem.PutValue(c, &words[0], 1, 0), shmem.Put(c, words, local[:20], 0), shmem.Put(c, words, local[:], 0), c.Fence(),
				shmem.PutNBI(c, words, words[256:], 0), shmem.AtomicInc(c, &words[0], 0), shmem.AtomicXor(c, &words[0], 1, 0)))
		})
		if allocations != 0 {
			t.Errorf("%v allocations", allocations)
		}
	})
}

// A card may let a write overtake an atomic, although the emulator does not, so this looks at the requests.
func TestFenceMarksTheNextRequest(t *testing.T) {
	stopped(t, func(c *shmem.Context, words []int64, ring []byte) {
		inc, put := func() error { return shmem.AtomicInc(c, &words[0], 0) }, func() error { return shmem.PutValue(c, &words[1], 1, 0) }
		porttest.Check(t, errors.Join(inc(), inc(), c.Fence(), put(), put(), inc(), c.Fence(), c.Fence(), put(), put()))
		for i, want := range "--f--f-" {
			if fenced := qp.Flags(ring[64*i+11])&qp.Fence != 0; fenced != (want == 'f') {
				t.Errorf("request %d: fenced is %v", i, fenced)
			}
		}
	})
}
