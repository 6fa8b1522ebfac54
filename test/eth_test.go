//go:build linux

package test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	pt "github.com/mlx5/mlx5/internal/porttest"
	_ "github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/test/rig"
)

const ethMAC = "02:00:00:00:00:02"

// ethLAN is a stock Linux host, with no static neighbour, on a LAN with our card.
type ethLAN struct {
	*rig.LAN
	nic   *rig.NIC
	guest *rig.Guest
}

var ethNetworks = []struct {
	name, profile, settings, device string
	ours, theirs                    netip.Prefix
}{
	{"ipv4", "cx6dx", "", "eth0", netip.MustParsePrefix("192.0.2.2/24"), netip.MustParsePrefix("192.0.2.1/24")},
	{"ipv6", "cx4lx", "", "eth0", netip.MustParsePrefix("2001:db8::2/64"), netip.MustParsePrefix("2001:db8::1/64")},
	{"vlan", "vf", ",vlan=100", "eth0.100", netip.MustParsePrefix("198.51.100.2/24"), netip.MustParsePrefix("198.51.100.1/24")},
}

func (l *ethLAN) device(profile string, address netip.Prefix) string {
	return fmt.Sprintf("%s,mac=%s,addr=%s", l.Device(profile), ethMAC, address)
}

// TestEth has Linux find, ping and talk to a port by its IP address alone.
func TestEth(t *testing.T) {
	rig.Need(t, "ibverbs-utils", "ibverbs-providers", "socat", "tshark")
	rig.Build(t, "examples/pingpong")
	rig.Build(t, "cmd/hcactl")
	l := &ethLAN{LAN: rig.NewLAN(t)}
	l.nic = l.NIC(t)
	l.guest = rig.Boot(t, rig.Config{NICs: []*rig.NIC{l.nic}})
	l.guest.Run(t, `modprobe -a virtio_net 8021q crc32_generic rdma_rxe; rdma link add rxe0 type rxe netdev eth0
		echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set eth0 up; ip link add link eth0 name eth0.100 up type vlan id 100`)
	for _, n := range ethNetworks {
		l.guest.Run(t, fmt.Sprintf("ip address add %s dev %s", n.theirs, n.device))
	}
	l.guest.Until(t, "grep -qs ^2001 /sys/class/infiniband/*/ports/1/gids/?")

	for _, n := range ethNetworks {
		t.Run(n.name, func(t *testing.T) {
			p, err := port.Open(t.Context(), l.device(n.profile, n.ours)+n.settings)
			pt.Check(t, err)
			defer func() { pt.Check(t, p.Close()) }()
			linkLocal := port.LinkLocal(p.Config().MAC).WithZone(n.device)
			l.guest.Until(t, "[ -z \"$(ip -6 address show tentative)\" ]")
			output := l.guest.Run(t, fmt.Sprintf("for ip in %s %s; do ping -q -c 3 -A -w 60 -s 1401 $ip; done; ip neighbour", n.ours.Addr(), linkLocal))
			if strings.Count(output, " 3 packets received") != 2 || strings.Contains(output, "PERMANENT") {
				t.Error(output)
			}
			l.echoUDP(t, p)
		})
	}
	t.Run("softroce", l.softRoCE)
	t.Run("conflict", l.conflict)
	t.Run("commands", l.commands)
	t.Run("snooping", l.snooping)
	t.Run("tshark", l.dissect)
}

// echoUDP answers the guest's datagrams. The card checks their checksums, and fills in ours, which Linux checks.
func (l *ethLAN) echoUDP(t *testing.T, p *port.Port) {
	t.Helper()
	raw, err := p.Ethernet()
	pt.Check(t, err)
	r, err := raw.NewReceiver(t.Context(), eth.ReceiverConfig{Rules: []eth.Rule{{Protocol: layers.IPProtocolUDP, DestinationPort: 7}}})
	pt.Check(t, err)
	s, err := raw.NewSender(t.Context(), eth.SenderConfig{Checksums: true})
	pt.Check(t, err)
	var server sync.WaitGroup
	defer server.Wait()
	defer r.Close()
	server.Go(func() {
		for frames := make([][]byte, 1); ; {
			if _, err := r.Wait(t.Context(), frames); err != nil {
				return
			}
			if !r.Info(0).TransportChecked {
				t.Errorf("the card does not vouch for %x", frames[0])
			}
			turnRound(frames[0])
			if _, err := s.Forward(r, frames); err != nil {
				t.Error(err)
			}
		}
	})

	message := make([]byte, 1201)
	_, _ = rand.NewChaCha8([32]byte{}).Read(message)
	pt.Check(t, os.WriteFile(filepath.Join(l.guest.Dir, "message"), message, 0o644))
	l.guest.Run(t, fmt.Sprintf("socat -t 60 - UDP:%s,readbytes=1201,shut-none <message >answer", netip.AddrPortFrom(p.Config().Addr.Addr(), 7)))
	if answer, err := os.ReadFile(filepath.Join(l.guest.Dir, "answer")); !bytes.Equal(answer, message) {
		t.Errorf("the guest got %d other bytes back, %v", len(answer), err)
	}
}

// turnRound makes a datagram its own answer, with wrong checksums.
func turnRound(frame []byte) {
	packet := gopacket.NewPacket(frame, layers.LinkTypeEthernet, gopacket.NoCopy)
	swap := func(both []byte) {
		half := len(both) / 2
		copy(both, append(bytes.Clone(both[half:]), both[:half]...))
	}
	ip, udp := packet.NetworkLayer().LayerContents(), packet.TransportLayer().LayerContents()
	swap(frame[:12])
	swap(udp[:4])
	if udp[6]++; packet.Layer(layers.LayerTypeIPv4) != nil {
		swap(ip[12:20])
		ip[10]++
	} else {
		swap(ip[8:40])
	}
}

