package qp_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	_ "github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Three atomic additions go to the card with one doorbell, and end with one completion.
func ExampleRC_FetchAdd() {
	ctx := context.Background()
	p, err := port.Open(ctx, "emu")
	check(err)
	defer p.Close()
	client, err1 := p.NewRC(ctx, qp.Config{})
	server, err2 := p.NewRC(ctx, qp.Config{})
	counter, err3 := p.Alloc(ctx, 8, hca.RemoteAtomic)
	old, err4 := p.Alloc(ctx, 8, hca.Local)
	check(errors.Join(err1, err2, err3, err4))
	check(errors.Join(client.Connect(ctx, server.Endpoint()), server.Connect(ctx, client.Endpoint())))

	check(client.FetchAdd(1, old.All(), counter.Remote(), 10, 0))
	check(client.FetchAdd(2, old.All(), counter.Remote(), 10, 0))
	check(client.FetchAdd(3, old.All(), counter.Remote(), 10, qp.Signalled))
	client.Ring()
	done, err := client.CQ().Wait(ctx)
	check(err)
	fmt.Println(done.Op(), done.ID, "found", client.Old64(old.Bytes()))
	// Output: fetch-add 3 found 20
}
