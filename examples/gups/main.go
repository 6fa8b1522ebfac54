// Gups makes random updates to a table that is spread over all PEs, and checks every word of it.
//
//	MLX5_DEVICE=emu,lan=/tmp/lan mpiexec.hydra -n 4 ./gups
//	MLX5_DEVICE=emu ./gups -goroutines 8
package main

import (
	"context"
	"flag"
	"fmt"
	"iter"
	"log"
	"math/rand/v2"
	"slices"
	"time"

	_ "github.com/mlx5/mlx5/pkg/emu" // for MLX5_DEVICE=emu
	"github.com/mlx5/mlx5/pkg/shmem"
)

var (
	goroutines = flag.Int("goroutines", 0, "run this many PEs in one process, without a launcher")
	words      = flag.Int("words", 4096, "words of the table on each PE")
	count      = flag.Uint("updates", 16384, "updates by each PE")
)

func main() {
	log.SetFlags(0)
	if flag.Parse(); *words < 1 {
		log.Fatal("gups: -words must be at least 1")
	}
	if err := (shmem.Config{Goroutines: *goroutines, HeapSize: 8 * *words}).Run(context.Background(), gups); err != nil {
		log.Fatal("gups: ", err)
	}
}

// update is a value to fold into one word on one PE.
type update struct {
	pe, index int
	value     uint64
}

// updates returns those that a PE makes. Any PE can work them out.
func updates(rank, pes int) iter.Seq[update] {
	return func(yield func(update) bool) {
		random := rand.New(rand.NewPCG(1, uint64(rank)))
		for range *count {
			if !yield(update{random.IntN(pes), random.IntN(*words), random.Uint64()}) {
				return
			}
		}
	}
}

func gups(pe *shmem.PE) error {
	table, err := shmem.Make[uint64](pe, *words)
	if err != nil {
		return err
	}
	start := time.Now()
	for u := range updates(pe.Rank(), pe.Size()) {
		if err := shmem.AtomicXor(pe.Context(), &table[u.index], u.value, u.pe); err != nil {
			return err
		}
	}
	if err := pe.World().Barrier(); err != nil {
		return err
	}
	elapsed := time.Since(start)

	// Replaying everyone's updates on the processor must bring this PE's part back to zeros.
	for rank := range pe.Size() {
		for u := range updates(rank, pe.Size()) {
			if u.pe == pe.Rank() {
				table[u.index] ^= u.value
			}
		}
	}
	if i := slices.IndexFunc(table, func(word uint64) bool { return word != 0 }); i >= 0 {
		return fmt.Errorf("word %d of the table is wrong", i)
	}
	if err := pe.World().Barrier(); err != nil || pe.Rank() != 0 {
		return err
	}
	total := uint64(*count) * uint64(pe.Size())
	fmt.Printf("%d PEs made %d updates in %v, %.6f GUPS on %s: ok\n",
		pe.Size(), total, elapsed.Round(time.Millisecond), float64(total)/float64(elapsed), pe.Port().Device().Info().Name)
	return nil
}
