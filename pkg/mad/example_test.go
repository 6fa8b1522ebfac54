package mad_test

import (
	"context"
	"fmt"
	"log"

	_ "github.com/mlx5/mlx5/pkg/emu" // for the device "emu:ib"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/port"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Ask the neighbour for its name, and the subnet administrator for a path.
func Example() {
	ctx := context.Background()
	p, err := port.Open(ctx, "emu:ib")
	check(err)
	defer p.Close()
	check(p.Device().WaitLink(ctx))
	agent, err := p.Management(ctx)
	check(err)
	client := mad.NewClient(agent, mad.Options{Attempts: 100})

	var name mad.NodeDescription
	check(client.Get(ctx, mad.Addr{Route: mad.Here().Via(1)}, 0, &name))
	fmt.Println(name)

	own, _ := p.Local()
	path, err := client.Path(ctx, own.IP)
	check(err)
	fmt.Println(path.DLID, path.MTU, path.Rate)
	// Output:
	// "emulated switch"
	// 1 4096 100 Gb/s
}

// Serve a vendor class. This works on RoCE too, where a peer's address is its IP address.
func ExampleAgent_Handle() {
	ctx := context.Background()
	p, err := port.Open(ctx, "emu")
	check(err)
	defer p.Close()
	agent, err := p.Management(ctx)
	check(err)
	stop, err := agent.Handle(mad.ClassVendorFirst, func(request *mad.Message) {
		response := request.Response(0, []byte("pong"))
		response.Segmented = true // which keeps its length
		_ = agent.Send(ctx, response)
	})
	check(err)
	defer stop()

	own, _ := p.Local()
	response, err := mad.NewClient(agent, mad.Options{Attempts: 100}).Do(ctx,
		&mad.Message{Addr: mad.Addr{GID: own.IP}, Class: mad.ClassVendorFirst, Method: mad.MethodGet})
	check(err)
	fmt.Printf("%s\n", response.Data)
	// Output: pong
}

func ExampleTIDLayout_Next() {
	tid := mad.Owner24.TID(0xabcdef, 0xffff)
	fmt.Printf("%016x\n%016x\n", tid, mad.Owner24.Next(tid))
	// Output:
	// abcdefffff000000
	// abcdef0000000000
}
