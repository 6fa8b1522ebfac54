package shmem_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/shmem"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// job describes a test's PEs. They share a card, unless they are apart.
type job struct {
	pes    int
	apart  bool
	card   emu.Config
	config shmem.Config
}

// start runs program on each PE, and returns how each ended.
func (j job) start(t *testing.T, program func(*shmem.PE) error) []error {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Duration(porttest.Sized(2, 2, 30))*porttest.Patience)
	defer cancel()
	c := j.config
	c.HeapSize, c.Timeout = cmp.Or(c.HeapSize, 512<<10), cmp.Or(c.Timeout, 30*time.Second)
	c.Store, c.Size, j.card.LAN = cmp.Or(c.Store, shmem.NewMemoryStore(j.pes)), j.pes, cmp.Or(j.card.LAN, emu.NewLAN())
	var running sync.WaitGroup
	failures := make([]error, j.pes)
	for c.Rank = range j.pes {
		if c.Port == nil || j.apart {
			j.card.Seed++
			c.Port, _ = porttest.Open(t, j.card, port.Config{})
		}
		own := c
		running.Go(func() { failures[own.Rank] = own.Run(ctx, program) })
	}
	running.Wait()
	return failures
}

// run is start for a program that must succeed, and that fails by way of must, get and same.
func (j job) run(t *testing.T, program func(pe *shmem.PE, c *shmem.Context)) {
	t.Helper()
	porttest.Check(t, errors.Join(j.start(t, func(pe *shmem.PE) (err error) {
		defer func() {
			if r := recover(); r != nil {
				failure, ok := r.(stop)
				if !ok {
					panic(r)
				}
				err = failure.err
			}
		}()
		program(pe, pe.Context())
		return nil
	})...))
}

type stop struct{ err error }

func fail(err error) {
	_, file, line, _ := runtime.Caller(2)
	panic(stop{fmt.Errorf("%s:%d: %w", file, line, err)})
}

func must(err error) {
	if err != nil {
		fail(err)
	}
}

func get[T any](value T, err error) T {
	if err != nil {
		fail(err)
	}
	return value
}

func same[T any](got, want T) {
	if !reflect.DeepEqual(got, want) {
		fail(fmt.Errorf("got %.200s, want %.200s", fmt.Sprint(got), fmt.Sprint(want)))
	}
}

func refused(err, want error) {
	if !errors.Is(err, want) {
		fail(fmt.Errorf("got %q, want %q", fmt.Sprint(err), want.Error()))
	}
}

// pattern returns bytes that differ from place to place and from seed to seed.
func pattern(length int, seeds ...int) []byte {
	state := uint32(1)
	for _, seed := range seeds {
		state = state*31337 + uint32(seed)
	}
	b := make([]byte, length)
	for i := range b {
		state = state*1664525 + 1013904223
		b[i] = byte(state >> 24)
	}
	return b
}
