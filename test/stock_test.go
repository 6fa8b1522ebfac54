//go:build linux

package test

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/mlx5/mlx5/test/rig"
)

// bootStock loads Debian's drivers for a card, which becomes eth0 at 192.0.2.1.
func bootStock(t *testing.T, config rig.Config, modules string) *rig.Guest {
	t.Helper()
	rig.Need(t, "ibverbs-utils", "ibverbs-providers", "rdmacm-utils", "perftest", "ethtool")
	config.IOMMU = true
	guest := rig.Boot(t, config)
	guest.Run(t, "modprobe -a "+modules+"; ip link set lo up; ip link set eth0 up; ip address add 192.0.2.1/24 dev eth0")
	guest.Until(t, "grep -q up /sys/class/net/eth0/operstate")
	return guest
}

// unbindStock fails for any warning of the drivers but the expected ones. The emulator fails
// the test if they broke a rule or left anything behind.
func unbindStock(t *testing.T, guest *rig.Guest, expected ...string) {
	t.Helper()
	guest.Run(t, "cd /sys/bus/pci/drivers/mlx5_core; for card in 0000:*; do echo $card >unbind; done")
	// The function has no vendor-specific capability, which only crash dumps need.
	harmless := regexp.MustCompile(strings.Join(append(expected, "vendor specific ID"), "|"))
	for _, line := range regexp.MustCompile(`.*(mlx5|infiniband|csum).*`).FindAllString(guest.Console(), -1) {
		if !harmless.MatchString(line) {
			t.Error("the kernel says:", line)
		}
	}
}

// stockPair runs a server and a client that meet on the port that pingpong and perftest share.
func stockPair(t *testing.T, guest *rig.Guest, server, client string) {
	t.Helper()
	p := guest.Start(t, server)
	guest.AwaitPort(t, 18515)
	if output := guest.Run(t, client) + p.Wait(t); strings.Contains(output, "invalid data") {
		t.Errorf("%s:\n%s", client, output)
	}
}

// stockGID waits for a device's RoCEv2 entry for an address, and returns its index.
func stockGID(t *testing.T, guest *rig.Guest, prefix, device, address string) string {
	t.Helper()
	command := prefix + "ibv_devinfo -v -d " + device + " | grep -F '" + address + ", RoCE v2'"
	guest.Until(t, command)
	return regexp.MustCompile(`\d+`).FindString(guest.Run(t, command))
}

// TestStock has unmodified mlx5_core, mlx5_ib and rdma-core drive the emulator.
func TestStock(t *testing.T) {
	guest := bootStock(t, rig.Config{Cards: []string{"emu:cx6dx"}}, "mlx5_core mlx5_ib rdma_ucm")
	gid := stockGID(t, guest, "", "mlx5_0", "192.0.2.1")
	rig.Contains(t, guest.Run(t, "ibv_devinfo"), "PORT_ACTIVE")
	pingpong, perftest := " -n 20 -c -g "+gid, " -n 10 -F -x "+gid
	for _, program := range []string{
		"ibv_rc_pingpong" + pingpong, "ibv_rc_pingpong -e" + pingpong, "ibv_ud_pingpong -s 1000" + pingpong, "ibv_srq_pingpong -q 4" + pingpong,
		"ib_write_bw" + perftest, "ib_read_bw" + perftest, "ib_send_bw" + perftest, "ib_atomic_bw" + perftest, "ib_send_lat" + perftest,
		"ibv_rc_pingpong -n 1 -c -s 9000000 -g " + gid, // a region of many pages
	} {
		stockPair(t, guest, program, program+" 127.0.0.1")
	}

	// The connection manager brings in QP1.
	server := guest.Start(t, "rping -s -a 192.0.2.1 -C 3 -V")
	guest.Until(t, "rdma resource show cm_id | grep -q LISTEN")
	rig.Contains(t, guest.Run(t, "rping -c -a 192.0.2.1 -C 3 -V -v"), "rdma-ping-2")
	server.Wait(t)

	watcher := guest.Start(t, "exec ibv_asyncwatch")
	watcher.Await(t, "async event FD")
	guest.Run(t, "ip link set eth0 down")
	watcher.Await(t, "IBV_EVENT_PORT_ERR")
	watcher.Signal(syscall.SIGKILL)
	watcher.Result(t)
	unbindStock(t, guest)
}

const inPeer = "ip netns exec peer "

// addPeer moves eth1 to a namespace of its own, so that traffic to it crosses the wire.
func addPeer(t *testing.T, guest *rig.Guest) stockEthernet {
	t.Helper()
	guest.Run(t, `ip netns add peer; ip link set eth1 netns peer; ip -n peer link set eth1 up
		ip -n peer address add 192.0.2.2/24 dev eth1; head -c 1000000 /dev/urandom >/tmp/data`)
	guest.Until(t, "busybox ping -c 1 -W 1 192.0.2.2")
	return stockEthernet{t, guest}
}

