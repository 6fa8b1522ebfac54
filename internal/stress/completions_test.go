package stress

import (
	"errors"
	"slices"
	"testing"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// FuzzCompletions plays a card gone mad, which writes anything to a completion queue. The
// requests' fates are then unknown, but polling, resetting and closing must neither panic nor go on for ever.
func FuzzCompletions(f *testing.F) {
	entry := func(index, counter, last byte) []byte { return (&[64]byte{35: index, 47: 8, 61: counter, 63: last})[:] }
	for index := range byte(3) {
		f.Add(slices.Concat(entry(index, 1, 0x00), entry(index, 0, 0x24), entry(index, 1, 0x20), entry(index, 2, 0xe0), entry(index, 2, 0xd0)), index == 1)
		f.Add(slices.Concat(entry(index, 200, 0x00), slices.Repeat(entry(index, 3, 0x20), 6)), index == 2)
	}
	var ring vfio.IOVA
	p, card := porttest.Open(f, emu.Config{Profile: "vf", Manual: true, Trace: func(c emu.Command) {
		if c.Name == "CREATE_CQ" {
			ring = vfio.IOVA(prm.CreateCQIn.PAS.At(0).Get(c.In))
		}
	}}, port.Config{})
	memory := porttest.Alloc(f, p, 64, hca.Local)
	f.Fuzz(func(t *testing.T, entries []byte, reset bool) {
		c := must(p.NewCQ(t.Context(), cq.Config{Capacity: 60, Queues: 3}))(t)
		defer c.Close()
		pool := must(p.NewSRQ(t.Context(), qp.SRQConfig{CQ: c, Depth: 7}))(t)
		own := porttest.RC(t, p, qp.Config{CQ: c, SendDepth: 16, RecvDepth: 4})
		sharing := porttest.RC(t, p, qp.Config{CQ: c, SendDepth: 16, SRQ: pool})
		porttest.Check(t, own.Connect(t.Context(), own.Endpoint()))
		for id := range uint64(4) { // never rung, so the emulator has nothing to say
			porttest.Check(t, errors.Join(own.Send(id, memory.All(), 0), own.Recv(id, memory.All()), pool.Recv(id, memory.All())))
		}
		card.Stats() // orders us after the trace
		copy(card.Peek(ring, 32*64), entries)

		done := make([]cq.Completion, 4)
		for range 1 + len(entries)%40 {
			_, _ = c.Poll(done)
		}
		if reset {
			must(own.Reset(t.Context()))(t)
			must(sharing.Reset(t.Context()))(t)
		}
		porttest.Check(t, c.Close())
		for polls := 0; ; polls++ {
			_, err := c.Poll(done)
			if _, flushed := errors.AsType[*cq.Error](err); !flushed && errors.Is(err, hca.ErrClosed) {
				return
			} else if polls > 200 {
				t.Fatal("the queue goes on after its last request: ", err)
			}
		}
	})
}
