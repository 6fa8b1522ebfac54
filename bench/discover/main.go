// Command discover times subnet discovery against ibnetdiscover on one ibsim fabric.
//
// Each contender is a process of its own that attaches to the simulator, walks
// the fabric and prints it in ibnetdiscover's format. They take turns, and their
// outputs must agree. The figures say what the host's software costs; on a real
// fabric the switches set the pace.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/mlx5/mlx5/internal/ibsim/direct"
	"github.com/mlx5/mlx5/internal/ibsim/simtest"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/mad/fabric"
)

var (
	radix  = flag.Int("radix", 28, "ports of each switch")
	pods   = flag.Int("pods", 26, "pods of the three-level fat tree; 0 for two levels")
	runs   = flag.Int("runs", 7, "turns of each contender")
	window = flag.Int("window", 0, "be our contender, with this many requests in flight")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	run := compare
	if *window > 0 {
		run = discover
	}
	err := run(ctx)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "discover:", err)
		os.Exit(1)
	}
}

func discover(ctx context.Context) error {
	transport, err := direct.Dial(os.Getenv("IBSIM_SOCKNAME"), os.Getenv("SIM_HOST"))
	if err != nil {
		return err
	}
	agent := mad.NewAgent(transport, nil)
	defer agent.Close()
	f, err := fabric.Discover(ctx, mad.NewClient(agent, mad.Options{Window: *window}))
	if err != nil {
		return err
	}
	return f.WriteText(os.Stdout)
}

type contender struct {
	name      string
	command   func() *exec.Cmd
	wall, cpu []time.Duration
}

func compare(ctx context.Context) error {
	if *radix < 2 || *radix%2 != 0 || *pods < 0 || *pods > *radix || *runs < 1 {
		return errors.New("the radix must be even, pods at most the radix, and runs at least 1")
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	sim, err := simtest.Start(ctx, simtest.FatTree(*radix, *pods))
	if err != nil {
		return err
	}
	defer sim.Close()
	ours := func(window string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, self, "-window", window)
		cmd.Env = sim.Environment("h0")
		return cmd
	}
	contenders := []*contender{
		{name: "ibnetdiscover", command: func() *exec.Cmd { return sim.Tool(ctx, "h0", "ibnetdiscover") }},
		{name: "ibnetdiscover -o 64", command: func() *exec.Cmd { return sim.Tool(ctx, "h0", "ibnetdiscover", "-o", "64") }},
		{name: "fabric.Discover, window 16 (default)", command: func() *exec.Cmd { return ours("16") }},
		{name: "fabric.Discover, window 64", command: func() *exec.Cmd { return ours("64") }},
	}
	var want []string
	for range *runs {
		for _, c := range contenders {
			got, err := c.run()
			if err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
			if want == nil {
				want = got
			}
			if !slices.Equal(got, want) {
				return fmt.Errorf("%s and %s print different fabrics", c.name, contenders[0].name)
			}
		}
	}
	all := strings.Join(want, "\n")
	fmt.Printf("Discovery of %d hosts and %d switches on ibsim, medians of %d runs\n", strings.Count(all, "\nCa\t"), strings.Count(all, "\nSwitch\t"), *runs)
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(w, "\tseconds\tCPU seconds\tagainst default\tagainst -o 64")
	for _, c := range contenders {
		wall := median(c.wall)
		fmt.Fprintf(w, "%s\t%.3f\t%.3f\t%.1fx\t%.1fx\n", c.name, wall, median(c.cpu), median(contenders[0].wall)/wall, median(contenders[1].wall)/wall)
	}
	return w.Flush()
}

// run takes a turn, and returns the nodes that were printed.
func (c *contender) run() ([]string, error) {
	out, err := os.CreateTemp("", "discover") // a pipe's reader would compete for a core
	if err != nil {
		return nil, err
	}
	defer os.Remove(out.Name())
	defer out.Close()
	var complaints bytes.Buffer
	cmd := c.command()
	cmd.Stdout, cmd.Stderr = out, &complaints
	start := time.Now()
	if err := cmd.Run(); err != nil {
		return nil, fmt.Errorf("%w: %s", err, &complaints)
	}
	c.wall = append(c.wall, time.Since(start))
	c.cpu = append(c.cpu, cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime())
	text, err := os.ReadFile(out.Name())
	return simtest.Records(string(text)), err
}

func median(d []time.Duration) float64 { return slices.Sorted(slices.Values(d))[len(d)/2].Seconds() }
