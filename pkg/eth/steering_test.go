package eth_test

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/google/gopacket/layers"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
)

const udp, tcp, sctp = layers.IPProtocolUDP, layers.IPProtocolTCP, layers.IPProtocolSCTP

func TestRules(t *testing.T) {
	for _, profile := range profiles[:2] {
		s := stepped(t, profile)
		own, group := s.MAC(), hca.MAC{1, 0, 0x5e, 1, 2, 3}
		frames := map[string][]byte{
			"plain": plain(own, 60), "broadcast": plain(eth.Broadcast, 60), "group": plain(group, 60), "other": plain(hca.MAC{2, 1}, 60),
			"udp4": packet{to: own, protocol: udp, source: "192.0.2.1:1000", destination: "198.51.100.9:53"}.bytes(),
			"tcp4": packet{to: own, protocol: tcp, source: "192.0.2.129:53", destination: "198.51.100.9:80", vlan: 100}.bytes(),
			"udp6": packet{to: own, protocol: udp, source: "[2001:db8::1]:1000", destination: "[2001:db8:1::2]:53", vlan: 101}.bytes(),
			"sctp": packet{to: own, protocol: sctp, source: "192.0.2.1:0", destination: "198.51.100.10:0"}.bytes(),
		}
		selected := func(config eth.ReceiverConfig) string {
			r := s.receiver(config)
			defer func() { pt.Check(t, r.Close()) }()
			var names []string
			for _, name := range slices.Sorted(maps.Keys(frames)) {
				if s.inject(frames[name]); slices.EqualFunc(take(t, r), [][]byte{frames[name]}, slices.Equal) {
					names = append(names, name)
				}
			}
			return strings.Join(names, " ")
		}
		before := s.port.Device().Usage().Objects
		for filter, want := range map[string]string{
			"":                             "broadcast group other plain sctp tcp4 udp4 udp6",
			"ether dst " + own.String():    "plain sctp tcp4 udp4 udp6",
			"multicast":                    "broadcast group",
			"vlan 100":                     "tcp4",
			"ether proto 0x88b5 broadcast": "broadcast",
			"ip6":                          "udp6",
			"UDP":                          "udp4 udp6",
			"proto 132":                    "sctp",
			"port 53":                      "tcp4 udp4 udp6",
			"dst port 53 and ip":           "udp4",
			"tcp src port 53 or vlan 101":  "tcp4 udp6",
			"src net 192.0.2.0/25":         "sctp udp4",
			"host 198.51.100.9":            "tcp4 udp4",
			"dst 2001:db8:1::/49":          "udp6",
			"dst 2001:db8::/48":            "",
		} {
			rules, err := eth.ParseRules(filter)
			pt.Check(t, err)
			for _, hashes := range []bool{false, true} {
				if got := selected(eth.ReceiverConfig{Rules: rules, Promiscuous: true, Buffer: 1, Hashes: hashes}); got != want {
					t.Errorf("%s: %q selects %q, not %q", profile, filter, got, want)
				}
			}
		}
		for want, rules := range map[string][]eth.Rule{
			"broadcast plain sctp tcp4 udp4 udp6": nil, "group": {{MAC: group}}, "other": {{MAC: hca.MAC{2, 1}}}, "broadcast group": {{Multicast: true}},
		} {
			if got := selected(eth.ReceiverConfig{Rules: rules}); got != want {
				t.Errorf("%s: %v selects %q, not %q", profile, rules, got, want)
			}
		}
		after := s.port.Device().Usage().Objects
		if after["doorbell page"] = before["doorbell page"]; !maps.Equal(before, after) {
			t.Errorf("held %v before and %v after", before, after)
		}
	}
}

func TestMostFieldsWin(t *testing.T) {
	s := stepped(t, "")
	dns := eth.Rule{Protocol: udp, DestinationPort: 53}
	narrow := s.receiver(eth.ReceiverConfig{Rules: []eth.Rule{}})
	wide := s.receiver(eth.ReceiverConfig{Rules: []eth.Rule{{Protocol: udp}}, Hashes: true})
	frame := packet{to: s.MAC(), protocol: udp, source: "192.0.2.1:1", destination: "192.0.2.2:53"}.bytes()
	pt.Check(t, narrow.AddRule(t.Context(), dns))
	if s.inject(frame); len(take(t, narrow)) != 1 || len(take(t, wide)) != 0 {
		t.Error("the narrower rule did not get the frame")
	}
	if _, ok := errors.AsType[*eth.RuleError](wide.AddRule(t.Context(), dns)); !ok {
		t.Error("two receivers have one rule")
	}
	pt.Check(t, narrow.RemoveRule(dns))
	if s.inject(frame); len(take(t, narrow)) != 0 || len(take(t, wide)) != 1 {
		t.Error("a removed rule still applies")
	}
}

func TestRuleLimit(t *testing.T) {
	s := stepped(t, "")
	r := s.receiver(eth.ReceiverConfig{})
	rule := func(bits int) eth.Rule { return eth.Rule{Source: netip.PrefixFrom(netip.IPv6Loopback(), bits)} }
	for bits := range 32 {
		pt.Check(t, r.AddRule(t.Context(), rule(bits+1)))
	}
	if err := r.AddRule(t.Context(), rule(100)); !errors.Is(err, eth.ErrTooManyRules) {
		t.Error(err)
	}
	pt.Check(t, r.RemoveRule(rule(1)))
	pt.Check(t, r.AddRule(t.Context(), rule(100)))
}

