//go:build linux

package emu

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/vfio"
	"github.com/mlx5/mlx5/pkg/wire"
)

func byteCount(entry []byte) int { return int(be.Uint32(entry[len(entry)-20:])) }

// exchange moves size bytes from a to b by a send, a write and a read.
func exchange(a, b *testQueue, size int) {
	a.Helper()
	from, source := a.buffer(size)
	list := [][]byte{a.data(from, size/2), a.data(from+uint64(size/2), size-size/2)}[2-min(size, 2):]
	to, target := b.buffer(size)
	verify := func(what string) {
		a.Helper()
		a.sendCQ.want(prm.CQEReq)
		if !bytes.Equal(source, target) {
			a.Fatalf("a %s of %d bytes moved the wrong ones", what, size)
		}
	}

	b.receive(b.data(to, size+1))
	a.post(prm.OpcodeSendImm, 0xfeed, list...)
	if e := b.recvCQ.want(prm.CQERespSendImm); byteCount(e) != size || be.Uint32(e[36:]) != 0xfeed || be.Uint32(e[32:]) != 77 {
		a.Fatalf("a send of %d bytes completed as %x", size, e)
	}
	verify("send")

	clear(target)
	b.receive()
	a.post(prm.OpcodeRDMAWriteImm, 1, append([][]byte{remote(to, b.key)}, list...)...)
	if e := b.recvCQ.want(prm.CQERespWrImm); byteCount(e) != size {
		a.Fatalf("a write of %d bytes completed as %x", size, e)
	}
	verify("write")

	clear(source)
	a.post(prm.OpcodeRDMARead, 0, append([][]byte{remote(to, b.key)}, list...)...)
	verify("read")
}

func TestEveryOperationOnEveryNetwork(t *testing.T) {
	for name, config := range map[string]Config{
		"polled": {},
		"manual": manual,
		"cx4lx":  {Profile: "cx4lx"},
		"vf":     {Profile: "vf"},
		"folder": {Dir: filepath.Join(t.TempDir(), strings.Repeat("long", 40))},
		"lossy":  {Loss: 0.02},
	} {
		t.Run(name, func(t *testing.T) {
			x, y := twoCards(t, config)
			if config.Profile == "vf" {
				x.adopt([6]byte{2, 0, 0, 0, 0, 1})
				y.adopt([6]byte{2, 0, 0, 0, 0, 2})
			}
			var more []any
			if config.Loss > 0 {
				more = []any{inPath(prm.Ads.AckTimeout), 12}
			}
			a, b := connect(x.newQP(), y.newQP(), more...)
			for _, size := range []int{0, 1, 3, 1023, 1024, 1025, 2048, 5000, 1<<20 + 1} {
				exchange(a, b, size)
				exchange(b, a, size)
			}
			if lost := x.card.Stats().FramesLost; (lost > 0) != (config.Loss > 0) {
				t.Errorf("%d frames were lost", lost)
			}
		})
	}
}

// adopt puts another MAC in the vport's list and the address table.
func (d *driver) adopt(mac [6]byte) {
	d.mac = mac
	d.modifyVport(prm.ModifyNICVportFieldSelect.AddressesList, prm.NICVportContext.AllowedListSize, 1,
		prm.NICVportContext.CurrentUCMACAddress, append([]byte{0, 0}, mac[:]...))
	d.setAddress(d.ip)
}

func TestOneProcessorIsEnough(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	a, b := open(t, Config{}).looped()
	b.receive()
	a.post(prm.OpcodeSend, 0)
	for ready := false; !ready; { // without yielding
		ready = a.sendCQ.ready()
	}
	a.sendCQ.want(prm.CQEReq)
}

func TestCountersWrap(t *testing.T) {
	a, b := open(t, manual).looped()
	to, target := b.buffer(100)
	for i := range 1<<16/3 + 100 { // of three blocks, so that they also wrap the ring in mid-WQE
		index, data := a.sent, bytes.Repeat([]byte{byte(i)}, len(target))
		a.post(prm.OpcodeRDMAWrite, 0, remote(to, b.key), inline(data))
		if e := a.sendCQ.want(prm.CQEReq); be.Uint16(e[60:]) != index || !bytes.Equal(target, data) {
			t.Fatalf("write %d at index %d: completion %x, data %x", i, index, e, target)
		}
	}
}

