package shmem_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/shmem"
)

// count has all PEs increment a word on PE 0 through the value at which it wraps.
func count[T shmem.Integer](pe *shmem.PE, c *shmem.Context, times, index int, wrapsAfter T) {
	const guard = 0x5a5a5a5a
	words, total := get(shmem.Make[T](pe, 4)), T(times*pe.Size())
	want := []T{guard, guard, guard, guard}
	want[index] = wrapsAfter - total/2
	copy(words, want)
	want[index] += total
	must(pe.World().Barrier())
	for range times {
		must(shmem.AtomicInc(c, &words[index], 0))
	}
	if pe.Rank() == 0 { // the others' increments need nothing of the owner
		get(shmem.Wait(c, &words[index], shmem.Equal, want[index]))
	}
	must(pe.World().Barrier())
	if pe.Rank() == 0 {
		same(words, want)
	}
}

func countAll(t *testing.T, j job, times int, prepare func(*shmem.Context) error) {
	t.Helper()
	j.pes = 8
	j.run(t, func(pe *shmem.PE, c *shmem.Context) {
		must(prepare(c))
		count[int32](pe, c, times, 1, -1)
		count[uint32](pe, c, times, 2, math.MaxUint32)
		count[int64](pe, c, times, 1, -1)
		count[uint64](pe, c, times, 2, math.MaxUint32)
	})
}

func TestCounter(t *testing.T) {
	times := porttest.Sized(40, 200, 100_000)
	for _, profile := range []string{"cx6dx", "cx4lx", "ib"} {
		t.Run(profile, func(t *testing.T) {
			countAll(t, job{card: emu.Config{Profile: profile}}, times, (*shmem.Context).Quiet)
		})
	}
	t.Run("one core", func(t *testing.T) {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
		countAll(t, job{}, times, (*shmem.Context).Quiet)
	})
	t.Run("no masked atomics", func(t *testing.T) { countAll(t, job{}, porttest.Sized(5, 20, 2000), shmem.Unmask) })
}

func TestCounterWithLoss(t *testing.T) {
	t.Parallel() // it mostly waits for timers
	j := job{apart: true, card: emu.Config{Loss: 0.01}, config: shmem.Config{Timeout: 4 * time.Second}}
	countAll(t, j, porttest.Sized(15, 50, 100_000), (*shmem.Context).Quiet)
}

// operation is one atomic: what it should make of a word, and its blocking and non-blocking forms.
type operation[T shmem.Integer] struct {
	model func(old, v, compare T) T
	now   func(c *shmem.Context, word *T, v, compare T) (T, error)
	later func(c *shmem.Context, old, word *T, v, compare T) error
	blind func(c *shmem.Context, word *T, v T, pe int) error
}

func operations[T shmem.Integer]() []operation[T] {
	plain := func(model func(old, v T) T, now func(*shmem.Context, *T, T, int) (T, error),
		later func(*shmem.Context, *T, *T, T, int) error, blind func(*shmem.Context, *T, T, int) error,
	) operation[T] {
		return operation[T]{
			func(old, v, _ T) T { return model(old, v) },
			func(c *shmem.Context, word *T, v, _ T) (T, error) { return now(c, word, v, 0) },
			func(c *shmem.Context, old, word *T, v, _ T) error { return later(c, old, word, v, 0) },
			blind,
		}
	}
	return []operation[T]{
		plain(func(old, v T) T { return old + v }, shmem.AtomicFetchAdd, shmem.AtomicFetchAddNBI, shmem.AtomicAdd),
		plain(func(old, v T) T { return old & v }, shmem.AtomicFetchAnd, shmem.AtomicFetchAndNBI, shmem.AtomicAnd),
		plain(func(old, v T) T { return old | v }, shmem.AtomicFetchOr, shmem.AtomicFetchOrNBI, shmem.AtomicOr),
		plain(func(old, v T) T { return old ^ v }, shmem.AtomicFetchXor, shmem.AtomicFetchXorNBI, shmem.AtomicXor),
		plain(func(_, v T) T { return v }, shmem.AtomicSwap, shmem.AtomicSwapNBI, shmem.AtomicSet),
		{
			func(old, _, _ T) T { return old + 1 },
			func(c *shmem.Context, word *T, _, _ T) (T, error) { return shmem.AtomicFetchInc(c, word, 0) },
			func(c *shmem.Context, old, word *T, _, _ T) error { return shmem.AtomicFetchIncNBI(c, old, word, 0) },
			func(c *shmem.Context, word *T, _ T, pe int) error { return shmem.AtomicInc(c, word, pe) },
		},
		{
			model: func(old, _, _ T) T { return old },
			now:   func(c *shmem.Context, word *T, _, _ T) (T, error) { return shmem.AtomicFetch(c, word, 0) },
			later: func(c *shmem.Context, old, word *T, _, _ T) error { return shmem.AtomicFetchNBI(c, old, word, 0) },
		},
		{
			model: func(old, v, compare T) T { return map[bool]T{true: v, false: old}[old == compare] },
			now: func(c *shmem.Context, word *T, v, compare T) (T, error) {
				return shmem.AtomicCompareSwap(c, word, compare, v, 0)
			},
			later: func(c *shmem.Context, old, word *T, v, compare T) error {
				return shmem.AtomicCompareSwapNBI(c, old, word, compare, v, 0)
			},
		},
	}
}

