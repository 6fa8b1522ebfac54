package shmem_test

import (
	"context"
	"fmt"
	"log"

	_ "github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/shmem"
)

// Under a launcher, call shmem.Run(ctx, program) instead.
func Example() {
	program := func(pe *shmem.PE) error {
		visits, err := shmem.New[int64](pe)
		if err != nil {
			return err
		}
		if err := shmem.AtomicInc(pe.Context(), visits, 0); err != nil {
			return err
		}
		if err := pe.World().Barrier(); err != nil {
			return err
		}
		if pe.Rank() == 0 {
			fmt.Println(*visits, "visits")
		}
		return nil
	}
	if err := (shmem.Config{Device: "emu", Goroutines: 4}).Run(context.Background(), program); err != nil {
		log.Fatal(err)
	}
	// Output: 4 visits
}
