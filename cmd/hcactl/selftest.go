package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/selftest"
)

func init() { commands = append(commands, newSelftest) }

func newSelftest(a *app) *cobra.Command {
	c := &cobra.Command{
		Use:   "selftest",
		Short: "Exercise every feature of a card against itself, checking the data",
		Args:  cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) error {
			return a.withConfig(func(config port.Config) error { return a.selftest(c.Context(), config) })
		},
	}
	a.deviceFlags(c)
	return c
}

func (a *app) selftest(ctx context.Context, config port.Config) error {
	open := func(ctx context.Context) (*port.Port, error) { return config.Open(ctx, a.device) }
	counts := map[selftest.Status]int{}
	report, err := selftest.Run(ctx, open, func(c selftest.Check) {
		counts[c.Status]++
		if !a.json {
			fmt.Fprintf(a.stdout, "%-4s  %-24s %s\n", strings.ToUpper(string(c.Status)), c.Name, printableLines(c.Detail))
		}
	})
	return errors.Join(err, a.report(report, func(w io.Writer) {
		fmt.Fprintf(w, "%d passed, %d failed, %d skipped\n", counts[selftest.Pass], counts[selftest.Fail], counts[selftest.Skip])
		if report.Emulated {
			fmt.Fprintln(w, emulatedNotice)
		}
	}))
}
