package port_test

import (
	"errors"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/vfio"
)

func TestSettingsInTheName(t *testing.T) {
	p, err := port.Open(t.Context(), " EMU:VF, Addr=192.0.2.7/24 ,gateway=192.0.2.1,vlan=100,DSCP=26,priority=3,mac=02-00-00-00-00-0A\r\n")
	pt.Check(t, err)
	defer func() { pt.Check(t, p.Close()) }()
	c := p.Config()
	if address, mtu := p.Local(); address.IP.String() != "192.0.2.7" || address.MAC.String() != "02:00:00:00:00:0a" || mtu != 1024 ||
		c.Gateway.String() != "192.0.2.1" || c.VLAN != 100 || c.DSCP != 26 || c.Priority != 3 || c.MTU != 1500 {
		t.Errorf("got %v, %d and %+v", address, mtu, c)
	}
}

func TestBadSettingsNameThemselves(t *testing.T) {
	for settings, key := range map[string]string{
		"addr=192.0.2.7": "addr", "addr=224.0.0.1/24": "addr", "addr=0.0.0.0/0": "addr", "gateway=192.0.2.1": "gateway",
		"addr=192.0.2.7/24,gateway=198.51.100.1": "gateway", "addr=192.0.2.7/24,gateway=fe80::1": "gateway",
		"vlan=4095": "vlan", "vlan=-1": "vlan", "dscp=64": "dscp", "mtu=big": "mtu", "ethernet=no": "ethernet", "mac=01:00:5e:00:00:01": "mac", "adr=192.0.2.7/24": "adr",
	} {
		_, err := port.Open(t.Context(), "emu,"+settings)
		if bad, _ := errors.AsType[*vfio.SettingError](err); bad == nil || bad.Key != key {
			t.Errorf("%s: %v", settings, err)
		}
	}
	if _, err := port.Open(t.Context(), "emu:vf,mtu=60000"); !errors.As(err, new(*hca.LimitError)) {
		t.Errorf("an MTU beyond the card's: %v", err)
	}
}

func TestPayloadFollowsTheMTU(t *testing.T) {
	for mtu, want := range map[int]int{576: 256, 1119: 512, 1120: 1024, 1500: 1024, 4191: 2048, 4192: 4096, 9000: 4096} {
		p, _ := pt.Open(t, emu.Config{}, port.Config{MTU: mtu})
		if _, got := p.Local(); got != want {
			t.Errorf("an MTU of %d carries %d bytes, not %d", mtu, got, want)
		}
		pt.Check(t, p.Close())
	}
}

func TestPeersThatCannotBeReached(t *testing.T) {
	p, _ := pt.Open(t, emu.Config{Profile: "vf"}, port.Config{Addr: netip.MustParsePrefix("192.0.2.7/24")})
	for ip, want := range map[string]string{"198.51.100.1": "no gateway", "fe80::1": "one is IPv4 and the other IPv6", "224.0.0.1": "no unicast"} {
		_, err := p.Route(t.Context(), qp.Address{IP: netip.MustParseAddr(ip), MAC: hca.MAC{2}})
		if !errors.As(err, new(*port.RouteError)) || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "192.0.2.7 to "+ip) {
			t.Errorf("%s: %v", ip, err)
		}
	}
}

func TestTrafficClassReachesTheWire(t *testing.T) {
	lan := emu.NewLAN()
	var (
		mu   sync.Mutex
		seen = map[string][3]int{} // by source: VLAN, priority and the IP header's class
	)
	defer lan.Tap(func(frame []byte) bool {
		packet := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default)
		tag, _ := packet.Layer(layers.LayerTypeDot1Q).(*layers.Dot1Q)
		if ip, _ := packet.NetworkLayer().(*layers.IPv4); ip != nil && tag != nil && ip.Protocol == layers.IPProtocolUDP {
			mu.Lock()
			defer mu.Unlock()
			seen[ip.SrcIP.String()] = [3]int{int(tag.VLANIdentifier), int(tag.Priority), int(ip.TOS)}
		}
		return true
	})()
	card := emu.Config{Profile: "vf", LAN: lan}
	near, _ := pt.Open(t, card, port.Config{Addr: netip.MustParsePrefix("192.0.2.1/24"), VLAN: 100, DSCP: 26, Priority: 3})
	far, _ := pt.Open(t, card, port.Config{Addr: netip.MustParsePrefix("192.0.2.2/24"), VLAN: 100, DSCP: 26})
	a, b := pt.RC(t, near, qp.Config{}), pt.RC(t, far, qp.Config{Class: &qp.TrafficClass{DSCP: 48, Priority: 6, ECN: qp.ECNCapable}})
	pt.Connect(t, a, b)
	pt.Check(t, a.WriteInline(1, []byte{1}, pt.Alloc(t, far, 1, hca.RemoteWrite).Remote(), qp.Signalled))
	a.Ring()
	pt.Await(t, a.CQ(), 1)
	mu.Lock()
	defer mu.Unlock()
	if seen["192.0.2.1"] != [3]int{100, 3, 26<<2 | 2} || seen["192.0.2.2"] != [3]int{100, 6, 48<<2 | 2} {
		t.Errorf("on the wire: %v", seen)
	}
}
