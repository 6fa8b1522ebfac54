package qp_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
	"pgregory.net/rapid"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func TestMain(m *testing.M) {
	if dir := os.Getenv(peerVariable); dir != "" {
		os.Exit(runPeer(dir))
	}
	goleak.VerifyTestMain(m)
}

func noise(seed byte, memory []byte) []byte {
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(memory)
	return memory
}

func isLimit(err error) bool {
	_, ok := errors.AsType[*hca.LimitError](err)
	return ok
}

func TestRefusedPostsLeaveTheQueueUsable(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	a, b := pt.Pair(t, p, qp.Config{})
	r := pt.Alloc(t, p, 4096, hca.RemoteWrite|hca.RemoteRead|hca.RemoteAtomic)
	other, err := p.Device().NewDomain(t.Context())
	pt.Check(t, err)
	foreign, err := other.Alloc(t.Context(), 64, hca.Local)
	pt.Check(t, err)
	closed := pt.Alloc(t, p, 64, hca.Local)
	pt.Check(t, closed.Close())
	at, one := r.Remote(), r.Span(0, 1)

	for i, c := range []struct{ got, want error }{
		{a.Write(9, r.Span(4000, 97), at, 0), hca.ErrOutOfRange},
		{a.Write(9, r.Span(-1, 2), at, 0), hca.ErrOutOfRange},
		{a.Read(9, r.Span(0, -1), at, 0), hca.ErrOutOfRange},
		{a.Send(9, r.Span(4097, 0), 0), hca.ErrOutOfRange},
		{a.Send(9, foreign.All(), 0), hca.ErrOtherDomain},
		{a.Recv(9, foreign.All()), hca.ErrOtherDomain},
		{a.FetchAdd(9, foreign.Span(0, 8), at, 1, 0), hca.ErrOtherDomain},
		{a.Write(9, closed.All(), at, 0), hca.ErrStaleSpan},
		{a.SendInline(9, make([]byte, qp.MaxInline+1), 0), qp.ErrInlineTooLong},
		{a.WriteInline(9, make([]byte, qp.MaxInline+1), at, 0), qp.ErrInlineTooLong},
		{a.Post(&qp.Request{Op: cq.OpSend, Spans: slices.Repeat([]hca.Span{one}, qp.MaxSpans+1)}), qp.ErrTooManySpans},
		{a.RecvList(9, []hca.Span{one, one}), qp.ErrTooManySpans},
		{a.Post(&qp.Request{Op: cq.OpSend, Spans: []hca.Span{one}, Inline: []byte{1}}), qp.ErrBadRequest},
		{a.Post(&qp.Request{Op: cq.OpRead, Inline: []byte{1}}), qp.ErrBadRequest},
		{a.Post(&qp.Request{Op: cq.OpFetchAdd}), qp.ErrBadRequest},
		{a.Post(&qp.Request{}), qp.ErrBadRequest},
		{a.FetchAdd(9, r.Span(0, 4), at, 1, 0), qp.ErrAtomicSize},
		{a.FetchAdd(9, hca.Span{}, at, 1, 0), qp.ErrAtomicSize},
		{a.MaskedFetchAdd32(9, r.Span(0, 8), at, qp.MaskedAdd[uint32]{}, 0), qp.ErrAtomicSize},
		{a.CompareSwap(9, r.Span(0, 8), at.Add(4), 0, 1, 0), qp.ErrMisaligned},
		{a.MaskedCompareSwap32(9, r.Span(0, 4), at.Add(2), qp.MaskedSwap[uint32]{}, 0), qp.ErrMisaligned},
		{pt.RC(t, p, qp.Config{}).Send(9, one, 0), qp.ErrNotConnected},
		{pt.RC(t, p, qp.Config{}).SendInline(9, []byte{1}, 0), qp.ErrNotConnected},
		{a.Connect(t.Context(), b.Endpoint()), qp.ErrConnected},
	} {
		if !errors.Is(c.got, c.want) {
			t.Errorf("case %d: got %v, want %v", i, c.got, c.want)
		}
	}

	before := card.Stats()
	a.Ring()
	if card.Step(); card.Stats().Doorbells != before.Doorbells {
		t.Error("refused posts left something to ring for")
	}
	pt.Check(t, a.WriteInline(1, []byte("fine"), at, qp.Signalled))
	a.Ring()
	card.Step()
	if pt.Await(t, a.CQ(), 1); string(r.Bytes()[:4]) != "fine" {
		t.Error("the write after the refusals did not land")
	}
}

