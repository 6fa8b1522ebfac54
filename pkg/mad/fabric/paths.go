package fabric

import (
	"context"
	"errors"
	"fmt"

	"github.com/mlx5/mlx5/pkg/mad"
)

// each sweeps over a list, one request for each item.
func each[T any](ctx context.Context, c *mad.Client, items []T, request func(T) mad.Message, done func(T, *mad.Message, error)) error {
	return mad.Sweep(ctx, c, func(m *mad.Message) (item T, ok bool) {
		if ok = len(items) > 0; ok {
			item, items = items[0], items[1:]
			*m = request(item)
		}
		return item, ok
	}, done)
}

// Path is the subnet administrator's answer for one destination.
type Path struct {
	To     *Port
	Record mad.PathRecord
	Err    error // wraps mad.ErrNoRecords if there is no path
}

// Paths asks the subnet administrator for a path from one port to each of the others.
func Paths(ctx context.Context, c *mad.Client, from *Port, to []*Port) ([]Path, error) {
	administrator, err := c.Administrator()
	if err != nil {
		return nil, err
	}
	paths := make([]Path, len(to))
	var asking []*Path
	for i, p := range to {
		if paths[i].To = p; p.LID == 0 || from.LID == 0 {
			paths[i].Err = errNoLID
		} else {
			asking = append(asking, &paths[i])
		}
	}
	return paths, each(ctx, c, asking, func(p *Path) mad.Message {
		m := mad.Request(administrator, mad.MethodGet, 0, &mad.PathRecord{SLID: from.LID, DLID: p.To.LID, NumPaths: 1})
		m.Mask = mad.PathBySLID | mad.PathByDLID | mad.PathByNumPaths
		return m
	}, func(p *Path, m *mad.Message, err error) {
		if p.Err = err; err == nil {
			p.Err = m.Decode(&p.Record)
		}
	})
}

var errNoLID = fmt.Errorf("no LID: %w", mad.ErrNoSubnetManager)

// ErrNoRoute means that the switches' tables do not lead to a port.
var ErrNoRoute = errors.New("the forwarding tables do not lead there")

// Trace follows the switches' forwarding tables from one port to another. It
// returns the port by which a packet leaves each node, as far as the packet gets.
func Trace(ctx context.Context, c *mad.Client, from, to *Port) ([]*Port, error) {
	if to.LID == 0 {
		return nil, fmt.Errorf("fabric: %v: %w", to, errNoLID)
	}
	var hops []*Port
	stuck := func(format string, a ...any) ([]*Port, error) {
		return hops, fmt.Errorf("fabric: LID %d: %w: %s", to.LID, ErrNoRoute, fmt.Sprintf(format, a...))
	}
	passed := map[*Node]bool{}
	for at := from; at != to && (at.Node != to.Node || !at.Node.isSwitch()); {
		out := at
		switch n := at.Node; {
		case n.isSwitch() && passed[n]:
			return stuck("they loop at %v", n)
		case n.isSwitch():
			passed[n] = true
			var block mad.ForwardingBlock
			if err := c.Get(ctx, mad.Addr{Route: n.Route}, uint32(to.LID/64), &block); err != nil {
				return hops, err
			}
			number := block[to.LID%64]
			if number == 0 || number > n.NumPorts {
				return stuck("%v has no port for it", n)
			}
			out = &n.Ports[number]
		case len(hops) > 0:
			return stuck("they end at %v", at)
		}
		if out.Link == nil {
			return stuck("%v is down", out)
		}
		hops, at = append(hops, out), out.Peer()
	}
	return hops, nil
}