func TestReceiverGoesOnWithoutCounters(t *testing.T) {
	s := stepped(t, "vf")
	if sets := s.port.Device().Usage().Objects["counter set"]; sets > 1 {
		t.Errorf("an idle port holds %d sets of counters", sets)
	}
	s.card.InterceptCommands(func(c emu.Command) (fault emu.CommandFault) {
		if c.Name == "ALLOC_Q_COUNTER" {
			fault.Status = prm.CmdStatLimErr
		}
		return fault
	})
	r := s.receiver(eth.ReceiverConfig{})
	if s.inject(plain(eth.Broadcast, 60)); len(take(t, r)) != 1 {
		t.Error("no frame arrived")
	}
	if _, err := r.Drops(t.Context()); !hca.Refused(err) {
		t.Error(err)
	}
	pt.Check(t, r.Close())
}

func TestBadFilters(t *testing.T) {
	for filter, want := range map[string]string{
		"not tcp": `cannot filter by "not"`, "port": "ends too soon", "tcp and": "ends too soon", "or tcp": "no term before",
		"port 65536": "from 1 to 65535", "vlan 4095": "from 1 to 4094", "host 300.1.1.1": "neither an IP address",
		"tcp udp": "both", "icmp port 7": "other than TCP or UDP", "arp host 192.0.2.1": "does not fit", "ether dst 1": "not a MAC",
		"src 192.0.2.1 dst ::1": "does not fit", "ether proto 0x8100": "give a VLAN id", "ether proto 46": "is a length",
		"tcp or udp and port 53": "ambiguous", "arp tcp": "another EtherType", "multicast broadcast": "both a MAC",
	} {
		if _, err := eth.ParseRules(filter); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v", filter, err)
		}
	}
}

func FuzzParseRules(f *testing.F) {
	f.Add("vlan 7 and udp dst port 53 and src net 192.0.2.9/24 or ether dst 02:00:00:00:00:01 or multicast ip6")
	f.Add("host 2001:db8::1 port 0x50 proto 6")
	f.Fuzz(func(t *testing.T, text string) {
		rules, _ := eth.ParseRules(text)
		for _, rule := range rules {
			if again, err := eth.ParseRules(rule.String()); !slices.Equal(again, []eth.Rule{rule}) {
				t.Errorf("%q reads as %v, %v", rule, again, err)
			}
		}
	})
}

// TestToeplitz has the values of Microsoft's "Verifying the RSS Hash Calculation".
func TestToeplitz(t *testing.T) {
	for _, profile := range profiles {
		s := stepped(t, profile)
		queues, err := s.NewReceivers(t.Context(), 4, eth.ReceiverConfig{Hashes: true, Buffer: 1})
		pt.Check(t, err)
		for _, v := range []struct {
			destination, source string
			addresses, ports    uint32
		}{
			{"161.142.100.80:1766", "66.9.149.187:2794", 0x323e8fc2, 0x51ccc178},
			{"65.69.140.83:4739", "199.92.111.2:14230", 0xd718262a, 0xc626b0ea},
			{"12.22.207.184:38024", "24.19.198.95:12898", 0xd2d0a5de, 0x5c2b394a},
			{"209.142.163.6:2217", "38.27.205.30:48228", 0x82989176, 0xafc7327f},
			{"202.188.127.2:1303", "153.39.163.191:44251", 0x5d1809c5, 0x10e828a2},
			{"[3ffe:2501:200:3::1]:1766", "[3ffe:2501:200:1fff::7]:2794", 0x2cc18cd5, 0x40207d3d},
			{"[ff02::1]:4739", "[3ffe:501:8::260:97ff:fe40:efab]:14230", 0x0f0c461c, 0xdde51bbf},
			{"[fe80::200:f8ff:fe21:67cf]:38024", "[3ffe:1900:4545:3:200:f8ff:fe21:67cf]:44251", 0x4b61e985, 0x02d1feef},
		} {
			for protocol, want := range map[layers.IPProtocol]uint32{tcp: v.ports, udp: v.ports, sctp: v.addresses} {
				const burst = 12 // so that some are compressed
				for range burst {
					s.lan.Inject(packet{to: s.MAC(), protocol: protocol, source: v.source, destination: v.destination}.bytes())
				}
				s.card.Step()
				r := queues[want%4]
				if got := len(take(t, r)); got != burst || r.Info(0).Hash != want || r.Info(burst-1).Hash != want {
					t.Errorf("%s: %v from %s: %d frames, hash %#x, not %#x", profile, protocol, v.source, got, r.Info(0).Hash, want)
				}
			}
		}
		if s.inject(plain(s.MAC(), 60)); len(take(t, queues[0])) != 1 {
			t.Error("a frame without IP missed the first queue")
		}
	}
}

func TestLoopback(t *testing.T) {
	s := stepped(t, "")
	q := s.sender(eth.SenderConfig{})
	for want, loopback := range []bool{false, true} {
		r := s.receiver(eth.ReceiverConfig{Promiscuous: true, Loopback: loopback})
		_, err := q.Write(plain(s.MAC(), 60), plain(eth.Broadcast, 60))
		pt.Check(t, err)
		if s.card.Step(); len(take(t, r)) != want {
			t.Errorf("with Loopback %v, not %d frames came back", loopback, want)
		}
		pt.Check(t, r.Close())
	}
}
