package main

import (
	"context"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/mad"
)

// A fabricQuery reads one attribute of a node. The number is a port or a block of a table.
type fabricQuery func(ctx context.Context, c *mad.Client, at mad.Addr, number uint32) (any, error)

func getting[T any, P interface {
	*T
	mad.Attribute
}](ctx context.Context, c *mad.Client, at mad.Addr, number uint32) (any, error) {
	value := new(T)
	return value, c.Get(ctx, at, number, P(value))
}

func listing[T any, P mad.Record[T]](ctx context.Context, c *mad.Client) (any, error) {
	records, err := mad.Records(ctx, c, P(new(T)), 0)
	return append([]T{}, records...), err
}

var (
	fabricQueries = map[string]fabricQuery{
		"nodeinfo":   getting[mad.NodeInfo],
		"nodedesc":   getting[mad.NodeDescription],
		"portinfo":   getting[mad.PortInfo],
		"switchinfo": getting[mad.SwitchInfo],
		"sminfo":     getting[mad.SMInfo],
		"pkeys":      getting[mad.PKeyBlock],
		"lft":        getting[mad.ForwardingBlock],
		"mft":        getting[mad.MulticastBlock],
	}
	fabricTables = map[string]func(context.Context, *mad.Client) (any, error){
		"nodes":  listing[mad.NodeRecord],
		"groups": listing[mad.MulticastMember],
	}
)

func (f *fabricApp) newQuery() *cobra.Command {
	names := strings.Join(slices.Sorted(maps.Keys(fabricQueries)), ", ")
	return &cobra.Command{
		Use:   "query ATTRIBUTE [PORT|ROUTE [NUMBER]]",
		Short: "Read an attribute of a node, or a table of the subnet administrator",
		Long: `Read an attribute of a node: ` + names + `.
A ROUTE is a directed route such as 0,1,17. The default is the local node, and for
sminfo the subnet manager. NUMBER is the port for portinfo, and the block for pkeys, lft and mft.

Or read a table of the subnet administrator: nodes, or groups for multicast members.`,
		Example: "  hcactl fabric query portinfo 0,1 17\n  hcactl fabric query nodes",
		Args:    cobra.RangeArgs(1, 3),
		RunE: func(c *cobra.Command, args []string) error {
			ctx, name := c.Context(), strings.ToLower(strings.TrimSpace(args[0]))
			if table := fabricTables[name]; table != nil {
				if len(args) > 1 {
					return usagef("the table %s takes no more arguments", name)
				}
				return f.run(ctx, mad.PortActive, func() error { return f.printQuery(table(ctx, f.client)) })
			}
			if fabricQueries[name] == nil {
				return usagef("%q is none of %s, nodes and groups", args[0], names)
			}
			args = append(args, "", "")
			return f.queryNode(ctx, name, strings.TrimSpace(args[1]), strings.TrimSpace(args[2]))
		},
	}
}

func (f *fabricApp) queryNode(ctx context.Context, name, target, numberText string) error {
	number, err := strconv.ParseUint(numberText, 10, 32)
	if err != nil && numberText != "" {
		return usagef("%q is not the number of a port or a block", numberText)
	}
	var at mad.Addr
	needed := mad.PortInit
	lid, notLID := strconv.ParseUint(target, 10, 64)
	switch {
	case target == "" && name == "sminfo":
		needed = mad.PortActive
	case target == "" || target == "0":
		at.Route = mad.Here()
	case notLID == nil && lid > uint64(mad.MaxUnicastLID):
		return usagef("%d is above the last unicast LID, %d", lid, mad.MaxUnicastLID)
	case notLID == nil:
		at.LID, needed = mad.LID(lid), mad.PortActive
	case strings.HasPrefix(target, "0,"):
		if at.Route, err = mad.ParseRoute(target); err != nil {
			return usageError{err}
		}
	}
	return f.run(ctx, needed, func() (err error) {
		if at == (mad.Addr{}) {
			if at, err = f.locate(ctx, target); err != nil {
				return err
			}
		}
		return f.printQuery(fabricQueries[name](ctx, f.client, at, uint32(number)))
	})
}

// locate finds a port by its name, or without one the subnet manager.
func (f *fabricApp) locate(ctx context.Context, name string) (mad.Addr, error) {
	if name == "" {
		return f.client.Administrator()
	}
	found, err := f.discover(ctx)
	if err != nil {
		return mad.Addr{}, err
	}
	p, err := found.Find(name)
	if err != nil {
		return mad.Addr{}, err
	}
	return mad.Addr{Route: p.Route()}, nil
}

func (f *fabricApp) printQuery(value any, err error) error {
	if err != nil {
		return err
	}
	return f.print(map[string]any{"result": value, "emulated": f.emulated()}, "#", func(w io.Writer) {
		table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
		defer table.Flush()
		printFields(table, "", reflect.ValueOf(value))
	})
}

// printFields prints a field on each line, under its name in package mad.
func printFields(w io.Writer, name string, v reflect.Value) {
	v = reflect.Indirect(v)
	_, speaks := reflect.TypeAssert[fmt.Stringer](v)
	switch kind := v.Kind(); {
	case kind == reflect.Slice:
		for _, record := range v.Seq2() {
			printFields(w, "", record)
			fmt.Fprintln(w)
		}
	case kind == reflect.Array:
		for i, entry := range v.Seq2() {
			fmt.Fprintf(w, choose(entry.Kind() == reflect.Uint8, "%d\t%d\n", "%d\t%#04x\n"), i.Int(), entry.Uint())
		}
	case kind == reflect.Struct && !speaks:
		for field, value := range v.Fields() {
			printFields(w, field.Name, value)
		}
	case name == "":
		fmt.Fprintln(w, v)
	case !speaks && v.CanUint() && (strings.HasSuffix(name, "Key") || strings.HasSuffix(name, "Prefix") || strings.Contains(name, "Mask") || name == "VendorID" || name == "DeviceID"):
		fmt.Fprintf(w, "%s\t%#x\n", name, v.Uint())
	case kind == reflect.Struct && v.IsZero():
		fmt.Fprintf(w, "%s\t::\n", name)
	default:
		fmt.Fprintf(w, "%s\t%v\n", name, v)
	}
}
