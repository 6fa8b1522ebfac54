package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/metrics"
)

func init() { commands = append(commands, newTop) }

func newTop(a *app) *cobra.Command {
	var (
		interval time.Duration
		count    int
	)
	c := &cobra.Command{
		Use:   "top [URL]",
		Short: "Watch the metrics of a running program",
		Long: "Watch the metrics of hcactl serve, or of any program that uses package metrics.\n" +
			"The URL may be just HOST:PORT, and is " + defaultListen + " by default.",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(c *cobra.Command, args []string) error {
			page, err := metricsURL(cmp.Or(strings.TrimSpace(strings.Join(args, "")), defaultListen))
			if err != nil {
				return err
			}
			if interval < 10*time.Millisecond || count < 0 {
				return usagef("--interval must be at least 10ms, and --count at least 0")
			}
			if err := a.top(c.Context(), page, interval, count); c.Context().Err() == nil {
				return err
			}
			return nil // an interrupt is the usual way out
		},
	}
	c.Flags().DurationVarP(&interval, "interval", "i", time.Second, "time between updates")
	c.Flags().IntVarP(&count, "count", "n", 0, "stop after this many updates (default: at an interrupt)")
	return c
}

func metricsURL(text string) (string, error) {
	if !strings.Contains(text, "://") {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
		return "", usagef("%q is not a URL such as http://%s/metrics", text, defaultListen)
	}
	if u.Path == "" || u.Path == "/" {
		u.Path = "/metrics"
	}
	return u.String(), nil
}

type topCard struct {
	*metrics.Reading
	Rates map[string]float64 `json:"per_second"`
}

func (a *app) top(ctx context.Context, page string, interval time.Duration, count int) error {
	const clearScreen = "\x1b[H\x1b[2J"
	fetch := func() ([]*metrics.Reading, error) {
		ctx, cancel := context.WithTimeout(ctx, 2*metrics.DefaultTimeout)
		defer cancel()
		return metrics.Fetch(ctx, page)
	}
	before, err := fetch()
	for n := 0; err == nil && (n < count || count == 0); n++ {
		select {
		case <-time.After(interval):
		case <-ctx.Done():
			return ctx.Err()
		}
		var now []*metrics.Reading
		if now, err = fetch(); err != nil {
			break
		}
		cards := make([]topCard, len(now))
		for i, r := range now {
			cards[i].Reading = r
			if at := slices.IndexFunc(before, func(b *metrics.Reading) bool { return b.Device == r.Device }); at >= 0 {
				cards[i].Rates = r.Rates(before[at])
			}
		}
		before, err = now, a.report(map[string]any{"cards": cards}, func(w io.Writer) {
			fmt.Fprint(w, choose(isTerminal(a.stdout), clearScreen, ""))
			for _, card := range cards {
				card.print(w)
			}
		})
	}
	return err
}

// shown writes a value in a unit, or a dash for one that the page lacks.
func shown(values map[string]float64, name string, scale float64, format string) string {
	if value, ok := values[name]; ok {
		return fmt.Sprintf(format, value*scale)
	}
	return "-"
}

// trouble picks the counters that are listed once they are not 0.
var trouble = regexp.MustCompile(`error|drop|discard|down|retr|out_of|duplicate|pause|cnp|ecn|slow|wait|failures`)

func (c topCard) print(w io.Writer) {
	if c.Info["emulated"] == "true" {
		fmt.Fprintln(w, emulatedNotice)
	}
	const gigabits, millions, mebibytes = 8e-9, 1e-6, 1.0 / (1 << 20)
	gauge := func(name string) string { return shown(c.Gauges, name, 1, "%.0f") }
	is := func(name string, meanings map[string]string) string { return cmp.Or(meanings[gauge(name)], "unknown") }
	printRows(w, func(row rowFunc) {
		row("Device", "%s, %s, %s, at %s", c.Device, c.Info["model"],
			is("up", map[string]string{"0": "FAILED OR CLOSED", "1": "working"}), c.Time.Format(time.TimeOnly))
		row("Firmware", "%s, %s, %s °C", c.Info["firmware_version"],
			is("firmware_healthy", map[string]string{"0": "UNHEALTHY", "1": "healthy"}), gauge("temperature_celsius/chip"))
		row("Link", "%s, %s Gb/s", is("state_id", map[string]string{"1": "DOWN", "2": "INITIALIZING", "3": "ARMED", "4": "up"}),
			shown(c.Gauges, "rate_bytes_per_second", gigabits, "%.4g"))
		for _, kind := range [][3]string{{"RDMA", "port_data", "port"}, {"Ethernet", "ethernet", "ethernet"}} {
			for _, way := range [][2]string{{"in", "received"}, {"out", "transmitted"}} {
				row(kind[0]+" "+way[0], "%s Gb/s  %s Mpackets/s", shown(c.Rates, kind[1]+"_"+way[1]+"_bytes_total", gigabits, "%8.3f"),
					shown(c.Rates, kind[2]+"_packets_"+way[1]+"_total", millions, "%8.3f"))
			}
		}
		row("Completions", "%s a second", shown(c.Rates, "completions_total", 1, "%.0f"))
		row("Queues", "%s of %s send slots, %s of %s receive slots",
			gauge("queue_depth/send"), gauge("queue_capacity/send"), gauge("queue_depth/receive"), gauge("queue_capacity/receive"))
		row("Pinned", "%s MiB", shown(c.Gauges, "pinned_memory_bytes", mebibytes, "%.0f"))
		for _, name := range slices.Sorted(maps.Keys(c.Counters)) {
			if c.Counters[name] > 0 && trouble.MatchString(name) {
				row(strings.Replace(name, "_total", "", 1), "%.10g, %s a second", c.Counters[name], shown(c.Rates, name, 1, "%.1f"))
			}
		}
	})
	fmt.Fprintln(w)
}
