package cq_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Every request ends once, also when its queue pair is closed under it.
func ExampleQueue_Next() {
	ctx := context.Background()
	p, err := port.Open(ctx, "emu")
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()
	q, err := p.NewRC(ctx, qp.Config{})
	if err == nil {
		err = errors.Join(q.Recv(7, hca.Span{}), q.Close())
	}
	for err == nil {
		done, ok, polled := q.CQ().Next()
		if failed, isRequest := errors.AsType[*cq.Error](polled); isRequest {
			fmt.Println(failed.Op, failed.ID, "was", failed.Syndrome)
		} else if err = polled; ok {
			fmt.Println(done.Op(), done.ID, "is done")
		}
	}
	fmt.Println("the queue is", err)
	// Output:
	// receive 7 was flushed
	// the queue is closed
}
