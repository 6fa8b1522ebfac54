//go:build linux

package test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/rdma"
	"github.com/mlx5/mlx5/test/rig"
)

// TestCM connects to and from librdmacm's programs on Soft-RoCE.
func TestCM(t *testing.T) {
	rig.Need(t, "rdmacm-utils", "ibverbs-providers", "tshark")
	lan := rig.NewLAN(t)
	n := &cmNetwork{lan: lan, nic: lan.NIC(t), rping: rig.Build(t, "examples/rping")}
	n.guest = rig.Boot(t, rig.Config{NICs: []*rig.NIC{n.nic}})
	n.guest.Run(t, `modprobe -a virtio_net crc32_generic rdma_rxe rdma_ucm
		echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
		ip link set eth0 up
		ip address add 192.0.2.1/24 dev eth0
		ip address add 2001:db8::1/64 dev eth0
		rdma link add rxe0 type rxe netdev eth0`)
	n.guest.Until(t, "grep -qs ^2001 /sys/class/infiniband/rxe0/ports/1/gids/?")
	t.Cleanup(func() {
		if t.Failed() {
			packets, _ := exec.Command("tshark", "-r", n.nic.Capture(t), "-Y", "!infiniband || infiniband.mad").Output()
			t.Logf("%s", packets)
		}
	})
	var err error
	n.card, err = port.Open(t.Context(), cmIPv4.device(lan, 2))
	porttest.Check(t, err)
	t.Cleanup(func() { porttest.Check(t, n.card.Close()) })

	outlastIdleness := n.idle(t)
	t.Run("rping", func(t *testing.T) { n.pingAll(t, 10, 1) })
	t.Run("loss", func(t *testing.T) {
		n.nic.SetLossAmong(0.1, isCM)
		defer n.nic.SetLoss(0)
		if n.pingAll(t, 20, 5); n.nic.Lost() == 0 {
			t.Error("no message was lost")
		}
		t.Logf("%d messages lost", n.nic.Lost())
	})
	t.Run("rdma_client", n.simplePrograms)
	t.Run("ucmatose", n.ucmatose)
	t.Run("refusals", n.refusals)
	t.Run("idle", outlastIdleness)
	t.Run("tshark", n.dissect)
}

type cmNetwork struct {
	lan   *rig.LAN
	nic   *rig.NIC
	guest *rig.Guest
	rping string
	card  *port.Port // at 192.0.2.2
}

// cmFamily is a subnet in which the guest is host 1.
type cmFamily struct {
	prefix string
	bits   int
}

var cmIPv4, cmIPv6 = cmFamily{"192.0.2.", 24}, cmFamily{"2001:db8::", 64}

func (f cmFamily) host(n int) string { return fmt.Sprint(f.prefix, n) }

func (f cmFamily) device(lan *rig.LAN, n int) string {
	return fmt.Sprintf("%s,mac=02:00:00:00:00:%02d,addr=%s/%d", lan.Device("cx6dx"), n, f.host(n), f.bits)
}

// cmPatient is for a guest that may be starved of the processor.
var cmPatient = rdma.Config{Timeout: time.Minute, QP: qp.Config{AckTimeout: time.Second}}

// isCM reports whether a frame is a datagram for QP1.
func isCM(frame []byte) bool {
	udp, ok := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Lazy).TransportLayer().(*layers.UDP)
	return ok && udp.DstPort == 4791 && len(udp.Payload) > 12 && string(udp.Payload[5:8]) == "\x00\x00\x01"
}

// serve starts a stock server and waits until it listens.
func (n *cmNetwork) serve(t *testing.T, command string, service int) *rig.Process {
	t.Helper()
	server := n.guest.Start(t, fmt.Sprint("exec ", command, " -p ", service))
	n.guest.Until(t, fmt.Sprintf("rdma resource show cm_id | grep -q 'LISTEN.*:%d'", service))
	return server
}

func (n *cmNetwork) listen(t *testing.T, config rdma.Config) *rdma.Listener {
	t.Helper()
	l, err := config.Listen(t.Context(), n.card, ":0")
	porttest.Check(t, err)
	t.Cleanup(func() { porttest.Check(t, l.Close()) })
	return l
}

// call starts a stock client, which takes the listener's port number last, and accepts it.
func (n *cmNetwork) call(t *testing.T, config rdma.Config, command string) (*rdma.Conn, *rig.Process) {
	t.Helper()
	l := n.listen(t, config)
	client := n.guest.Start(t, fmt.Sprint("exec ", command, " -p ", l.Addr().Port))
	conn, err := l.Accept(cmContext(t))
	porttest.Check(t, err)
	return conn, client
}

