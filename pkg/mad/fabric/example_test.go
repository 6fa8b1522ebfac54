package fabric_test

import (
	"context"
	"fmt"
	"log"

	_ "github.com/mlx5/mlx5/pkg/emu" // for the device "emu:ib"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/mad/fabric"
	"github.com/mlx5/mlx5/pkg/port"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleDiscover() {
	ctx := context.Background()
	p, err := port.Open(ctx, "emu:ib")
	check(err)
	defer p.Close()
	check(p.Device().WaitLink(ctx))
	agent, err := p.Management(ctx)
	check(err)

	found, err := fabric.Discover(ctx, mad.NewClient(agent, mad.Options{Attempts: 100}))
	check(err)
	for _, link := range found.Links {
		fmt.Println(link.A.Node.Description, "to", link.B.Node.Description, "at", link.Width, link.Speed)
	}
	// Output: "emulated switch" to "emulated ib" at 4x EDR
}
