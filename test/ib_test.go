//go:build linux

package test

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	_ "github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/test/rig"
)

// TestIB cables our driver's cards to those of a guest that runs mlx5_ib and OpenSM.
func TestIB(t *testing.T) {
	rig.Need(t, "ibverbs-utils", "ibverbs-providers", "opensm", "infiniband-diags", "perftest")
	rig.Build(t, "examples/pingpong")
	// On each cable one card's firmware answers the subnet manager, and the other's driver must relay.
	// On the first, the ports await OpenSM from the start; on the second it displaces the stand-in.
	modes, managers := []string{"firmware", "driver"}, []string{"external", "builtin"}
	lans := []*rig.LAN{rig.NewLAN(t), rig.NewLAN(t)}
	device := func(cable, mode int) string {
		return lans[cable].Device("ib") + ",acktimeout=5s,sm=" + managers[cable] + ",sma=" + modes[mode]
	}
	guest := rig.Boot(t, rig.Config{Cards: []string{device(0, 1), device(1, 0)}})
	guest.Run(t, "modprobe -a mlx5_ib ib_umad")
	cables := make([]ibCable, len(modes))
	for i := range cables {
		card := strings.TrimSpace(guest.Run(t, "ls /sys/bus/pci/devices/"+rig.CardAddress(i)+"/infiniband"))
		cables[i] = ibCable{guest, card, device(i, i)}
		guest.Start(t, fmt.Sprintf(`mkdir %[1]s; export OSM_TMP_DIR=%[1]s OSM_CACHE_DIR=%[1]s
			guid=$(cut -c21- /sys/class/infiniband/%[1]s/ports/1/gids/0 | tr -d :)
			exec opensm -F /dev/null -f %[1]s/log -s 1 -t 1000 -g 0x$guid`, card))
	}
	for i, mode := range modes {
		t.Run("sma="+mode, func(t *testing.T) {
			c := cables[i]
			guest.Until(t, "grep -q '[2367abef]$' /sys/class/infiniband/"+c.card+"/ports/1/cap_mask") // IsSM
			t.Run("subnet", c.subnet)
			t.Run("pingpong", c.pingpong)
			if mode == "firmware" {
				t.Run("perf", c.perf)
			}
		})
	}
}

type ibCable struct {
	guest  *rig.Guest
	card   string // the guest's name for its card
	device string // ours
}

func (c ibCable) stock(t *testing.T, args ...any) string {
	t.Helper()
	return c.guest.Run(t, fmt.Sprint(strings.Join(words(args...), " "), " -t 20000 -C ", c.card))
}

