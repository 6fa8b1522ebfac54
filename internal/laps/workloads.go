package laps

import (
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// The laps are written as an application would write them: each keeps the spans of
// its buffers, and looks at every error. Each returns the sum of the ids that completed
// and the bytes that were received.

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func page(i uint64) int { return int(i % Buffers * Page) }

func payload(i uint64, length int) []byte { return Payload[i%Buffers*Line:][:length] }

// take returns a completion that has to be there.
func take(c *cq.Queue) cq.Completion {
	return inlined(func() cq.Completion {
		done, ok, err := c.Next()
		if !ok {
			panic(err)
		}
		return done
	})
}

// inlined makes take part of each lap, as if it were written out there.
func inlined(body func() cq.Completion) cq.Completion { return body() }

func write8(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.rc, l.cq
	for i := first; i < end; i++ {
		must(q.WriteInline(i, payload(i, 8), l.Remote.Add(page(i)), qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func writePage(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.rc, l.cq
	for i := first; i < end; i++ {
		must(q.Write(i, l.spans[i%Buffers], l.Remote.Add(page(i)), qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func readPage(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.rc, l.cq
	for i := first; i < end; i++ {
		must(q.Read(i, l.spans[i%Buffers], l.Remote.Add(page(i)), qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func fetchAdd(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.rc, l.cq
	for i := first; i < end; i++ {
		must(q.FetchAdd(i, l.spans[i%Buffers], l.Remote.Add(page(i)), 1, qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func compareSwap(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.rc, l.cq
	for i := first; i < end; i++ {
		must(q.CompareSwap(i, l.spans[i%Buffers], l.Remote.Add(page(i)), i, i+1, qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func maskedAdd(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.rc, l.cq
	for i := first; i < end; i++ {
		must(q.MaskedFetchAdd32(i, l.spans[i%Buffers], l.Remote.Add(page(i)), qp.MaskedAdd[uint32]{Add: 1}, qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func send64(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.rc, l.cq
	for i := first; i < end; i++ {
		must(q.SendInline(i, payload(i, 64), qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func sendRandom(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.rc, l.cq
	for i := first; i < end; i++ {
		must(q.SendInline(i, payload(i, int(Lengths[i%Choices])), qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func gather(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.rc, l.cq
	for i := first; i < end; i++ {
		must(q.WriteList(i, l.lists[i%Buffers][:], l.Remote.Add(page(i)), qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func datagram(l *Lane, first, end uint64) (sum uint64) {
	q, c := l.ud, l.cq
	for i := first; i < end; i++ {
		must(q.Send(i, l.spans[i%Buffers], l.destination, qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}

func pageBatches(l *Lane, first, end uint64) uint64   { return batches(l, first, end, Page) }
func inlineBatches(l *Lane, first, end uint64) uint64 { return batches(l, first, end, Line) }

func batches(l *Lane, first, end uint64, stride int) uint64 {
	return inlinedLap(func() (sum uint64) {
		q, c, template := l.rc, l.cq, l.template
		var room [32]qp.Transfer
		batch := room[:l.Batch]
		for i := first; i < end; {
			for k := range batch {
				t := &batch[k]
				t.ID, t.Local, t.Remote = i, int(i%Buffers)*stride, page(i)
				i++
			}
			_, err := template.Post(batch, qp.Signalled)
			must(err)
			q.Ring()
			sum += take(c).ID
		}
		return sum
	})
}

func inlinedLap(body func() uint64) uint64 { return body() }

// receiver is a queue pair or a shared receive queue.
type receiver interface {
	RecvBatch(region *hca.Region, length int, buffers []qp.Buffer) (int, error)
	RingRecv()
}

func receive(l *Lane, first, end uint64) (sum uint64) {
	var done [32]cq.Completion
	buffers := l.buffers[:]
	for i := first; i < end; {
		for k := range buffers {
			b := &buffers[k]
			b.ID, b.Offset = i, page(i)
			i++
		}
		_, err := l.receiver.RecvBatch(l.region, Page, buffers)
		must(err)
		l.receiver.RingRecv()
		if n, err := l.cq.Poll(done[:]); n != len(done) {
			panic(err)
		}
		for k := range done {
			sum += done[k].ID + uint64(done[k].Bytes)
		}
	}
	return sum
}

func emptyPoll(l *Lane, first, end uint64) (sum uint64) {
	c := l.cq
	for range end - first {
		if _, ok, err := c.Next(); ok || err != nil {
			sum++
		}
	}
	return sum
}

func writeAnywhere(l *Lane, first, end uint64) (sum uint64) {
	c := l.cq
	for i := first; i < end; i++ {
		q := l.rcs[Order[i%Choices]]
		must(q.Write(i, l.spans[i%Buffers], l.Remote.Add(page(i)), qp.Signalled))
		q.Ring()
		sum += take(c).ID
	}
	return sum
}
