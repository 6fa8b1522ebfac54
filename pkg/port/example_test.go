package port_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"

	_ "github.com/mlx5/mlx5/pkg/emu" // for the device "emu"
)

// One queue pair sends to another. Between two hosts, each would make one and pass the other its Endpoint.
func Example() {
	must := func(errs ...error) {
		if err := errors.Join(errs...); err != nil {
			panic(err)
		}
	}
	ctx := context.Background()
	p, err := port.Open(ctx, "emu,addr=192.0.2.7/24")
	must(err)
	defer p.Close() // and everything made on it

	sender, err1 := p.NewRC(ctx, qp.Config{})
	receiver, err2 := p.NewRC(ctx, qp.Config{})
	inbox, err3 := p.Alloc(ctx, 5, hca.Local)
	must(err1, err2, err3)
	must(sender.Connect(ctx, receiver.Endpoint()), receiver.Connect(ctx, sender.Endpoint()))

	must(receiver.Recv(1, inbox.All()))
	receiver.RingRecv()
	must(sender.SendInline(2, []byte("hello"), 0))
	sender.Ring()
	_, err = receiver.CQ().Wait(ctx)
	must(err)

	address, _ := p.Local()
	fmt.Printf("%s at %v\n", inbox.Bytes(), address.IP)
	// Output: hello at 192.0.2.7
}
