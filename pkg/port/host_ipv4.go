package port

import (
	"net/netip"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/hca"
)

// handleARP follows RFC 826, and RFC 5227 for conflicts.
func (h *host) handleARP(arp *layers.ARP) {
	if arp.AddrType != layers.LinkTypeEthernet || arp.Protocol != layers.EthernetTypeIPv4 || arp.HwAddressSize != 6 || arp.ProtAddressSize != 4 {
		return
	}
	mac, sender, target := hca.MAC(arp.SourceHwAddress), addrOf(arp.SourceProtAddress), addrOf(arp.DstProtAddress)
	asks := arp.Operation == layers.ARPRequest
	switch {
	case !mac.Unicast() || mac == h.mac:
	case h.has(sender):
		h.contested(sender, mac)
	case asks && sender.IsUnspecified() && h.has(target) && !h.answersFor(target): // it probes as we do
		h.contested(target, mac)
	default:
		h.neighbours.learn(sender, mac, h.has(target) && h.config.onLink(sender))
		if asks && h.answersFor(target) {
			h.sendARP(mac, layers.ARPReply, target, sender)
		}
	}
}

func (h *host) sendARP(to hca.MAC, operation uint16, sender, target netip.Addr) {
	var targetMAC hca.MAC
	if operation == layers.ARPReply {
		targetMAC = to
	}
	h.send(to, layers.EthernetTypeARP, &layers.ARP{
		AddrType: layers.LinkTypeEthernet, Protocol: layers.EthernetTypeIPv4, Operation: operation,
		SourceHwAddress: h.mac[:], SourceProtAddress: sender.AsSlice(), DstHwAddress: targetMAC[:], DstProtAddress: target.AsSlice(),
	})
}

// handleICMPv4 answers a ping that is not fragmented, by the way that it came.
func (h *host) handleICMPv4(from hca.MAC) {
	ip, icmp := &h.in.ip4, &h.in.icmp4
	if icmp.TypeCode != layers.CreateICMPv4TypeCode(layers.ICMPv4TypeEchoRequest, 0) || ip.Version != 4 ||
		!h.answersFor(addrOf(ip.DstIP)) || !isUnicast(addrOf(ip.SrcIP)) ||
		len(ip.Options) > 0 || !h.in.sound(&ip.Checksum, ip, nil) || !h.in.sound(&icmp.Checksum, icmp, icmp.Payload) {
		return
	}
	h.send(from, layers.EthernetTypeIPv4,
		&layers.IPv4{Version: 4, TOS: ip.TOS &^ 3, Flags: layers.IPv4DontFragment, TTL: hopLimit, Protocol: layers.IPProtocolICMPv4, SrcIP: ip.DstIP, DstIP: ip.SrcIP},
		&layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(layers.ICMPv4TypeEchoReply, 0), Id: icmp.Id, Seq: icmp.Seq},
		gopacket.Payload(icmp.Payload))
}