func (n *cmNetwork) dial(t *testing.T, config rdma.Config, service int) *rdma.Conn {
	t.Helper()
	conn, err := config.Dial(t.Context(), n.card, fmt.Sprint(cmIPv4.host(1), ":", service))
	porttest.Check(t, err)
	return conn
}

func cmContext(t *testing.T) context.Context {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), porttest.Patience)
	t.Cleanup(cancel)
	return ctx
}

// pingAll runs rping in both roles and both families, side by side, with our hosts numbered from first.
func (n *cmNetwork) pingAll(t *testing.T, first, rounds int) {
	t.Helper()
	var group sync.WaitGroup
	defer group.Wait()
	for i, name := range []string{"ipv4-client", "ipv4-server", "ipv6-client", "ipv6-server"} {
		group.Go(func() {
			t.Run(name, func(t *testing.T) {
				for round := range rounds {
					n.ping(t, []cmFamily{cmIPv4, cmIPv6}[i/2], first+i, 7000+10*(first+i)+round, i%2 == 0)
				}
			})
		})
	}
}

func (n *cmNetwork) ping(t *testing.T, f cmFamily, host, service int, weDial bool) {
	t.Helper()
	const pings = " -C 3 -S 3000 -V -v -a "
	ours := rig.Quote(n.rping, "-device", f.device(n.lan, host), "-p", fmt.Sprint(service))
	var server *rig.Process
	var output string
	if weDial {
		server = n.serve(t, "rping -s"+pings+f.host(1), service)
		output = rig.Host(t).Run(t, ours+" -c"+pings+f.host(1))
	} else {
		server = rig.Host(t).Start(t, ours+" -s"+pings+f.host(host))
		server.Await(t, "listening")
		output = n.guest.Run(t, fmt.Sprint("rping -c", pings, f.host(host), " -p ", service))
	}
	rig.Contains(t, output, "rdma-ping-2: ")
	rig.Contains(t, server.Wait(t), "rdma-ping-2: ")
}

// cmMessages sends and receives some messages of a size, in either order.
func cmMessages(t *testing.T, conn *rdma.Conn, count, size int, sendFirst bool) {
	t.Helper()
	buffer, err := conn.Alloc(t.Context(), 2*size, hca.Local)
	porttest.Check(t, err)
	q := conn.QP()
	for range count {
		porttest.Check(t, q.Recv(0, buffer.Span(0, size)))
	}
	q.RingRecv()
	for received, sent := 0, false; received < count || !sent; {
		if !sent && (sendFirst || received == count) {
			for range count {
				porttest.Check(t, q.Send(0, buffer.Span(size, size), 0))
			}
			q.Ring()
			sent = true
		} else if done := porttest.Await(t, q.CQ(), 0); int(done.Bytes) == size {
			received++
		} else {
			t.Fatalf("a message of %d bytes", done.Bytes)
		}
	}
}

func (n *cmNetwork) simplePrograms(t *testing.T) {
	server := n.serve(t, "rdma_server", 7471)
	conn := n.dial(t, cmPatient, 7471)
	cmMessages(t, conn, 1, 16, true)
	rig.Contains(t, server.Wait(t), "end 0")
	porttest.Check(t, conn.Close())

	conn, client := n.call(t, cmPatient, "rdma_client -s 192.0.2.2")
	cmMessages(t, conn, 1, 16, false)
	rig.Contains(t, client.Wait(t), "end 0")
	cmEnds(t, conn, rdma.ErrDisconnected)
}

func (n *cmNetwork) ucmatose(t *testing.T) {
	server := n.serve(t, "ucmatose -C 10 -S 2000", 7472)
	conn := n.dial(t, cmPatient, 7472)
	cmMessages(t, conn, 10, 2000, false)
	rig.Contains(t, server.Wait(t), "return status 0")
	cmEnds(t, conn, rdma.ErrDisconnected)

	conn, client := n.call(t, cmPatient, "ucmatose -C 10 -S 2000 -s 192.0.2.2")
	cmMessages(t, conn, 10, 2000, true)
	porttest.Check(t, conn.Close())
	rig.Contains(t, client.Wait(t), "return status 0")
}

