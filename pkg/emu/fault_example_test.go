package emu_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

// A card fails under a program, which closes it and opens it again.
func ExampleCard_Lend() {
	card, err := emu.New(emu.Config{})
	if err != nil {
		log.Fatal(err)
	}
	for range 2 {
		p, err := port.Config{}.Attach(context.Background(), card.Lend())
		if err != nil {
			log.Fatal(err)
		}
		card.SetHealth(emu.HealthFault{Syndrome: 0x10, ResetRequested: true})
		<-p.Device().Done()
		if failure, ok := errors.AsType[*hca.HealthError](p.Device().Err()); ok {
			fmt.Println(failure.Health.Syndrome, p.Close())
		}
	}
	fmt.Println(card.Close())
	// Output:
	// the card is too hot <nil>
	// the card is too hot <nil>
	// <nil>
}
