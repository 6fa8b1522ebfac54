// Sort is a bucket sort: each PE sends its random keys to the PEs whose ranges hold them, and sorts what it gets.
//
//	MLX5_DEVICE=emu,lan=/tmp/lan mpiexec.hydra -n 4 ./sort
//	MLX5_DEVICE=emu ./sort -goroutines 8
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
	"slices"

	_ "github.com/mlx5/mlx5/pkg/emu" // for MLX5_DEVICE=emu
	"github.com/mlx5/mlx5/pkg/shmem"
)

func main() {
	log.SetFlags(0)
	var config shmem.Config
	flag.IntVar(&config.Goroutines, "goroutines", 0, "run this many PEs in one process, without a launcher")
	count := flag.Uint("keys", 100_000, "keys on each PE; for many millions, raise "+shmem.HeapSizeVariable)
	flag.Parse()
	err := config.Run(context.Background(), func(pe *shmem.PE) error {
		keys, random := make([]uint32, *count), rand.New(rand.NewPCG(1, uint64(pe.Rank())))
		for i := range keys {
			keys[i] = random.Uint32()
		}
		sorted, err := bucketSort(pe, keys)
		if err != nil {
			return err
		}
		return verify(pe, keys, sorted)
	})
	if err != nil {
		log.Fatal("sort: ", err)
	}
}

func owner(key uint32, pes int) int { return int(uint64(key) * uint64(pes) >> 32) }

// bucketSort returns this PE's part of all the keys, in order.
func bucketSort(pe *shmem.PE, keys []uint32) ([]uint32, error) {
	world, buckets, sizes := pe.World(), make([][]uint32, pe.Size()), make([]int, pe.Size())
	for _, key := range keys {
		to := owner(key, pe.Size())
		buckets[to] = append(buckets[to], key)
		sizes[to]++
	}

	// Each PE learns how much is coming from each other, and answers with where to put it.
	incoming, err := shmem.Make[int](pe, pe.Size())
	if err != nil {
		return nil, err
	}
	if err := shmem.AllToAll(world, incoming, sizes); err != nil {
		return nil, err
	}
	starts, total := make([]int, pe.Size()), 0
	for from, size := range incoming {
		starts[from], total = total, total+size
	}
	if err := shmem.AllToAll(world, incoming, starts); err != nil {
		return nil, err
	}

	// A symmetric slice has the same length everywhere.
	most := []int{total}
	if err := shmem.Reduce(world, most, most, shmem.Max); err != nil {
		return nil, err
	}
	received, err := shmem.Make[uint32](pe, most[0])
	if err != nil {
		return nil, err
	}
	for step := range pe.Size() {
		to := (pe.Rank() + step) % pe.Size() // so that not all begin with PE 0
		if err := shmem.Put(pe.Context(), received[incoming[to]:], buckets[to], to); err != nil {
			return nil, err
		}
	}
	if err := world.Barrier(); err != nil {
		return nil, err
	}
	slices.Sort(received[:total])
	return received[:total], nil
}

// verify checks that each key is with its owner, and that the job has the keys it began with.
func verify(pe *shmem.PE, keys, sorted []uint32) error {
	if !slices.IsSorted(sorted) || slices.ContainsFunc(sorted, func(key uint32) bool { return owner(key, pe.Size()) != pe.Rank() }) {
		return errors.New("a key is out of place")
	}
	sums := []uint64{uint64(len(keys)), uint64(len(sorted)), checksum(keys), checksum(sorted)}
	if err := shmem.Reduce(pe.World(), sums, sums, shmem.Sum); err != nil {
		return err
	}
	if sums[0] != sums[1] || sums[2] != sums[3] {
		return fmt.Errorf("%d keys with the checksum %x became %d with %x", sums[0], sums[2], sums[1], sums[3])
	}
	if pe.Rank() == 0 {
		fmt.Printf("%d PEs sorted %d keys: ok\n", pe.Size(), sums[0])
	}
	return nil
}

// checksum does not depend on the order.
func checksum(keys []uint32) (sum uint64) {
	for _, key := range keys {
		sum += rand.NewPCG(1, uint64(key)).Uint64()
	}
	return sum
}