func cmEnds(t *testing.T, conn *rdma.Conn, want error) {
	t.Helper()
	select {
	case <-conn.Context().Done():
	case <-cmContext(t).Done():
	}
	if got := context.Cause(conn.Context()); !errors.Is(got, want) {
		t.Errorf("the connection ended with %v, not with: %v", got, want)
	}
	porttest.Check(t, conn.Close())
}

func (n *cmNetwork) refusals(t *testing.T) {
	if _, err := cmPatient.Dial(t.Context(), n.card, net.JoinHostPort(cmIPv4.host(1), "9")); !errors.Is(err, rdma.NoListener) {
		t.Error(err)
	}
	rig.Contains(t, n.guest.Fail(t, "rping -c -a 192.0.2.2 -p 9"), "RDMA_CM_EVENT_REJECTED, error 8")
	output, _ := n.guest.Try(t, "udaddy -s 192.0.2.2")
	rig.Contains(t, output, "RDMA_CM_EVENT_UNREACHABLE")

	l := n.listen(t, cmPatient)
	client := n.guest.Start(t, fmt.Sprint("rping -c -a 192.0.2.2 -p ", l.Addr().Port))
	request, err := l.Next(cmContext(t))
	porttest.Check(t, err)
	porttest.Check(t, request.Reject([]byte("no")))
	output, _ = client.Result(t)
	rig.Contains(t, output, "RDMA_CM_EVENT_REJECTED, error 28")
}

// idle makes a connection each way, and returns a test that they outlast a
// silence, but not the death of the stock program, even if no DREQ tells of it.
func (n *cmNetwork) idle(t *testing.T) func(*testing.T) {
	t.Helper()
	config := cmPatient
	config.PeerTimeout = 12 * time.Second
	server := n.serve(t, "rping -s -a 192.0.2.1", 7473)
	dialled := n.dial(t, config, 7473)
	accepted, client := n.call(t, config, "rping -c -a 192.0.2.2")
	silence := time.After(config.PeerTimeout + time.Second)
	return func(t *testing.T) {
		t.Helper()
		<-silence
		porttest.Check(t, errors.Join(context.Cause(dialled.Context()), context.Cause(accepted.Context())))
		server.Signal(syscall.SIGKILL)
		cmEnds(t, dialled, rdma.ErrDisconnected)

		const attribute, dreq = 14 + 20 + 8 + 12 + 8 + 17, 0x15
		n.nic.SetLossAmong(1, func(frame []byte) bool { return isCM(frame) && frame[attribute] == dreq })
		defer n.nic.SetLoss(0)
		client.Signal(syscall.SIGKILL)
		cmEnds(t, accepted, rdma.ErrPeerLost)
	}
}

// dissect has tshark read every datagram for QP1.
func (n *cmNetwork) dissect(t *testing.T) {
	output := rig.Host(t).Run(t, "tshark -r "+n.nic.Capture(t)+` -Y 'infiniband.bth.destqp == 1' -T fields -E separator='|' \
		-e eth.src -e infiniband.mad.attributeid -e _ws.col.Info -e _ws.malformed -e ip.dst -e ipv6.dst \
		-e infiniband.cm.req.ip_cm.dip4 -e infiniband.cm.req.ip_cm.dip6 2>/dev/null`)
	names := map[string]string{
		"0x0010": "ConnectRequest", "0x0011": "MsgRcptAck", "0x0012": "ConnectReject", "0x0013": "ConnectReply",
		"0x0014": "ReadyToUse", "0x0015": "DisconnectRequest", "0x0016": "DisconnectReply",
		"0x0017": "ServiceIDResReq", "0x0018": "ServiceIDResReqResp", "0x0001": "ClassPortInfo",
	}
	ours := map[string]int{}
	for line := range strings.Lines(output) {
		f := strings.Split(strings.TrimSpace(line), "|")
		name := names[f[1]]
		if name == "" || !strings.Contains(f[2], name) || f[3] != "" || name == "ConnectRequest" && f[4]+f[5] != f[6]+f[7] {
			t.Errorf("tshark reads %s", line)
		}
		if f[0] != n.nic.MAC.String() {
			ours[name]++
		}
	}
	for _, kind := range []string{"0x0010", "0x0012", "0x0013", "0x0014", "0x0015", "0x0016"} {
		if ours[names[kind]] == 0 {
			t.Errorf("we sent no %s", names[kind])
		}
	}
	t.Logf("%d messages, of which ours: %v", strings.Count(output, "\n"), ours)
}
