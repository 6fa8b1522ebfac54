package qp_test

import (
	"bytes"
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

// A short message lies in its completion. Once Close has given its buffer back, polling must leave that alone.
func TestCloseGivesBuffersBack(t *testing.T) {
	for _, shared := range []bool{false, true} {
		p, _ := pt.Open(t, emu.Config{}, port.Config{})
		c, err := p.NewCQ(t.Context(), cq.Config{})
		pt.Check(t, err)
		config := qp.Config{CQ: c}
		if shared {
			config.SRQ, err = p.NewSRQ(t.Context(), qp.SRQConfig{CQ: c})
			pt.Check(t, err)
		}
		a, b := pt.RC(t, p, qp.Config{}), pt.RC(t, p, config)
		pt.Connect(t, a, b)
		var receiver interface {
			Recv(uint64, hca.Span) error
			RingRecv()
			Close() error
		} = b
		want := []error{nil, cq.Flushed, cq.Flushed, cq.Flushed}
		if shared { // which keeps no order
			receiver, want[2] = config.SRQ, nil
		}
		buffers := pt.Alloc(t, p, 400, hca.Local)
		for id := range 4 {
			pt.Check(t, receiver.Recv(uint64(id), buffers.Span(100*id, 100)))
		}
		receiver.RingRecv()
		long := make([]byte, 100)
		pt.Check(t, errors.Join(a.SendInline(0, long, 0), a.SendInline(0, []byte("short"), 0), a.SendInline(1, long, qp.Signalled)))
		a.Ring()
		pt.Await(t, a.CQ(), 1)
		pt.Check(t, receiver.Close())
		for id := range want {
			done, err := pt.Next(t, c)
			if failure, ok := errors.AsType[*cq.Error](err); ok {
				done.ID = failure.ID
			}
			if done.ID != uint64(id) || !errors.Is(err, want[id]) || err != nil && !errors.Is(err, hca.ErrClosed) {
				t.Errorf("shared %v: in place of receive %d, %d ended with %v", shared, id, done.ID, err)
			}
		}
		if got := buffers.Bytes()[100:200]; !bytes.Equal(got, long) {
			t.Errorf("shared %v: after Close, polling wrote %q", shared, got[:5])
		}
	}
}
