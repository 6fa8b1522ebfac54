//go:build linux

// Command scrape measures what serving metrics costs the data path. docs/monitoring.md has the method.
//
//	cd bench && go run ./scrape
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"regexp"
	"runtime"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sys/unix"

	"github.com/mlx5/mlx5/internal/laps"
	"github.com/mlx5/mlx5/pkg/metrics"
)

var (
	only    = flag.String("rows", "", "measure only the rows whose names match `REGEXP`")
	pairs   = flag.Int("pairs", 15, "how many pairs of windows, one scraped and one not, for each row")
	window  = flag.Duration("window", 100*time.Millisecond, "the length of a window, and so the time between scrapes")
	onCPU   = flag.Bool("cpu", false, "count the owner's processor time, for a busy machine; it leaves out waiting")
	control = flag.Bool("control", false, "scrape in neither window, to see this machine's noise")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	if err := run(context.Background()); err != nil {
		log.Fatal("scrape: ", err)
	}
}

func run(ctx context.Context) error {
	wanted, err := regexp.Compile("(?i)" + *only)
	if err != nil {
		return err
	}
	stand, err := laps.NewStand(ctx)
	if err != nil {
		return err
	}
	defer stand.Close()
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.New(stand.Device()))
	server := httptest.NewServer(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	defer server.Close()

	runtime.LockOSThread()
	fmt.Printf("%-28s %8s %8s %8s\n", "ns an operation", "quiet", "scraped", "change")
	for _, w := range laps.Workloads {
		if !wanted.MatchString(w.Name) {
			continue
		}
		lane, err := stand.NewLane(ctx, &w)
		if err != nil {
			return err
		}
		if err := (&runner{Lane: lane, url: server.URL}).compare(); err != nil {
			return fmt.Errorf("%s: %w", w.Name, err)
		}
		if err := lane.Close(); err != nil {
			return err
		}
	}
	return nil
}

type runner struct {
	*laps.Lane
	url  string
	done uint64
}

// compare takes turns at which window of a pair is scraped, so that drift favours neither.
func (r *runner) compare() error {
	var quiet, scraped, ratios []float64
	for pair := range max(1, *pairs) {
		var costs [2]float64
		for _, which := range [2]int{pair % 2, 1 - pair%2} {
			var err error
			if costs[which], err = r.measure(which == 1 && !*control); err != nil {
				return err
			}
		}
		quiet, scraped, ratios = append(quiet, costs[0]), append(scraped, costs[1]), append(ratios, costs[1]/costs[0])
	}
	fmt.Printf("%-28s %8.2f %8.2f %+7.1f%%\n", r.Name, median(quiet), median(scraped), 100*(median(ratios)-1))
	return nil
}

// measure returns the mean cost of an operation in one window. A median would hide the few laps that a scrape meets.
func (r *runner) measure(scraping bool) (float64, error) {
	scraped := make(chan error, 1)
	if scraping {
		go func() { scraped <- scrape(r.url) }()
	} else {
		scraped <- nil
	}
	var spent time.Duration
	first, ops := r.done, uint64(r.Ops())
	for end := time.Now().Add(*window); time.Now().Before(end) || len(scraped) == 0; r.done += ops {
		want := r.Play(r.Workload, r.done, r.done+ops)
		start := clock()
		got := r.Lap(r.done, r.done+ops)
		if spent += clock() - start; got != want {
			return 0, fmt.Errorf("the completions sum to %d, not %d", got, want)
		}
	}
	return float64(spent) / float64(r.done-first), <-scraped
}

var began = time.Now()

func clock() time.Duration {
	var used unix.Timespec
	if !*onCPU {
		return time.Since(began)
	} else if err := unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &used); err != nil {
		log.Fatal("scrape: ", err)
	}
	return time.Duration(used.Nano())
}

func scrape(url string) error {
	response, err := http.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err = io.Copy(io.Discard, response.Body); err == nil && response.StatusCode != http.StatusOK {
		return fmt.Errorf("the scrape gave %s", response.Status)
	}
	return err
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
