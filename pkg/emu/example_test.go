//go:build linux

package emu_test

import (
	"fmt"
	"log"

	"github.com/mlx5/mlx5/pkg/emu"
)

// A card records what hardware leaves undefined, and Close reports it.
func Example() {
	card, err := emu.New(emu.Config{Profile: "cx4lx"})
	if err != nil {
		log.Fatal(err)
	}
	version := card.ReadRegister(0)
	fmt.Printf("firmware %d.%d\n", version&0xffff, version>>16)

	card.ReadRegister(0x18)
	fmt.Println(card.Close())
	// Output:
	// firmware 14.12
	// emu: violation: read of the doorbell at BAR offset 0x18
}

// A tap sees what the cards send, and here loses every hundredth frame.
func ExampleLAN_Tap() {
	lan, frames := emu.NewLAN(), 0
	lan.Tap(func([]byte) bool {
		frames++
		return frames%100 != 0
	})

	card, err := emu.New(emu.Config{LAN: lan})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(card.Info().Name, card.Close())
	// Output: emu:cx6dx <nil>
}
