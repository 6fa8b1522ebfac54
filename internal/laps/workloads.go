package laps

import (
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// The laps are written as an application would write them: each builds its spans
// afresh and looks at every error. Each returns the sum of the ids that completed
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
	for i := first; i < end; i++ {
		must(l.rc.WriteInline(i, payload(i, 8), l.Remote.Add(page(i)), qp.Signalled))
		l.rc.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func write8Batches(l *Lane, first, end uint64) (sum uint64) {
	q, remote := l.rc, l.Remote
	for i := first; i < end; i++ {
		for last := i + uint64(l.Batch) - 1; i < last; i++ {
			must(q.WriteInline(i, payload(i, 8), remote.Add(page(i)), 0))
		}
		must(q.WriteInline(i, payload(i, 8), remote.Add(page(i)), qp.Signalled))
		q.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func writePage(l *Lane, first, end uint64) (sum uint64) {
	for i := first; i < end; i++ {
		must(l.rc.Write(i, l.region.Span(page(i), Page), l.Remote.Add(page(i)), qp.Signalled))
		l.rc.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func writePageBatches(l *Lane, first, end uint64) (sum uint64) {
	q, region, remote := l.rc, l.region, l.Remote
	for i := first; i < end; i++ {
		for last := i + uint64(l.Batch) - 1; i < last; i++ {
			must(q.Write(i, region.Span(page(i), Page), remote.Add(page(i)), 0))
		}
		must(q.Write(i, region.Span(page(i), Page), remote.Add(page(i)), qp.Signalled))
		q.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func readPage(l *Lane, first, end uint64) (sum uint64) {
	for i := first; i < end; i++ {
		must(l.rc.Read(i, l.region.Span(page(i), Page), l.Remote.Add(page(i)), qp.Signalled))
		l.rc.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func fetchAdd(l *Lane, first, end uint64) (sum uint64) {
	for i := first; i < end; i++ {
		must(l.rc.FetchAdd(i, l.region.Span(page(i), 8), l.Remote.Add(page(i)), 1, qp.Signalled))
		l.rc.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func compareSwap(l *Lane, first, end uint64) (sum uint64) {
	for i := first; i < end; i++ {
		must(l.rc.CompareSwap(i, l.region.Span(page(i), 8), l.Remote.Add(page(i)), i, i+1, qp.Signalled))
		l.rc.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func maskedAdd(l *Lane, first, end uint64) (sum uint64) {
	for i := first; i < end; i++ {
		must(l.rc.MaskedFetchAdd32(i, l.region.Span(page(i), 4), l.Remote.Add(page(i)), qp.MaskedAdd[uint32]{Add: 1}, qp.Signalled))
		l.rc.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func send64(l *Lane, first, end uint64) (sum uint64) {
	for i := first; i < end; i++ {
		must(l.rc.SendInline(i, payload(i, 64), qp.Signalled))
		l.rc.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func send64Batches(l *Lane, first, end uint64) (sum uint64) {
	q := l.rc
	for i := first; i < end; i++ {
		for last := i + uint64(l.Batch) - 1; i < last; i++ {
			must(q.SendInline(i, payload(i, 64), 0))
		}
		must(q.SendInline(i, payload(i, 64), qp.Signalled))
		q.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func sendRandom(l *Lane, first, end uint64) (sum uint64) {
	for i := first; i < end; i++ {
		must(l.rc.SendInline(i, payload(i, int(Lengths[i%Choices])), qp.Signalled))
		l.rc.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func gather(l *Lane, first, end uint64) (sum uint64) {
	var spans [3]hca.Span
	for i := first; i < end; i++ {
		spans[0], spans[1], spans[2] = l.region.Span(page(i), 1024), l.region.Span(page(i)+1024, 1024), l.region.Span(page(i)+2048, 1024)
		must(l.rc.WriteList(i, spans[:], l.Remote.Add(page(i)), qp.Signalled))
		l.rc.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func datagram(l *Lane, first, end uint64) (sum uint64) {
	for i := first; i < end; i++ {
		must(l.ud.Send(i, l.region.Span(page(i), 1024), l.destination, qp.Signalled))
		l.ud.Ring()
		sum += take(l.cq).ID
	}
	return sum
}

func receive(l *Lane, first, end uint64) (sum uint64) {
	q, region, c := l.rc, l.region, l.cq
	for i := first; i < end; {
		for last := i + 32; i < last; i++ {
			must(q.Recv(i, region.Span(page(i), Page)))
		}
		q.RingRecv()
		for range 32 {
			done := take(c)
			sum += done.ID + uint64(done.Bytes)
		}
	}
	return sum
}

func sharedReceive(l *Lane, first, end uint64) (sum uint64) {
	q, region, c := l.srq, l.region, l.cq
	for i := first; i < end; {
		for last := i + 32; i < last; i++ {
			must(q.Recv(i, region.Span(page(i), Page)))
		}
		q.RingRecv()
		for range 32 {
			done := take(c)
			sum += done.ID + uint64(done.Bytes)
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
	for i := first; i < end; i++ {
		q := l.rcs[Order[i%Choices]]
		must(q.Write(i, l.region.Span(page(i), Page), l.Remote.Add(page(i)), qp.Signalled))
		q.Ring()
		sum += take(l.cq).ID
	}
	return sum
}
