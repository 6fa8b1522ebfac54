//go:build linux

package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/test/rig"
)

// hashedRules have between them every field of a rule but the MAC, and a TIR of each kind.
const hashedRules = "vlan 100 udp src net 198.51.100.0/25 dst port 53 or tcp dst net 2001:db8:1::/49 src port 80 or ip6 proto 132"

// ethtoolRules are the rules with which a port answers for its addresses, and then hashedRules.
// A mask of ethtool's has the bits to ignore.
var ethtoolRules = []string{
	"ether proto 0x806 dst " + segmentMAC,
	"ether proto 0x806 dst ff:ff:ff:ff:ff:ff",
	"ip4 l4proto 1 dst-ip " + segmentIPv4.ours.Addr().String(),
	"ip6 l4proto 58 dst-mac " + segmentMAC,
	"ip6 l4proto 58 dst-mac 33:33:00:00:00:01",
	"ip6 l4proto 58 dst-mac 33:33:ff" + segmentMAC[len("00:00:00"):],

	"udp4 vlan 100 m 0xf000 src-ip 198.51.100.0 m 0.0.0.127 dst-port 53",
	"tcp6 dst-ip 2001:db8:1:: m ::7fff:ffff:ffff:ffff:ffff src-port 80",
	"ip6 l4proto 132",
}

// takesRules reports whether Linux lets users steer frames on a card. For that it wants to
// change tables and entries in place, which the ConnectX-4 Lx's firmware of 2016 cannot.
func takesRules(profile string) bool { return profile != "cx4lx" }

// makeEthernet adds to the port's own queues a sender and a receiver in each format.
func makeEthernet(t *testing.T, p *port.Port) {
	t.Helper()
	raw, err := p.Ethernet()
	succeed(t, err)
	_, err = raw.NewSender(t.Context(), eth.SenderConfig{Checksums: true})
	succeed(t, err)
	rules, err := eth.ParseRules(hashedRules)
	succeed(t, err)
	var key eth.Key
	for i := range key {
		key[i] = byte(i + 1)
	}
	for _, config := range []eth.ReceiverConfig{
		{Rules: rules, Hashes: true, Key: &key},
		{Rules: []eth.Rule{{Multicast: true}}, Loopback: true},
		{Promiscuous: true, Without: eth.Striding},
	} {
		r, err := raw.NewReceiver(t.Context(), config)
		succeed(t, err)
		defer func() { succeed(t, r.Close()) }()
		_, err = r.Drops(t.Context())
		succeed(t, err)
	}
}

// makeStockEthernet has Linux do what makeEthernet and the port do.
func makeStockEthernet(t *testing.T, guest *rig.Guest, profile string, trace *commandTrace) {
	t.Helper()
	rig.BuildC(t, "test/testdata/rawqueues.c", "-libverbs", "-lmlx5")
	script := []string{"ethtool -S eth0 >/dev/null", "rawqueues"}
	if takesRules(profile) {
		script[1] += " steer"
		for i, rule := range ethtoolRules {
			script = append(script, fmt.Sprintf("ethtool -N eth0 flow-type %s action 0 loc %d", rule, i))
		}
	}
	guest.Run(t, strings.Join(script, " &&\n"))

	// Linux tells the card of these in the background, and would merge the two.
	for _, mode := range []struct {
		flag  string
		field prm.Field
	}{{"allmulticast", prm.NICVportContext.PromiscMc}, {"promisc", prm.NICVportContext.PromiscAll}} {
		guest.Run(t, "ip link set eth0 "+mode.flag+" on")
		trace.await(t, mode.flag, func(c emu.Command) bool {
			return c.Name == "MODIFY_NIC_VPORT_CONTEXT" && mode.field.Bool(prm.ModifyNICVportContextIn.NICVportContext.Bytes(c.In))
		})
	}
}