// TestStockProfiles has the stock drivers talk from the old card to a VF.
func TestStockProfiles(t *testing.T) {
	lan := rig.NewLAN(t)
	// This setting spares the time that thousands of keys for a cache would take.
	guest := bootStock(t, rig.Config{Cards: []string{lan.Device("cx4lx"), lan.Device("vf")}, Kernel: "mlx5_core.prof_sel=1"}, "mlx5_core mlx5_ib")
	g := addPeer(t, guest)
	g.Run(t, "ethtool --set-priv-flags eth0 rx_cqe_compress on")
	g.exchange("192.0.2.2", "rx_cqe_compress_pkts")
	stockPair(t, guest, "ibv_rc_pingpong -n 20 -c -d mlx5_0 -g "+stockGID(t, guest, "", "mlx5_0", "192.0.2.1"),
		inPeer+"ibv_rc_pingpong -n 20 -c 192.0.2.1 -d mlx5_1 -g "+stockGID(t, guest, inPeer, "mlx5_1", "192.0.2.2"))
	// The ConnectX-4 Lx's capabilities are those of firmware from 2016.
	unbindStock(t, guest, "Disabling rxhash", "invalid device_frequency_khz", "Self loop back prevention")
}

// TestStockEth has mlx5_core exchange TCP with a virtio device through the emulator, in each
// of its formats. Linux checks every checksum at the far end, and counts the formats' uses.
func TestStockEth(t *testing.T) {
	lan := rig.NewLAN(t)
	guest := bootStock(t, rig.Config{Cards: []string{lan.Device("cx6dx")}, NICs: []*rig.NIC{lan.NIC(t)}}, "mlx5_core 8021q virtio_net")
	g := addPeer(t, guest)
	g.Run(t, `ip -n peer address add 2001:db8::2/64 dev eth1 nodad; ip address add 2001:db8::1/64 dev eth0 nodad
		ip link add link eth0 name tagged up type vlan id 100; ip address add 198.51.100.1/24 dev tagged
		ip -n peer link add link eth1 name tagged up type vlan id 100; ip -n peer address add 198.51.100.2/24 dev tagged`)
	g.exchange("2001:db8::2", "tx_tso_packets", "rx_csum_complete")
	g.exchange("198.51.100.2", "rx_removed_vlan_packets")

	// Linux packs only frames that are in one piece.
	flags := g.Run(t, "ethtool -K eth0 sg off; ethtool --set-priv-flags eth0 rx_cqe_compress on; ethtool --show-priv-flags eth0 | tr -d ' '")
	rig.Contains(t, flags, "rx_striding_rq:on", "skb_tx_mpwqe:on")
	g.exchange("192.0.2.2", "rx_cqe_compress_pkts", framesSharingASend)

	// With a large MTU a frame takes many strides, and only a striding queue reports the gaps that this leaves.
	g.Run(t, "ip link set eth0 mtu 9000")
	g.exchange("192.0.2.2", "rx_cqe_compress_pkts", "rx_mpwqe_filler_cqes")

	g.Run(t, "ip link set eth0 mtu 1500; ethtool --set-priv-flags eth0 rx_striding_rq off")
	g.exchange("192.0.2.2", "rx_cqe_compress_pkts")
	unbindStock(t, guest, "Disabling rxhash")
}

const framesSharingASend = "tx_mpwqe_pkts - tx_mpwqe_blks"

type stockEthernet struct {
	t *testing.T
	*rig.Guest
}

func (g stockEthernet) counters() map[string]int {
	counters := map[string]int{}
	for line := range strings.Lines(g.Run(g.t, "ethtool -S eth0")) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ": ")
		counters[name], _ = strconv.Atoi(value)
	}
	counters[framesSharingASend] = counters["tx_mpwqe_pkts"] - counters["tx_mpwqe_blks"]
	return counters
}

// exchange has the peer echo a file until the named counters have grown, since some formats
// are used only when frames come close together.
func (g stockEthernet) exchange(peer string, mustGrow ...string) {
	g.t.Helper()
	before := g.counters()
	for attempt := 0; ; attempt++ {
		server := g.Start(g.t, inPeer+"busybox nc -l -p 7000 -e sh -c 'head -c 1000000 >/tmp/got; cat /tmp/got'")
		g.Until(g.t, inPeer+"ss -ltn | grep -q :7000")
		g.Run(g.t, fmt.Sprintf("busybox nc %s 7000 </tmp/data | cmp - /tmp/data", peer))
		server.Wait(g.t)
		grown, idle := g.counters(), ""
		for name := range grown {
			grown[name] -= before[name]
		}
		for _, name := range mustGrow {
			if g.t.Logf("%s: %s +%d", peer, name, grown[name]); grown[name] == 0 {
				idle = name
			}
		}
		switch {
		case grown["rx_wqe_err"]+grown["tx_cqe_err"] > 0:
			g.t.Fatalf("error completions: %v", grown)
		case idle == "":
			return
		case attempt == 10:
			g.t.Fatalf("%s did not grow", idle)
		}
	}
}
