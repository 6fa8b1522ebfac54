//go:build linux

package test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/pkg/cq"
	_ "github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/test/rig"
)

// TestRoCE has our driver, on an emulated card, talk to Linux over real frames.
func TestRoCE(t *testing.T) {
	rig.Need(t, "ibverbs-utils", "ibverbs-providers", "tshark")
	rig.Build(t, "examples/pingpong")

	t.Run("softroce", func(t *testing.T) {
		lan := rig.NewLAN(t)
		nic := lan.NIC(t)
		guest := rig.Boot(t, rig.Config{NICs: []*rig.NIC{nic}})
		guest.Run(t, "modprobe -a virtio_net crc32_generic rdma_rxe; rdma link add rxe0 type rxe netdev eth0")
		newSegment(t, guest, lan, nic.Link).check(t)
	})
	t.Run("mlx5", func(t *testing.T) {
		ours, theirs := rig.NewLAN(t), rig.NewLAN(t)
		link := ours.Bridge(t, theirs)
		guest := rig.Boot(t, rig.Config{Cards: []string{theirs.Device("cx6dx")}})
		guest.Run(t, loadMLX5)
		newSegment(t, guest, ours, link).check(t)
	})
}

// loadMLX5 picks the profile in which mlx5_ib makes no stock of thousands of memory keys, which is slow in a guest.
const loadMLX5 = "modprobe mlx5_core prof_sel=3; modprobe mlx5_ib"

// segment is a LAN with our card and a guest's eth0, which has an RDMA device.
type segment struct {
	guest    *rig.Guest
	guestMAC hca.MAC
	lan      *rig.LAN
	link     *rig.Link
}

// family is the two addresses of a connection.
type family struct{ ours, theirs netip.Prefix }

var (
	segmentIPv4 = family{netip.MustParsePrefix("192.0.2.2/24"), netip.MustParsePrefix("192.0.2.1/24")}
	segmentIPv6 = family{netip.MustParsePrefix("2001:db8::2/64"), netip.MustParsePrefix("2001:db8::1/64")}
)

const segmentMAC = "02:00:00:00:00:02"

func newSegment(t *testing.T, guest *rig.Guest, lan *rig.LAN, link *rig.Link) *segment {
	t.Helper()
	s := &segment{guest: guest, lan: lan, link: link}
	guest.Until(t, "[ -e /sys/class/net/eth0 ]")
	guest.Run(t, "echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad; ip link set eth0 up")
	guest.Until(t, "grep -qs ACTIVE /sys/class/infiniband/*/ports/1/state")
	for _, f := range []family{segmentIPv4, segmentIPv6} {
		guest.Run(t, fmt.Sprintf("ip address add %s dev eth0", f.theirs))
	}
	guest.Until(t, "grep -qs ^2001 /sys/class/infiniband/*/ports/1/gids/?")
	succeed(t, s.guestMAC.UnmarshalText([]byte(strings.TrimSpace(guest.Run(t, "cat /sys/class/net/eth0/address")))))
	return s
}

func (s *segment) device(profile string, f family) string {
	return fmt.Sprintf("%s,mac=%s,addr=%s", s.lan.Device(profile), segmentMAC, f.ours)
}

func (s *segment) check(t *testing.T) {
	t.Helper()
	t.Run("ipv4", func(t *testing.T) { s.exchange(t, "cx6dx", segmentIPv4) })
	t.Run("ipv6", func(t *testing.T) { s.exchange(t, "cx4lx", segmentIPv6) })
	t.Run("loss", func(t *testing.T) {
		s.link.SetLoss(0.01)
		defer s.link.SetLoss(0)
		if s.exchange(t, "cx6dx", segmentIPv4); s.link.Lost() == 0 {
			t.Error("no frame was lost")
		}
		t.Logf("%d frames lost", s.link.Lost())
	})
	t.Run("pingpong", s.pingpong)
	t.Run("tshark", s.dissect)
}

func (s *segment) exchange(t *testing.T, profile string, f family) {
	t.Helper()
	card, err := port.Open(t.Context(), s.device(profile, f))
	succeed(t, err)
	t.Cleanup(func() { succeed(t, card.Close()) })
	our, stock := connectPeers(t, card, s.guest, qp.Address{IP: f.theirs.Addr()})
	for i, ends := range [][2]peer{{our, stock}, {stock, our}} {
		x := exchange{t, []string{"ours", "stock"}[i], ends[0], ends[1], rand.NewChaCha8([32]byte{byte(i)})}
		for _, op := range []cq.Op{cq.OpSend, cq.OpSendImmediate, cq.OpWrite, cq.OpWriteImmediate, cq.OpRead} {
			for _, length := range []int{0, 1, 33, 1024, 1025, 100_003} {
				x.transfer(op, length)
			}
		}
		x.atomics()
	}
}

// exchange checks requests that near makes of far.
type exchange struct {
	t         *testing.T
	name      string
	near, far peer
	random    *rand.ChaCha8
}

func (x exchange) noise(length int) []byte {
	data := make([]byte, length)
	_, _ = x.random.Read(data)
	return data
}

func (x exchange) expect(at peer, want outcome) {
	if got := at.wait(); got != want {
		x.t.Fatalf("%s as requester: got %+v, want %+v", x.name, got, want)
	}
}

