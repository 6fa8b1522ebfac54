package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"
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

	// What the function does not offer is left out. What it failed to read is in Unread.
	Speed             *hca.Speed             `json:"speed,omitzero"`
	Temperatures      *[]hca.Temperature     `json:"temperatures,omitzero"`
	Module            *hca.Module            `json:"module,omitzero"`
	FlowControl       *hca.FlowControl       `json:"flow_control,omitzero"`
	Trust             *hca.Trust             `json:"trust,omitzero"`
	DSCPPriorities    *[64]uint8             `json:"dscp_priorities,omitzero"`
	CongestionControl *hca.CongestionControl `json:"congestion_control,omitzero"`
	Unread            map[string]string      `json:"unread,omitempty"`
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
	r := &infoReport{
		Info: d.Info(), LinkUp: up, MAC: address.MAC, Address: address.IP, VLAN: p.Config().VLAN, MTU: p.Config().MTU,
		RDMAMTU: payload, InfiniBand: d.InfiniBand(), Capabilities: d.Capabilities(), Health: d.Health(), Usage: d.Usage(),
		Unread: map[string]string{},
	}
	r.Speed = optional(ctx, r, "speed", d.Speed)
	r.Temperatures = optional(ctx, r, "temperatures", d.Temperatures)
	r.Module = optional(ctx, r, "module", d.Module)
	r.FlowControl = optional(ctx, r, "flow_control", d.FlowControl)
	r.Trust = optional(ctx, r, "trust", d.Trust)
	r.DSCPPriorities = optional(ctx, r, "dscp_priorities", d.DSCPPriorities)
	r.CongestionControl = optional(ctx, r, "congestion_control", d.CongestionControl)
	return r, cmp.Or(err, context.Cause(ctx), d.Err())
}

// optional returns a reading, or nil if there is none to be had.
func optional[T any](ctx context.Context, r *infoReport, name string, read func(context.Context) (T, error)) *T {
	value, err := read(ctx)
	if err == nil {
		return &value
	}
	if !errors.Is(err, errors.ErrUnsupported) {
		r.Unread[name] = err.Error()
	}
	return nil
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
	printRows(w, r.rows)
}

func (r *infoReport) rows(row rowFunc) {
	c := r.Capabilities
	row("Device", "%s", r.Name)
	row("Model", "%s (15b3:%04x), board %s", r.Model, r.DeviceID, r.BoardID)
	row("Firmware", "%s, %v", r.Firmware, r.Health)
	row("NUMA node", "%s", choose(r.NUMANode < 0, "unknown", fmt.Sprint(r.NUMANode)))
	row("Link", "%s, %s", choose(c.InfiniBand, "InfiniBand", "Ethernet"), choose(r.LinkUp, "up", "down"))
	if r.LinkUp && r.Speed != nil {
		row("Speed", "%v", r.Speed)
	}
	if ib := r.InfiniBand; ib != nil {
		row("Subnet", "%v, LID %d, manager at LID %d, P_Keys %#04x", mad.PortState(ib.State), ib.LID, ib.ManagerLID, ib.PKeys)
		row("MTU", "%d", ib.MTU)
	} else {
		row("MAC", "%v", r.MAC)
		row("MTU", "%d", r.MTU)
	}
	if r.Address.IsValid() {
		row("Address", "%v%s", r.Address, choose(r.VLAN != 0, fmt.Sprintf(" on VLAN %d", r.VLAN), ""))
		row("RDMA MTU", "%d", r.RDMAMTU)
	}
	r.portRows(row)
	features := choose(c.RoCE, "RoCEv2, ", "") + choose(c.RC, "RC, ", "") + choose(c.UD, "UD, ", "") +
		choose(c.Atomics, "atomics, ", "") + choose(c.MaskedAtomics, "masked atomics", "")
	row("Features", "%s", strings.TrimSuffix(features, ", "))
	row("Limits", "%d queue pairs, %d slots a queue, %d entries a completion queue, %d reads in flight",
		c.MaxQPs, c.MaxQueueDepth, c.MaxCQDepth, c.MaxReads)
	row("Pinned", "%d MiB, of which firmware has %d", r.Usage.PinnedBytes>>20, r.Usage.FirmwarePages>>8)
}

func (r *infoReport) portRows(row rowFunc) {
	if m := r.Module; m != nil {
		row("Module", "%s%s", m.Type, choose(m.Vendor != "", fmt.Sprintf(", %s %s, serial %s", m.Vendor, m.PartNumber, m.SerialNumber), ""))
	}
	if r.Temperatures != nil {
		var readings []string
		for _, t := range *r.Temperatures {
			readings = append(readings, fmt.Sprintf("%s %g °C%s", t.Sensor, t.Celsius, choose(t.Critical != 0, fmt.Sprintf(" (critical at %g)", t.Critical), "")))
		}
		row("Temperature", "%s", strings.Join(readings, ", "))
	}
	if f := r.FlowControl; f != nil {
		row("Pause", "receive %s, transmit %s", choose(f.Pause.Receive, "on", "off"), choose(f.Pause.Transmit, "on", "off"))
		row("PFC priorities", "receive %v, transmit %v", f.PFCReceive, f.PFCTransmit)
	}
	if r.Trust != nil {
		row("Trust", "%v", r.Trust)
	}
	if c := r.CongestionControl; c != nil {
		row("Congestion control", "reacts at priorities %v, notifies at %v", c.React, c.Notify)
	}
	for _, name := range slices.Sorted(maps.Keys(r.Unread)) {
		row("Not read", "%s: %s", name, r.Unread[name])
	}
}
