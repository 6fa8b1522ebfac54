package shmem_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/rdma"
	"github.com/mlx5/mlx5/pkg/shmem"
)

func errorOf[T any](_ T, err error) error { return err }

func TestRefusals(t *testing.T) {
	var (
		last *shmem.PE
		word *int64
	)
	job{pes: 1, config: shmem.Config{HeapSize: 4096}}.run(t, func(pe *shmem.PE, c *shmem.Context) {
		words := get(shmem.Make[int64](pe, 512))
		last, word = pe, &words[0]
		odd, beyond := (*int32)(unsafe.Add(unsafe.Pointer(word), 2)), unsafe.Slice(&words[511], 2)
		for range 2 { // the second time, the short cuts are open
			refused(shmem.AtomicInc(c, word, 1), shmem.ErrNoSuchPE)
			refused(shmem.PutValue(c, word, 1, -1), shmem.ErrNoSuchPE)
			refused(shmem.Put(c, words, nil, 1), shmem.ErrNoSuchPE)
			refused(shmem.AtomicInc(c, new(int64), 0), shmem.ErrNotSymmetric)
			refused(shmem.AtomicInc[int64](c, nil, 0), shmem.ErrNotSymmetric)
			refused(shmem.AtomicXor(c, &beyond[1], 1, 0), shmem.ErrNotSymmetric)
			refused(shmem.Put(c, beyond, []int64{1, 1}, 0), shmem.ErrNotSymmetric)
			refused(shmem.Get(c, words, make([]int64, 1), 0), shmem.ErrNotSymmetric)
			refused(shmem.PutStrided(c, beyond, []int64{1, 1}, shmem.Stride{Dst: 1, Src: 1, Count: 2}, 0), shmem.ErrNotSymmetric)
			refused(shmem.PutSignal(c, words, []int64{1}, shmem.Signal{Word: new(uint64)}, 0), shmem.ErrNotSymmetric)
			refused(errorOf(shmem.Wait(c, new(int32), shmem.Equal, 1)), shmem.ErrNotSymmetric)
			refused(shmem.AtomicInc(c, odd, 0), shmem.ErrMisaligned)
			refused(shmem.AtomicOr(c, odd, 1, 0), shmem.ErrMisaligned)
			refused(errorOf(shmem.Wait(c, odd, shmem.Equal, 1)), shmem.ErrMisaligned)
			refused(shmem.Put(c, words[:1], []int64{1, 1}, 0), shmem.ErrLength)
			refused(shmem.GetNBI(c, nil, words, 0), shmem.ErrLength)
			refused(shmem.PutStrided(c, words, []int64{1, 1}, shmem.Stride{Dst: math.MaxInt, Src: 1, Count: 2}, 0), shmem.ErrLength)
			refused(shmem.AllToAll(pe.World(), words, words[1:]), shmem.ErrArgument)
			refused(errorOf(shmem.Collect(pe.World(), nil, words)), shmem.ErrLength)
			refused(shmem.Broadcast(pe.World(), words, 1), shmem.ErrNoSuchPE)
			refused(shmem.Broadcast(pe.World(), []string{""}, 0), shmem.ErrType)
			refused(errorOf(pe.World().Split(0, 1, 2)), shmem.ErrLength)
			refused(errorOf(shmem.New[byte](pe)), shmem.ErrHeapFull)
			refused(errorOf(shmem.Make[int64](pe, math.MaxInt)), shmem.ErrHeapFull)
			refused(errorOf(shmem.Make[int64](pe, -1)), shmem.ErrLength)
			refused(errorOf(shmem.New[struct{ P [1]*int }](pe)), shmem.ErrType)
			refused(shmem.Free(pe, &words[1]), shmem.ErrNotAllocated)
			must(shmem.AtomicAdd(c, word, 0, 0))
		}
		must(c.Quiet())
		same(words, make([]int64, 512))

		words[7] = 1
		must(shmem.FreeSlice(pe, words))
		refused(shmem.FreeSlice(pe, words), shmem.ErrNotAllocated)
		same(get(shmem.Make[int64](pe, 512))[7], 0)
		must(shmem.FreeSlice(pe, get(shmem.Make[int64](pe, 0))))
		must(shmem.AtomicAdd(c, word, 0, 0))
	})
	c := last.Context()
	for i, err := range []error{
		shmem.AtomicInc(c, word, 0), shmem.PutValue(c, word, 1, 0), errorOf(shmem.GetValue(c, word, 0)), c.Fence(), c.Quiet(),
		errorOf(shmem.Wait(c, word, shmem.Equal, 0)), errorOf(shmem.New[int](last)), errorOf(last.NewContext()), last.World().Barrier(), last.Finalize(),
	} {
		if !errors.Is(err, shmem.ErrClosed) {
			t.Errorf("call %d after Finalize: %v", i, err)
		}
	}
	porttest.Check(t, errors.Join(last.Close(), c.Close()))
}

