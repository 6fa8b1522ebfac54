package rdma

import (
	"io"
	"net"
	"reflect"
	"runtime"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/mlx5/mlx5/pkg/emu"
)

func TestManyConnectionsLeaveNothing(t *testing.T) {
	atOnce, cycles := scale(70, 1000), scale(100, 10_000)
	n := newPair(t)
	config := buffered(MinBuffer)
	l := listenStream(t, n.server, config)
	round := func(count int) {
		conns := make([]net.Conn, 2*count)
		var group errgroup.Group
		for i := range count {
			group.Go(func() (err error) {
				if conns[i], err = config.Dial(t.Context(), n.client, l.Addr().String()); err == nil {
					_, err = conns[i].Write([]byte("ping"))
				}
				return err
			})
			group.Go(func() (err error) {
				if conns[count+i], err = l.Accept(); err == nil {
					_, err = io.ReadFull(conns[count+i], make([]byte, 4))
				}
				return err
			})
		}
		check(t, group.Wait())
		if open := n.cards[1].Stats().Objects["QP"]; open <= count {
			t.Fatalf("%d queue pairs for %d connections", open, count)
		}
		for _, c := range conns {
			group.Go(c.Close)
		}
		check(t, group.Wait())
	}
	round(1) // starts what the port and the listener keep
	goroutines, before := goleak.IgnoreCurrent(), [2]emu.Stats{n.cards[0].Stats(), n.cards[1].Stats()}

	round(atOnce)
	for range cycles {
		round(1)
	}

	check(t, goleak.Find(goroutines))
	for i, card := range n.cards {
		after := card.Stats()
		delete(after.Objects, "UAR") // a pool of fixed size, which the device fills on demand
		delete(before[i].Objects, "UAR")
		const spares = 4 // the device keeps up to one idle huge page for each size of ring
		if !reflect.DeepEqual(after.Objects, before[i].Objects) || after.Mappings > before[i].Mappings+spares {
			t.Errorf("from %v and %d mappings to %v and %d", before[i].Objects, before[i].Mappings, after.Objects, after.Mappings)
		}
		t.Logf("after %d at once and %d cycles: %v, and %+d mappings of %+d KiB", atOnce, cycles, after.Objects,
			after.Mappings-before[i].Mappings, int64(after.MappedBytes-before[i].MappedBytes)>>10)
	}
	m := l.(streamListener).listener.manager
	m.locked(func() {
		if left := len(m.sessions) + len(m.byID) + len(m.byQPN); left != 0 {
			t.Errorf("%d entries left", left)
		}
	})
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	t.Logf("%d MiB of heap", memory.HeapAlloc>>20)
}
