package cq_test

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Close copies out only the messages that wait: not one that was polled, nor one that a reset dropped.
func TestCloseCopiesOnlyWhatWaits(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{Profile: "vf"}, port.Config{})
	c, err := p.NewCQ(t.Context(), cq.Config{})
	pt.Check(t, err)
	c.LoseSightOfOwner()
	a, b := pt.RC(t, p, qp.Config{}), pt.RC(t, p, qp.Config{CQ: c})
	buffers := pt.Alloc(t, p, 3, hca.Local)
	send := func(offset int, message byte) { sendShort(t, a, b, buffers.Span(offset, 1), message) }
	pt.Connect(t, a, b)
	for range 3 {
		send(2, 'd')
	}
	for _, q := range []*qp.RC{a, b} {
		_, err := q.Reset(t.Context())
		pt.Check(t, err)
	}
	pt.Connect(t, a, b)
	send(0, 'p')
	pt.Await(t, c, 1)
	send(1, 'w')
	copy(buffers.Bytes(), "...")
	if pt.Check(t, b.Close()); string(buffers.Bytes()) != ".w." {
		t.Errorf("the buffers hold %q", buffers.Bytes())
	}
}

// sendShort leaves a message of one byte in an entry of b's.
func sendShort(t *testing.T, a, b *qp.RC, into hca.Span, message byte) {
	t.Helper()
	pt.Check(t, errors.Join(b.Recv(1, into), a.SendInline(1, []byte{message}, qp.Signalled)))
	b.RingRecv()
	a.Ring()
	pt.Await(t, a.CQ(), 1)
}

// A message that could not be copied out must not go to the next queue pair that gets its index.
func TestCloseSkipsAnEarlierQueuesMessage(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{Profile: "vf"}, port.Config{})
	c, err := p.NewCQ(t.Context(), cq.Config{})
	pt.Check(t, err)
	c.LoseSightOfOwner()
	a, b := pt.RC(t, p, qp.Config{}), pt.RC(t, p, qp.Config{CQ: c})
	pt.Connect(t, a, b)
	gone, buffer := pt.Alloc(t, p, 1, hca.Local), pt.Alloc(t, p, 1, hca.Local)
	sendShort(t, a, b, gone.All(), 'x')
	pt.Check(t, errors.Join(gone.Close(), b.Close()))
	if _, err := pt.Next(t, c); !errors.Is(err, cq.LocalProtection) {
		t.Errorf("the receive ended with %v", err)
	}
	_, _, err = c.Next() // which frees the index
	next := pt.RC(t, p, qp.Config{CQ: c})
	if pt.Check(t, errors.Join(err, next.Recv(2, buffer.All()), next.Close())); buffer.Bytes()[0] != 0 {
		t.Errorf("the buffer holds %q", buffer.Bytes())
	}
}

// Closing a domain or a port closes both the queue pair and the region that its message is for.
func TestClosingEverythingKeepsMessages(t *testing.T) {
	for _, whole := range []string{"domain", "port"} {
		p, _ := pt.Open(t, emu.Config{Profile: "vf"}, port.Config{})
		a, b := pt.Pair(t, p, qp.Config{})
		memory := make([]byte, 1)
		buffer, err := p.Register(t.Context(), memory, hca.Local)
		pt.Check(t, err)
		sendShort(t, a, b, buffer.All(), 'x')
		if whole == "domain" {
			pt.Check(t, b.Domain().Close())
		} else {
			pt.Check(t, p.Close())
		}
		if _, err := pt.Next(t, b.CQ()); err != nil || memory[0] != 'x' {
			t.Errorf("after closing the %s, the buffer holds %q: %v", whole, memory, err)
		}
	}
}

// Settle would miss messages if it began ahead of the owner. On one processor, the owner moves wherever the other is preempted.
func TestSeenIsNeverAhead(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{Profile: "vf"}, port.Config{})
	c, err := p.NewCQ(t.Context(), cq.Config{Capacity: 1}) // two strides of 64
	pt.Check(t, err)
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var taken atomic.Uint32
	var finished atomic.Bool
	go func() {
		defer finished.Store(true)
		for range pt.Sized(20, 60, 1000) {
			taken.Add(127) // to the entry before its last place in the ring
			c.Skip(127)
			runtime.Gosched()
		}
	}()
	var ahead int32
	for !finished.Load() {
		seen := c.Seen()
		ahead = max(ahead, int32(seen-taken.Load()))
	}
	if ahead > 0 {
		t.Errorf("it was %d entries ahead", ahead)
	}
}

// Closing one queue pair copies out its neighbours' messages too. Their owner must not notice, nor the race detector.
func TestCloseLeavesNeighboursRight(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{Profile: "vf"}, port.Config{})
	c, err := p.NewCQ(t.Context(), cq.Config{Capacity: 63}) // a ring of 128, which wraps often
	pt.Check(t, err)
	const batch = 8
	small := qp.Config{CQ: c, SendDepth: 16, RecvDepth: batch}
	a, b := pt.RC(t, p, qp.Config{}), pt.RC(t, p, small)
	pt.Connect(t, a, b)
	memory := make([]byte, batch)
	buffers, err := p.Register(t.Context(), memory, hca.Local)
	pt.Check(t, err)
	var finished atomic.Bool
	var closer sync.WaitGroup
	defer closer.Wait()
	defer finished.Store(true)
	closer.Go(func() {
		for ; !finished.Load(); runtime.Gosched() {
			c.Settle()
		}
	})
	for round := range pt.Sized(50, 500, 100_000) {
		message := []byte{byte(round) | 1}
		for i := range batch {
			pt.Check(t, errors.Join(b.Recv(uint64(i), buffers.Span(i, 1)), a.SendInline(0, message, 0)))
		}
		pt.Check(t, a.Write(1, hca.Span{}, hca.Remote{}, qp.Signalled))
		b.RingRecv()
		a.Ring()
		for i := range batch {
			if pt.Await(t, c, uint64(i)); memory[i] != message[0] {
				t.Fatalf("round %d: message %d is %d", round, i, memory[i])
			}
			memory[i] = 0
		}
		if pt.Await(t, a.CQ(), 1); slices.Max(memory) != 0 {
			t.Fatalf("round %d: a message was copied again: %v", round, memory)
		}
	}
}

// BenchmarkCloseAmidMessages closes a completion queue whose queue pairs have 63 messages waiting each.
func BenchmarkCloseAmidMessages(b *testing.B) {
	for _, count := range []int{250, 2000} {
		b.Run(fmt.Sprint(count), func(b *testing.B) {
			p, card := pt.Open(b, emu.Config{Profile: "vf", Manual: true}, port.Config{})
			buffer := pt.Alloc(b, p, 1, hca.Local)
			for b.Loop() {
				b.StopTimer()
				c, err := p.NewCQ(b.Context(), cq.Config{Capacity: 200 * count, Queues: count})
				pt.Check(b, err)
				for range count {
					q := pt.RC(b, p, qp.Config{CQ: c, SendDepth: 112, RecvDepth: 64})
					pt.Check(b, q.Connect(b.Context(), q.Endpoint()))
					for range 63 {
						pt.Check(b, errors.Join(q.Recv(0, buffer.All()), q.SendInline(0, []byte{1}, 0)))
					}
					q.RingRecv()
					q.Ring()
					card.Step()
				}
				b.StartTimer()
				pt.Check(b, c.Close())
			}
		})
	}
}
