package stress

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// worker owns a queue pair that is connected to itself, and three buffers of Go memory in one region.
type worker struct {
	domain *hca.Domain
	qp     *qp.RC
	region *hca.Region
	memory []byte
	rounds *atomic.Int64
}

const stormBuffer = 2048

func newWorker(ctx context.Context, p *port.Port, rounds *atomic.Int64) (w *worker, err error) {
	w = &worker{memory: make([]byte, 3*stormBuffer), rounds: rounds}
	if w.domain, err = p.Device().NewDomain(ctx); err != nil {
		return nil, err
	}
	if w.region, err = w.domain.Register(ctx, w.memory, hca.RemoteRead); err != nil {
		return nil, err
	}
	if w.qp, err = p.NewRC(ctx, qp.Config{Domain: w.domain, SendDepth: 16, RecvDepth: 4, AckTimeout: time.Second}); err != nil {
		return nil, err
	}
	return w, w.qp.Connect(ctx, w.qp.Endpoint())
}

// run moves random bytes through a read and a send until something is closed under it.
func (w *worker) run(ctx context.Context, random *rand.ChaCha8) error {
	for id := uint64(0); ; id += 3 {
		n := 1 + int(random.Uint64()%stormBuffer)>>(random.Uint64()%8)
		_, _ = random.Read(w.memory[:n])
		open := map[uint64]bool{}
		refusal := w.qp.Recv(id, w.region.Span(2*stormBuffer, n))
		if w.qp.RingRecv(); refusal == nil {
			open[id], refusal = true, w.qp.Read(id+1, w.region.Span(stormBuffer, n), w.region.Remote(), qp.Signalled)
		}
		if refusal == nil {
			open[id+1], refusal = true, w.qp.Send(id+2, w.region.Span(stormBuffer, n), qp.Signalled|qp.Fence)
		}
		if w.qp.Ring(); refusal == nil {
			open[id+2] = true
		}
		failed, err := w.await(ctx, open, id%2 == 0, refusal != nil)
		if err != nil {
			return err
		}
		if failed {
			return w.checkEnd(ctx)
		}
		if !bytes.Equal(w.memory[:n], w.memory[2*stormBuffer:][:n]) {
			return fmt.Errorf("wrong bytes in message %d", id)
		}
		w.rounds.Add(1)
	}
}

// await takes the end of each open request, once. After a failure it closes the queue pair, which flushes the rest.
func (w *worker) await(ctx context.Context, open map[uint64]bool, spin, failed bool) (bool, error) {
	for len(open) > 0 {
		if failed {
			if err := w.qp.Close(); err != nil {
				return true, err
			}
		}
		done, ok, err := w.qp.CQ().Next()
		if !ok && err == nil {
			if spin && ctx.Err() == nil {
				runtime.Gosched()
				continue
			}
			done, err = w.qp.CQ().Wait(ctx)
		}
		if failure, ok := errors.AsType[*cq.Error](err); ok {
			done.ID, failed = failure.ID, true
		} else if err != nil {
			return true, fmt.Errorf("with requests %v open: %w", open, err)
		}
		if !open[done.ID] {
			return true, fmt.Errorf("request %d ended, of %v", done.ID, open)
		}
		delete(open, done.ID)
	}
	return failed, nil
}

// checkEnd sees that nothing more ends, and that the card leaves the memory alone.
func (w *worker) checkEnd(ctx context.Context) error {
	if err := w.domain.Close(); err != nil {
		return err
	}
	clear(w.memory)
	w.qp.Ring()
	if err := w.qp.Close(); err != nil {
		return err
	}
	done, err := w.qp.CQ().Wait(ctx)
	if _, ended := errors.AsType[*cq.Error](err); ended || err == nil || ctx.Err() != nil {
		return fmt.Errorf("after the last request came %+v, %w", done, err)
	}
	return nil
}