func TestBadConfigsLeakNothing(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{}, port.Config{})
	own := p.Device().Usage().Objects["completion queue"]
	small, err := p.NewCQ(t.Context(), cq.Config{Capacity: 100})
	pt.Check(t, err)
	for _, config := range []qp.Config{
		{SendDepth: 1 << 15}, {SendDepth: -1}, {RecvDepth: 1<<15 + 1}, {RecvSpans: qp.MaxSpans + 1}, {Retries: 8},
		{NotReadyRetries: 7}, {AckTimeout: -time.Second}, {Class: &qp.TrafficClass{DSCP: 64}},
	} {
		if _, err := p.NewRC(t.Context(), config); !isLimit(err) {
			t.Errorf("%+v: got %v", config, err)
		}
	}
	_, err = p.NewRC(t.Context(), qp.Config{CQ: small})
	if room, ok := errors.AsType[*cq.RoomError](err); !ok || room.Wanted != qp.DefaultSendDepth+qp.DefaultRecvDepth {
		t.Errorf("a queue pair too large for its completion queue: %v", err)
	}
	if held := p.Device().Usage().Objects; held["queue pair"] != 0 || held["completion queue"] != own+1 {
		t.Errorf("left behind: %v", held)
	}
	pt.Pair(t, p, qp.Config{CQ: small, SendDepth: 25, RecvDepth: 25}) // the room is all there
}

func TestDeepestQueues(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{}, port.Config{})
	const depth = 1<<15 - 16
	a, b := pt.Pair(t, p, qp.Config{SendDepth: depth, RecvDepth: 1 << 15})
	for round := range pt.Sized(1, 3, 3) {
		for i := range uint64(depth) {
			pt.Check(t, b.Recv(i, hca.Span{}))
			pt.Check(t, a.Send(i, hca.Span{}, 0))
		}
		if err := a.Send(0, hca.Span{}, 0); !errors.Is(err, qp.ErrFull) {
			t.Fatalf("round %d: a full queue said %v", round, err)
		}
		b.RingRecv()
		a.Ring()
		pt.Await(t, a.CQ(), depth-1)
		for i := range uint64(depth) {
			pt.Await(t, b.CQ(), i)
		}
	}
}

// Whatever mix of sizes fills the queue without asking for a completion, polling makes room again.
func TestUnsignalledPostsCannotWedge(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	target := pt.Alloc(t, p, qp.MaxInline, hca.RemoteWrite)
	data := noise(1, make([]byte, qp.MaxInline))
	a, _ := pt.Pair(t, p, qp.Config{SendDepth: 16})
	var id uint64
	rapid.Check(t, func(rt *rapid.T) {
		for _, length := range rapid.SliceOfN(rapid.IntRange(0, qp.MaxInline), 1, 20).Draw(rt, "lengths") {
			err := a.WriteInline(id, data[:length], target.Remote(), 0)
			if errors.Is(err, qp.ErrFull) {
				a.Ring()
				card.Step()
				if done, ok, err := a.CQ().Next(); !ok || done.ID != id-1 {
					rt.Fatalf("after request %d filled the queue: %v, %v, %v", id-1, done.ID, ok, err)
				}
				err = a.WriteInline(id, data[:length], target.Remote(), 0)
			}
			if id++; err != nil {
				rt.Fatal(err)
			}
		}
	})
}

