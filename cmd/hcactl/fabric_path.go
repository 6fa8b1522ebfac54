package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/mad/fabric"
)

type pathEntry struct {
	From   *fabric.Port    `json:"from"`
	To     *fabric.Port    `json:"to"`
	Record *mad.PathRecord `json:"record,omitempty"`
	Hops   []*fabric.Port  `json:"hops,omitempty"` // the port by which packets leave each node
	Error  string          `json:"error,omitempty"`
}

func (f *fabricApp) newPath() *cobra.Command {
	return &cobra.Command{
		Use:   "path [[FROM] TO]",
		Short: "Show the path record between two PORTs and the cables it takes, or the records to every port",
		Args:  cobra.MaximumNArgs(2),
		RunE: func(c *cobra.Command, args []string) error {
			return f.run(c.Context(), mad.PortActive, func() error { return f.paths(c.Context(), args) })
		},
	}
}

func findPorts(found *fabric.Fabric, names []string) (ports []*fabric.Port, err error) {
	for _, name := range names {
		p, err := found.Find(name)
		if err != nil {
			return nil, err
		}
		ports = append(ports, p)
	}
	return ports, nil
}

func (f *fabricApp) paths(ctx context.Context, names []string) error {
	found, err := f.discover(ctx)
	if err != nil {
		return err
	}
	from := found.Origin
	to, err := findPorts(found, names)
	switch {
	case err != nil:
		return err
	case len(to) == 0:
		to = found.Endpoints()
	case len(to) == 2:
		from, to = to[0], to[1:]
	}
	paths, err := fabric.Paths(ctx, f.client, from, to)
	if err != nil {
		return err
	}
	entries, faults := make([]pathEntry, len(paths)), len(found.Problems)
	for i, p := range paths {
		if entries[i] = (pathEntry{From: from, To: p.To, Record: &p.Record, Error: errorText(p.Err)}); p.Err != nil {
			entries[i].Record = nil
			faults++
		}
	}
	failure := f.verdict(faults)
	if len(names) > 0 { // the one path asked for must be there
		entries[0].Hops, err = fabric.Trace(ctx, f.client, from, to[0])
		if err = errors.Join(paths[0].Err, err); err != nil {
			entries[0].Error, failure = err.Error(), err
		}
	}
	document := map[string]any{"paths": entries, "emulated": f.emulated()}
	return errors.Join(f.print(document, "#", func(w io.Writer) { printPaths(w, entries) }), failure)
}

func printPaths(w io.Writer, entries []pathEntry) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	defer table.Flush()
	fmt.Fprintln(table, "SLID\tDLID\tSL\tMTU\tRate\tP_Key\tTo")
	for _, e := range entries {
		if r := e.Record; r != nil {
			fmt.Fprintf(table, "%d\t%d\t%d\t%v\t%v\t%#04x\t%v\n", r.SLID, r.DLID, r.SL, r.MTU, r.Rate, r.PKey, e.To)
		} else {
			fmt.Fprintf(table, "%d\t%d\t-\t-\t-\t-\t%v: %s\n", e.From.LID, e.To.LID, e.To, printable(e.Error))
		}
		for _, hop := range e.Hops {
			fmt.Fprintf(table, "  %v -> %v, %v%v\n", hop, hop.Peer(), hop.Link.Width, hop.Link.Speed)
		}
	}
}
