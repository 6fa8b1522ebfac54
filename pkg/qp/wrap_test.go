package qp_test

import (
	"testing"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// The work queues count in 16 bits. With MLX5_LONG set, the completion queue's index
// and the packet numbers run past their 24 bits too.
func TestCounterWraps(t *testing.T) {
	messages := 1<<16 + 1000
	if pt.Long() {
		messages = 1<<23 + 1<<16 // two completions and two packets each
	}
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	c, err := p.NewCQ(t.Context(), cq.Config{})
	pt.Check(t, err)
	a, b := pt.Pair(t, p, qp.Config{CQ: c})
	const batch = 70
	r := pt.Alloc(t, p, batch+1, hca.RemoteWrite)
	done := make([]cq.Completion, 2*batch+1)
	for sent := uint64(0); sent < uint64(messages); sent += batch {
		for i := range uint64(batch) {
			pt.Check(t, b.Recv(sent+i, r.Span(int(i), 1)))
			pt.Check(t, a.WriteInline(0, nil, r.Remote(), 0))
			pt.Check(t, a.SendInline(sent+i, []byte{byte(sent + i)}, qp.Signalled))
		}
		b.RingRecv()
		a.Ring()
		if sent%(1000*batch) == 0 {
			c.Arm() // which also tells the card the index
		}
		card.Step()
		if n, err := c.Poll(done); n != 2*batch {
			t.Fatalf("after %d messages: %d completions, %v", sent, n, err)
		}
		next := map[cq.Op]uint64{cq.OpSend: sent, cq.OpRecv: sent}
		for _, d := range done[:2*batch] {
			if d.ID != next[d.Op()] || r.Bytes()[d.ID-sent] != byte(d.ID) {
				t.Fatalf("%v %d completed in place of %d, or with the wrong byte", d.Op(), d.ID, next[d.Op()])
			}
			next[d.Op()]++
		}
	}
}

// A connection whose first packet numbers lie just before the wrap, with a message across it.
func TestPacketNumberWrap(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{Loss: 0.02}, port.Config{})
	config := qp.Config{AckTimeout: 8e6}
	a, b := pt.RC(t, p, config), pt.RC(t, p, config)
	a.SetFirstPSN(1<<24 - 20)
	pt.Connect(t, a, b)
	from, to := pt.Alloc(t, p, 64<<10, hca.Local), pt.Alloc(t, p, 64<<10, hca.RemoteWrite)
	noise(3, from.Bytes())
	pt.Check(t, a.Write(1, from.All(), to.Remote(), qp.Signalled))
	a.Ring()
	if pt.Await(t, a.CQ(), 1); string(from.Bytes()) != string(to.Bytes()) {
		t.Error("the data differs")
	}
}
