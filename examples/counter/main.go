// Counter has every PE increment four counters on PE 0, one of each integer type, and checks the totals.
//
//	MLX5_DEVICE=emu,lan=/tmp/lan mpiexec.hydra -n 4 ./counter
//	MLX5_DEVICE=emu ./counter -goroutines 8
package main

import (
	"context"
	"flag"
	"fmt"
	"log"

	_ "github.com/mlx5/mlx5/pkg/emu" // for MLX5_DEVICE=emu
	"github.com/mlx5/mlx5/pkg/shmem"
)

func main() {
	log.SetFlags(0)
	config := shmem.Config{HeapSize: 4096}
	flag.IntVar(&config.Goroutines, "goroutines", 0, "run this many PEs in one process, without a launcher")
	times := flag.Uint("n", 2000, "increments of each counter by each PE")
	flag.Parse()
	err := config.Run(context.Background(), func(pe *shmem.PE) error {
		for _, count := range []func(*shmem.PE, uint) error{count[int32], count[uint32], count[int64], count[uint64]} {
			if err := count(pe, *times); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		log.Fatal("counter: ", err)
	}
}

func count[T shmem.Integer](pe *shmem.PE, times uint) error {
	words, err := shmem.Make[T](pe, 2)
	if err != nil {
		return err
	}
	counter, neighbour := &words[0], &words[1]
	for range times {
		if err := shmem.AtomicInc(pe.Context(), counter, 0); err != nil {
			return err
		}
	}
	if err := pe.World().Barrier(); err != nil || pe.Rank() != 0 {
		return err
	}
	if want := T(times) * T(pe.Size()); *counter != want || *neighbour != 0 {
		return fmt.Errorf("the %T counter is %d and its neighbour %d, not %d and 0", want, *counter, *neighbour, want)
	}
	fmt.Printf("%T: %d PEs counted to %d: ok\n", *counter, pe.Size(), *counter)
	return nil
}
