package selftest

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

const largest = 1<<20 + 3

// sizes lie on both sides of what fits a completion, a packet and a page.
var sizes = []int{0, 1, 32, 33, 64, 65, 1023, 1024, 1025, 4097, largest}

// guard is the bytes on each side of a target that must not change. It is odd so that nothing is aligned.
const guard = 13

// transfers has move copy each length from one region to another, at offset guard, and checks the result.
func (b *bench) transfers(lengths []int, access hca.Access, move func(from, to *hca.Region, length int)) (string, error) {
	size := slices.Max(lengths) + 2*guard
	from, to := b.region(size, access), b.region(size, access)
	for _, length := range lengths {
		around := to.Bytes()[:length+2*guard]
		b.scramble(around)
		want := bytes.Clone(around)
		copy(want[guard:], from.Bytes()[guard:][:length])
		move(from, to, length)
		b.same(fmt.Sprintf("%d bytes and their neighbours", length), around, want)
	}
	return fmt.Sprintf("%d sizes from %d to %d bytes", len(lengths), slices.Min(lengths), slices.Max(lengths)), nil
}

func (b *bench) sends(config qp.Config) (string, error) {
	near, far := b.pair(config)
	return b.transfers(sizes, hca.Local, func(from, to *hca.Region, length int) {
		b.offer(far, to.Span(guard, length+guard))
		b.finish(near, cq.OpSend, near.Send(1, from.Span(guard, length), qp.Signalled))
		b.received(far, cq.OpRecv, length)
	})
}

func send(b *bench) (string, error) { return b.sends(qp.Config{}) }

func wideCompletions(b *bench) (string, error) {
	wide, err := b.port.NewCQ(b.ctx, cq.Config{EntrySize: 128})
	b.keep(wide, err)
	return b.sends(qp.Config{CQ: wide})
}

// withImmediate checks a send or a write that carries a number.
func (b *bench) withImmediate(op, arrival cq.Op) (string, error) {
	near, far := b.pair(qp.Config{})
	return b.transfers(sizes, hca.RemoteWrite, func(from, to *hca.Region, length int) {
		want := 0x01020304 + uint32(length)
		b.offer(far, to.Span(guard, length))
		b.finish(near, op, near.Post(&qp.Request{
			ID: 1, Op: op, Flags: qp.Signalled, Spans: []hca.Span{from.Span(guard, length)}, Remote: to.Remote().Add(guard), Immediate: want,
		}))
		got, _ := b.received(far, arrival, length).Immediate()
		b.expect(got == want, "the immediate %#x arrived as %#x", want, got)
	})
}

func sendImmediate(b *bench) (string, error) {
	return b.withImmediate(cq.OpSendImmediate, cq.OpRecvImmediate)
}

func writeImmediate(b *bench) (string, error) {
	return b.withImmediate(cq.OpWriteImmediate, cq.OpRecvWrite)
}

func write(b *bench) (string, error) {
	near, _ := b.pair(qp.Config{})
	return b.transfers(sizes, hca.RemoteWrite, func(from, to *hca.Region, length int) {
		b.finish(near, cq.OpWrite, near.Write(1, from.Span(guard, length), to.Remote().Add(guard), qp.Signalled))
	})
}

func read(b *bench) (string, error) {
	near, _ := b.pair(qp.Config{})
	return b.transfers(sizes, hca.RemoteRead, func(from, to *hca.Region, length int) {
		b.finish(near, cq.OpRead, near.Read(1, to.Span(guard, length), from.Remote().Add(guard), qp.Signalled))
	})
}

func inline(b *bench) (string, error) {
	near, far := b.pair(qp.Config{SendDepth: 16})
	lengths := []int{1, 3, 4, 8, 15, 28, 29, 44, 45, 64, 65, 200, qp.MaxInline}
	if _, err := b.transfers(lengths, hca.RemoteWrite, func(from, to *hca.Region, length int) {
		b.finish(near, cq.OpWrite, near.WriteInline(1, from.Bytes()[guard:][:length], to.Remote().Add(guard), qp.Signalled))
	}); err != nil {
		return "", err
	}
	// Three rounds take far's short ring past its end in the middle of a request.
	return b.transfers(slices.Repeat(lengths, 3), hca.Local, func(from, to *hca.Region, length int) {
		b.offer(near, to.Span(guard, length))
		b.finish(far, cq.OpSend, far.SendInline(1, from.Bytes()[guard:][:length], qp.Signalled))
		b.received(near, cq.OpRecv, length)
	})
}

// pieces cuts length bytes at offset guard into n spans.
func pieces(r *hca.Region, length, n int) (spans []hca.Span) {
	for i := range n {
		start, end := length*i/n, length*(i+1)/n
		spans = append(spans, r.Span(guard+start, end-start))
	}
	return spans
}

