package main

import (
	"fmt"
	"runtime"
	"slices"
	"time"
)

// role is a column of the report.
type role string

// Of several contestants in one role, the fastest counts.
const (
	ours        role = "ours_ns"
	libmlx5     role = "libmlx5_ns"      // with its defaults
	libmlx5Best role = "libmlx5_best_ns" // in its fastest mode for the row
	throughCgo  role = "cgo_ns"
	floor       role = "floor_ns"
)

// row is one workload, with all who run it.
type row struct {
	name        string
	batch       int
	ops         int  // in a lap
	headline    bool // it counts in the summary and the chart
	contestants []*contestant
	// check, if set, runs before timing, to see that all contestants do the same work.
	check func() error
	// close, if set, runs afterwards.
	close func() error
}

type contestant struct {
	role role
	name string
	// prepare does the card's work for the operations from first to end, untimed, and returns what lap must.
	prepare func(first, end uint64) uint64
	lap     func(first, end uint64) uint64

	done uint64
}

// run does the contestant's next operations, and returns what they cost by the meter.
func (c *contestant) run(ops int, meter func() float64) (float64, error) {
	first, end := c.done, c.done+uint64(ops)
	want := c.prepare(first, end)
	start := meter()
	got := c.lap(first, end)
	cost := meter() - start
	if c.done = end; got != want {
		return 0, fmt.Errorf("%s: the completions sum to %d, not %d", c.name, got, want)
	}
	return cost, nil
}

// allocations counts those of one operation, without prepare's. Like testing.AllocsPerRun, it rounds down for a lap.
func (c *contestant) allocations(ops int) (float64, error) {
	const laps = 20
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var stats runtime.MemStats
	total := 0
	for range laps {
		count, err := c.run(ops, func() float64 {
			runtime.ReadMemStats(&stats)
			return float64(stats.Mallocs)
		})
		if err != nil {
			return 0, err
		}
		total += int(count)
	}
	return float64(total/laps) / float64(ops), nil
}

var began = time.Now()

func nanoseconds() float64 { return float64(time.Since(began)) }

// result is a row's cost of one operation, by role.
type result struct {
	Name     string
	Batch    int
	Cost     map[role]float64
	Best     string // the name of libmlx5's fastest mode
	Allocs   float64
	Headline bool
}

// measure interleaves the contestants lap by lap, so that all meet the same machine, and takes each one's median lap.
func (r *row) measure(duration time.Duration) (measured result, err error) {
	if r.check != nil {
		if err := r.check(); err != nil {
			return result{}, err
		}
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	meter, least := nanoseconds, 11
	if *counting {
		meter, least, duration = instructions, 3, 0
	}
	runtime.GC()

	laps := make([][]float64, len(r.contestants))
	for deadline := time.Now().Add(duration); len(laps[0]) < least || time.Now().Before(deadline); {
		for i, c := range r.contestants {
			cost, err := c.run(r.ops, meter)
			if err != nil {
				return result{}, err
			}
			laps[i] = append(laps[i], cost/float64(r.ops))
		}
	}
	measured = result{Name: r.name, Batch: r.batch, Headline: r.headline, Cost: map[role]float64{}}
	for i, c := range r.contestants {
		if best, seen := measured.Cost[c.role]; !seen || median(laps[i]) < best {
			if measured.Cost[c.role] = median(laps[i]); c.role == libmlx5Best {
				measured.Best = c.name
			}
		}
		if c.role == ours {
			measured.Allocs, err = c.allocations(r.ops)
		}
	}
	if err == nil && r.close != nil {
		err = r.close()
	}
	return measured, err
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// medians combines the runs of several processes.
func medians(runs [][]result) []result {
	combined := runs[0]
	for i := range combined {
		for role := range combined[i].Cost {
			var costs []float64
			for _, run := range runs {
				costs = append(costs, run[i].Cost[role])
				combined[i].Allocs = max(combined[i].Allocs, run[i].Allocs)
			}
			combined[i].Cost[role] = median(costs)
		}
	}
	return combined
}