// softRoCE connects to ibv_rc_pingpong, whose record has no MAC address, so that each end must ask for the other's.
func (l *ethLAN) softRoCE(t *testing.T) {
	host := rig.Host(t)
	defer func() {
		if t.Failed() {
			t.Log(host.Run(t, "tshark -n -r "+l.nic.Capture(t)+" | tail -30"), l.guest.Run(t, "rdma statistic show link; grep -v '[[:space:]]0$' /proc/net/snmp6"))
		}
	}()
	for i, gid := range []string{"ffff:c000:0201", "^2001"} {
		n := ethNetworks[i]
		server := l.guest.Start(t, `ip neighbour flush all; cd /sys/class/infiniband/rxe0/ports/1/gids
			ibv_rc_pingpong -n 20 -s 5000 -c -e -g $(grep -ls `+gid+` ?)`)
		l.guest.AwaitPort(t, 18515)
		tunnel := rig.Tunnel(t, host, l.guest.Machine, 18515)
		rig.Contains(t, host.Run(t, fmt.Sprintf("pingpong -n 20 -s 5000 -device %s 127.0.0.1:%d", l.device(n.profile, n.ours), tunnel)), "20 round trips")
		if output := server.Wait(t); strings.Contains(output, "invalid data") || !strings.Contains(output, "20 iters") {
			t.Error(output)
		}
	}
}

func (l *ethLAN) conflict(t *testing.T) {
	for _, n := range ethNetworks {
		_, err := port.Config{ProbeTime: time.Minute}.Open(t.Context(), l.device(n.profile, n.theirs)+n.settings)
		if conflict, ok := errors.AsType[*port.ConflictError](err); !ok || conflict.MAC != hca.MAC(l.nic.MAC) {
			t.Errorf("taking the guest's %v: %v", n.theirs, err)
		}
	}
}

// commands has Linux answer what generate sends, and tshark read what capture writes.
func (l *ethLAN) commands(t *testing.T) {
	host, n := rig.Host(t), ethNetworks[0]
	sink := l.guest.Start(t, "socat -d -d -u UDP-RECV:9,readbytes=2580 OPEN:sunk,creat; wc -c <sunk")
	sink.Await(t, "starting data transfer")
	capture := host.Start(t, fmt.Sprintf("hcactl capture -d %s -w - -c 2 arp or icmp >frames.pcapng", l.Device("cx6dx")))
	capture.Await(t, "capturing on")
	host.Run(t, fmt.Sprintf("hcactl generate -d %s --to %s --size 300 --flows 5 --rate 200 --count 10", l.device(n.profile, n.ours), n.theirs.Addr()))
	rig.Contains(t, sink.Wait(t), "\n2580\n")
	rig.Contains(t, capture.Wait(t), "2 frames captured", "0 dropped")
	rig.Contains(t, host.Run(t, "tshark -n -r frames.pcapng; capinfos frames.pcapng"), "ARP Probe", "nanoseconds", "Number of packets:   2")
}

// snooping has Linux's bridge learn the port's groups: as the port starts, and from its answers to each version of query.
func (l *ethLAN) snooping(t *testing.T) {
	const learnt = "[ $(bridge mdb show | grep -c 'port eth0 grp ff02::1:ff\\(0a:bcde\\|00:2\\) ') = 2 ]"
	const bridge = `modprobe bridge; ip link delete br0 || true; ip link add br0 type bridge mcast_snooping 1 %s
		echo 0 >/proc/sys/net/ipv6/conf/br0/accept_dad; ip link set eth0 master br0; ip link set br0 up`
	l.guest.Run(t, fmt.Sprintf(bridge, "mcast_querier 0"))
	p, err := port.Open(t.Context(), l.device("cx6dx", netip.MustParsePrefix("2001:db8::a:bcde/64")))
	pt.Check(t, err)
	defer func() { pt.Check(t, p.Close()) }()
	l.guest.Until(t, learnt)
	for _, version := range []string{"1", "2"} {
		l.guest.Run(t, fmt.Sprintf(bridge, "mcast_querier 1 mcast_startup_query_interval 50 mcast_query_interval 100 mcast_mld_version "+version))
		l.guest.Until(t, learnt)
	}
}

// dissect has tshark judge all that our port sent, but for RoCE.
func (l *ethLAN) dissect(t *testing.T) {
	table := rig.Host(t).Run(t, `tshark -n -o ip.check_checksum:TRUE -o udp.check_checksum:TRUE -Y 'eth.src==`+ethMAC+` && !(udp.port==4791)' \
		-T fields -E separator=';' -e frame.protocols -e udp.checksum.status -e ip.checksum.status -e icmp.checksum.status -e icmpv6.checksum.status \
		-e _ws.malformed -r `+l.nic.Capture(t)+` 2>/dev/null | sed 's/ethertype://g; s/:\(data\|echo\|discard\)//' | sort | uniq -c`)
	t.Log("\n" + table)
	const good = "1"
	for line := range strings.Lines(table) {
		for _, status := range strings.Split(strings.TrimSpace(line), ";")[1:] {
			if status != "" && status != good {
				t.Errorf("tshark objects: %s", line)
			}
		}
	}
	rig.Contains(t, table, "eth:arp;", "eth:ip:icmp;;1;1;", "eth:ipv6:icmpv6;;;;1", "eth:ipv6:ipv6.hopopts:icmpv6;;;;1", "eth:ip:udp;1;1;", "eth:ipv6:udp;1;", "eth:vlan:ip:udp;1;1;")
}
