//go:build linux

package emu

import (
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
	for code, micros := range map[wire.Syndrome]int64{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 14: 1280, 31: 491520} {
		if got := rnrDelay(wire.RNRNAK | code); got.Microseconds() != micros {
			t.Errorf("code %d is %v", code, got)
		}
	}
}

// FuzzFrames sends a card frames with a right ICRC, while it has requests of its own in
// flight. Nothing from the wire may crash it, or count as the driver's violation.
func FuzzFrames(f *testing.F) {
	p := openRaw(f, "")
	p.do(prm.CmdOpDestroyMkey, build(16, prm.DestroyMkeyIn.MkeyIndex, p.key>>8)) // a lucky frame could reach the rings
	at := p.alloc(maxFrame)
	p.key = p.newKey(at, maxFrame)
	raw, rc, ud := p.newRQ(p.newCQ(4)), p.newQP(), p.newQP(prm.QPC.St, serviceUD)
	p.steer(raw)
	raw.receive(p.data(at, maxFrame))
	far := &testQueue{driver: &driver{ip: p.ip.Next(), mac: [6]byte{2}}}

	target := slices.Clip(be.AppendUint32(be.AppendUint32(be.AppendUint64(nil, at), p.key), 8))
	for opcode, body := range map[wire.Opcode][]byte{
		wire.SendOnly: nil, wire.SendFirst: make([]byte, 1024), wire.WriteOnlyImmediate: append(target, make([]byte, 12)...),
		wire.ReadRequest: target, wire.ReadResponseOnly: make([]byte, 48), wire.Acknowledge: {0x60, 0, 0, 0},
		wire.FetchAdd: append(target, make([]byte, 12)...), maskedFetchAdd: append(target, make([]byte, 32)...),
		wire.UD | wire.SendOnly: be.AppendUint64(nil, testQKey<<32),
	} {
		f.Add(byte(opcode), byte(opcode+1), int8(0), body, p.frameTo("80", 5, 10))
	}
	f.Fuzz(func(t *testing.T, first, second byte, psn int8, body, frame []byte) {
		p.TB, p.wire = t, nil
		for _, q := range []*testQueue{rc, ud} {
			q.do(prm.CmdOp2rstQP, build(16, prm.QP2rstIn.QPN, q.number))
			q.sent, q.posted = 0, 0
			clear(q.record)
			q.connect(far)
			q.receive(p.data(at, 2000))
		}
		rc.post(prm.OpcodeRDMARead, 0, remote(0, 0), p.data(at, 44))
		rc.post(prm.OpcodeAtomicFa, 0, remote(0, 0), words(8, 1), p.data(at, 8))
		p.step()
		for i, opcode := range []byte{first, second, first} {
			for _, q := range []*testQueue{rc, ud} {
				packet := wire.RoCE{Route: wire.Route{DstMAC: p.mac, Src: far.ip, Dst: p.ip}}
				packet.BTH, packet.Payload = wire.BTH{PKey: 0xffff, DestQP: q.number, PSN: uint32(1<<24 - 5 + int(psn) + i%2)}, body
				sealed := packet.Append(nil)
				sealed[42] = opcode
				_ = wire.SealRoCE(sealed) // if too short for its opcode, it goes as it is
				p.lan.Inject(sealed)
			}
		}
		p.lan.Inject(slices.Concat(p.mac[:], frame[min(6, len(frame)):]))
		for _, r := range []*testRing{rc.sendCQ, rc.recvCQ, ud.recvCQ, raw.recvCQ, p.events} {
			for r.ready() {
				if r.next(); r == raw.recvCQ {
					raw.receive(p.data(at, maxFrame))
				}
			}
		}
		p.card.WriteRegister(int(p.uar)*cardPage+0x48, p.events.number<<24|p.events.index&mask24)
		p.check(errors.Join(p.card.Violations()...))
	})
}
