package eth_test

import (
	"context"
	"net"
	"net/netip"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"go.uber.org/goleak"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	stranger = hca.MAC{2, 0, 0, 0, 0, 0x99}
	profiles = []string{"cx6dx", "cx4lx", "vf"}
)

// station is a port on a card that moves only when it is stepped.
type station struct {
	*eth.Interface
	t    testing.TB
	port *port.Port
	card *emu.Card
	lan  *emu.LAN
}

func join(tb testing.TB, card emu.Config, config port.Config) *station {
	tb.Helper()
	if card.LAN == nil {
		card.LAN = emu.NewLAN()
	}
	p, c := pt.Open(tb, card, config)
	raw, err := p.Ethernet()
	pt.Check(tb, err)
	return &station{raw, tb, p, c, card.LAN}
}

func stepped(tb testing.TB, profile string) *station {
	tb.Helper()
	return join(tb, emu.Config{Profile: profile, Manual: true}, port.Config{})
}

func (s *station) receiver(config eth.ReceiverConfig) *eth.Receiver {
	s.t.Helper()
	r, err := s.NewReceiver(s.t.Context(), config)
	pt.Check(s.t, err)
	return r
}

func (s *station) sender(config eth.SenderConfig) *eth.Sender {
	s.t.Helper()
	q, err := s.NewSender(s.t.Context(), config)
	pt.Check(s.t, err)
	return q
}

func (s *station) inject(frames ...[]byte) {
	for _, frame := range frames {
		s.lan.Inject(frame)
		s.card.Step()
	}
}

// sent returns the frames that the card puts on the wire from now on.
func (s *station) sent() *[][]byte {
	var frames [][]byte
	s.t.Cleanup(s.lan.Tap(func(frame []byte) bool {
		frames = append(frames, append([]byte(nil), frame...))
		return true
	}))
	return &frames
}

func take(tb testing.TB, r *eth.Receiver) [][]byte {
	tb.Helper()
	frames := make([][]byte, eth.MaxBatch)
	n, err := r.Receive(frames)
	pt.Check(tb, err)
	return frames[:n]
}

func patience(tb testing.TB) context.Context {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), pt.Patience)
	tb.Cleanup(cancel)
	return ctx
}

// plain returns a frame of an EtherType that is kept for experiments.
func plain(to hca.MAC, length int) []byte {
	frame := append(append(append(make([]byte, 0, length), to[:]...), stranger[:]...), 0x88, 0xb5)
	for len(frame) < length {
		frame = append(frame, byte(len(frame)*7+length))
	}
	return frame
}

// packet describes an IP packet. Its addresses are written as "192.0.2.1:7".
type packet struct {
	to                  hca.MAC
	vlan                uint16
	protocol            layers.IPProtocol
	source, destination string
	unsummed            bool
}

func (p packet) bytes() []byte {
	from, to := netip.MustParseAddrPort(p.source), netip.MustParseAddrPort(p.destination)
	link := &layers.Ethernet{DstMAC: p.to[:], SrcMAC: stranger[:], EthernetType: layers.EthernetTypeIPv4}
	var ip interface {
		gopacket.NetworkLayer
		gopacket.SerializableLayer
	} = &layers.IPv4{Version: 4, TTL: 64, Protocol: p.protocol, SrcIP: net.IP(from.Addr().AsSlice()), DstIP: net.IP(to.Addr().AsSlice())}
	if from.Addr().Is6() {
		link.EthernetType = layers.EthernetTypeIPv6
		ip = &layers.IPv6{Version: 6, HopLimit: 64, NextHeader: p.protocol, SrcIP: from.Addr().AsSlice(), DstIP: to.Addr().AsSlice()}
	}
	stack := []gopacket.SerializableLayer{link}
	if p.vlan != 0 {
		stack = append(stack, &layers.Dot1Q{VLANIdentifier: p.vlan, Type: link.EthernetType})
		link.EthernetType = layers.EthernetTypeDot1Q
	}
	stack = append(stack, ip)
	var err error
	switch p.protocol {
	case layers.IPProtocolUDP:
		udp := &layers.UDP{SrcPort: layers.UDPPort(from.Port()), DstPort: layers.UDPPort(to.Port())}
		stack, err = append(stack, udp), udp.SetNetworkLayerForChecksum(ip)
	case layers.IPProtocolTCP:
		tcp := &layers.TCP{SrcPort: layers.TCPPort(from.Port()), DstPort: layers.TCPPort(to.Port()), ACK: true}
		stack, err = append(stack, tcp), tcp.SetNetworkLayerForChecksum(ip)
	}
	out := gopacket.NewSerializeBuffer()
	options := gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: !p.unsummed}
	if err != nil || gopacket.SerializeLayers(out, options, append(stack, gopacket.Payload("a payload of an odd number of bytes"))...) != nil {
		panic("the test's packet cannot be written")
	}
	return out.Bytes()
}
