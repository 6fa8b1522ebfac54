package port

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
)

type recorder [][]byte

func (r *recorder) Write(frames ...[]byte) (int, error) {
	*r = append(*r, bytes.Clone(frames[0]))
	return 1, nil
}

// bareHost has no card.
func bareHost(last byte) (*host, *recorder) {
	h := newHost(&Config{MAC: hca.MAC{2, 5: last}, Addr: netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 3: last}), 8)})
	sent := &recorder{}
	h.sender = sent
	h.claim.settle(nil)
	return h, sent
}

// questions returns one of each frame that a host answers.
func questions(to *host) [][]byte {
	from, sent := bareHost(2)
	from.ask(from.addr, to.addr)
	from.ask(from.linkLocal, to.linkLocal)
	from.sendICMPv6(to.mac, from.linkLocal, to.linkLocal, layers.ICMPv6TypeEchoRequest, gopacket.Payload("\x00\x01\x00\x02ping"))
	from.send(to.mac, layers.EthernetTypeIPv4,
		&layers.IPv4{Version: 4, TTL: 1, Protocol: layers.IPProtocolICMPv4, SrcIP: from.addr.AsSlice(), DstIP: to.addr.AsSlice()},
		&layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(layers.ICMPv4TypeEchoRequest, 0)}, gopacket.Payload("ping, of more than the least frame"))
	return *sent
}

func TestOnlySoundQuestionsAreAnswered(t *testing.T) {
	h, sent := bareHost(1)
	for i, question := range questions(h) {
		*sent = nil
		if h.handle(question); len(*sent) != 1 || !bytes.Equal((*sent)[0][:6], question[6:12]) {
			t.Fatalf("question %d is answered with %x", i, *sent)
		}
		if i >= 2 && !bytes.Contains((*sent)[0], []byte("ping")) {
			t.Errorf("ping %d lost its payload", i)
		}
		h.handle(question[:40])
		if question[len(question)-1]++; i > 0 { // ARP has no checksum
			h.handle(question)
		}
		if len(*sent) != 1 {
			t.Errorf("question %d is answered when it is cut short or damaged", i)
		}
	}
}

func query(group netip.Addr) []byte {
	from, sent := bareHost(2)
	from.sendICMPv6(groupMAC(allNodes), from.linkLocal, allNodes, layers.ICMPv6TypeMLDv1MulticastListenerQueryMessage,
		&layers.MLDv1MulticastListenerQueryMessage{MLDv1Message: layers.MLDv1Message{MulticastAddress: group.AsSlice()}})
	return (*sent)[0]
}

func TestGroupsAreReportedWhenAsked(t *testing.T) {
	h, sent := bareHost(1)
	h.addr = netip.MustParseAddr("2001:db8::a:bcde")
	local, global := netip.MustParseAddr("ff02::1:ff00:1"), netip.MustParseAddr("ff02::1:ff0a:bcde")
	for asked, want := range map[netip.Addr][]netip.Addr{netip.IPv6Unspecified(): {local, global}, global: {global}, global.Next(): nil} {
		*sent = nil
		question := query(asked)
		h.handle(question)
		h.handle(question[:len(question)-1])
		var got []netip.Addr
		for _, frame := range *sent {
			packet := gopacket.NewPacket(frame, layers.LinkTypeEthernet, gopacket.Default)
			if report, ok := packet.Layer(layers.LayerTypeMLDv1MulticastListenerReport).(*layers.MLDv1MulticastListenerReportMessage); ok {
				got = append(got, addrOf(report.MulticastAddress))
			}
		}
		if len(got) != len(*sent) || !slices.Equal(got, want) {
			t.Errorf("asked for %v, it reports %v in %d frames", asked, got, len(*sent))
		}
	}
}

func TestNeighboursAreBounded(t *testing.T) {
	h, answers := bareHost(1)
	from, sent := bareHost(2)
	for i := range 3 * MaxNeighbours {
		*sent, *answers = nil, nil
		from.sendARP(eth.Broadcast, layers.ARPRequest, netip.AddrFrom4([4]byte{10, 1, byte(i >> 8), byte(i)}), h.addr)
		h.handle((*sent)[0])
	}
	if len(h.neighbours.known) != MaxNeighbours {
		t.Errorf("%d neighbours", len(h.neighbours.known))
	}
}

func FuzzHost(f *testing.F) {
	h, _ := bareHost(1)
	for _, question := range questions(h) {
		f.Add(question)
	}
	f.Add(query(netip.IPv6Unspecified()))
	f.Fuzz(func(t *testing.T, frame []byte) {
		h, sent := bareHost(1)
		if h.handle(frame); len(*sent) > 1 || len(*sent) == 1 && len((*sent)[0]) > len(frame)+60 {
			t.Errorf("answered with %x", *sent)
		}
	})
}
