package port

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
)

// host does for the port's addresses what a kernel would: ARP, neighbour discovery, listener reports and ping.
type host struct {
	config    *Config
	mac       hca.MAC
	linkLocal netip.Addr
	addr      netip.Addr // not valid if the port has only its link-local one
	log       *slog.Logger
	done      <-chan struct{} // the card's

	claim      claim
	neighbours neighbours
	in         incoming

	sending sync.Mutex
	sender  frameWriter // nil without raw Ethernet
	out     gopacket.SerializeBuffer
}

type frameWriter interface {
	Write(frames ...[]byte) (int, error)
}

// incoming is the frame in hand. Only the goroutine that serves uses it.
type incoming struct {
	link          layers.Ethernet
	tag           layers.Dot1Q
	arp           layers.ARP
	ip4           layers.IPv4
	icmp4         layers.ICMPv4
	ip6           layers.IPv6
	icmp6         layers.ICMPv6
	solicitation  layers.ICMPv6NeighborSolicitation
	advertisement layers.ICMPv6NeighborAdvertisement

	parser  *gopacket.DecodingLayerParser // it turns a layer's panic into an error
	decoded []gopacket.LayerType
	scratch gopacket.SerializeBuffer
}

func newHost(config *Config) *host {
	h := &host{
		config: config, mac: config.MAC, linkLocal: LinkLocal(config.MAC),
		log: cmp.Or(config.Card.Logger, slog.New(slog.DiscardHandler)), out: gopacket.NewSerializeBuffer(),
	}
	if ip := config.Addr.Addr(); ip != h.linkLocal {
		h.addr = ip
	}
	h.claim.linked, h.claim.settled = make(chan struct{}), make(chan struct{})
	in := &h.in
	in.parser = gopacket.NewDecodingLayerParser(layers.LayerTypeEthernet,
		&in.link, &in.tag, &in.arp, &in.ip4, &in.icmp4, &in.ip6, &in.icmp6, &in.solicitation, &in.advertisement)
	in.parser.IgnoreUnsupported, in.scratch = true, gopacket.NewSerializeBuffer()
	return h
}

// serve sleeps between frames, and returns when the card closes.
func (h *host) serve(receiver *eth.Receiver) {
	var frames [16][]byte
	for {
		n, err := receiver.Wait(context.Background(), frames[:])
		if err != nil {
			if !errors.Is(err, hca.ErrClosed) {
				h.log.Error("the port no longer answers for its addresses", "cause", err)
			}
			return
		}
		for _, frame := range frames[:n] {
			h.handle(frame)
		}
	}
}

func (h *host) handle(frame []byte) {
	in := &h.in
	if in.parser.DecodeLayers(frame, &in.decoded) != nil || len(in.decoded) < 2 {
		return
	}
	// gopacket takes any packet with a hop-by-hop header for cut short. If one is, its checksum fails.
	if in.parser.Truncated && (!slices.Contains(in.decoded, layers.LayerTypeIPv6) || in.ip6.HopByHop == nil) {
		return
	}
	stack, vlan := in.decoded[1:], uint16(0)
	if stack[0] == layers.LayerTypeDot1Q {
		stack, vlan = stack[1:], in.tag.VLANIdentifier
	}
	from := hca.MAC(in.link.SrcMAC)
	is := func(want ...gopacket.LayerType) bool { return slices.Equal(stack, want) }
	switch {
	case vlan != h.config.VLAN || !from.Unicast() || from == h.mac:
	case is(layers.LayerTypeARP):
		h.handleARP(&in.arp)
	case is(layers.LayerTypeIPv4, layers.LayerTypeICMPv4):
		h.handleICMPv4(from)
	case len(stack) >= 2 && stack[0] == layers.LayerTypeIPv6 && stack[1] == layers.LayerTypeICMPv6:
		h.handleICMPv6(from, stack[len(stack)-1])
	}
}

// sound reports whether a layer came with the checksum that writing it afresh gives.
func (in *incoming) sound(checksum *uint16, layer gopacket.SerializableLayer, payload []byte) bool {
	came := *checksum
	err := gopacket.SerializeLayers(in.scratch, gopacket.SerializeOptions{ComputeChecksums: true}, layer, gopacket.Payload(payload))
	return err == nil && *checksum == came
}

// send drops the frame if there is no room for it, as a network may. Whoever needs an answer asks again.
func (h *host) send(to hca.MAC, kind layers.EthernetType, rest ...gopacket.SerializableLayer) {
	link := &layers.Ethernet{SrcMAC: h.mac[:], DstMAC: to[:], EthernetType: kind}
	stack := []gopacket.SerializableLayer{link}
	if h.config.VLAN != 0 {
		link.EthernetType = layers.EthernetTypeDot1Q
		stack = append(stack, &layers.Dot1Q{Priority: h.config.Priority, VLANIdentifier: h.config.VLAN, Type: kind})
	}
	h.sending.Lock()
	defer h.sending.Unlock()
	err := gopacket.SerializeLayers(h.out, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, append(stack, rest...)...)
	if err == nil {
		_, err = h.sender.Write(h.out.Bytes())
	}
	if err != nil {
		h.log.Debug("a frame of the port's own was not sent", "cause", err)
	}
}

// has reports whether ip is the port's, or would be if nobody objects.
func (h *host) has(ip netip.Addr) bool { return ip == h.linkLocal || ip == h.addr && ip.IsValid() }

// answersFor reports whether ip is the port's to use.
func (h *host) answersFor(ip netip.Addr) bool { return ip == h.linkLocal || h.has(ip) && h.claim.won() }

func addrOf(b []byte) netip.Addr {
	ip, _ := netip.AddrFromSlice(b)
	return ip
}

func isUnicast(ip netip.Addr) bool { return ip.IsGlobalUnicast() || ip.IsLinkLocalUnicast() }
