// Command forward sends the UDP frames that come to its address on to another station,
// or back to their sender, without copying them. The card spreads flows over its queues.
//
//	forward -device 3b:00.2 -queues 4 -to 02:00:00:00:00:03
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/google/gopacket/layers"
	"golang.org/x/sync/errgroup"

	_ "github.com/mlx5/mlx5/pkg/emu" // for -device emu
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

func main() {
	log.SetFlags(0)
	device := flag.String("device", "", "PCI address or emu, with any settings")
	queues := flag.Int("queues", 1, "how many queues, each with a goroutine")
	var to hca.MAC
	flag.TextVar(&to, "to", to, "the next station's `MAC` address, if not the sender's")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	p, err := port.Open(ctx, *device)
	if err == nil {
		err = errors.Join(run(ctx, p, *queues, to, os.Stdout), p.Close())
	}
	if stop(); err != nil {
		log.Fatal(err)
	}
}

// run forwards until ctx ends.
func run(ctx context.Context, p *port.Port, queues int, to hca.MAC, out io.Writer) error {
	raw, err := p.Ethernet()
	if err != nil {
		return err
	}
	own := raw.MAC()
	receivers, err := raw.NewReceivers(ctx, queues, eth.ReceiverConfig{Rules: []eth.Rule{{MAC: own, Protocol: layers.IPProtocolUDP}}})
	if err != nil {
		return err
	}
	if err := p.Device().WaitLink(ctx); err != nil {
		return err
	}
	fmt.Fprintf(out, "forwarding what comes to %v\n", own)
	group, running := errgroup.WithContext(ctx)
	counts := make([]uint64, queues)
	for i, r := range receivers {
		group.Go(func() error {
			s, err := raw.NewSender(running, eth.SenderConfig{})
			if err == nil {
				counts[i], err = forward(running, r, s, own, to)
			}
			return err
		})
	}
	if err := group.Wait(); ctx.Err() == nil {
		return err
	}
	drops, err := receivers[0].Drops(context.WithoutCancel(ctx))
	fmt.Fprintf(out, "frames forwarded by each queue: %v; dropped: %d\n", counts, drops.NoRoom+drops.Damaged)
	return err
}

func forward(ctx context.Context, r *eth.Receiver, s *eth.Sender, own, to hca.MAC) (count uint64, err error) {
	batch := make([][]byte, 64)
	for ctx.Err() == nil {
		n, err := r.Wait(ctx, batch) // Receive in its place would spin, for the least delay
		if err != nil {
			return count, err
		}
		frames := batch[:n]
		for _, frame := range frames {
			if copy(frame[:6], to[:]); to == (hca.MAC{}) {
				copy(frame[:6], frame[6:12])
			}
			copy(frame[6:12], own[:])
		}
		for len(frames) > 0 {
			n, err := s.Forward(r, frames)
			if frames, count = frames[n:], count+uint64(n); errors.Is(err, eth.ErrFull) {
				err = s.Wait(ctx)
			} else if _, bad := errors.AsType[*eth.FrameError](err); bad {
				frames, err = frames[1:], nil // too long for our own MTU
			}
			if err != nil {
				return count, err
			}
		}
	}
	return count, ctx.Err()
}
