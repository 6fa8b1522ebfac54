// Command kv is a small key-value store whose clients read the server's memory directly.
//
//	kv -device 3b:00.2,addr=192.0.2.7/24 serve :7471
//	kv -device 3b:00.2,addr=192.0.2.8/24 put 192.0.2.7:7471 colour blue
//	kv -device 3b:00.2,addr=192.0.2.8/24 get 192.0.2.7:7471 colour
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"

	_ "github.com/mlx5/mlx5/pkg/emu" // for -device emu
	"github.com/mlx5/mlx5/pkg/port"
)

const buckets = 512

func main() {
	device := flag.String("device", "", "the card and its settings")
	flag.Parse()
	log.SetFlags(0)
	if words, ok := map[string]int{"serve": 2, "get": 3, "put": 4}[flag.Arg(0)]; !ok || flag.NArg() != words {
		log.Print("usage: kv [-device NAME] serve ADDRESS | get ADDRESS KEY | put ADDRESS KEY VALUE")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *device, flag.Arg(0), flag.Arg(1), flag.Arg(2), flag.Arg(3))
	if stop(); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func run(ctx context.Context, device, verb, address, key, value string) (err error) {
	p, err := port.Open(ctx, device)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.Close()) }()
	if verb == "serve" {
		s, err := listen(ctx, p, address, buckets)
		if err != nil {
			return err
		}
		log.Print("listening at ", s.Addr())
		return s.serve(ctx)
	}
	c, err := dial(ctx, p, address)
	if err != nil {
		return err
	}
	defer c.Close()
	if verb == "put" {
		return c.put(ctx, key, value)
	}
	if value, err = c.get(ctx, key); err == nil {
		fmt.Printf("%q\n", value)
	}
	return err
}
