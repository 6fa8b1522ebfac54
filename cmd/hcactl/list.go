package main

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/vfio"
)

func init() { commands = append(commands, newList) }

func newList(a *app) *cobra.Command {
	return &cobra.Command{
		Use:   "list",
		Short: "List the ConnectX functions of this machine, and who has each",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			functions, err := vfio.Functions()
			if err != nil {
				return err
			}
			if len(functions) == 0 {
				fmt.Fprintln(a.stderr, "No ConnectX-4 or later was found. To try without one: hcactl selftest --device emu")
			}
			return a.report(functions, func(w io.Writer) { printFunctions(w, functions) })
		},
	}
}

func printFunctions(w io.Writer, functions []vfio.Function) {
	if len(functions) == 0 {
		return
	}
	known := func(n int) string {
		if n < 0 {
			return ""
		}
		return strconv.Itoa(n)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	defer table.Flush()
	fmt.Fprintln(table, "ADDRESS\tMODEL\tKIND\tDRIVER\tINTERFACE\tGROUP\tNUMA\tPCIE\tHELD BY")
	for _, f := range functions {
		var holders []string
		for _, p := range f.Holders {
			holders = append(holders, p.String())
		}
		cells := []string{
			string(f.Address), f.Model, functionKind(f), f.Driver, strings.Join(f.Interfaces, ","),
			known(f.Group), known(f.NUMANode), f.Link.String(), strings.Join(holders, ", "),
		}
		for i, cell := range cells {
			cells[i] = printable(cmp.Or(cell, "-"))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
}

func functionKind(f vfio.Function) string {
	switch {
	case f.Parent != "":
		return "VF of " + string(f.Parent)
	case f.VF:
		return "VF"
	case f.MaxVFs > 0:
		return fmt.Sprintf("PF, %d of %d VFs", f.VFs, f.MaxVFs)
	}
	return "PF"
}

// completeFunctions offers PCI addresses to the shell.
func completeFunctions(*cobra.Command, []string, string) (offers []cobra.Completion, _ cobra.ShellCompDirective) {
	functions, _ := vfio.Functions() // then there is nothing to offer
	for _, f := range functions {
		offers = append(offers, cobra.CompletionWithDesc(string(f.Address), f.Model+" "+functionKind(f)))
	}
	return offers, cobra.ShellCompDirectiveNoFileComp
}
