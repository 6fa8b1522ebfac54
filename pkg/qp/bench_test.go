package qp_test

import (
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/laps"
	pt "github.com/mlx5/mlx5/internal/porttest"
)

func newLane(tb testing.TB, w *laps.Workload) *laps.Lane {
	tb.Helper()
	stand, err := laps.NewStand(tb.Context())
	pt.Check(tb, err)
	tb.Cleanup(stand.Close)
	lane, err := stand.NewLane(tb.Context(), w)
	pt.Check(tb, err)
	return lane
}

// BenchmarkPostAndPoll times the rows of bench/run, without the peers and so without C.
func BenchmarkPostAndPoll(b *testing.B) {
	for _, w := range laps.Workloads {
		b.Run(w.Name, func(b *testing.B) {
			lane := newLane(b, &w)
			var (
				done    uint64
				elapsed time.Duration
			)
			b.ReportAllocs()
			for b.Loop() {
				end := done + uint64(w.Ops())
				want := lane.Play(&w, done, end)
				start := time.Now()
				got := lane.Lap(done, end)
				if elapsed, done = elapsed+time.Since(start), end; got != want {
					b.Fatalf("the completions sum to %d, not %d", got, want)
				}
			}
			b.ReportMetric(float64(elapsed)/float64(done), "ns/op") // of one operation, without playing the card
		})
	}
}

func TestWorkloadsAllocateNothing(t *testing.T) {
	stand, err := laps.NewStand(t.Context())
	pt.Check(t, err)
	defer stand.Close()
	for _, w := range laps.Workloads {
		if w.Idle > 0 || w.Queues > 0 && testing.Short() {
			continue
		}
		lane, err := stand.NewLane(t.Context(), &w)
		pt.Check(t, err)
		var done uint64
		if allocs := testing.AllocsPerRun(10, func() {
			end := done + uint64(w.Ops())
			if want, got := lane.Play(&w, done, end), lane.Lap(done, end); got != want {
				t.Fatalf("%s: the completions sum to %d, not %d", w.Name, got, want)
			}
			done = end
		}); allocs != 0 {
			t.Errorf("%s: %v allocations a lap", w.Name, allocs)
		}
	}
}
