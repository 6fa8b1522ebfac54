package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/port"
)

func init() { commands = append(commands, newInfo) }

type infoReport struct {
	hca.Info
	LinkUp       bool                `json:"link_up"`
	MAC          hca.MAC             `json:"mac,omitzero"`
	Address      netip.Addr          `json:"address,omitzero"`
	VLAN         uint16              `json:"vlan,omitzero"`
	MTU          int                 `json:"mtu,omitzero"`
	RDMAMTU      int                 `json:"rdma_mtu"`
	InfiniBand   *hca.InfiniBandPort `json:"infiniband,omitempty"`
	Capabilities *hca.Capabilities   `json:"capabilities"`
	Health       hca.Health          `json:"health"`
	Usage        hca.Usage           `json:"usage"`
}

func newInfo(a *app) *cobra.Command {
	var wait time.Duration
	c := &cobra.Command{
		Use:   "info",
		Short: "Bring a card up and describe it",
		Args:  cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) error {
			return a.withPort(c.Context(), func(p *port.Port) error {
				r, err := describe(c.Context(), p, wait)
				if err != nil {
					return err
				}
				return a.report(r, r.print)
			})
		},
	}
	a.deviceFlags(c)
	c.Flags().DurationVar(&wait, "wait", 10*time.Second, "how long to give the link to come up")
	return c
}

func describe(ctx context.Context, p *port.Port, wait time.Duration) (*infoReport, error) {
	d := p.Device()
	waiting, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	if err := d.WaitLink(waiting); err != nil && !errors.Is(err, hca.ErrLinkDown) {
		return nil, err
	}
	up, err := d.LinkUp(ctx)
	address, payload := p.Local()
	return &infoReport{
		Info: d.Info(), LinkUp: up, MAC: address.MAC, Address: address.IP, VLAN: p.Config().VLAN, MTU: p.Config().MTU,
		RDMAMTU: payload, InfiniBand: d.InfiniBand(), Capabilities: d.Capabilities(), Health: d.Health(), Usage: d.Usage(),
	}, err
}

func choose(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}

func (r *infoReport) print(w io.Writer) {
	if r.Emulated {
		fmt.Fprintln(w, emulatedNotice)
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	defer table.Flush()
	row := func(name, format string, args ...any) {
		fmt.Fprintf(table, "%s\t%s\n", name, printable(fmt.Sprintf(format, args...)))
	}
	c := r.Capabilities
	row("Device", "%s", r.Name)
	row("Model", "%s (15b3:%04x), board %s", r.Model, r.DeviceID, r.BoardID)
	row("Firmware", "%s, %v", r.Firmware, r.Health)
	row("NUMA node", "%s", choose(r.NUMANode < 0, "unknown", fmt.Sprint(r.NUMANode)))
	row("Link", "%s, %s", choose(c.InfiniBand, "InfiniBand", "Ethernet"), choose(r.LinkUp, "up", "down"))
	if ib := r.InfiniBand; ib != nil {
		row("Subnet", "%v, LID %d, manager at LID %d, P_Keys %#04x", mad.PortState(ib.State), ib.LID, ib.ManagerLID, ib.PKeys)
	} else {
		row("MAC", "%v", r.MAC)
		row("MTU", "%d", r.MTU)
	}
	if r.Address.IsValid() {
		row("Address", "%v%s", r.Address, choose(r.VLAN != 0, fmt.Sprintf(" on VLAN %d", r.VLAN), ""))
		row("RDMA MTU", "%d", r.RDMAMTU)
	}
	features := choose(c.RoCE, "RoCEv2, ", "") + choose(c.RC, "RC, ", "") + choose(c.UD, "UD, ", "") +
		choose(c.Atomics, "atomics, ", "") + choose(c.MaskedAtomics, "masked atomics", "")
	row("Features", "%s", strings.TrimSuffix(features, ", "))
	row("Limits", "%d queue pairs, %d slots a queue, %d entries a completion queue, %d reads in flight",
		c.MaxQPs, c.MaxQueueDepth, c.MaxCQDepth, c.MaxReads)
	row("Pinned", "%d MiB, of which firmware has %d", r.Usage.PinnedBytes>>20, r.Usage.FirmwarePages>>8)
}
