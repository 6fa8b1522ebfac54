// Command write is a first RDMA write, between two queue pairs of one card.
//
//	go run ./examples/write emu
//
// Between two hosts, each would make one queue pair, and send the other its
// Endpoint, and the target its region's Remote. Both marshal to text.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"

	_ "github.com/mlx5/mlx5/pkg/emu" // for the device "emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func main() {
	flag.Parse()
	if err := write(context.Background(), flag.Arg(0)); err != nil {
		log.Fatal(err)
	}
}

func write(ctx context.Context, device string) error {
	p, err := port.Open(ctx, device)
	if err != nil {
		return err
	}
	defer p.Close() // and everything made on it

	source, err1 := p.Register(ctx, []byte("hello, RDMA"), hca.Local)
	target, err2 := p.Alloc(ctx, 11, hca.RemoteWrite)
	a, err3 := p.NewRC(ctx, qp.Config{})
	b, err4 := p.NewRC(ctx, qp.Config{})
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		return err
	}
	if err := errors.Join(a.Connect(ctx, b.Endpoint()), b.Connect(ctx, a.Endpoint())); err != nil {
		return err
	}

	if err := a.Write(1, source.All(), target.Remote(), qp.Signalled); err != nil {
		return err
	}
	a.Ring()
	if _, err := a.CQ().Wait(ctx); err != nil {
		return err
	}
	fmt.Printf("%s\n", target.Bytes())
	return nil
}
