package port

import (
	"net/netip"
	"slices"

	"github.com/google/gopacket/layers"
)

// A switch that snoops passes solicitations only to the ports that have reported their groups.
// The reports are of MLD version 1 (RFC 2710), which queriers of either version must take
// (RFC 3810, section 8.3.2).

// groups are those in which the port's IPv6 addresses are asked for.
func (h *host) groups() []netip.Addr {
	groups := []netip.Addr{solicitedNode(h.linkLocal)}
	if h.addr.Is6() {
		groups = append(groups, solicitedNode(h.addr))
	}
	return slices.Compact(groups)
}

// handleQuery answers at once: with two groups at most, there is no burst to spread out.
func (h *host) handleQuery(body []byte) {
	var query layers.MLDv1Message // with which a query of version 2 starts
	if h.in.ip6.HopLimit == 1 && query.DecodeFromBytes(body, h.in.parser) == nil {
		h.report(addrOf(query.MulticastAddress))
	}
}

// report tells of one of the port's groups, or for the unspecified address of them all.
func (h *host) report(asked netip.Addr) {
	for _, group := range h.groups() {
		if asked == group || asked.IsUnspecified() {
			h.sendICMPv6(groupMAC(group), h.linkLocal, group, layers.ICMPv6TypeMLDv1MulticastListenerReportMessage,
				&layers.MLDv1MulticastListenerReportMessage{MLDv1Message: layers.MLDv1Message{MulticastAddress: group.AsSlice()}})
		}
	}
}

// routerAlert has routers look at an MLD message that is not addressed to them (RFC 2711).
func routerAlert() *layers.IPv6HopByHop {
	const alert, padding = 5, 1
	header := &layers.IPv6HopByHop{Options: []*layers.IPv6HopByHopOption{{OptionType: alert, OptionData: []byte{0, 0}}, {OptionType: padding}}}
	header.NextHeader = layers.IPProtocolICMPv6
	return header
}