func TestCloseStorm(t *testing.T) {
	for seed := range porttest.Sized[uint64](1, 4, 100) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { storm(t, seed, porttest.Sized(8, 64, 64)) })
	}
}

func storm(t *testing.T, seed uint64, count int) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*porttest.Patience)
	defer cancel()
	card := newCard(t, emu.Config{Seed: seed})
	p := attach(t, card)
	var (
		rounds  atomic.Int64
		group   errgroup.Group
		workers = make([]*worker, count)
	)
	for i := range workers {
		group.Go(func() (err error) { workers[i], err = newWorker(ctx, p, &rounds); return err })
	}
	porttest.Check(t, group.Wait())

	var collector sync.WaitGroup
	defer collector.Wait()
	defer cancel()
	collector.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			runtime.GC()
		}
	})
	for i, w := range workers {
		group.Go(func() error {
			defer rounds.Add(int64(4 * count)) // one that fails must not hold the storm up
			return w.run(ctx, rand.NewChaCha8([32]byte{byte(seed), byte(i)}))
		})
	}
	eventually(t, "the workers are under way", func() bool { return rounds.Load() >= int64(4*count) })
	random := rand.New(rand.NewPCG(seed, 1))
	after := func(f func() error) {
		delay := time.Duration(random.IntN(60_000)) * time.Microsecond
		group.Go(func() error { time.Sleep(delay); return f() })
	}
	for _, w := range workers {
		closers := []func() error{w.qp.Close, w.qp.CQ().Close, w.region.Close, w.domain.Close}
		after(closers[random.IntN(len(closers))])
		after(closers[random.IntN(len(closers))])
	}
	if seed%2 == 1 {
		after(p.Close)
		after(p.Close)
	}
	porttest.Check(t, errors.Join(group.Wait(), p.Close()))
	for _, w := range workers {
		if !bytes.Equal(w.memory, make([]byte, len(w.memory))) {
			t.Error("memory changed after its region was closed")
		}
	}
}

// footprint is what the process holds.
type footprint struct{ residentKiB, mappings, descriptors, goroutines int }

func measureFootprint(t *testing.T) (f footprint) {
	t.Helper()
	for range 3 { // rings go in cleanups, which a collection only queues
		debug.FreeOSMemory()
		time.Sleep(10 * time.Millisecond)
	}
	status, err := os.ReadFile("/proc/self/status")
	porttest.Check(t, err)
	_, resident, _ := bytes.Cut(status, []byte("VmRSS:"))
	_, err = fmt.Sscan(string(resident), &f.residentKiB)
	porttest.Check(t, err)
	open, err := os.ReadDir("/proc/self/fd")
	porttest.Check(t, err)
	mappings, err := os.ReadFile("/proc/self/maps")
	porttest.Check(t, err)
	return footprint{f.residentKiB, bytes.Count(mappings, []byte("\n")), len(open), runtime.NumGoroutine()}
}

// Each Close of the lent card also checks that no byte is left pinned.
func TestOpenAndCloseCycles(t *testing.T) {
	card := newCard(t, emu.Config{})
	cycle := func(times int) {
		for range times {
			porttest.Check(t, life(t.Context(), card, 0, func() {}))
		}
	}
	cycle(porttest.Sized(1, 5, 20))
	before := measureFootprint(t)
	cycles := porttest.Sized(2, 20, 1000)
	cycle(cycles)
	// A cycle touches over 4 MiB of rings, so losing even those would show.
	const slackKiB, slackMappings = 32 << 10, 100
	var after footprint
	defer func() { t.Logf("%d cycles: from %+v to %+v", cycles, before, after) }()
	eventually(t, "the footprint is as it was", func() bool {
		after = measureFootprint(t)
		return after.descriptors <= before.descriptors && after.goroutines <= before.goroutines &&
			after.residentKiB <= before.residentKiB+slackKiB && after.mappings <= before.mappings+slackMappings
	})
}