// Every inline length, from every place in the ring, by both verbs.
func TestInlineLengths(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	a, b := pt.Pair(t, p, qp.Config{SendDepth: 48})
	r := pt.Alloc(t, p, 2*(qp.MaxInline+1), hca.RemoteWrite)
	sent, written := r.Bytes()[:qp.MaxInline+1], r.Bytes()[qp.MaxInline+1:]
	data := noise(2, make([]byte, 2*qp.MaxInline))
	for round := range 8 {
		for length := range qp.MaxInline + 1 {
			if round > 0 && length > 300 {
				break
			}
			clear(r.Bytes())
			want := data[length:][:length]
			pt.Check(t, b.Recv(2, r.Span(0, len(sent))))
			b.RingRecv()
			pt.Check(t, a.WriteInline(0, want, r.Remote().Add(len(sent)), 0))
			pt.Check(t, a.SendInline(1, want, qp.Signalled))
			a.Ring()
			card.Step()
			pt.Await(t, a.CQ(), 1)
			want = append(bytes.Clone(want), 0)
			if got := pt.Await(t, b.CQ(), 2).Bytes; int(got) != length || !bytes.HasPrefix(sent, want) || !bytes.HasPrefix(written, want) {
				t.Fatalf("%d inline bytes arrived wrong", length)
			}
		}
	}
}

// drain polls until nothing is left, and returns the ids that succeeded and the requests that did not.
func drain(c *cq.Queue) (done []uint64, failed []*cq.Error) {
	for {
		next, ok, err := c.Next()
		if failure, isRequest := errors.AsType[*cq.Error](err); isRequest {
			failed = append(failed, failure)
		} else if !ok {
			return done, failed
		} else {
			done = append(done, next.ID)
		}
	}
}

func TestFailureFlushesTheRestAndKeepsItsCause(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	a, _ := pt.Pair(t, p, qp.Config{})
	r := pt.Alloc(t, p, 64, hca.RemoteWrite)
	pt.Check(t, a.Write(1, r.Span(0, 8), r.Remote(), qp.Signalled))
	pt.Check(t, a.Read(2, r.Span(0, 8), r.Remote(), 0)) // the region grants no reads
	pt.Check(t, a.WriteInline(3, make([]byte, 200), r.Remote(), 0))
	pt.Check(t, a.Recv(4, r.All()))
	a.RingRecv()
	a.Ring()
	card.Step()

	done, failed := drain(a.CQ())
	if !slices.Equal(done, []uint64{1}) || len(failed) != 3 {
		t.Fatalf("done %v, failed %v", done, failed)
	}
	want := fmt.Sprintf("read 2 on queue %#x failed: remote access error; wrong key: check the remote key, the range, "+
		"and the access that the peer's region grants (syndrome 0x13, vendor syndrome 0x88)", a.Number())
	if failed[0].Error() != want {
		t.Errorf("got  %v\nwant %s", failed[0], want)
	}
	for _, flushed := range failed[1:] {
		if flushed.Op != map[uint64]cq.Op{3: cq.OpWrite, 4: cq.OpRecv}[flushed.ID] || flushed.Syndrome != cq.Flushed || !errors.Is(flushed, cq.RemoteAccess) {
			t.Errorf("a later request ended with: %v", flushed)
		}
	}
	pt.Check(t, a.Close())
	for _, err := range []error{a.Err(), a.Send(5, hca.Span{}, 0), a.Recv(5, r.All())} {
		if !errors.Is(err, cq.RemoteAccess) {
			t.Errorf("the first cause is lost: %v", err)
		}
	}
	if done, failed := drain(a.CQ()); len(done)+len(failed) > 0 {
		t.Errorf("requests ended twice: %v %v", done, failed)
	}
}

