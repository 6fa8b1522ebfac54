package shmem_test

import (
	"errors"
	"fmt"
	"math/bits"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/shmem"
)

// exercise checks every collective on a team, with blocks of some length.
func exercise(team *shmem.Team, symmetric []byte, length int) {
	me, n := team.Rank(), team.Size()
	for _, root := range []int{0, n / 2, n - 1} {
		data := pattern(length, me)
		must(shmem.Broadcast(team, data, root))
		same(data, pattern(length, root))
	}

	var equal, unequal, sent, received []byte
	sum := make([]byte, length)
	for rank := range n {
		equal, unequal = append(equal, pattern(length, rank)...), append(unequal, pattern(length*(rank%3)/2, rank)...)
		sent, received = append(sent, pattern(length, me, rank)...), append(received, pattern(length, rank, me)...)
		for i, b := range pattern(length, rank) {
			sum[i] += b
		}
	}
	got := pattern(length, me)
	must(shmem.Reduce(team, got, got, shmem.Sum))
	same(got, sum)

	got = make([]byte, n*length)
	must(shmem.CollectEqual(team, got, pattern(length, me)))
	same(string(got), string(equal))
	same(string(got[:get(shmem.Collect(team, got, pattern(length*(me%3)/2, me)))]), string(unequal))
	must(shmem.AllToAll(team, symmetric, sent))
	same(string(symmetric[:n*length]), string(received))
}

func TestCollectives(t *testing.T) {
	for _, pes := range []int{1, 2, 3, 4, 7} {
		t.Run(fmt.Sprint(pes), func(t *testing.T) {
			job{pes: pes, apart: pes == 3}.run(t, func(pe *shmem.PE, _ *shmem.Context) {
				symmetric := get(shmem.Make[byte](pe, 400_000))
				for _, length := range []int{0, 1, 256, 257, 200_000 / pes} {
					exercise(pe.World(), symmetric, length)
				}
			})
		})
	}
}

func TestCombiners(t *testing.T) {
	job{pes: 3}.run(t, func(pe *shmem.PE, _ *shmem.Context) {
		own, got := []int32{[]int32{-7, 3, 13}[pe.Rank()]}, []int32{0}
		for want, combine := range map[int32]func(into, from []int32){
			9: shmem.Sum[int32], -273: shmem.Product[int32], -7: shmem.Min[int32], 13: shmem.Max[int32],
			1: shmem.And[int32], -1: shmem.Or[int32], -9: shmem.Xor[int32],
		} {
			got[0] = own[0]
			combine(got, []int32{[]int32{3, 13, -7}[pe.Rank()]})
			combine(got, []int32{[]int32{13, -7, 3}[pe.Rank()]})
			same(got[0], want)
		}
		// Rounding depends on the order, and must not differ between members.
		sum, sums := []float64{[]float64{1e16, 1, -1e16}[pe.Rank()]}, make([]float64, 3)
		must(shmem.Reduce(pe.World(), sum, sum, shmem.Sum))
		must(shmem.CollectEqual(pe.World(), sums, sum))
		same(sums, slices.Repeat(sum, 3))
	})
}

func TestBarrierHoldsAll(t *testing.T) {
	var arrived atomic.Int64
	job{pes: 6}.run(t, func(pe *shmem.PE, _ *shmem.Context) {
		for round := range int64(100) {
			arrived.Add(1)
			must(pe.World().Barrier())
			same(arrived.Load()/6, round+1)
			must(pe.World().Sync())
		}
	})
}

func TestTeams(t *testing.T) {
	job{pes: 7}.run(t, func(pe *shmem.PE, _ *shmem.Context) {
		world, me, symmetric := pe.World(), pe.Rank(), get(shmem.Make[byte](pe, 8000))
		even := get(world.Split(6, -2, 4))
		if same(even != nil, me%2 == 0); even != nil {
			same([]int{even.Rank(), even.Translate(1, world), world.Translate(3, even)}, []int{3 - me/2, 4, -1})
			private := get(pe.NewContext())
			must(even.SetContext(private))
			exercise(even, symmetric, 1000)
			if pair := get(even.Split(1, 2, 2)); pair != nil {
				same([]int{pair.Translate(0, world), pair.Translate(1, world)}, []int{4, 0})
				exercise(pair, symmetric, 9)
				must(pair.Close())
			}
			must(errors.Join(even.Close(), even.Close(), private.Close()))
			refused(even.Barrier(), shmem.ErrClosed)
		}
		row, column, err := world.Split2D(3)
		must(err)
		same([]int{row.Rank(), row.Size(), column.Rank(), column.Size()}, []int{me % 3, min(3, 7-me/3*3), me / 3, (9 - me%3) / 3})
		exercise(row, symmetric, 300)
		exercise(column, symmetric, 30)
	})
}

func TestScale(t *testing.T) {
	sizes := []int{8, 32}
	if porttest.Long() {
		sizes = append(sizes, 64, 128, 256)
	}
	for _, pes := range sizes {
		before := goMemory()
		job{pes: pes, config: shmem.Config{HeapSize: 4096}}.run(t, func(pe *shmem.PE, _ *shmem.Context) {
			must(pe.World().Barrier())
			sum := []int{pe.Rank()}
			must(shmem.Reduce(pe.World(), sum, sum, shmem.Sum))
			same(sum[0], pes*(pes-1)/2)
			if pe.Rank() == 0 { // the others wait in Finalize
				usage := pe.Port().Device().Usage()
				t.Logf("%d PEs: %+v, and %d KiB of Go memory for each, the emulator's included", pes, usage, (goMemory()-before)/pes>>10)
				// Both ends of a connection for each round, and of one to watch the next PE.
				same(usage.Objects["queue pair"]/pes, 2*bits.Len(uint(pes-1))+2)
			}
		})
	}
}

func goMemory() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc + stats.StackInuse)
}
