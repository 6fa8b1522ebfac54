package cq_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/mlx5/mlx5/internal/carddata"
	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestRealErrorCompletions(t *testing.T) {
	var recorded struct {
		CQEs []struct {
			Raw            carddata.Hex
			Opcode         int `json:"cqe_opcode"`
			Syndrome       cq.Syndrome
			VendorSyndrome uint8 `json:"vendor_syndrome"`
			HWSyndrome     uint8 `json:"hw_syndrome"`
			HWSyndromeType uint8 `json:"hw_syndrome_type"`
			WQEOpcode      cq.Op `json:"wqe_opcode"`
			QPN            uint32
			WQECounter     uint16 `json:"wqe_counter"`
			Reported       string
		}
	}
	carddata.Load(t, "error-cqes.json", &recorded)
	for _, r := range recorded.CQEs {
		want := cq.Error{
			Op: r.WQEOpcode, Queue: r.QPN, Syndrome: r.Syndrome, VendorSyndrome: r.VendorSyndrome,
			HardwareSyndrome: r.HWSyndrome, HardwareSyndromeType: r.HWSyndromeType, Counter: r.WQECounter,
		}
		if r.Opcode == 14 {
			want.Op = cq.OpRecv
		}
		got, err := cq.DecodeError(r.Raw)
		if pt.Check(t, err); *got != want {
			t.Errorf("got %+v, want %+v", *got, want)
		}
		if strings.Contains(r.Reported, "verbs status") && !strings.Contains(r.Reported, got.Syndrome.Error()) {
			t.Errorf("we say %q where its reporter said %q", got.Syndrome, r.Reported)
		}
	}
}

func FuzzDecodeError(f *testing.F) {
	f.Add(append(make([]byte, 63), 0xd2))
	f.Fuzz(func(t *testing.T, raw []byte) {
		if failure, err := cq.DecodeError(raw); err == nil && (len(raw) != 64 || uint8(failure.Syndrome) != raw[55] || failure.Error() == "") {
			t.Fatal(failure)
		}
	})
}

// The queues fill the completion queue to the brim, again and again, from every place in its ring.
func TestAFullQueueDoesNotOverrun(t *testing.T) {
	for _, config := range []cq.Config{{Capacity: 63}, {Capacity: 191}, {Capacity: 191, EntrySize: 128}, {Capacity: 300}} {
		p, card := pt.Open(t, emu.Config{Profile: "vf", Manual: true}, port.Config{})
		c, err := p.NewCQ(t.Context(), config)
		pt.Check(t, err)
		depth := config.Capacity / 2
		q := pt.RC(t, p, qp.Config{CQ: c, SendDepth: depth, RecvDepth: config.Capacity - depth})
		pt.Check(t, q.Connect(t.Context(), q.Endpoint()))
		if _, err := p.NewRC(t.Context(), qp.Config{CQ: c, SendDepth: 1, RecvDepth: 1}); !errors.As(err, new(*cq.RoomError)) {
			t.Errorf("one queue pair too many: %v", err)
		}
		done := make([]cq.Completion, config.Capacity)
		for round := range 100 {
			posted := depth - round%2 // so that the start moves
			for i := range uint64(posted) {
				pt.Check(t, errors.Join(q.Recv(i, hca.Span{}), q.Send(i, hca.Span{}, qp.Signalled)))
			}
			q.RingRecv()
			q.Ring()
			card.Step()
			first, err1 := c.Poll(done[:round%depth])
			rest, err2 := c.Poll(done[first:])
			if first != round%depth || first+rest != 2*posted {
				t.Fatalf("%+v: %d and %d of %d completions: %v, %v", config, first, rest, 2*posted, err1, err2)
			}
		}
	}
}

func TestQueuesComeAndGo(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Profile: "vf", Manual: true}, port.Config{})
	sends, err1 := p.NewCQ(t.Context(), cq.Config{Capacity: 32, Queues: 2})
	receives, err2 := p.NewCQ(t.Context(), cq.Config{Capacity: 32, Queues: 5})
	pt.Check(t, errors.Join(err1, err2))
	config := qp.Config{CQ: sends, RecvCQ: receives, SendDepth: 16, RecvDepth: 1}
	stays := pt.RC(t, p, config)
	pt.Check(t, stays.Connect(t.Context(), stays.Endpoint()))
	for i := range uint64(20) {
		q := pt.RC(t, p, config)
		pt.Check(t, q.Connect(t.Context(), q.Endpoint()))
		for id, q := range map[uint64]*qp.RC{i: q, 100 + i: stays} {
			pt.Check(t, errors.Join(q.Recv(id, hca.Span{}), q.Send(id, hca.Span{}, qp.Signalled)))
			q.RingRecv()
			q.Ring()
			card.Step()
			if pt.Await(t, sends, id).Queue() != q.Number() || pt.Await(t, receives, id).Queue() != q.Number() {
				t.Fatal("a completion names the wrong queue")
			}
		}
		pt.Check(t, q.Close())
		if _, err := p.NewRC(t.Context(), config); err == nil || !strings.Contains(err.Error(), "poll it until it is empty") {
			t.Fatalf("before polling: %v", err)
		}
		for _, c := range []*cq.Queue{sends, receives} {
			if _, ok, err := c.Next(); ok || err != nil {
				t.Fatal(ok, err)
			}
		}
	}
}

func TestWaitEnds(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{Profile: "vf"}, port.Config{})
	a, b := pt.Pair(t, p, qp.Config{})
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if _, err := b.CQ().Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("with nothing to wait for: %v", err)
	}

	// Each side sleeps for the other, so one lost interrupt would stop both.
	const rounds = 300
	play := func(q *qp.RC, serves bool) (err error) {
		for i := 0; i < rounds && err == nil; i++ {
			err = q.Recv(0, hca.Span{})
			if q.RingRecv(); serves || i > 0 {
				err = errors.Join(err, q.Send(0, hca.Span{}, 0))
				q.Ring()
			}
			for done := (cq.Completion{}); err == nil && !done.Op().IsRecv(); {
				done, err = q.CQ().Wait(t.Context())
			}
		}
		return err
	}
	ended := make(chan error)
	go func() { ended <- play(a, true) }()
	pt.Check(t, play(b, false))
	pt.Check(t, a.Close()) // which wakes it from its last wait
	if err := <-ended; !errors.Is(err, cq.Flushed) || !errors.Is(err, hca.ErrClosed) {
		t.Errorf("a sleeper whose queue was closed: %v", err)
	}
	_, err := pt.Next(t, a.CQ())
	for errors.Is(err, cq.Flushed) { // the sends that asked for no completion
		_, err = pt.Next(t, a.CQ())
	}
	if !errors.Is(err, hca.ErrClosed) {
		t.Errorf("a closed and empty queue: %v", err)
	}
}

func TestBadConfigs(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{Profile: "vf"}, port.Config{})
	for config, want := range map[cq.Config]string{
		{Capacity: 1 << 22}: "capacity of a completion queue is 4194304",
		{Capacity: -1}:      "capacity of a completion queue is -1",
		{Queues: -1}:        "work queues on a completion queue is -1",
		{EntrySize: 32}:     "64 or 128",
	} {
		if _, err := p.NewCQ(t.Context(), config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v", config, err)
		}
	}
}
