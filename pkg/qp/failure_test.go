package qp_test

import (
	"bytes"
	"errors"
	"runtime"
	"slices"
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

// A short message lies in its completion. Close must put it in its buffer, which polling must then leave alone.
func TestCloseGivesBuffersBack(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{Profile: "vf"}, port.Config{})
	for round := range pt.Sized(24, 120, 2000) {
		closeAmidMessages(t, p, round&1 != 0, 64<<(round>>1&1), round%3 == 0)
	}
}

// closeAmidMessages closes a queue that has messages waiting, before polling or while another goroutine polls.
func closeAmidMessages(t *testing.T, p *port.Port, shared bool, entrySize int, closeFirst bool) {
	t.Helper()
	const messages, room = 200, 100
	c, err := p.NewCQ(t.Context(), cq.Config{EntrySize: entrySize})
	pt.Check(t, err)
	defer c.Close()
	config := qp.Config{CQ: c}
	if shared {
		config.SRQ, err = p.NewSRQ(t.Context(), qp.SRQConfig{CQ: c})
		pt.Check(t, err)
	}
	a, b := pt.RC(t, p, qp.Config{SendDepth: 3 * messages}), pt.RC(t, p, config)
	defer a.Close()
	pt.Connect(t, a, b)
	var receiver interface {
		Recv(uint64, hca.Span) error
		RingRecv()
		Close() error
	} = b
	if shared {
		receiver = config.SRQ
	}
	memory, want := make([]byte, room*(messages+1)), make([]byte, room*(messages+1))
	buffers, err := p.Register(t.Context(), memory, hca.Local)
	pt.Check(t, err)
	defer buffers.Close()
	for id := range messages + 1 {
		pt.Check(t, receiver.Recv(uint64(id), buffers.Span(room*id, room)))
	}
	receiver.RingRecv()
	for id := range messages {
		pt.Check(t, a.SendInline(0, noise(byte(id), want[room*id:][:1+id%room]), 0))
	}
	pt.Check(t, a.Write(1, hca.Span{}, hca.Remote{}, qp.Signalled))
	a.Ring()
	pt.Await(t, a.CQ(), 1)

	closed := make(chan struct{})
	go func() {
		defer close(closed)
		if err := receiver.Close(); err != nil || !bytes.Equal(memory, want) {
			t.Errorf("after Close, some messages are not in their buffers: %v", err)
		}
		clear(memory)
	}()
	if closeFirst {
		<-closed
	}
	for id := range uint64(messages) {
		if done, err := pt.Next(t, c); err != nil || done.ID != id || uint64(done.Bytes) != 1+id%room {
			t.Errorf("in place of message %d came %+v, %v", id, done, err)
		}
		for start := time.Now(); !closeFirst && time.Since(start) < 5*time.Microsecond; {
			runtime.Gosched() // so that Close often comes in the middle
		}
	}
	if _, err := pt.Next(t, c); !errors.Is(err, cq.Flushed) {
		t.Errorf("the last receive ended with %v", err)
	}
	if <-closed; slices.Max(memory) != 0 {
		t.Error("polling wrote to a buffer after Close")
	}
}
