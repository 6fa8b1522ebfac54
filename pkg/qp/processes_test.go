package qp_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/cpu"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// peerVariable makes the test binary the far end of TestTwoProcesses, on the network that it names.
const peerVariable = "MLX5_TEST_PEER"

// peerProgramVariable names this test binary as built for another processor, to be the far end instead.
const peerProgramVariable = "MLX5_TEST_PEER_PROGRAM"

const largestMessage = 64 << 20

type greeting struct {
	RC, UD            qp.Endpoint
	Memory, Revocable hca.Remote
	BigEndian         bool
}

// byteOrder is that of the words which atomics change in the greeter's memory.
func (g greeting) byteOrder() binary.AppendByteOrder {
	if g.BigEndian {
		return binary.BigEndian
	}
	return binary.LittleEndian
}

// order has the peer wait for a receive or not, and then report on its memory.
type order struct {
	Receive, Datagram bool
	Length            int
}

type report struct {
	Op        cq.Op
	Bytes     int
	Immediate uint32
	Checksum  uint32
}

func runPeer(dir string) int {
	if err := servePeer(context.Background(), dir, json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)); err != nil {
		fmt.Fprintln(os.Stderr, "peer:", err)
		return 1
	}
	return 0
}

// servePeer keeps its data in the Go heap, so that under -race it stands for a program that registers its own memory.
func servePeer(ctx context.Context, dir string, in *json.Decoder, out *json.Encoder) (err error) {
	p, err := port.Open(ctx, "emu:cx4lx,mtu=4200,lan="+dir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.Close()) }()
	memory := make([]byte, largestMessage)
	region, err1 := p.Register(ctx, memory, hca.RemoteRead|hca.RemoteWrite|hca.RemoteAtomic)
	revocable, err2 := p.Alloc(ctx, 1, hca.RemoteWrite|hca.RemoteInvalidate)
	rc, err3 := p.NewRC(ctx, patient)
	ud, err4 := p.NewUD(ctx, qp.Config{})
	var theirs greeting
	if err := errors.Join(err1, err2, err3, err4, in.Decode(&theirs)); err != nil {
		return err
	}
	err = errors.Join(rc.Connect(ctx, theirs.RC), rc.Recv(0, region.All()), ud.Recv(0, region.Span(0, 8192)))
	rc.RingRecv()
	ud.RingRecv()
	err = errors.Join(err, out.Encode(greeting{rc.Endpoint(), ud.Endpoint(), region.Remote(), revocable.Remote(), cpu.IsBigEndian}))
	for err == nil {
		var o order
		if err := in.Decode(&o); errors.Is(err, io.EOF) {
			return nil
		}
		var done cq.Completion
		data := memory
		if o.Datagram {
			done, err = ud.CQ().Wait(ctx)
			data = memory[qp.HeaderSize:]
		} else if o.Receive {
			done, err = rc.CQ().Wait(ctx)
			err = errors.Join(err, rc.Recv(0, region.All()))
			rc.RingRecv()
		}
		immediate, _ := done.Immediate()
		err = errors.Join(err, out.Encode(report{done.Op(), int(done.Bytes), immediate, crc32.ChecksumIEEE(data[:o.Length])}))
	}
	return err
}

// patient outlasts a peer that a busy machine keeps from running.
var patient = qp.Config{AckTimeout: 2e9}

type peerProcess struct {
	*testing.T
	greeting
	in  *json.Decoder
	out *json.Encoder
}

func startPeer(t *testing.T, dir string, ours greeting) *peerProcess {
	t.Helper()
	command := exec.Command(cmp.Or(os.Getenv(peerProgramVariable), os.Args[0]))
	command.Env, command.Stderr = append(os.Environ(), peerVariable+"="+dir), os.Stderr
	stdin, err := command.StdinPipe()
	pt.Check(t, err)
	stdout, err := command.StdoutPipe()
	pt.Check(t, err)
	pt.Check(t, command.Start())
	t.Cleanup(func() {
		if t.Failed() {
			_ = command.Process.Kill()
		}
		pt.Check(t, errors.Join(stdin.Close(), command.Wait()))
	})
	peer := &peerProcess{T: t, in: json.NewDecoder(stdout), out: json.NewEncoder(stdin)}
	pt.Check(t, errors.Join(peer.out.Encode(ours), peer.in.Decode(&peer.greeting)))
	return peer
}

// expect checks that the peer's memory starts with data, and how any receive ended.
func (p *peerProcess) expect(data []byte, want report) {
	p.Helper()
	var got report
	datagram := want.Bytes == qp.HeaderSize+len(data)
	pt.Check(p, errors.Join(p.out.Encode(order{want.Op.IsRecv(), datagram, len(data)}), p.in.Decode(&got)))
	if want.Checksum = crc32.ChecksumIEEE(data); got != want {
		p.Fatalf("after %d bytes the peer has %+v, not %+v", len(data), got, want)
	}
}

