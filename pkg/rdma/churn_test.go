package rdma

import (
	"io"
	"net"
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
)

func TestManyConnectionsLeaveNothing(t *testing.T) {
	atOnce, cycles := porttest.Sized(10, 70, 1000), porttest.Sized(10, 100, 10_000)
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

	for _, p := range []*port.Port{n.client, n.server} {
		m, err := managerOf(t.Context(), p)
		check(t, err)
		// On a busy machine the last DREP can come after Close has stopped waiting.
		for left, deadline := 1, time.Now().Add(porttest.Patience); left > 0; time.Sleep(time.Millisecond) {
			if m.locked(func() { left = len(m.sessions) + len(m.byID) + len(m.byQPN) }); time.Now().After(deadline) {
				t.Fatalf("%d entries left", left)
			}
		}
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
	var memory runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&memory)
	t.Logf("%d MiB of heap", memory.HeapAlloc>>20)
}

// streamAllocations counts those made so far under a Stream's methods, and so leaves out the emulator's.
func streamAllocations() (count int64) {
	runtime.GC() // the profile lags two collections behind
	runtime.GC()
	n, _ := runtime.MemProfile(nil, true)
	records := make([]runtime.MemProfileRecord, n+1000)
	n, _ = runtime.MemProfile(records, true)
	for _, record := range records[:n] {
		for frames, more := runtime.CallersFrames(record.Stack()), true; more; {
			var frame runtime.Frame
			if frame, more = frames.Next(); strings.Contains(frame.Function, "rdma.(*Stream)") {
				count += record.AllocObjects
				break
			}
		}
	}
	return count
}

func TestStreamAllocatesNothing(t *testing.T) {
	const rounds = 200
	_, client, server := streams(t, buffered(MinBuffer))
	defer func(rate int) { runtime.MemProfileRate = rate }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	before, message := streamAllocations(), make([]byte, 1500)
	for i := range 2 * rounds {
		piece := message[:[]int{64, 1500}[i%2]]
		_, err := client.Write(piece)
		check(t, err)
		_, err = io.ReadFull(server, piece)
		check(t, err)
	}
	// The runtime makes a few records for sleeping goroutines.
	if count := streamAllocations() - before; count > rounds/4 {
		t.Errorf("%d allocations in %d writes and reads", count, 2*rounds)
	}
}