func TestCloseEndsEveryRequestOnce(t *testing.T) {
	for name, closer := range map[string]func(*port.Port, *qp.RC) error{
		"queue pair":       func(_ *port.Port, q *qp.RC) error { return q.Close() },
		"completion queue": func(_ *port.Port, q *qp.RC) error { return q.CQ().Close() },
		"domain":           func(p *port.Port, _ *qp.RC) error { return p.Domain().Close() },
		"port":             func(p *port.Port, _ *qp.RC) error { return p.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
			shared, err := p.NewCQ(t.Context(), cq.Config{})
			pt.Check(t, err)
			a, _ := pt.Pair(t, p, qp.Config{CQ: shared})
			r := pt.Alloc(t, p, 4096, hca.RemoteWrite)
			pt.Check(t, a.WriteInline(1, make([]byte, 300), r.Remote(), qp.Signalled))
			a.Ring()
			card.Step()
			pt.Check(t, a.WriteInline(2, make([]byte, 100), r.Remote(), 0))
			pt.Check(t, a.Write(3, r.All(), r.Remote(), qp.Signalled))
			pt.Check(t, a.Recv(4, r.All()))

			pt.Check(t, closer(p, a))
			pt.Check(t, closer(p, a))
			runtime.GC()
			a.Ring() // late, and harmless
			a.RingRecv()
			r.Bytes()[0] = 1
			done, failed := drain(shared)
			var flushed []uint64
			for _, f := range failed {
				if flushed = append(flushed, f.ID); !errors.Is(f, cq.Flushed) || !errors.Is(f, hca.ErrClosed) {
					t.Error(f)
				}
			}
			if !slices.Equal(done, []uint64{1}) || !slices.Equal(flushed, []uint64{2, 3, 4}) {
				t.Errorf("done %v, flushed %v", done, flushed)
			}
			if err := a.SendInline(5, []byte{1}, 0); !errors.Is(err, hca.ErrClosed) {
				t.Errorf("a post after closing: %v", err)
			}
		})
	}
}

func TestResetLeavesNothingOfTheEarlierLife(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	shared, err := p.NewCQ(t.Context(), cq.Config{Capacity: 4 * 32})
	pt.Check(t, err)
	config := qp.Config{CQ: shared, SendDepth: 16, RecvDepth: 16}
	a, b := pt.Pair(t, p, config)
	bystander, _ := pt.Pair(t, p, config)
	r := pt.Alloc(t, p, 64, hca.RemoteWrite)
	for range 40 { // past the end of the completion ring several times
		for id := range uint64(5) {
			for _, q := range []*qp.RC{bystander, a} {
				pt.Check(t, q.Write(map[*qp.RC]uint64{a: 100}[q]+id, r.All(), r.Remote(), qp.Signalled))
				q.Ring()
				card.Step()
			}
		}
		pt.Check(t, a.Recv(105, r.All()))
		abandoned, err := a.Reset(t.Context())
		if pt.Check(t, err); !slices.Equal(abandoned, []uint64{100, 101, 102, 103, 104, 105}) {
			t.Fatalf("abandoned %v", abandoned)
		}
		if done, failed := drain(shared); !slices.Equal(done, []uint64{0, 1, 2, 3, 4}) || failed != nil {
			t.Fatalf("done %v, failed %v", done, failed)
		}
		_, err = b.Reset(t.Context())
		pt.Check(t, err)
		pt.Connect(t, a, b)
	}
}

