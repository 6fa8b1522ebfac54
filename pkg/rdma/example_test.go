package rdma_test

import (
	"context"
	"fmt"
	"io"
	"log"

	_ "github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/rdma"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// A server offers memory, and a client reads it. Here one port is both.
func Example() {
	ctx := context.Background()
	p := must(port.Open(ctx, "emu,addr=192.0.2.7/24"))
	defer p.Close()

	server := rdma.Config{Offer: []byte("hello, remote memory"), Access: hca.RemoteRead}
	listener := must(server.Listen(ctx, p, ":7471"))
	go func() { _, _ = listener.Accept(ctx) }()

	conn := must(rdma.Dial(ctx, p, "192.0.2.7:7471"))
	defer conn.Close()
	local := must(conn.Alloc(ctx, 13, hca.Local))
	if err := conn.Get(ctx, local.All(), 7); err != nil {
		panic(err)
	}
	fmt.Printf("%s\n", local.Bytes())
	// Output: remote memory
}

func ExampleListenStream() {
	ctx := context.Background()
	p := must(port.Open(ctx, "emu"))
	defer p.Close()

	listener := must(rdma.ListenStream(ctx, p, ":0"))
	go func() {
		conn := must(listener.Accept())
		defer conn.Close()
		fmt.Fprint(conn, "hello, stream")
	}()

	conn := must(rdma.DialStream(ctx, p, listener.Addr().String()))
	defer conn.Close()
	fmt.Printf("%s\n", must(io.ReadAll(conn)))
	// Output: hello, stream
}