func named(t *testing.T, failures []error, culprit int, cause error) {
	t.Helper()
	for rank, err := range failures {
		if gone, ok := errors.AsType[*shmem.PEError](err); rank != culprit && (!ok || gone.PE != culprit || !errors.Is(err, cause)) {
			t.Errorf("PE %d ended with: %v", rank, err)
		}
	}
}

// block has each PE wait in another way for what never comes.
func block(pe *shmem.PE, word *int64, culprit int) (err error) {
	switch c := pe.Context(); pe.Rank() % 4 {
	case 0:
		return pe.World().Barrier()
	case 1:
		return errorOf(shmem.Wait(c, word, shmem.Less, 0))
	case 2:
		for err == nil {
			err = errorOf(shmem.AtomicFetchInc(c, word, culprit))
			time.Sleep(time.Millisecond)
		}
		return err
	}
	<-pe.Done()
	return pe.Err()
}

func TestDeathIsNamed(t *testing.T) {
	t.Parallel()
	const culprit = 4
	var (
		cut     atomic.Pointer[hca.MAC]
		started sync.WaitGroup
		cutAt   time.Time
	)
	lan := emu.NewLAN()
	defer lan.Tap(func(frame []byte) bool {
		mac := cut.Load()
		return mac == nil || !bytes.Equal(frame[:6], mac[:]) && !bytes.Equal(frame[6:12], mac[:])
	})()
	started.Add(6)
	j := job{pes: 6, apart: true, card: emu.Config{LAN: lan}, config: shmem.Config{Timeout: time.Duration(porttest.Sized(2, 2, 8)) * time.Second}}
	failures := j.start(t, func(pe *shmem.PE) error {
		word, err := shmem.New[int64](pe)
		if started.Done(); err != nil {
			return err
		}
		if pe.Rank() == culprit {
			started.Wait()
			cutAt = time.Now()
			cut.Store(new(pe.Port().Device().MAC()))
			<-pe.Done()
			return pe.Err()
		}
		err = block(pe, word, culprit)
		t.Logf("PE %d knew after %v", pe.Rank(), time.Since(cutAt).Round(time.Millisecond))
		return err
	})
	named(t, failures, culprit, shmem.ErrLost)
}

func TestLeavingIsNamed(t *testing.T) {
	reason := errors.New("out of luck")
	program := func(pe *shmem.PE) error {
		word, err := shmem.New[int64](pe)
		if err != nil {
			return err
		}
		if pe.Rank() == 5 {
			return reason
		}
		return block(pe, word, 5)
	}
	named(t, job{pes: 9}.start(t, program), 5, shmem.ErrLeft)
	config := shmem.Config{Device: "emu", Goroutines: 7, HeapSize: 64, Timeout: time.Minute}
	if err := config.Run(t.Context(), program); !errors.Is(err, reason) {
		t.Errorf("Run returned %v", err)
	}
}

