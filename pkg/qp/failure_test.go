package qp_test

import (
	"errors"
	"sync"
	"testing"
	"time"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Only polling finds that a message inside its completion has nowhere to go. The rest must be flushed all the same.
func TestFailureFoundByPollingFlushes(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{}, port.Config{})
	a, b := pt.Pair(t, p, qp.Config{})
	kept := pt.Alloc(t, p, 64, hca.Local)
	for life := range 20 {
		gone := pt.Alloc(t, p, 64, hca.Local)
		pt.Check(t, errors.Join(b.Recv(1, kept.All()), b.Recv(2, gone.All()), b.Recv(3, kept.All()), gone.Close()))
		b.RingRecv()
		pt.Check(t, errors.Join(a.SendInline(4, []byte("first"), 0), a.SendInline(5, []byte("second"), 0)))
		a.Ring()
		pt.Await(t, b.CQ(), 1)
		if _, err := pt.Next(t, b.CQ()); !errors.Is(err, cq.LocalProtection) {
			t.Fatalf("a message for a closed region: %v", err)
		}
		if life%2 == 0 { // otherwise the reset races with the flush, which must not reach the next life
			if _, err := pt.Next(t, b.CQ()); !errors.Is(err, cq.Flushed) || !errors.Is(err, cq.LocalProtection) {
				t.Fatalf("the next receive: %v", err)
			}
		}
		for _, q := range []*qp.RC{b, a} {
			_, err := q.Reset(t.Context())
			pt.Check(t, err)
		}
		pt.Connect(t, a, b)
	}
}

// A card may go on receiving after a datagram's failure. The emulated one does not, so look for the command.
func TestFailedDatagramStopsReceives(t *testing.T) {
	p, card := pt.Open(t, emu.Config{}, port.Config{})
	q, err := p.NewUD(t.Context(), qp.Config{})
	pt.Check(t, err)
	self, err := q.Destination(t.Context(), q.Endpoint())
	pt.Check(t, err)
	stopped := make(chan struct{})
	stop := sync.OnceFunc(func() { close(stopped) })
	card.InterceptCommands(func(c emu.Command) emu.CommandFault {
		if c.Name == "2ERR_QP" {
			stop()
		}
		return emu.CommandFault{}
	})
	gone := pt.Alloc(t, p, 64, hca.Local)
	pt.Check(t, errors.Join(q.Send(1, gone.All(), self, 0), gone.Close()))
	q.Ring()
	if _, err := pt.Next(t, q.CQ()); !errors.Is(err, cq.LocalProtection) {
		t.Fatalf("a datagram from a closed region: %v", err)
	}
	select {
	case <-stopped:
	case <-time.After(pt.Patience):
		t.Error("the queue pair was not taken to the error state")
	}
}
