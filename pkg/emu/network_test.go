//go:build linux

package emu

import (
	"bytes"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

func listen(t *testing.T, path string) *net.UnixConn {
	t.Helper()
	socket := must(net.ListenUnixgram("unixgram", &net.UnixAddr{Name: path}))
	t.Cleanup(func() { socket.Close() })
	must(0, socket.SetDeadline(time.Now().Add(waitLimit)))
	return socket
}

func TestFolderTakesAnySocket(t *testing.T) {
	dir := t.TempDir()
	visitor, stale := listen(t, filepath.Join(dir, "visitor")), filepath.Join(dir, "emu-killed")
	listen(t, stale).Close()
	listen(t, filepath.Join(dir, "deaf"))
	x, y := twoCards(t, Config{Dir: dir})
	a, b := connect(x.newQP(prm.QPC.St, serviceUD), y.newQP(prm.QPC.St, serviceUD))
	for range 40 { // more than the deaf one's socket holds
		a.post(prm.OpcodeSend, 0, b.addressVector(b.number, testQKey), inline([]byte("hello")))
		a.sendCQ.want(prm.CQEReq)
	}
	var p wire.RoCE
	frame := make([]byte, 2000)
	for range 40 {
		if err := p.Decode(frame[:must(visitor.Read(frame))]); err != nil || string(p.Payload) != "hello" {
			t.Fatalf("got %+v (%v)", p, err)
		}
	}
	if _, err := os.Stat(stale); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the socket of a killed card is still there: %v", err)
	}

	p.Src, p.Dst, p.SrcMAC, p.DstMAC, p.DestQP = p.Dst, p.Src, p.DstMAC, p.SrcMAC, a.number
	a.receive(a.data(a.alloc(64), 64))
	for _, card := range must(filepath.Glob(dir + "/emu-*")) {
		must(visitor.WriteToUnix(p.Append(nil), &net.UnixAddr{Net: "unixgram", Name: card}))
	}
	a.recvCQ.want(prm.CQERespSend)
}

func TestCorruptFramesAreSentAgain(t *testing.T) {
	lan := NewLAN()
	x, y := twoCards(t, Config{LAN: lan})
	frames := 0
	remove := lan.Tap(func(frame []byte) bool {
		if frames++; frames%23 == 0 {
			frame[len(frame)-10] ^= 1
		}
		return true
	})
	a, b := connect(x.newQP(), y.newQP(), inPath(prm.Ads.AckTimeout), 12)
	exchange(a, b, 30000)
	if remove(); y.card.Stats().FramesDropped == 0 {
		t.Error("no frame was dropped for its ICRC")
	}
}

func TestRNRDelays(t *testing.T) {
	for code, micros := range map[wire.Syndrome]time.Duration{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 14: 1280, 31: 491520} {
		if got := rnrDelay(wire.RNRNAK | code); got != micros*time.Microsecond {
			t.Errorf("code %d is %v", code, got)
		}
	}
}

// FuzzFrames sends a card frames with a right ICRC, while it has requests of its own in
// flight. Nothing from the wire may crash it, or count as the driver's violation.
func FuzzFrames(f *testing.F) {
	for _, opcode := range []wire.Opcode{wire.SendOnly, wire.WriteFirst, wire.ReadRequest, wire.ReadResponseOnly, wire.Acknowledge, wire.FetchAdd, maskedFetchAdd, wire.UD | wire.SendOnly} {
		f.Add(byte(opcode), byte(0), bytes.Repeat([]byte{0}, 48), tcpFrame([6]byte{}, "192.0.2.9:1", "192.0.2.1:2", 5, nil))
	}
	f.Fuzz(func(t *testing.T, opcode, psn byte, body, raw []byte) {
		p := openRaw(t, "")
		rq := p.newRQ(p.newCQ(4))
		p.steer(rq)
		at := p.alloc(maxFrame)
		rq.receive(p.data(at, maxFrame))
		far := &testQueue{driver: &driver{ip: p.ip.Next(), mac: [6]byte{2}}}
		rc, ud := p.newQP(), p.newQP(prm.QPC.St, serviceUD)
		for _, q := range []*testQueue{rc, ud} {
			q.connect(far)
			q.receive(p.data(at, 100))
		}
		rc.post(prm.OpcodeRDMARead, 0, remote(0, 0), p.data(at, 44))
		rc.post(prm.OpcodeAtomicFa, 0, remote(0, 0), words(8, 1), p.data(at, 8))
		p.step()
		for _, q := range []*testQueue{rc, ud, rc} {
			packet := wire.RoCE{Route: wire.Route{DstMAC: p.mac, Src: far.ip, Dst: p.ip}}
			packet.BTH, packet.Payload = wire.BTH{PKey: 0xffff, DestQP: q.number, PSN: 1<<24 - 5 + uint32(int8(psn))}, body
			frame := packet.Append(nil)
			frame[42] = opcode
			_ = wire.SealRoCE(frame) // too short for its opcode, it goes as it is
			p.lan.Inject(frame)
		}
		p.lan.Inject(slices.Concat(p.mac[:], raw[min(6, len(raw)):]))
		p.step()
	})
}
