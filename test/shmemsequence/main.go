// Command shmemsequence makes a seeded sequence of puts, gets, atomics and collectives whose
// outcome does not depend on timing. After each step, every PE writes a digest of its
// memory to LOG.RANK. Its twin, testdata/shmem_sequence.c, must write the same.
//
//	shmemsequence SEED LOG [RANK THAT IS KILLED]
package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"strconv"

	_ "github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/shmem"
)

const words, few, most, steps = 4096, 4, 200, 400

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func get[T any](value T, err error) T {
	must(err)
	return value
}

// generator is SplitMix64.
type generator uint64

func (g *generator) next() uint64 {
	*g += 0x9e3779b97f4a7c15
	z := uint64(*g)
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}

func (g *generator) pick(n int) int { return int(g.next() % uint64(n)) }

func digest(parts ...any) uint64 {
	sum := uint64(1)
	for _, part := range parts {
		for _, b := range get(binary.Append(nil, binary.NativeEndian, part)) {
			sum = (sum ^ uint64(b)) * 0x100000001b3
		}
	}
	return sum
}

// commuting is how many of the atomics give the same outcome in any order, so that all PEs can aim them at one.
const commuting = 5

func atomic[T uint32 | uint64](c *shmem.Context, op int, word *T, v T, to int) T {
	switch op {
	case 0:
		must(shmem.AtomicInc(c, word, to))
	case 1:
		must(shmem.AtomicAdd(c, word, v, to))
	case 2:
		must(shmem.AtomicAnd(c, word, v|v<<7, to))
	case 3:
		must(shmem.AtomicOr(c, word, v&(v<<7), to))
	case 4:
		must(shmem.AtomicXor(c, word, v, to))
	case 5:
		must(shmem.AtomicSet(c, word, v, to))
	case 6:
		return get(shmem.AtomicFetch(c, word, to))
	case 7:
		return get(shmem.AtomicFetchInc(c, word, to))
	case 8:
		return get(shmem.AtomicFetchAdd(c, word, v, to))
	case 9:
		return get(shmem.AtomicFetchAnd(c, word, v, to))
	case 10:
		return get(shmem.AtomicFetchOr(c, word, v, to))
	case 11:
		return get(shmem.AtomicFetchXor(c, word, v, to))
	case 12:
		return get(shmem.AtomicSwap(c, word, v, to))
	default:
		return get(shmem.AtomicCompareSwap(c, word, get(shmem.AtomicFetch(c, word, to))+v&1, v, to))
	}
	return 0
}

var reductions = []func(into, from []int64){
	shmem.Sum[int64], shmem.Product[int64], shmem.Min[int64], shmem.Max[int64], shmem.And[int64], shmem.Or[int64], shmem.Xor[int64],
}

type state struct {
	*shmem.PE
	odd            *shmem.Team
	table, in, out []int64
	narrow         []uint32
	wide           []uint64
}

func (s *state) step(g *generator) (kind, op int) {
	c, world, me, pes, in, out := s.Context(), s.World(), s.Rank(), s.Size(), s.in, s.out
	kind, to, root, n, at := g.pick(16), (me+g.pick(pes))%pes, g.pick(pes), 1+g.pick(most), g.pick(words-4*most)
	near, far, op := 1+g.pick(3), 1+g.pick(3), g.pick(14)
	there, aim := s.table[at:], to
	if op < commuting {
		aim = root
	}
	switch kind {
	case 0:
		must(shmem.Put(c, there, in[:n], to))
	case 1:
		must(shmem.PutNBI(c, there, in[:n], to))
		must(c.Fence())
		must(shmem.PutValue(c, &there[0], in[n], to))
	case 2:
		must(shmem.PutStrided(c, there, in, shmem.Stride{Dst: far, Src: near, Count: n}, to))
	case 3:
		must(shmem.Get(c, out, there[:n], to))
		out[n] = get(shmem.GetValue(c, &there[0], root))
	case 4:
		must(shmem.GetStrided(c, out, there, shmem.Stride{Dst: near, Src: far, Count: n}, to))
	case 5, 6, 7:
		out[0] = int64(atomic(c, op, &s.narrow[at%few], uint32(in[0]), aim))
	case 8, 9, 10:
		out[0] = int64(atomic(c, op, &s.wide[at%few], uint64(in[0]), aim))
	case 11:
		must(shmem.Broadcast(world, out[:copy(out, in[:n])], root))
	case 12:
		if op%2 == 1 {
			must(shmem.CollectEqual(world, out, in[:n]))
		} else {
			get(shmem.Collect(world, out, in[:1+(n+me)%7]))
		}
	case 13:
		must(shmem.AllToAll(world, out, in[:pes*[]int{far, n}[op%2]]))
	default:
		if team := []*shmem.Team{world, s.odd}[kind-14]; team != nil {
			must(shmem.Reduce(team, out, in[:n], reductions[op%7]))
		}
	}
	return kind, op
}

func main() {
	log.SetFlags(0)
	pe := get(shmem.Config{HeapSize: 1 << 17}.Init(context.Background()))
	s := state{
		pe, get(pe.World().Split(1, 2, pe.Size()/2)),
		get(shmem.Make[int64](pe, words)), make([]int64, words), get(shmem.Make[int64](pe, words)),
		get(shmem.Make[uint32](pe, few)), get(shmem.Make[uint64](pe, few)),
	}
	common := generator(get(strconv.ParseUint(os.Args[1], 10, 64)))
	own, digests := common+generator(1000*(pe.Rank()+1)), get(os.Create(fmt.Sprint(os.Args[2], ".", pe.Rank())))
	for step := range steps {
		if step == 10 && len(os.Args) > 3 && os.Args[3] == strconv.Itoa(pe.Rank()) {
			must(get(os.FindProcess(os.Getpid())).Kill())
		}
		for i := range words {
			s.in[i], s.out[i] = int64(own.next()), 0
		}
		must(pe.World().Barrier())
		kind, op := s.step(&common)
		must(pe.World().Barrier())
		get(fmt.Fprintf(digests, "step %d kind %d op %d: %016x\n", step, kind, op, digest(s.table, s.out, s.narrow, s.wide)))
	}
	must(digests.Close())
	must(pe.Finalize())
}
