// Package porttest sets up ports and queue pairs on emulated cards, for tests.
// Every function ends the test on an error.
package porttest

import (
	"context"
	"testing"
	"time"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Patience bounds each wait. It is long so that a busy machine fails no test.
const Patience = time.Minute

// Check ends the test if err is not nil.
func Check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Open returns a port whose link is up, and its card. When the test ends it closes
// the port, and fails on any violation or leak.
func Open(tb testing.TB, card emu.Config, config port.Config) (*port.Port, *emu.Card) {
	tb.Helper()
	c, err := emu.New(card)
	Check(tb, err)
	p, err := config.Attach(tb.Context(), c)
	Check(tb, err)
	tb.Cleanup(func() {
		if err := p.Close(); err != nil {
			tb.Error(err)
		}
		if tb.Failed() && len(c.Refusals()) > 0 {
			tb.Log("firmware refused: ", c.Refusals())
		}
	})
	Check(tb, p.Device().WaitLink(tb.Context()))
	return p, c
}

// Alloc returns a new region.
func Alloc(tb testing.TB, p *port.Port, size int, access hca.Access) *hca.Region {
	tb.Helper()
	r, err := p.Alloc(tb.Context(), size, access)
	Check(tb, err)
	return r
}

// RC returns a new queue pair.
func RC(tb testing.TB, p *port.Port, config qp.Config) *qp.RC {
	tb.Helper()
	q, err := p.NewRC(tb.Context(), config)
	Check(tb, err)
	return q
}

// Connect joins two queue pairs.
func Connect(tb testing.TB, a, b *qp.RC) {
	tb.Helper()
	Check(tb, a.Connect(tb.Context(), b.Endpoint()))
	Check(tb, b.Connect(tb.Context(), a.Endpoint()))
}

// Pair returns two queue pairs of one port, connected to each other.
func Pair(tb testing.TB, p *port.Port, config qp.Config) (a, b *qp.RC) {
	tb.Helper()
	a, b = RC(tb, p, config), RC(tb, p, config)
	Connect(tb, a, b)
	return a, b
}

// Next sleeps until a request ends, and returns how.
func Next(tb testing.TB, c *cq.Queue) (cq.Completion, error) {
	tb.Helper()
	if done, ok, err := c.Next(); ok || err != nil {
		return done, err
	}
	ctx, cancel := context.WithTimeout(tb.Context(), Patience)
	defer cancel()
	done, err := c.Wait(ctx)
	if ctx.Err() != nil {
		tb.Fatal("no request ended")
	}
	return done, err
}

// Await sleeps until a request ends, which must succeed and have the id.
func Await(tb testing.TB, c *cq.Queue, id uint64) cq.Completion {
	tb.Helper()
	done, err := Next(tb, c)
	Check(tb, err)
	if done.ID != id {
		tb.Fatalf("%v %d completed in place of request %d", done.Op(), done.ID, id)
	}
	return done
}