func TestOnlySignalledRequestsComplete(t *testing.T) {
	a, _ := open(t, manual).looped()
	quiet := a.wqe(prm.OpcodeRDMAWrite, 0, remote(0, 0))
	quiet[11] = 0
	a.write(quiet)
	a.post(prm.OpcodeNop, 0)
	if e := a.sendCQ.want(prm.CQEReq); be.Uint16(e[60:]) != 1 || be.Uint32(e[56:]) != a.number {
		t.Errorf("got %x, want the NOP's completion", e)
	}
	a.sendCQ.wantEmpty()
}

func words(size int, values ...uint64) (b []byte) {
	for _, v := range values {
		b = append(b, be.AppendUint64(nil, v)[8-size:]...)
	}
	return padded(b)
}

func TestAtomics(t *testing.T) {
	const old = 0x11223344_8899aaff
	hostReplies := func(d *driver) {
		d.do(prm.CmdOpSetHCACap, setCapsIn(capAtomic, build(4096, prm.AtomicCaps.AtomicReq8bEndiannessMode, 1)))
	}
	for _, configure := range [][]func(*driver){nil, {hostReplies}} {
		a, b := open(t, manual, configure...).looped()
		for _, test := range []struct {
			opcode, size int
			operands     []uint64
			want         uint64
		}{
			{0x12, 8, []uint64{1, 0}, 0x11223344_8899ab00},
			{0x11, 8, []uint64{5, old}, 5},
			{0x11, 8, []uint64{5, old + 1}, old},
			{0x0815, 4, []uint64{0x80000001, 0}, 0x0899ab00},
			{0x0815, 4, []uint64{0x0101, 0x80}, 0x8899ab00},
			{0x0915, 8, []uint64{0xff, ^uint64(0)}, old ^ 0xff},
			{0x0814, 4, []uint64{0x1234, 0xff, 0xff00, 0xff}, 0x889912ff},
			{0x0814, 4, []uint64{0x1234, 0xfe, 0xff00, 0xff}, 0x8899aaff},
			{0x0914, 8, []uint64{0, 0, 0xff << 56, 0}, old &^ (0xff << 56)},
		} {
			word, reply := a.alloc(8), a.alloc(8)
			putSized(binary.NativeEndian, a.at(word, test.size), old)
			before := getSized(binary.NativeEndian, a.at(word, test.size))
			a.post(test.opcode, 0, remote(word, b.key), words(test.size, test.operands...), a.data(reply, test.size))
			a.sendCQ.want(prm.CQEReq)
			var order binary.ByteOrder = be
			if configure != nil && test.size == 8 {
				order = binary.NativeEndian
			}
			got, answer := getSized(binary.NativeEndian, a.at(word, test.size)), getSized(order, a.at(reply, test.size))
			if got != test.want || answer != before {
				t.Errorf("%#x %#x: memory %#x and reply %#x, want %#x and %#x", test.opcode, test.operands, got, answer, test.want, before)
			}
		}
	}
}

func TestRepeatedFramesRunOnce(t *testing.T) {
	lan := NewLAN()
	x, y := twoCards(t, Config{Manual: true, LAN: lan})
	a, b := connect(x.newQP(), y.newQP(), inPath(prm.Ads.AckTimeout), 1)
	frames := 0
	lan.Tap(func(frame []byte) bool { // every frame twice, but some not at all
		if frames++; frames%5 == 0 {
			return false
		}
		lan.Inject(frame)
		return true
	})
	word, reply := b.alloc(8), a.alloc(8)
	for i := range uint64(20) {
		a.post(prm.OpcodeAtomicFa, 0, remote(word, b.key), words(8, 1, 0), a.data(reply, 8))
		a.sendCQ.want(prm.CQEReq)
		if got := be.Uint64(a.at(reply, 8)); got != i {
			t.Fatalf("addition %d found %d", i, got)
		}
	}
}

