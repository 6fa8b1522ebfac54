package qp_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// busCost is what crossed one card's PCIe bus.
type busCost struct{ registerWrites, registerReads, reads, readBytes, writes, writeBytes uint64 }

func costSince(card *emu.Card, before emu.Stats) busCost {
	now := card.Stats()
	return busCost{
		now.RegisterWrites - before.RegisterWrites, now.RegisterReads - before.RegisterReads,
		now.DMAReads - before.DMAReads, now.DMAReadBytes - before.DMAReadBytes,
		now.DMAWrites - before.DMAWrites, now.DMAWriteBytes - before.DMAWriteBytes,
	}
}

// TestBusCost counts what each operation costs the requester's bus and the responder's. Run it with -v for the table.
func TestBusCost(t *testing.T) {
	card := emu.Config{Profile: "vf", Manual: true, LAN: emu.NewLAN()}
	near, nearCard := pt.Open(t, card, port.Config{})
	far, farCard := pt.Open(t, card, port.Config{})
	a, b := pt.RC(t, near, qp.Config{}), pt.RC(t, far, qp.Config{})
	pt.Connect(t, a, b)
	local, remote := pt.Alloc(t, near, 4096, hca.Local), pt.Alloc(t, far, 4096, hca.RemoteRead|hca.RemoteWrite|hca.RemoteAtomic)
	at, data := remote.Remote(), make([]byte, 64)
	settle := func() {
		for nearCard.Step() || farCard.Step() {
			drain(a.CQ())
			drain(b.CQ())
		}
	}

	for _, c := range []struct {
		name                  string
		batch                 int
		nearWrites, farWrites uint64 // by DMA
		post                  func(qp.Flags) error
	}{
		{"WRITE 8 B", 1, 1, 1, func(f qp.Flags) error { return a.Write(0, local.Span(0, 8), at, f) }},
		{"WRITE 8 B inline", 1, 1, 1, func(f qp.Flags) error { return a.WriteInline(0, data[:8], at, f) }},
		{"WRITE 8 B inline x32", 32, 1, 32, func(f qp.Flags) error { return a.WriteInline(0, data[:8], at, f) }},
		{"WRITE 1 KiB", 1, 1, 1, func(f qp.Flags) error { return a.Write(0, local.Span(0, 1024), at, f) }},
		{"READ 1 KiB", 1, 2, 0, func(f qp.Flags) error { return a.Read(0, local.Span(0, 1024), at, f) }},
		{"fetch-add", 1, 2, 1, func(f qp.Flags) error { return a.FetchAdd(0, local.Span(0, 8), at, 1, f) }},
		{"SEND 32 B inline", 1, 1, 1, func(f qp.Flags) error { return a.SendInline(0, data[:32], f) }},
		{"SEND 64 B inline", 1, 1, 2, func(f qp.Flags) error { return a.SendInline(0, data, f) }},
	} {
		var nearCost, farCost busCost
		registerAccesses := func() uint64 {
			return nearCost.registerWrites + nearCost.registerReads + farCost.registerWrites + farCost.registerReads
		}
		// The driver's own goroutines poll firmware's health and acknowledge events, so a try may have to be repeated.
		for try := 0; try == 0 || try < 20 && registerAccesses() > 1; try++ {
			settle()
			nearBefore, farBefore := nearCard.Stats(), farCard.Stats()
			if err := b.Recv(0, remote.All()); !errors.Is(err, qp.ErrFull) {
				pt.Check(t, err)
			}
			b.RingRecv()
			for range c.batch - 1 {
				pt.Check(t, c.post(0))
			}
			pt.Check(t, c.post(qp.Signalled))
			a.Ring()
			settle()
			nearCost, farCost = costSince(nearCard, nearBefore), costSince(farCard, farBefore)
		}
		t.Logf("%-21s requester %+v, responder %+v", c.name, nearCost, farCost)
		if nearCost.registerWrites != 1 || registerAccesses() != 1 || nearCost.writes != c.nearWrites || farCost.writes != c.farWrites {
			t.Errorf("%s costs too much", c.name)
		}
	}
}

// BenchmarkConnect makes and connects 1,000 queue pairs on a card whose commands take 500 µs.
func BenchmarkConnect(b *testing.B) {
	const count = 1000
	for _, atOnce := range []int{1, 64} {
		b.Run(fmt.Sprint(atOnce, " at once"), func(b *testing.B) {
			p, _ := pt.Open(b, emu.Config{CommandLatency: 500 * time.Microsecond}, port.Config{})
			for b.Loop() {
				c, err := p.NewCQ(b.Context(), cq.Config{Capacity: count * 64})
				pt.Check(b, err)
				group, ctx := errgroup.WithContext(b.Context())
				group.SetLimit(atOnce)
				for range count {
					group.Go(func() error { return connectToSelf(ctx, p, qp.Config{CQ: c, SendDepth: 48, RecvDepth: 16}) })
				}
				pt.Check(b, group.Wait())
				b.StopTimer()
				pt.Check(b, c.Close())
				b.StartTimer()
			}
		})
	}
}

func connectToSelf(ctx context.Context, p *port.Port, config qp.Config) error {
	q, err := p.NewRC(ctx, config)
	if err != nil {
		return err
	}
	return q.Connect(ctx, q.Endpoint())
}
