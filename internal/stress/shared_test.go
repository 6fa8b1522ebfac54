package stress

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// A lost packet makes a shared queue's receives end out of order. The card must then follow the new order
// of its slots, which shows only when it has no other receive to take.
func TestSharedReceivesOutOfOrder(t *testing.T) {
	lan := emu.NewLAN()
	near, far := attach(t, newCard(t, emu.Config{LAN: lan})), attach(t, newCard(t, emu.Config{LAN: lan}))
	shared := must(far.NewCQ(t.Context(), cq.Config{}))(t)
	pool := must(far.NewSRQ(t.Context(), qp.SRQConfig{CQ: shared, Depth: 31, Spans: 4}))(t)
	from, into := porttest.Alloc(t, near, 2048, hca.Local), porttest.Alloc(t, far, 2048, hca.Local)
	var senders [2]*qp.RC
	for i := range senders {
		senders[i] = porttest.RC(t, near, qp.Config{AckTimeout: 500 * time.Millisecond})
		porttest.Connect(t, senders[i], porttest.RC(t, far, qp.Config{SRQ: pool}))
	}
	send := func(q *qp.RC, id uint64, length int) {
		porttest.Check(t, errors.Join(pool.Recv(id, into.All()), q.Send(id, from.Span(0, length), 0)))
		pool.RingRecv()
		q.Ring()
	}

	var lost atomic.Bool
	mend := lan.Tap(func(frame []byte) bool {
		last := len(frame) > 700 && len(frame) < 1000
		lost.Store(lost.Load() || last)
		return !last
	})
	send(senders[0], 0, 1024+700)
	eventually(t, "the end of the first message is lost", lost.Load)
	send(senders[1], 1, 1)
	porttest.Await(t, shared, 1)
	mend()
	porttest.Await(t, shared, 0)
	for id := uint64(2); id < 40; id++ {
		send(senders[1], id, 1)
		porttest.Await(t, shared, id)
	}
}