func gatherScatter(b *bench) (string, error) {
	near, far := b.pair(qp.Config{RecvSpans: 4})
	if _, err := b.transfers(sizes, hca.RemoteRead, func(from, to *hca.Region, length int) {
		b.finish(near, cq.OpRead, near.Post(&qp.Request{
			ID: 1, Op: cq.OpRead, Flags: qp.Signalled, Spans: pieces(to, length, 5), Remote: from.Remote().Add(guard),
		}))
	}); err != nil {
		return "", err
	}
	return b.transfers(sizes, hca.Local, func(from, to *hca.Region, length int) {
		b.offer(far, pieces(to, length, 3)...)
		b.finish(near, cq.OpSend, near.Post(&qp.Request{ID: 1, Op: cq.OpSend, Flags: qp.Signalled, Spans: pieces(from, length, qp.MaxSpans)}))
		b.received(far, cq.OpRecv, length)
	})
}

// fence writes back what a read in the same batch fetches, which is right only if the write waits.
func fence(b *bench) (string, error) {
	near, _ := b.pair(qp.Config{})
	relay := b.region(largest, hca.Local)
	return b.transfers([]int{1, largest}, hca.RemoteRead|hca.RemoteWrite, func(from, to *hca.Region, length int) {
		b.must(near.Read(0, relay.Span(0, length), from.Remote().Add(guard), 0))
		b.finish(near, cq.OpWrite, near.Write(1, relay.Span(0, length), to.Remote().Add(guard), qp.Fence|qp.Signalled))
	})
}

func ownMemory(b *bench) (string, error) {
	near, _ := b.pair(qp.Config{})
	return b.transfers([]int{1, 5000, largest}, hca.RemoteRead|hca.RemoteWrite, func(from, to *hca.Region, length int) {
		own, err := b.port.Register(b.ctx, make([]byte, length+1)[1:], hca.Local)
		b.keep(own, err)
		b.finish(near, cq.OpRead, near.Read(1, own.All(), from.Remote().Add(guard), qp.Signalled))
		b.same("memory from the Go heap", own.Bytes(), from.Bytes()[guard:][:length])
		b.finish(near, cq.OpWrite, near.Write(1, own.All(), to.Remote().Add(guard), qp.Signalled))
	})
}

func datagrams(b *bench) (string, error) {
	b.needRDMA(b.port.Device().Capabilities().UD, "UD")
	near, err := b.port.NewUD(b.ctx, qp.Config{})
	b.keep(near, err)
	far, err := b.port.NewUD(b.ctx, qp.Config{})
	b.keep(far, err)
	destination, err := near.Destination(b.ctx, far.Endpoint())
	b.must(err)
	header := b.region(qp.HeaderSize+destination.MTU(), hca.Local)
	return b.transfers([]int{0, 1, 33, destination.MTU()}, hca.Local, func(from, to *hca.Region, length int) {
		b.must(far.Recv(2, header.All()))
		far.RingRecv()
		b.must(near.Send(1, from.Span(guard, length), destination, qp.Signalled))
		near.Ring()
		b.await(near.CQ(), 1, cq.OpSend)
		done := b.await(far.CQ(), 2, cq.OpRecv)
		b.expect(int(done.Bytes) == qp.HeaderSize+length, "a datagram of %d bytes arrived with %d", length, int(done.Bytes)-qp.HeaderSize)
		got, want := far.Sender(done, header.Bytes()), near.Endpoint()
		b.expect(got.QPN == want.QPN && (got.IP == want.IP || got.LID != 0 && got.LID == want.LID), "a datagram from %v came as from %v", want, got)
		copy(to.Bytes()[guard:], header.Bytes()[qp.HeaderSize:done.Bytes])
	})
}

func sharedReceives(b *bench) (string, error) {
	completions, err := b.port.NewCQ(b.ctx, cq.Config{})
	b.keep(completions, err)
	shared, err := b.port.NewSRQ(b.ctx, qp.SRQConfig{CQ: completions})
	b.keep(shared, err)
	var nears, fars [2]*qp.RC
	for i := range nears {
		nears[i], fars[i] = b.pair(qp.Config{SRQ: shared})
	}
	return b.transfers(sizes, hca.Local, func(from, to *hca.Region, length int) {
		near, far := nears[length%2], fars[length%2]
		b.must(shared.Recv(2, to.Span(guard, length+1)))
		shared.RingRecv()
		b.finish(near, cq.OpSend, near.Send(1, from.Span(guard, length), qp.Signalled))
		got := b.received(far, cq.OpRecv, length).Queue()
		b.expect(got == far.Number(), "a message for queue pair %#x came as for %#x", far.Number(), got)
	})
}