func TestSilentPeerAndPeerWithNoReceive(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{}, port.Config{})
	impatient := qp.Config{AckTimeout: time.Millisecond, Retries: 2}
	a, b := pt.Pair(t, p, impatient)
	pt.Check(t, b.Close())
	c, _ := pt.Pair(t, p, qp.Config{NotReadyRetries: 1})
	for q, want := range map[*qp.RC]error{a: cq.RetriesExhausted, c: cq.ReceiverNotReady} {
		pt.Check(t, q.SendInline(1, []byte{1}, 0))
		q.Ring()
		if _, err := pt.Next(t, q.CQ()); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func TestSmallMessagesInsideCompletions(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	a, b := pt.Pair(t, p, qp.Config{RecvSpans: 2})
	r := pt.Alloc(t, p, 64, hca.Local)
	exchange := func() (cq.Completion, error) {
		b.RingRecv()
		pt.Check(t, a.SendInline(1, []byte("abcdef"), 0))
		a.Ring()
		before := card.Stats().DMAWrites
		if card.Step(); card.Stats().DMAWrites != before+1 {
			t.Errorf("%d DMA writes for one small message", card.Stats().DMAWrites-before)
		}
		return pt.Next(t, b.CQ())
	}
	pt.Check(t, b.RecvList(2, []hca.Span{r.Span(10, 2), r.Span(0, 5)}))
	if _, err := exchange(); err != nil || string(r.Bytes()[:13]) != "cdef\x00\x00\x00\x00\x00\x00ab\x00" {
		t.Errorf("got %q, %v", r.Bytes()[:13], err)
	}

	// Once a region is closed, we must no more write to it than the card would.
	own := make([]byte, 64)
	gone, err := p.Register(t.Context(), own, hca.Local)
	pt.Check(t, err)
	pt.Check(t, b.Recv(3, gone.All()))
	b.RingRecv()
	pt.Check(t, a.SendInline(1, []byte("abcdef"), 0))
	a.Ring()
	card.Step()
	pt.Check(t, gone.Close())
	if _, err := pt.Next(t, b.CQ()); !errors.Is(err, cq.LocalProtection) || own[0] != 0 {
		t.Errorf("a message for a closed region: %v, %q", err, own[:6])
	}
}

func TestSharedReceivesEndOnce(t *testing.T) {
	for _, spans := range []int{1, 3} {
		p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
		c, err := p.NewCQ(t.Context(), cq.Config{})
		pt.Check(t, err)
		const depth = 127
		srq, err := p.NewSRQ(t.Context(), qp.SRQConfig{CQ: c, Depth: depth, Spans: spans})
		pt.Check(t, err)
		var senders, receivers [3]*qp.RC
		for i := range senders {
			senders[i], receivers[i] = pt.RC(t, p, qp.Config{}), pt.RC(t, p, qp.Config{SRQ: srq})
			pt.Connect(t, senders[i], receivers[i])
		}
		if err := receivers[0].Recv(0, hca.Span{}); !errors.Is(err, qp.ErrBadRequest) {
			t.Errorf("a receive on a queue pair that shares them: %v", err)
		}
		r := pt.Alloc(t, p, 100*depth, hca.Local)
		for id := range depth {
			pt.Check(t, srq.Recv(uint64(id), r.Span(100*id, 100)))
		}
		if err := srq.Recv(0, r.All()); !errors.Is(err, qp.ErrFull) {
			t.Errorf("a full queue said %v", err)
		}
		for i := range 1000 {
			srq.RingRecv()
			from, message := senders[i%3], noise(byte(i), make([]byte, i%100))
			pt.Check(t, from.SendInline(1, message, qp.Signalled))
			from.Ring()
			card.Step()
			pt.Await(t, from.CQ(), 1)
			done, err := pt.Next(t, c)
			if err != nil || done.Queue() != receivers[i%3].Number() || !bytes.Equal(r.Bytes()[100*done.ID:][:done.Bytes], message) {
				t.Fatalf("message %d: %+v, %v", i, done, err)
			}
			pt.Check(t, srq.Recv(done.ID, r.Span(100*int(done.ID), 100)))
		}
		pt.Check(t, receivers[0].Close())
		if _, failed := drain(c); len(failed) > 0 {
			t.Errorf("closing one queue pair flushed shared receives: %v", failed)
		}
		pt.Check(t, srq.Close())
		seen := map[uint64]bool{}
		_, failed := drain(c)
		for _, f := range failed {
			seen[f.ID] = true
		}
		if len(failed) != depth || len(seen) != depth || !errors.Is(receivers[1].Err(), hca.ErrClosed) {
			t.Errorf("%d flushes of %d receives", len(failed), len(seen))
		}
	}
}

func TestDatagramsCanBeAnswered(t *testing.T) {
	for _, subnet := range []string{"192.0.2.%d/24", "2001:db8::%d/64"} {
		lan := emu.NewLAN()
		var (
			ports   [2]*port.Port
			queues  [2]*qp.UD
			buffers [2]*hca.Region
			err     error
		)
		for i := range ports {
			ports[i], _ = pt.Open(t, emu.Config{LAN: lan}, port.Config{Addr: netip.MustParsePrefix(fmt.Sprintf(subnet, i+1)), VLAN: 7})
			queues[i], err = ports[i].NewUD(t.Context(), qp.Config{})
			pt.Check(t, err)
			buffers[i] = pt.Alloc(t, ports[i], 2048, hca.Local)
		}
		to, err := queues[0].Destination(t.Context(), queues[1].Endpoint())
		pt.Check(t, err)
		if err := queues[0].Send(1, buffers[0].Span(0, to.MTU()+1), to, 0); !errors.Is(err, qp.ErrOverMTU) {
			t.Errorf("a datagram above the MTU: %v", err)
		}
		if err := queues[0].Send(1, buffers[0].Span(0, 1), nil, 0); !errors.Is(err, qp.ErrBadRequest) {
			t.Errorf("a datagram to nowhere: %v", err)
		}
		pt.Check(t, queues[1].Recv(2, buffers[1].All()))
		queues[1].RingRecv()
		pt.Check(t, queues[0].Post(&qp.Request{Op: cq.OpSendImmediate, Immediate: 77, Inline: []byte("hello"), To: to}))
		queues[0].Ring()
		done := pt.Await(t, queues[1].CQ(), 2)
		want := queues[0].Endpoint()
		want.MAC = hca.MAC{}
		if immediate, _ := done.Immediate(); immediate != 77 || string(buffers[1].Bytes()[qp.HeaderSize:done.Bytes]) != "hello" {
			t.Errorf("got %q with %d", buffers[1].Bytes()[qp.HeaderSize:done.Bytes], immediate)
		}
		if got := queues[1].Sender(done, buffers[1].Bytes()); got != want {
			t.Errorf("the sender is %v, not %v", got, want)
		}
	}
}

func TestOneDoorbellPerBatchAndNoAllocation(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	a, b := pt.Pair(t, p, qp.Config{})
	r := pt.Alloc(t, p, 4096, hca.RemoteWrite|hca.RemoteRead|hca.RemoteAtomic)
	at, list := r.Remote().Add(2048), []hca.Span{r.Span(0, 1), r.Span(8, 2), r.Span(16, 3)}
	post := func() error {
		return errors.Join(b.Recv(1, r.Span(1024, 512)), b.RecvList(2, list[2:]),
			a.Send(0, r.Span(0, 100), 0), a.SendInline(0, r.Bytes()[:3], 0), a.WriteInline(0, r.Bytes()[:300], at, 0),
			a.Read(0, r.Span(512, 8), at, 0), a.FetchAdd(0, r.Span(520, 8), at, 1, 0),
			a.MaskedCompareSwap64(0, r.Span(528, 8), at, qp.MaskedSwap[uint64]{}, 0),
			a.Post(&qp.Request{ID: 3, Op: cq.OpWrite, Flags: qp.Signalled, Spans: list, Remote: at}))
	}
	const batches = 10
	before := card.Stats()
	if allocs := testing.AllocsPerRun(batches-1, func() { pt.Check(t, post()) }); allocs != 0 {
		t.Errorf("posting allocates %v times", allocs)
	}
	b.RingRecv()
	a.Ring()
	card.Step()
	if after := card.Stats(); after.Doorbells != before.Doorbells+1 {
		t.Errorf("%d doorbells", after.Doorbells-before.Doorbells)
	}
	var done [2]cq.Completion
	if allocs := testing.AllocsPerRun(batches-1, func() {
		pt.Await(t, a.CQ(), 3)
		if n, err := b.CQ().Poll(done[:]); n != 2 || done[0].Bytes != 100 || done[1].Bytes != 3 {
			t.Fatal(n, err, done)
		}
	}); allocs != 0 {
		t.Errorf("polling allocates %v times", allocs)
	}
}

func TestCancelledCallsLeakNothing(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{CommandLatency: time.Millisecond}, port.Config{})
	own := p.Device().Usage().Objects["completion queue"]
	peer := pt.RC(t, p, qp.Config{})
	for wait := time.Duration(0); wait < 10*time.Millisecond; wait += 500 * time.Microsecond {
		ctx, cancel := context.WithTimeout(t.Context(), wait)
		q, err := p.NewRC(ctx, qp.Config{})
		if err == nil {
			err = errors.Join(q.Connect(ctx, peer.Endpoint()), q.Close())
		}
		if cancel(); err != nil && !errors.Is(err, context.DeadlineExceeded) {
			t.Fatal(err)
		}
	}
	for deadline := time.Now().Add(pt.Patience); ; time.Sleep(time.Millisecond) {
		held := p.Device().Usage().Objects
		if held["queue pair"] == 1 && held["completion queue"] == own+1 {
			break
		} else if time.Now().After(deadline) {
			t.Fatalf("left behind: %v", held)
		}
	}
}