func TestTwoProcesses(t *testing.T) {
	sizes := []int{0, 1, 33, 4096, 4097, 1<<20 + 1, largestMessage}
	if testing.Short() {
		sizes = sizes[:6]
	}
	dir := t.TempDir()
	p, _ := pt.Open(t, emu.Config{Dir: dir}, port.Config{MTU: 4200})
	q := pt.RC(t, p, patient)
	peer := startPeer(t, dir, greeting{RC: q.Endpoint(), UD: q.Endpoint()})
	pt.Check(t, q.Connect(t.Context(), peer.RC))
	memory, back := noise(4, make([]byte, largestMessage+100)), pt.Alloc(t, p, largestMessage, hca.Local)
	source, err := p.Register(t.Context(), memory, hca.Local)
	pt.Check(t, err)
	finish := func(posted error) {
		t.Helper()
		pt.Check(t, posted)
		q.Ring()
		pt.Await(t, q.CQ(), 1)
	}

	offset := 0 // so that no two messages are alike
	for _, size := range sizes {
		for op, arrival := range map[cq.Op]report{
			cq.OpSend:           {Op: cq.OpRecv, Bytes: size},
			cq.OpSendImmediate:  {Op: cq.OpRecvImmediate, Bytes: size, Immediate: 0xabcdef01},
			cq.OpWriteImmediate: {Op: cq.OpRecvWrite, Bytes: size, Immediate: 0xabcdef01},
			cq.OpWrite:          {},
		} {
			offset++
			spans := []hca.Span{source.Span(offset, size/3), source.Span(offset+size/3, size-size/3)}
			finish(q.Post(&qp.Request{ID: 1, Op: op, Flags: qp.Signalled, Spans: spans, Remote: peer.Memory, Immediate: 0xabcdef01}))
			peer.expect(memory[offset:][:size], arrival)
		}
		if finish(q.Read(1, back.Span(0, size), peer.Memory, qp.Signalled)); !bytes.Equal(back.Bytes()[:size], memory[offset:][:size]) {
			t.Fatalf("a read of %d bytes differs", size)
		}
	}
	finish(q.Post(&qp.Request{ID: 1, Op: cq.OpSendInvalidate, Flags: qp.Signalled, Inline: []byte("bye"), Invalidate: peer.Revocable.Key}))
	peer.expect([]byte("bye"), report{Op: cq.OpRecvInvalidate, Bytes: 3})

	word := func(v uint64) []byte { return peer.byteOrder().AppendUint64(nil, v) }
	old8, old4, at := back.Span(0, 8), back.Span(0, 4), peer.Memory
	finish(q.WriteInline(1, word(5), at, qp.Signalled))
	before := uint64(5)
	for _, step := range []struct {
		post  func() error
		after uint64
	}{
		{func() error { return q.FetchAdd(1, old8, at, 1<<40, qp.Signalled) }, 1<<40 + 5},
		{func() error { return q.CompareSwap(1, old8, at, 1<<40+5, 0xff, qp.Signalled) }, 0xff},
		{func() error {
			return q.MaskedFetchAdd64(1, old8, at, qp.MaskedAdd[uint64]{Add: 0x102, Boundary: 0x80}, qp.Signalled)
		}, 0x101},
		{func() error {
			return q.MaskedCompareSwap64(1, old8, at, qp.MaskedSwap[uint64]{SwapMask: 1<<64 - 1}, qp.Signalled)
		}, 0},
	} {
		if finish(step.post()); q.Old64(back.Bytes()) != before {
			t.Fatalf("an atomic returned %#x, not %#x", q.Old64(back.Bytes()), before)
		}
		peer.expect(word(step.after), report{})
		before = step.after
	}
	finish(q.MaskedFetchAdd32(1, old4, at, qp.MaskedAdd[uint32]{Add: 0x01020304}, qp.Signalled))
	finish(q.MaskedCompareSwap32(1, old4, at, qp.MaskedSwap[uint32]{Compare: 4, CompareMask: 0xff, Swap: 9, SwapMask: 0xff}, qp.Signalled))
	if peer.expect(peer.byteOrder().AppendUint32(nil, 0x01020309), report{}); q.Old32(back.Bytes()) != 0x01020304 {
		t.Errorf("a 4-byte atomic returned %#x", q.Old32(back.Bytes()))
	}

	ud, err := p.NewUD(t.Context(), qp.Config{})
	pt.Check(t, err)
	to, err := ud.Destination(t.Context(), peer.UD)
	pt.Check(t, err)
	pt.Check(t, ud.Send(1, source.Span(0, 4096), to, 0))
	ud.Ring()
	peer.expect(memory[:4096], report{Op: cq.OpRecv, Bytes: qp.HeaderSize + 4096})
}
