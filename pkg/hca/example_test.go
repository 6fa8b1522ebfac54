package hca_test

import (
	"context"
	"fmt"
	"log"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// Register memory from the Go heap, so that peers may read it.
func Example() {
	ctx := context.Background()
	function, err := vfio.Open(vfio.Name{Kind: "emu"})
	if err != nil {
		log.Fatal(err)
	}
	card, err := hca.Open(ctx, function, hca.Config{})
	if err != nil {
		log.Fatal(err)
	}
	domain, err := card.NewDomain(ctx)
	if err != nil {
		log.Fatal(err)
	}
	region, err := domain.Register(ctx, []byte("hello, peer"), hca.RemoteRead)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(card.Info().Model, "holds", region.All().Len(), "bytes") // peers need region.Remote()
	fmt.Println(card.Close(), card.Usage().PinnedBytes)
	// Output:
	// ConnectX-6 Dx holds 11 bytes
	// <nil> 0
}
