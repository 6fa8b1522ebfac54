// Command unsupported shows what opening a card comes to on a system other than Linux.
package main

import (
	"context"
	"errors"
	"fmt"

	_ "github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
)

func main() {
	for _, name := range []string{"ffff:ff:1f.7", "emu"} {
		_, err := port.Open(context.Background(), name)
		fmt.Printf("%s: %v; unsupported: %t\n", name, err, errors.Is(err, errors.ErrUnsupported))
	}
}
