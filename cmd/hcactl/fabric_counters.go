package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/mad/fabric"
)

type countersEntry struct {
	Port        *fabric.Port        `json:"port"`
	Description mad.NodeDescription `json:"description"`
	Peer        *fabric.Port        `json:"peer"`
	Counters    map[string]uint64   `json:"counters"`
	Faults      []string            `json:"faults"`
}

func (f *fabricApp) newCounters() *cobra.Command {
	var all, reset bool
	c := &cobra.Command{
		Use:   "counters [PORT...]",
		Short: "Read the counters at both ends of every cable, or of some nodes, and point out bad links",
		RunE: func(c *cobra.Command, args []string) error {
			return f.run(c.Context(), mad.PortActive, func() error { return f.counters(c.Context(), args, all || len(args) > 0, reset) })
		},
	}
	c.Flags().BoolVar(&all, "all", false, "print every counter of every port, not only the faults")
	c.Flags().BoolVar(&reset, "reset", false, "clear the counters after reading them")
	return c
}

func (f *fabricApp) counters(ctx context.Context, names []string, all, reset bool) error {
	found, err := f.discover(ctx)
	if err != nil {
		return err
	}
	named, err := findPorts(found, names)
	if err != nil {
		return err
	}
	ports := slices.DeleteFunc(found.Cabled(), func(p *fabric.Port) bool {
		return len(named) > 0 && !slices.Contains(named, p) && !slices.Contains(named, &p.Node.Ports[0])
	})
	readings, err := fabric.ReadCounters(ctx, f.client, ports)
	if err != nil {
		return err
	}
	entries, bad := make([]countersEntry, len(readings)), map[*fabric.Link]bool{}
	for i, r := range readings {
		entries[i] = countersEntry{r.Port, r.Port.Node.Description, r.Port.Peer(), map[string]uint64{}, append([]string{}, r.Faults()...)}
		for _, c := range r.Counters() {
			entries[i].Counters[c.Name] = c.Value
		}
		if len(entries[i].Faults) > 0 {
			bad[r.Port.Link] = true
		}
	}
	document := map[string]any{"ports": entries, "bad_links": len(bad), "problems": append([]fabric.Problem{}, found.Problems...), "emulated": f.emulated()}
	err = f.print(document, "#", func(w io.Writer) {
		for _, r := range readings {
			printReading(w, r, all)
		}
		fmt.Fprintf(w, "Ports read: %d. Bad links: %d.\n", len(readings), len(bad))
	})
	if err == nil && reset { // only what has been shown is cleared
		err = fabric.ResetCounters(ctx, f.client, readings)
	}
	return errors.Join(err, f.verdict(len(bad)+len(found.Problems)))
}

func printReading(w io.Writer, r *fabric.Reading, all bool) {
	faults := r.Faults()
	if len(faults) == 0 && !all {
		return
	}
	fmt.Fprintf(w, "%s%v (LID %d) -> %v\n", choose(len(faults) > 0, "BAD ", ""), r.Port, r.Port.LID, r.Port.Peer())
	for _, fault := range faults {
		fmt.Fprintln(w, "  !", printable(fault))
	}
	if all {
		for _, c := range r.Counters() {
			fmt.Fprintf(w, "  %-30s%d\n", c.Name, c.Value)
		}
	}
}
