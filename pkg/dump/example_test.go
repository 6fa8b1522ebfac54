package dump_test

import (
	"fmt"
	"log"
	"strings"

	"github.com/mlx5/mlx5/pkg/dump"
)

func ExampleCompletions() {
	found, err := dump.Completions(strings.NewReader(`mlx5: node1: got completion with error:
00000000 00000000 00000000 00000000
00000000 00000000 00000000 00000000
00000000 00000000 00000000 00000000
00000000 00008716 0a000123 000700d2`))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s on queue %#x: %s", found[0].Operation, found[0].Queue, found[0].Meaning)
	// Output: send on queue 0x123: receiver-not-ready retries exhausted; the peer has posted no receive
}