func TestLinearizable(t *testing.T) {
	t.Run("int32", linearizable[int32])
	t.Run("uint64", linearizable[uint64])
}

// linearizable mixes every form of every atomic, from cards that have the masked ones and one that does not.
func linearizable[T shmem.Integer](t *testing.T) { //nolint:thelper // it is a test's body
	type input struct {
		operation[T]
		v, compare T
	}
	var (
		clock   atomic.Int64
		mu      sync.Mutex
		history []porcupine.Operation
	)
	job{pes: 4, apart: true, card: emu.Config{Profile: "cx4lx"}}.run(t, func(pe *shmem.PE, c *shmem.Context) {
		word, random := &get(shmem.Make[T](pe, 2))[1], rand.New(rand.NewPCG(1, uint64(pe.Rank())))
		if pe.Rank() == 3 {
			must(shmem.Unmask(c))
		}
		var old T
		for range porttest.Sized(50, 200, 5000) {
			in := input{operations[T]()[random.IntN(8)], T(random.Uint64()), old}
			event := porcupine.Operation{ClientId: pe.Rank(), Input: in, Call: clock.Add(1)}
			switch form := random.IntN(3); {
			case form == 0 && in.blind != nil:
				must(in.blind(c, word, in.v, 0))
				must(c.Quiet())
			case form == 1:
				must(in.later(c, &old, word, in.v, in.compare))
				must(c.Quiet())
				event.Output = old
			default:
				old = get(in.now(c, word, in.v, in.compare))
				event.Output = old
			}
			event.Return = clock.Add(1)
			mu.Lock()
			history = append(history, event)
			mu.Unlock()
		}
	})
	model := porcupine.Model{
		Init: func() any { return T(0) },
		Step: func(state, in, out any) (bool, any) {
			i := in.(input)
			return out == nil || out == state, i.model(state.(T), i.v, i.compare)
		},
	}
	if !porcupine.CheckOperations(model, history) {
		t.Error("the history is not linearizable")
	}
	i := slices.IndexFunc(history, func(o porcupine.Operation) bool { return o.Output != nil })
	if history[i].Output = history[i].Output.(T) + 12345; porcupine.CheckOperations(model, history) {
		t.Error("a falsified history passes too")
	}
}

// Without a Quiet between them, atomics take the short cuts.
func TestAtomicsInARow(t *testing.T) {
	for _, profile := range []string{"cx6dx", "cx4lx"} {
		job{pes: 1, card: emu.Config{Profile: profile}}.run(t, func(pe *shmem.PE, c *shmem.Context) {
			inARow[uint32](pe, c)
			inARow[int64](pe, c)
			narrow, wide := get(shmem.New[float32](pe)), get(shmem.New[float64](pe))
			must(shmem.AtomicSet(c, narrow, -1.5, 0))
			must(shmem.AtomicSet(c, wide, math.Pi, 0))
			same(get(shmem.AtomicSwap(c, narrow, 2.25, 0)), -1.5)
			same(get(shmem.AtomicSwap(c, wide, math.Inf(-1), 0)), math.Pi)
			same(fmt.Sprint(get(shmem.AtomicFetch(c, narrow, 0)), get(shmem.AtomicFetch(c, wide, 0)), *narrow), "2.25 -Inf 2.25")
		})
	}
}

func inARow[T shmem.Integer](pe *shmem.PE, c *shmem.Context) {
	word, random := get(shmem.New[T](pe)), rand.New(rand.NewPCG(2, 0))
	got, want := make([]T, 2000), make([]T, 2000)
	var value T
	for i := range got {
		op, v := operations[T]()[random.IntN(8)], T(random.Uint64())
		if op.blind != nil && i%2 == 0 {
			must(op.blind(c, word, v, 0))
		} else {
			must(op.later(c, &got[i], word, v, value))
			want[i] = value
		}
		value = op.model(value, v, value)
	}
	must(c.Quiet())
	same(got, want)
	same(*word, value)
}

func TestLock(t *testing.T) {
	const turns = 30
	job{pes: 5}.run(t, func(pe *shmem.PE, c *shmem.Context) {
		lock, total := get(shmem.New[shmem.Lock](pe)), get(shmem.New[int](pe))
		for i := range turns {
			if i%3 != 0 || !get(lock.TryLock(c)) {
				must(lock.Lock(c))
			}
			must(shmem.PutValue(c, total, get(shmem.GetValue(c, total, 1))+1, 1))
			must(lock.Unlock(c))
		}
		must(pe.World().Barrier())
		same(get(shmem.GetValue(c, total, 1)), turns*pe.Size())

		if pe.Rank() == 0 {
			same(get(lock.TryLock(c)), true)
			refused(lock.Lock(c), shmem.ErrLockState)
		}
		must(pe.World().Barrier())
		if pe.Rank() != 0 {
			same(get(lock.TryLock(c)), false)
			refused(lock.Unlock(c), shmem.ErrLockState)
		}
		refused(new(shmem.Lock).Lock(c), shmem.ErrNotSymmetric)
	})
}
