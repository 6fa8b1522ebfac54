package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/mad/fabric"
	"github.com/mlx5/mlx5/pkg/port"
)

func init() { commands = append(commands, newFabric) }

// fabricApp is what the fabric commands share.
type fabricApp struct {
	*app
	options mad.Options
	wait    time.Duration
	strict  bool

	// Set while a command runs.
	device *hca.Device
	client *mad.Client
}

func newFabric(a *app) *cobra.Command {
	f := &fabricApp{app: a}
	c := &cobra.Command{
		Use:   "fabric",
		Short: "Map and diagnose an InfiniBand subnet",
		Long: `Map and diagnose an InfiniBand subnet. Nothing is changed, but by counters --reset.

A PORT is a LID, a port's or node's GUID, or a node's description.`,
	}
	a.deviceFlags(c)
	flags := c.PersistentFlags()
	flags.IntVarP(&f.options.Window, "window", "o", 16, "requests in flight")
	flags.DurationVar(&f.options.Timeout, "timeout", 250*time.Millisecond, "how long to wait before asking again")
	flags.IntVar(&f.options.Attempts, "attempts", 8, "how often to ask")
	flags.Uint64Var(&f.options.MKey, "m-key", 0, "the subnet's management key")
	flags.Uint64Var(&f.options.SMKey, "sm-key", 0, "the key that makes the subnet administrator trust us")
	flags.DurationVar(&f.wait, "wait", 10*time.Second, "how long to give the port to come up")
	flags.BoolVar(&f.strict, "strict", false, "fail if any node is silent, any path missing or any link bad")
	c.AddCommand(f.newDiscover(), f.newQuery(), f.newPath(), f.newCounters())
	return c
}

// run opens the port for the length of do, and gives it time to reach a state.
func (f *fabricApp) run(ctx context.Context, needed mad.PortState, do func() error) error {
	o := f.options
	if err := errors.Join(hca.CheckLimit("--window", o.Window, 1, mad.MaxWindow), hca.CheckLimit("--attempts", o.Attempts, 1, 1000),
		hca.CheckLimit("--timeout, in milliseconds,", o.Timeout.Milliseconds(), 1, 60_000)); err != nil {
		return usageError{err}
	}
	return f.withPort(ctx, func(p *port.Port) error {
		if f.device = p.Device(); f.device.InfiniBand() == nil {
			return mad.ErrNotInfiniBand
		}
		agent, err := p.Management(ctx)
		if err != nil {
			return err
		}
		f.client = mad.NewClient(agent, o)
		if err := f.await(ctx, needed); err != nil {
			return err
		}
		return do()
	})
}

func (f *fabricApp) await(ctx context.Context, needed mad.PortState) error {
	waiting, cancel := context.WithTimeout(ctx, f.wait)
	defer cancel()
	if needed == mad.PortActive {
		return f.device.WaitLink(waiting)
	}
	// Directed routes need only a link, and the local node can be read even without.
	for mad.PortState(f.device.InfiniBand().State) < needed && waiting.Err() == nil {
		time.Sleep(5 * time.Millisecond)
	}
	return ctx.Err()
}

func (f *fabricApp) emulated() bool { return f.device.Info().Emulated }

// print is report with the notice of an emulated card, as a comment that starts with mark.
func (f *fabricApp) print(value any, mark string, text func(w io.Writer)) error {
	return f.report(value, func(w io.Writer) {
		if f.emulated() {
			fmt.Fprintln(w, mark, emulatedNotice)
		}
		text(w)
	})
}

// discover maps the subnet, and warns of what it could not read.
func (f *fabricApp) discover(ctx context.Context) (*fabric.Fabric, error) {
	found, err := fabric.Discover(ctx, f.client)
	if err != nil {
		return nil, err
	}
	for _, p := range found.Problems {
		fmt.Fprintln(f.stderr, "hcactl: warning:", printable(p.String()))
	}
	if mad.PortState(f.device.InfiniBand().State) == mad.PortDown {
		return nil, hca.ErrLinkDown
	}
	return found, nil
}

// verdict is the result of a command that met so many faults.
func (f *fabricApp) verdict(faults int) error {
	if f.strict && faults > 0 {
		return fmt.Errorf("faults found: %d", faults)
	}
	return nil
}

func (f *fabricApp) newDiscover() *cobra.Command {
	var graphviz bool
	c := &cobra.Command{
		Use:   "discover",
		Short: "List every node and cable, in ibnetdiscover's format",
		Args:  cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) error {
			if graphviz && f.json {
				return usagef("give either --graphviz or --json")
			}
			return f.run(c.Context(), mad.PortInit, func() error {
				found, err := f.discover(c.Context())
				if err != nil {
					return err
				}
				write, mark := found.WriteText, "#"
				if graphviz {
					write, mark = found.WriteGraphviz, "//"
				}
				document := struct {
					fabric.Document
					Emulated bool `json:"emulated"`
				}{found.Document(), f.emulated()}
				err = f.print(document, mark, func(w io.Writer) { _ = write(w) }) // report has the writer's error
				return errors.Join(err, f.verdict(len(found.Problems)))
			})
		},
	}
	c.Flags().BoolVar(&graphviz, "graphviz", false, "print a graph in the DOT language")
	return c
}

// errorText is for JSON, where a nil error is left out.
func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}