func TestFailures(t *testing.T) {
	d := open(t, manual)
	at := d.alloc(cardPage)
	local, otherPD := d.data(at, 8), prm.AllocPDOut.PD.Get(d.do(prm.CmdOpAllocPD, nil))
	keyWith := func(more ...any) []byte { return remote(at, d.newKey(at, 64, more...)) }
	const write, read, add = prm.OpcodeRDMAWrite, prm.OpcodeRDMARead, prm.OpcodeAtomicFa
	for name, test := range map[string]struct {
		context  []any
		opcode   int
		segments [][]byte
		syndrome byte
	}{
		"wrong low byte":      {nil, write, [][]byte{remote(at, d.key^1), local}, 0x13},
		"other domain":        {nil, write, [][]byte{keyWith(prm.Mkc.PD, otherPD), local}, 0x13},
		"other QP":            {nil, write, [][]byte{keyWith(prm.Mkc.QPN, 5), local}, 0x13},
		"past the end":        {nil, write, [][]byte{keyWith(prm.Mkc.Len, 7), local}, 0x13},
		"before the start":    {nil, read, [][]byte{keyWith(prm.Mkc.StartAddr, at+1), local}, 0x13},
		"key without rw":      {nil, write, [][]byte{keyWith(prm.Mkc.Rw, 0), local}, 0x13},
		"key without rr":      {nil, read, [][]byte{keyWith(prm.Mkc.Rr, 0), local}, 0x13},
		"key without a":       {nil, add, [][]byte{keyWith(prm.Mkc.A, 0), words(8, 1), local}, 0x13},
		"QP without rwe":      {[]any{prm.QPC.Rwe, 0}, write, [][]byte{keyWith(), local}, 0x13},
		"QP without rae":      {[]any{prm.QPC.Rae, 0}, add, [][]byte{keyWith(), words(8, 1), local}, 0x13},
		"misaligned atomic":   {nil, add, [][]byte{remote(at+4, d.key), words(8, 1), local}, 0x12},
		"masked in mode 1":    {[]any{prm.QPC.AtomicMode, 1}, 0x0915, [][]byte{keyWith(), words(8, 1), local}, 0x12},
		"bad local key":       {nil, write, [][]byte{keyWith(), segment(8, d.key^1, at)}, 0x04},
		"read without lw":     {nil, read, [][]byte{keyWith(), segment(8, d.newKey(at, 8, prm.Mkc.Lw, 0), at)}, 0x04},
		"zero means 2 GiB":    {nil, write, [][]byte{keyWith(), d.data(at, 0)}, 0x01},
		"unknown opcode":      {nil, 0x77, nil, 0x02},
		"no receive":          {[]any{prm.QPC.RNRRetry, 2}, prm.OpcodeSend, nil, 0x16},
		"no peer":             {[]any{prm.QPC.RemoteQPN, 9, prm.QPC.RetryCount, 1, inPath(prm.Ads.AckTimeout), 1}, prm.OpcodeSend, nil, 0x15},
		"above the port MTU":  {[]any{prm.QPC.MTU, 4, prm.QPC.RetryCount, 0, inPath(prm.Ads.AckTimeout), 1}, write, [][]byte{remote(at, d.key), d.data(at, 2048)}, 0x15},
		"inline data to read": {nil, read, [][]byte{keyWith(), inline([]byte{1})}, 0x02},
	} {
		t.Log(name)
		a, _ := d.looped(test.context...)
		failing := a.wqe(test.opcode, 0, test.segments...)
		failing[11] = 0 // an error completes even so
		a.write(failing)
		a.post(prm.OpcodeNop, 0)
		a.receive()
		a.sendCQ.want(prm.CQEReqErr, test.syndrome)
		a.sendCQ.want(prm.CQEReqErr, 0x05)
		a.recvCQ.want(prm.CQERespErr, 0x05)
		a.receive()
		a.recvCQ.want(prm.CQERespErr, 0x05)
	}
}

func TestReceiverNotReadyThenReady(t *testing.T) {
	d := open(t, manual)
	counters := prm.AllocQCounterOut.CounterSetID.Get(d.do(prm.CmdOpAllocQCounter, nil))
	a, b := d.looped(prm.QPC.CounterSetID, counters, prm.QPC.MinRNRNak, 14)
	a.post(prm.OpcodeSend, 0, inline([]byte("too long")))
	a.sendCQ.wantEmpty()
	b.receive(b.data(b.alloc(4), 4))
	b.recvCQ.want(prm.CQERespErr, 0x01)
	a.sendCQ.want(prm.CQEReqErr, 0x12)
	out := d.do(prm.CmdOpQueryQCounter, build(32, prm.QueryQCounterIn.CounterSetID, counters))
	for _, f := range []field{prm.QueryQCounterOut.OutOfBuffer, prm.QueryQCounterOut.RNRNakRetryErr, prm.QueryQCounterOut.RespLocalLengthError} {
		if !f.Bool(out) {
			t.Errorf("%s is 0", f.Name)
		}
	}
}