func (c ibCable) subnet(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	p, err := port.Open(t.Context(), c.device)
	check(err)
	defer func() { check(p.Close()) }()
	c.guest.Until(t, "grep -q ACTIVE /sys/class/infiniband/"+c.card+"/ports/1/state")
	check(p.Device().WaitLink(t.Context()))
	agent, err := p.Management(t.Context())
	check(err)
	client := mad.NewClient(agent, mad.Options{Timeout: 2 * time.Second})
	own, err := agent.Subnet()
	check(err)
	rig.Contains(t, c.stock(t, "smpquery portinfo", own.LID, 1), "Active")
	rig.Contains(t, c.stock(t, "perfquery -x", own.LID, 1), "PortRcvPkts")
	rig.Contains(t, c.stock(t, "ibnetdiscover"), fmt.Sprintf(`"emulated ib" lid %d 4xEDR`, own.LID))

	var manager mad.SMInfo // from OpenSM itself, by way of the kernel's directed routing
	check(client.Get(t.Context(), mad.Addr{Route: mad.Here().Via(1)}, 0, &manager))
	rig.Contains(t, c.guest.Run(t, "ibstat -p "+c.card), manager.GUID.String())
	nodes, err := mad.Records(t.Context(), client, new(mad.NodeRecord), 0)
	if check(err); len(nodes) != 2 || !slices.ContainsFunc(nodes, func(n mad.NodeRecord) bool { return n.Info.PortGUID == manager.GUID && n.LID == own.ManagerAt }) {
		t.Errorf("node records: %+v", nodes)
	}
	managerGID := manager.GUID.GID(0xfe80 << 48)
	path, err := client.Path(t.Context(), managerGID)
	if check(err); path.DLID != own.ManagerAt || path.SLID != own.LID {
		t.Errorf("path: %+v", path)
	}

	// A table of more segments than one window holds.
	const groups = 150
	member := mad.MulticastMember{PortGID: own.GID, JoinState: 1, QKey: 7, PKey: 0xffff}
	for i := range groups {
		member.MGID = netip.AddrFrom16([16]byte{0xff, 0x12, 0xab, 0xcd, 15: byte(i)})
		check(client.Join(t.Context(), new(member), mad.MemberByQKey|mad.MemberByPKey|mad.MemberBySL|mad.MemberByFlowLabel|mad.MemberByTrafficClass))
	}
	check(client.Leave(t.Context(), member))
	before := agent.Stats().Received
	members, err := mad.Records(t.Context(), client, new(mad.MulticastMember), 0)
	check(err)
	received := agent.Stats().Received - before
	var ours, stock []string
	for _, m := range members {
		ours = append(ours, fmt.Sprintf("%v 0x%X", m.MGID, uint16(m.MLID)))
	}
	for _, match := range regexp.MustCompile(`MGID\.+(\S+)\s+Mlid\.+(\S+)`).FindAllStringSubmatch(c.stock(t, "saquery -g"), -1) {
		stock = append(stock, match[1]+" "+match[2])
	}
	if len(ours) != groups || !slices.Equal(ours, stock) { // less the one left, and with IPoIB's broadcast group
		t.Errorf("we read %v\nand saquery %v", ours, stock)
	}
	t.Logf("LID %d; %d multicast records came in %d MADs, as saquery has them", own.LID, len(ours), received)

	// The other way. OpenSM takes no MultiPathRecord longer than one segment, but
	// does not mind zeros after it, and the kernel must still put them all together.
	query := slices.Concat(make([]byte, 24), own.GID.AsSlice(), managerGID.AsSlice(), make([]byte, 20_000))
	query[5], query[15], query[16] = 1, 1, 1 // paths wanted, sources, destinations (libibmad's fields.c)
	const byNumPaths, bySourceCount, byDestinationCount = 1 << 6, 1 << 19, 1 << 20
	response, err := client.Do(t.Context(), &mad.Message{
		Addr: mad.Addr{LID: own.ManagerAt}, Class: mad.ClassSubnetAdmin, Method: mad.MethodGetMulti, Attribute: 0x3a,
		Mask: byNumPaths | bySourceCount | byDestinationCount, Data: query,
	})
	if check(err); len(response.Data) < 64 || mad.LID(binary.BigEndian.Uint16(response.Data[40:])) != own.ManagerAt {
		t.Errorf("paths: %x", response.Data)
	}
}

func (c ibCable) pingpong(t *testing.T) {
	host := rig.Host(t)
	tcpPort := c.guest.FreePort(t)
	rig.Contains(t, c.guest.Run(t, "ibv_devinfo -d "+c.card), "InfiniBand")
	server := c.guest.Start(t, fmt.Sprint("ibv_rc_pingpong -n 100 -s 9000 -c -e -d ", c.card, " -p ", tcpPort))
	c.guest.AwaitPort(t, tcpPort)
	rig.Contains(t, host.Run(t, fmt.Sprint("pingpong -n 100 -s 9000 -device ", c.device, " 127.0.0.1:", rig.Tunnel(t, host, c.guest.Machine, tcpPort))), "100 round trips")
	output := server.Wait(t)
	if rig.Contains(t, output, "100 iters", "GID ::\n"); strings.Contains(output, "invalid data") {
		t.Error(output)
	}
}

func (c ibCable) perf(t *testing.T) {
	host, tcpPort := rig.Host(t), c.guest.FreePort(t)
	server := c.guest.Start(t, fmt.Sprint("ib_read_bw -n 20 -F -u 18 -d ", c.card, " -p ", tcpPort))
	c.guest.AwaitPort(t, tcpPort)
	ours := fmt.Sprint(rig.Build(t, "cmd/hcactl"), " perf read -n 20 -u 18 -d ", c.device, " -p ", rig.Tunnel(t, host, c.guest.Machine, tcpPort), " 127.0.0.1")
	rig.Contains(t, host.Run(t, ours), "BW average")
	rig.Contains(t, server.Wait(t), "Link type       : IB", "BW average")
}
