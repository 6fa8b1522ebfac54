package main

import (
	"context"
	"errors"
	"slices"

	"github.com/mlx5/mlx5/internal/laps"
	"github.com/mlx5/mlx5/pkg/shmem"
)

func init() { sources = append(sources, shmemRows) }

// Package shmem chooses which requests to signal, so a lap's completions are written after it, and
// the next lap takes them. The queue must hold a lap and what is unsignalled before it.
const (
	shmemOps   = 896
	shmemSlots = 1024
	shmemDepth = shmemSlots - 16
)

// shmemLane is a job of one PE, which is its own target.
type shmemLane struct {
	*laps.Player
	c      *shmem.Context
	wide   []uint64 // a page for each of laps.Buffers
	narrow []uint32 // likewise
}

// wordOf returns the index of the first 8-byte word in an operation's page.
func wordOf(i uint64) uint64 { return i % laps.Buffers * laps.Page / 8 }

// Each is set beside the bare verb that it posts. Both ring the doorbell for every operation.
var shmemWorkloads = []struct {
	name, verb string
	lap        func(l *shmemLane, first, end uint64) error
}{
	{"shmem put 8 B", "WRITE 8 B inline", func(l *shmemLane, first, end uint64) (err error) {
		for i := first; i < end && err == nil; i++ {
			err = shmem.PutValue(l.c, &l.wide[wordOf(i)], i, 0)
		}
		return err
	}},
	{"shmem put 4 KiB", "WRITE 4 KiB", func(l *shmemLane, first, end uint64) (err error) {
		for i := first; i < end && err == nil; i++ {
			err = shmem.PutNBI(l.c, l.wide[wordOf(i):], l.wide[wordOf(i+1):][:laps.Page/8], 0)
		}
		return err
	}},
	{"shmem increment 8 B", "fetch-add", func(l *shmemLane, first, end uint64) (err error) {
		for i := first; i < end && err == nil; i++ {
			err = shmem.AtomicInc(l.c, &l.wide[wordOf(i)], 0)
		}
		return err
	}},
	{"shmem increment 4 B", "masked 4-byte fetch-add", func(l *shmemLane, first, end uint64) (err error) {
		for i := first; i < end && err == nil; i++ {
			err = shmem.AtomicInc(l.c, &l.narrow[2*wordOf(i)], 0)
		}
		return err
	}},
}

func shmemRows(ctx context.Context, wanted func(string) bool) (rows []*row, err error) {
	for _, w := range shmemWorkloads {
		if !wanted(w.name) {
			continue
		}
		peers, err := verbRows(ctx, func(name string) bool { return name == w.verb })
		if err != nil {
			return nil, err
		}
		lane, err := newShmemLane(ctx)
		if err != nil {
			return nil, err
		}
		verb := &laps.Workloads[slices.IndexFunc(laps.Workloads, func(v laps.Workload) bool { return v.Name == w.verb })]
		var posted uint64 // as the card has seen
		own := &contestant{
			role: ours, name: w.name,
			prepare: func(uint64, uint64) uint64 {
				posted += lane.Follow(verb)
				return posted
			},
			lap: func(first, end uint64) uint64 {
				if w.lap(lane, first, end) != nil {
					return end
				}
				return first
			},
		}
		others := slices.DeleteFunc(peers[0].contestants, func(c *contestant) bool { return c.role != libmlx5 && c.role != libmlx5Best })
		rows = append(rows, &row{name: w.name, batch: 1, ops: shmemOps, contestants: append(others, own)})
	}
	return rows, nil
}

// newShmemLane makes a job that lasts as long as the process.
func newShmemLane(ctx context.Context) (*shmemLane, error) {
	stand, err := laps.NewStand(ctx)
	if err != nil {
		return nil, err
	}
	l := &shmemLane{}
	err = stand.Running(ctx, func() error {
		pe, err := shmem.Config{Port: stand.Port, HeapSize: 1 << 19, QueueDepth: shmemDepth}.Init(ctx)
		if err != nil {
			return err
		}
		wide, noWide := shmem.Make[uint64](pe, laps.Buffers*laps.Page/8)
		narrow, noNarrow := shmem.Make[uint32](pe, laps.Buffers*laps.Page/4)
		l.c, l.wide, l.narrow = pe.Context(), wide, narrow
		return errors.Join(noWide, noNarrow, shmem.Put(l.c, wide, nil, 0)) // which only connects
	})
	l.Player = stand.PlayerOf(shmemSlots)
	return l, err
}