func TestCancellingEndsTheJob(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	err := shmem.Config{Device: "emu", Goroutines: 2, HeapSize: 64}.Run(ctx, func(pe *shmem.PE) error {
		word, err := shmem.New[int64](pe)
		if cancel(); err != nil {
			return err
		}
		return errorOf(shmem.Wait(pe.Context(), word, shmem.Equal, 1))
	})
	if !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

func TestMismatchEndsTheJob(t *testing.T) {
	for name, program := range map[string]func(*shmem.PE) error{
		"sizes": func(pe *shmem.PE) error { return errorOf(shmem.Make[byte](pe, 1+pe.Rank()/2)) },
		"calls": func(pe *shmem.PE) error {
			if pe.Rank() == 0 {
				return nil
			}
			return pe.World().Barrier()
		},
	} {
		failures := job{pes: 3}.start(t, program)
		if !errors.Is(errors.Join(failures...), shmem.ErrMismatch) || strings.Contains(fmt.Sprint(failures), "<nil>") {
			t.Errorf("%s: %v", name, failures)
		}
	}
}

func TestFailureToStart(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{}, port.Config{})
	get(p.Management(t.Context()))
	before := p.Device().Usage().Objects
	for name, odd := range map[string]shmem.Config{"no such profile": {Device: "emu:none", HeapSize: 64}, "another heap": {Port: p, HeapSize: 128}} {
		store, failures := shmem.NewMemoryStore(3), make([]error, 3)
		var running sync.WaitGroup
		for rank := range failures {
			config := shmem.Config{Port: p, HeapSize: 64}
			if rank == 1 {
				config = odd
			}
			config.Store, config.Rank, config.Size = store, rank, 3
			running.Go(func() { failures[rank] = errorOf(config.Init(t.Context())) })
		}
		running.Wait()
		named(t, failures, 1, shmem.ErrLeft)
		if failures[1] == nil || errors.Is(failures[1], shmem.ErrMismatch) != (odd.Port != nil) {
			t.Errorf("%s: %v", name, failures[1])
		}
	}
	for _, kind := range []string{"protection domain", "region", "completion queue", "queue pair"} {
		// What firmware was making when the job ended goes in the background.
		for start := time.Now(); p.Device().Usage().Objects[kind] != before[kind]; time.Sleep(time.Millisecond) {
			if time.Since(start) > porttest.Patience {
				t.Fatalf("a %s is left", kind)
			}
		}
	}
}

func TestOnlyTheJobCanConnect(t *testing.T) {
	var stranger []byte
	job{pes: 1}.run(t, func(pe *shmem.PE, _ *shmem.Context) { stranger = shmem.Hello(pe, 0) })
	job{pes: 1}.run(t, func(pe *shmem.PE, _ *shmem.Context) {
		dial := func(data []byte) error {
			conn, err := rdma.Config{Data: data}.DialAddr(t.Context(), pe.Port(), shmem.Address(pe))
			if err != nil {
				return err
			}
			return conn.Close()
		}
		member := shmem.Hello(pe, 0)
		must(dial(member))
		for _, data := range [][]byte{nil, stranger, member, shmem.Hello(pe, 1)} {
			refused(dial(data), rdma.Declined)
		}
	})
}

// PE 0 never calls the library while PE 1 connects to it, again and again.
func TestConnectingNeedsNothingOfTheTarget(t *testing.T) {
	var done atomic.Bool
	job{pes: 2, apart: true}.run(t, func(pe *shmem.PE, _ *shmem.Context) {
		queues := func() int { return pe.Port().Device().Usage().Objects["completion queue"] }
		before, word := queues(), get(shmem.New[int64](pe))
		if pe.Rank() == 0 {
			for !done.Load() {
				time.Sleep(time.Millisecond)
			}
			same(*word, 20)
			same(queues(), before) // closed connections have given up their room
			return
		}
		defer done.Store(true)
		for range 20 {
			c := get(pe.NewContext())
			must(errors.Join(shmem.AtomicInc(c, word, 0), c.Close()))
		}
	})
}
