package perf_test

import (
	"context"
	"fmt"
	"log"

	_ "github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/perf"
	"github.com/mlx5/mlx5/pkg/port"
)

func ExampleLoopback() {
	ctx := context.Background()
	p, err := port.Open(ctx, "emu")
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()

	results, err := perf.Loopback(ctx, p, perf.Config{Op: perf.Read, Size: 4096, Iterations: 100})
	if err != nil {
		log.Print(err)
	}
	for _, r := range results {
		fmt.Println(r.Iterations, "reads of", r.Size, "bytes; measured:", r.Bandwidth.Average > 0)
	}
	// Output: 100 reads of 4096 bytes; measured: true
}
