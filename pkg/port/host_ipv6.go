package port

import (
	"net/netip"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/hca"
)

const (
	// onLinkHops is the hop limit of neighbour discovery, which shows that no router has passed it on.
	onLinkHops = 255
	// Flags of an advertisement (RFC 4861, section 4.4).
	solicitedFlag, overrideFlag = 0x40, 0x20
)

var allNodes = netip.IPv6LinkLocalAllNodes()

// solicitedNode is the group in which an address is asked for (RFC 4291, section 2.7.1).
func solicitedNode(ip netip.Addr) netip.Addr {
	b := ip.As16()
	return netip.AddrFrom16([16]byte{0xff, 0x02, 11: 1, 0xff, b[13], b[14], b[15]})
}

// groupMAC is where a group's frames are sent (RFC 2464, section 7).
func groupMAC(group netip.Addr) hca.MAC {
	b := group.As16()
	return hca.MAC{0x33, 0x33, b[12], b[13], b[14], b[15]}
}

// handleICMPv6 follows RFC 4861, section 7, and RFC 4862, section 5.4, for conflicts.
func (h *host) handleICMPv6(from hca.MAC, last gopacket.LayerType) {
	ip, icmp := &h.in.ip6, &h.in.icmp6
	if ip.Version != 6 || icmp.TypeCode.Code() != 0 || icmp.SetNetworkLayerForChecksum(ip) != nil || !h.in.sound(&icmp.Checksum, icmp, icmp.Payload) {
		return
	}
	source, destination := addrOf(ip.SrcIP), addrOf(ip.DstIP)
	switch {
	case icmp.TypeCode.Type() == layers.ICMPv6TypeEchoRequest:
		if destination == allNodes {
			destination = h.linkLocal
		}
		if h.answersFor(destination) && isUnicast(source) {
			h.sendICMPv6(from, destination, source, layers.ICMPv6TypeEchoReply, gopacket.Payload(icmp.Payload))
		}
	case icmp.TypeCode.Type() == layers.ICMPv6TypeMLDv1MulticastListenerQueryMessage:
		h.handleQuery(icmp.Payload)
	case ip.HopLimit != onLinkHops:
	case last == layers.LayerTypeICMPv6NeighborSolicitation:
		h.handleSolicitation(from, source)
	case last == layers.LayerTypeICMPv6NeighborAdvertisement:
		h.handleAdvertisement(from)
	}
}

func (h *host) handleSolicitation(from hca.MAC, source netip.Addr) {
	target, mac := addrOf(h.in.solicitation.TargetAddress), optionMAC(h.in.solicitation.Options, layers.ICMPv6OptSourceAddress, from)
	switch probes := source.IsUnspecified(); {
	case !h.has(target):
	case !h.answersFor(target):
		if probes {
			h.contested(target, from)
		}
	case probes:
		h.advertise(groupMAC(allNodes), allNodes, target, overrideFlag)
	case isUnicast(source):
		h.neighbours.learn(source, mac, h.config.onLink(source))
		h.advertise(mac, source, target, solicitedFlag|overrideFlag)
	}
}

func (h *host) handleAdvertisement(from hca.MAC) {
	given := &h.in.advertisement
	target, mac := addrOf(given.TargetAddress), optionMAC(given.Options, layers.ICMPv6OptTargetAddress, from)
	switch {
	case mac == h.mac:
	case h.has(target):
		h.contested(target, mac)
	case given.Solicited() || given.Override():
		h.neighbours.learn(target, mac, false)
	}
}

// optionMAC returns the address in a link-layer option, or else that of the frame's sender.
func optionMAC(options layers.ICMPv6Options, kind layers.ICMPv6Opt, sender hca.MAC) hca.MAC {
	for _, option := range options {
		if option.Type == kind && len(option.Data) == len(sender) && hca.MAC(option.Data).Unicast() {
			return hca.MAC(option.Data)
		}
	}
	return sender
}

// solicit asks who has target. From the unspecified address, that is a probe.
func (h *host) solicit(source, target netip.Addr) {
	message, group := &layers.ICMPv6NeighborSolicitation{TargetAddress: target.AsSlice()}, solicitedNode(target)
	if !source.IsUnspecified() {
		message.Options = layers.ICMPv6Options{{Type: layers.ICMPv6OptSourceAddress, Data: h.mac[:]}}
	}
	h.sendICMPv6(groupMAC(group), source, group, layers.ICMPv6TypeNeighborSolicitation, message)
}

func (h *host) advertise(to hca.MAC, destination, target netip.Addr, flags uint8) {
	h.sendICMPv6(to, target, destination, layers.ICMPv6TypeNeighborAdvertisement, &layers.ICMPv6NeighborAdvertisement{
		Flags: flags, TargetAddress: target.AsSlice(), Options: layers.ICMPv6Options{{Type: layers.ICMPv6OptTargetAddress, Data: h.mac[:]}},
	})
}

func (h *host) sendICMPv6(to hca.MAC, source, destination netip.Addr, kind uint8, message gopacket.SerializableLayer) {
	ip := &layers.IPv6{Version: 6, NextHeader: layers.IPProtocolICMPv6, HopLimit: onLinkHops, SrcIP: source.AsSlice(), DstIP: destination.AsSlice()}
	switch kind {
	case layers.ICMPv6TypeEchoReply:
		ip.HopLimit = hopLimit
	case layers.ICMPv6TypeMLDv1MulticastListenerQueryMessage, layers.ICMPv6TypeMLDv1MulticastListenerReportMessage:
		ip.HopLimit, ip.HopByHop = 1, routerAlert()
	}
	icmp := &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(kind, 0)}
	_ = icmp.SetNetworkLayerForChecksum(ip) // it refuses only other kinds of layer
	h.send(to, layers.EthernetTypeIPv6, ip, icmp, message)
}