func TestSendWithInvalidate(t *testing.T) {
	d := open(t, manual)
	at := d.alloc(8)
	a, b := d.looped()
	key := d.newKey(at, 8, prm.Mkc.EnRinval, 1)
	b.receive()
	a.post(prm.OpcodeSendInval, key)
	if e := b.recvCQ.want(prm.CQERespSendInv); be.Uint32(e[36:]) != key {
		t.Errorf("completion %x does not name key %#x", e, key)
	}
	a.sendCQ.want(prm.CQEReq)
	a.post(prm.OpcodeRDMAWrite, 0, remote(at, key), a.data(at, 1))
	a.sendCQ.want(prm.CQEReqErr, 0x13)
	d.events.wantEvent(prm.EventTypeWQAccessError)

	a, b = d.looped()
	b.receive()
	a.post(prm.OpcodeSendInval, d.key)
	a.sendCQ.want(prm.CQEReqErr, 0x12)
}

func TestScatterToCompletion(t *testing.T) {
	d := open(t, manual)
	scatter := []any{prm.QPC.CsRes, 2, prm.QPC.CsReq, 0x22}
	a, b := connect(d.newQP(scatter...), d.newQP(scatter...))
	for size, format := range map[int]byte{1: 1, 32: 1, 33: 2, 64: 2, 65: 0} {
		from, source := d.buffer(size)
		to := d.alloc(128)
		b.receive(d.data(to, 64+size))
		a.post(prm.OpcodeSend, 0, d.data(from, size))
		a.sendCQ.want(prm.CQEReq)
		a.post(prm.OpcodeRDMARead, 0, remote(from, d.key), d.data(to, size))
		for _, e := range [][]byte{b.recvCQ.want(prm.CQERespSend), a.sendCQ.want(prm.CQEReq)} {
			where := [][]byte{d.at(to, 128), e[64:], e}[format]
			if e[127]>>2&3 != format || !bytes.HasPrefix(where, source) || format != 0 && !isZero(d.at(to, 128)) {
				t.Errorf("%d bytes: completion %x, buffer %x", size, e, d.at(to, 128))
			}
		}
	}
}

func TestSharedQueueFollowsItsLinks(t *testing.T) {
	d := open(t, manual)
	ring, record, buffers := d.alloc(4*32), d.alloc(4), d.alloc(4)
	wq := build(192, prm.WQ.PD, d.pd, prm.WQ.DbrAddr, record, prm.WQ.LogWQSz, 2, prm.WQ.LogWQStride, 5, prm.WQ.Lwm, 2)
	in := append(build(272, in(prm.CreateRMPIn.Ctx, prm.RMPC.State), 1, in(prm.CreateRMPIn.Ctx, prm.RMPC.WQ), wq), pageList(ring, 128)...)
	rmp := prm.CreateRMPOut.RMPN.Uint32(d.do(prm.CmdOpCreateRMP, in))
	order := []uint16{0, 3, 1, 2}
	for i, index := range order[:3] {
		copy(d.at(ring+32*uint64(index), 32), append(segment(uint32(order[i+1]), 0, 0), d.data(buffers+uint64(index), 1)...))
	}
	putRecord(d.at(record, 4), 3)
	a, b := connect(d.newQP(), d.newQP(prm.QPC.RQType, 1, prm.QPC.SrqnRMPNXrqn, rmp, prm.QPC.UserIndex, 0xffffff))
	for i, index := range order[:3] {
		a.post(prm.OpcodeSend, 0, inline([]byte{byte(i + 1)}))
		if e := b.recvCQ.want(prm.CQERespSend); be.Uint16(e[60:]) != index || be.Uint32(e[32:]) != rmp || d.at(buffers, 4)[index] != byte(i+1) {
			t.Errorf("message %d completed as %x, want entry %d", i, e, index)
		}
	}
	d.events.wantEvent(prm.EventTypeSRQRQLimit)
	d.wantRefusal("in use", prm.CmdOpDestroyRMP, build(16, prm.DestroyRMPIn.RMPN, rmp))
	d.do(prm.CmdOp2errQP, build(16, prm.QP2errIn.QPN, b.number))
	if e := d.events.wantEvent(prm.EventTypeSRQLastWQE); be.Uint32(e[56:]) != b.number {
		t.Errorf("event %x does not name QP %#x", e, b.number)
	}
}

