package perf

import (
	"math"
	"slices"
	"time"
)

// Result is what was measured at one size. It has either a Bandwidth or a Latency.
type Result struct {
	Size       int    `json:"bytes"`
	Iterations uint64 `json:"iterations"` // of all queue pairs, in one direction

	Bandwidth *Bandwidth `json:"bandwidth,omitempty"`
	Latency   *Latency   `json:"latency,omitempty"`
}

// Bandwidth counts payload only.
type Bandwidth struct {
	// Peak is that of the best stretch of four queues' worth of requests, timed from
	// before the first was posted until after the last had ended.
	Peak        float64 `json:"peak_bytes_per_second"`
	Average     float64 `json:"average_bytes_per_second"`
	MessageRate float64 `json:"messages_per_second"`
}

// The units in which perftest prints a bandwidth, in bytes per second.
const (
	MiBPerSecond     = 1 << 20
	GigabitPerSecond = 1e9 / 8
)

// Latency summarises the time of every iteration.
type Latency struct {
	Min    time.Duration `json:"min_ns"`
	Max    time.Duration `json:"max_ns"`
	Median time.Duration `json:"median_ns"`
	Mean   time.Duration `json:"mean_ns"`
	StdDev time.Duration `json:"stddev_ns"`
	P99    time.Duration `json:"p99_ns"`
	P999   time.Duration `json:"p999_ns"`
}

// summarise sorts samples, of which there must be some. Percentiles are by nearest rank.
func summarise(samples []time.Duration) *Latency {
	slices.Sort(samples)
	count := float64(len(samples))
	var sum, squares float64
	for _, s := range samples {
		sum += float64(s)
	}
	for _, s := range samples {
		deviation := float64(s) - sum/count
		squares += deviation * deviation
	}
	permille := func(n int64) time.Duration { return samples[(int64(len(samples))*n+999)/1000-1] }
	return &Latency{
		Min: samples[0], Max: permille(1000), Median: permille(500), P99: permille(990), P999: permille(999),
		Mean: time.Duration(sum / count), StdDev: time.Duration(math.Sqrt(squares / count)),
	}
}