// transfer also checks that the bytes on either side of the destination stay as they were.
func (x exchange) transfer(op cq.Op, length int) {
	const margin, immediate = 13, 0x01020304
	source, sink := x.near, x.far
	if op == cq.OpRead {
		source, sink = sink, source
	}
	data, want := x.noise(length), x.noise(length+2*margin)
	source.put(margin, data)
	sink.put(0, want)
	copy(want[margin:], data)

	arrival, consumesReceive := map[cq.Op]outcome{
		cq.OpSend:           {cq.OpRecv, uint32(length), 0},
		cq.OpSendImmediate:  {cq.OpRecvImmediate, uint32(length), immediate},
		cq.OpWriteImmediate: {cq.OpRecvWrite, uint32(length), immediate},
	}[op]
	if consumesReceive {
		x.far.recv(margin, length+margin)
	}
	x.near.post(work{op: op, offset: margin, length: length, remote: x.far.region().Add(margin), operand: immediate})
	x.expect(x.near, outcome{op: op})
	if consumesReceive {
		x.expect(x.far, arrival)
	}
	if !bytes.Equal(sink.get(0, len(want)), want) {
		x.t.Fatalf("%s as requester: %v of %d bytes left the wrong data", x.name, op, length)
	}
}

// atomics keeps many in flight. One that ran twice after a loss would leave a gap in the old values.
func (x exchange) atomics() {
	const count, start, step, swapped = 100, 0x0102030405060708, 0x1_0000_00f1, 0x1122334455667788
	x.far.put(0, binary.NativeEndian.AppendUint64(nil, start))
	var requests []work
	var olds []uint64
	for i := range uint64(count) {
		requests, olds = append(requests, work{op: cq.OpFetchAdd, operand: step}), append(olds, start+i*step)
	}
	const sum = start + count*step
	requests = append(requests, work{op: cq.OpCompareSwap, operand: sum + 1, swap: 7}, work{op: cq.OpCompareSwap, operand: sum, swap: swapped})
	olds = append(olds, sum, sum)
	for i, w := range requests {
		w.offset, w.length, w.remote = 8*i, 8, x.far.region()
		x.near.post(w)
	}
	for i, w := range requests {
		if x.expect(x.near, outcome{op: w.op}); x.near.old(8*i) != olds[i] {
			x.t.Fatalf("%s as requester: %v %d returned %#x, want %#x", x.name, w.op, i, x.near.old(8*i), olds[i])
		}
	}
	if got := binary.NativeEndian.Uint64(x.far.get(0, 8)); got != swapped {
		x.t.Fatalf("%s as requester: the atomics left %#x", x.name, got)
	}
}

// gidIndex finds the guest's IPv4 address among those of RoCEv2.
func (s *segment) gidIndex(t *testing.T) string {
	t.Helper()
	return strings.TrimSpace(s.guest.Run(t, `cd /sys/class/infiniband/*/ports/1
		for i in 0 1 2 3 4 5 6 7; do
			if grep -qs ffff:c000 gids/$i && grep -q v2 gid_attrs/types/$i; then echo $i; fi
		done`))
}

func (s *segment) pingpong(t *testing.T) {
	host := rig.Host(t)
	ours := fmt.Sprintf("pingpong -n 100 -s 9000 -device %s", s.device("cx6dx", segmentIPv4))
	stock := "ibv_rc_pingpong -n 100 -s 9000 -c -e -g " + s.gidIndex(t)

	server := s.guest.Start(t, stock)
	s.guest.AwaitPort(t, 18515)
	rig.Contains(t, host.Run(t, fmt.Sprint(ours, " 127.0.0.1:", rig.Tunnel(t, host, s.guest.Machine, 18515))), "100 round trips")
	if output := server.Wait(t); strings.Contains(output, "invalid data") || !strings.Contains(output, "100 iters") {
		t.Error("the stock server was not satisfied")
	}

	tcpPort := host.FreePort(t)
	server = host.Start(t, fmt.Sprint(ours, " -listen 127.0.0.1:", tcpPort))
	host.AwaitPort(t, tcpPort)
	rig.Contains(t, s.guest.Run(t, fmt.Sprint(stock, " 127.0.0.1 -p ", rig.Tunnel(t, s.guest.Machine, host, tcpPort))), "100 iters")
	rig.Contains(t, server.Wait(t), "100 round trips")
}

// dissect has tshark read all that crossed the link. Its guesses at what the
// payloads are, which here is noise, are turned off. RoCEv2 has no UDP checksum.
func (s *segment) dissect(t *testing.T) {
	host := rig.Host(t)
	table := host.Run(t, `guesses=$(tshark -G heuristic-decodes 2>/dev/null | awk '$1 ~ /^infiniband/ {print "--disable-protocol", $2}')
		tshark -n $guesses -o ip.check_checksum:TRUE -o udp.ignore_ipv6_zero_checksum:TRUE \
			-Y udp.dstport==4791 -T fields -E separator=';' \
			-e eth.src -e infiniband.bth.opcode -e _ws.malformed -e _ws.expert.message -r `+s.link.Capture(t)+` 2>/dev/null | sort | uniq -c`)
	var opcodes []string
	var frames int
	for line := range strings.Lines(table) {
		var count int
		var row string
		_, err := fmt.Sscan(line, &count, &row)
		succeed(t, err)
		fields := strings.Split(row, ";")
		if frames += count; fields[1] == "" || !strings.HasSuffix(line, ";;\n") {
			t.Errorf("tshark objects: %s", line)
		} else if fields[0] == segmentMAC {
			opcodes = append(opcodes, fields[1])
		}
	}
	for opcode := range 21 { // every one of RC, from SEND First to FetchAdd
		if !slices.Contains(opcodes, fmt.Sprint(opcode)) {
			t.Errorf("our card sent no packet with opcode %d", opcode)
		}
	}
	t.Logf("%d RoCEv2 frames", frames)
}