func (q *testQueue) addressVector(number, qkey uint32) []byte {
	av, gid := make([]byte, 48), q.ip.As16()
	be.PutUint32(av, qkey)
	be.PutUint32(av[8:], 1<<31|number)
	be.PutUint16(av[14:], 0xc000)
	copy(av[20:], q.mac[:])
	av[12], av[26], av[27], av[28] = 5<<1, 26<<2|2, 64, 0x40
	copy(av[32:], gid[:])
	return av
}

func TestDatagrams(t *testing.T) {
	lan := NewLAN()
	x, y := twoCards(t, Config{Manual: true, LAN: lan})
	var seen wire.RoCE
	lan.Tap(func(frame []byte) bool { return seen.Decode(slices.Clone(frame)) == nil })
	for i, test := range []struct {
		service, ipHeaderAt int
		prefix              string
	}{{serviceUD, 20, "192.0.2."}, {serviceUD, 0, "2001:db8::"}, {serviceGSI, 20, "192.0.2."}} {
		x.setAddress(netip.MustParseAddr(test.prefix+"1"), prm.RoCEAddrLayout.VLANValid, 1, prm.RoCEAddrLayout.VLANID, 100+i)
		y.setAddress(netip.MustParseAddr(test.prefix+"2"), prm.RoCEAddrLayout.VLANValid, 1, prm.RoCEAddrLayout.VLANID, 100+i)
		a, b := connect(x.newQP(prm.QPC.St, test.service), y.newQP(prm.QPC.St, test.service))
		from, to, qkey := a.number, b.number, uint32(testQKey)
		if test.service == serviceGSI {
			from, to, qkey = 1, 1, 0x80010000
		}
		buffer := b.alloc(64)
		b.receive(b.data(buffer, 64))
		a.post(prm.OpcodeSend, 0, b.addressVector(to, 7), inline([]byte("wrong Q_Key")))
		a.post(prm.OpcodeSend, 0, b.addressVector(to, qkey), inline([]byte("hello")))
		e := b.recvCQ.want(prm.CQERespSend)
		want := append(append(make([]byte, test.ipHeaderAt), seen.IPHeader...), "hello"...)
		if got := b.at(buffer, byteCount(e)); !bytes.Equal(got, want) || be.Uint32(e[24:])&mask24 != from {
			t.Errorf("received %x with completion %x, want %x", got, e, want)
		}
		got := fmt.Sprint(seen.VLAN, seen.Priority, seen.TrafficClass>>2, seen.Src, seen.Dst)
		if want := fmt.Sprint(100+i, 5, 26, x.ip, y.ip); got != want {
			t.Errorf("on the wire: %s, want %s", got, want)
		}
		av := b.addressVector(to, qkey)
		av[8] = 0
		a.post(prm.OpcodeSend, 0, av)
		a.wantViolation("extended")
	}
}

func TestAnotherMACNeedsTheListAndTheL2Table(t *testing.T) {
	x, y := twoCards(t, manual)
	y.adopt([6]byte{2, 1, 2, 3, 4, 5})
	a, b := connect(x.newQP(), y.newQP(), inPath(prm.Ads.AckTimeout), 12)
	a.post(prm.OpcodeRDMAWrite, 0, remote(0, 0))
	a.sendCQ.wantEmpty()
	b.do(prm.CmdOpSetL2TableEntry, build(64, prm.SetL2TableEntryIn.MACAddress, append([]byte{0, 0}, y.mac[:]...)))
	a.sendCQ.want(prm.CQEReq)
}

// With -race, this fails if the detector sees the card's accesses.
func TestHeapMemory(t *testing.T) {
	a, _ := open(t, Config{}).looped()
	size := os.Getpagesize()
	heap := make([]byte, 2*size)
	heap = heap[-int(pages.Address(heap))&(size-1):][:size]
	const iova = 1 << 30
	a.check(a.card.MapDMA(iova, heap, vfio.ReadWrite))
	key := a.newKey(iova, size)
	for i := range byte(20) {
		heap[0] = i
		a.post(prm.OpcodeRDMAWrite, 0, remote(iova+64, key), segment(32, key, iova))
		if a.sendCQ.want(prm.CQEReq); heap[64] != i {
			t.Fatalf("got %d, want %d", heap[64], i)
		}
	}
}
