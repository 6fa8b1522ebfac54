//go:build linux

package emu

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"go.uber.org/goleak"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/vfio"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// driver is the least that can run a card, with every step open to a test's meddling.
type driver struct {
	testing.TB
	card    *Card
	memory  []byte
	used    int
	queue   uint64
	chains  [2]uint64
	mac     [6]byte
	ip      netip.Addr
	uar, pd uint64
	window  *vfio.Window
	events  *testRing
	key     uint32 // of all memory, with every right
	tamper  func(entry []byte)
	peers   []*driver // stepped along with this one
}

const (
	base       = 0x40_0000_0000
	memorySize = 96 << 20
	chainBytes = 256 << 10
	waitLimit  = 20 * time.Second
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// powerOn returns a card that has its command queue and has had no command.
func powerOn(tb testing.TB, config Config) *driver {
	tb.Helper()
	d := &driver{TB: tb, card: must(New(config)), memory: must(pages.Map(memorySize, -1))}
	tb.Cleanup(func() {
		_ = d.card.Reset() // fails if the test has closed it
		if err := errors.Join(d.card.Close(), pages.Unmap(d.memory)); err != nil {
			tb.Error(err, d.card.Refusals())
		}
	})
	d.check(errors.Join(d.card.MapDMA(base, d.memory, vfio.ReadWrite), d.card.WriteConfig(4, []byte{6})))
	d.queue, d.chains = d.alloc(cardPage), [2]uint64{d.alloc(chainBytes), d.alloc(chainBytes)}
	ready := func() bool { return d.card.ReadRegister(0x1fc) == 0 }
	d.await("firmware", ready)
	d.card.WriteRegister(0x10, uint32(d.queue>>32))
	d.card.WriteRegister(0x14, uint32(d.queue))
	d.await("firmware", ready)
	return d
}

// enable goes as far as the boot pages.
func enable(tb testing.TB, config Config) *driver {
	tb.Helper()
	d := powerOn(tb, config)
	d.do(prm.CmdOpEnableHCA, nil)
	d.do(prm.CmdOpSetISSI, build(16, prm.SetISSIIn.CurrentISSI, 1))
	d.givePages(d.queryPages(1))
	return d
}

var hosts atomic.Uint32

// open returns a card that is ready for RoCE. It calls configure between the boot and init pages.
func open(tb testing.TB, config Config, configure ...func(*driver)) *driver {
	tb.Helper()
	d := enable(tb, config)
	d.accessRegister(prm.RegHostEndianness, 0, []byte{binary.NativeEndian.AppendUint16(nil, 0x8000)[0], 15: 0})
	for _, f := range configure {
		f(d)
	}
	d.givePages(d.queryPages(2))
	d.do(prm.CmdOpInitHCA, make([]byte, 32))
	d.uar = prm.AllocUAROut.UAR.Get(d.do(prm.CmdOpAllocUAR, nil))
	d.pd = prm.AllocPDOut.PD.Get(d.do(prm.CmdOpAllocPD, nil))
	d.window = must(d.card.MapBAR(int(d.uar)*cardPage, os.Getpagesize()))
	d.events = d.newEQ(8, 1<<prm.EventTypeCQError|0x1f<<prm.EventTypeWQInvalReqError)
	d.key = d.newKey(base, memorySize)

	d.mac = [6]byte(prm.NICVportContext.PermanentAddress.Bytes(d.do(prm.CmdOpQueryNICVportContext, nil)[16:])[2:])
	d.modifyVport(prm.ModifyNICVportFieldSelect.RoCEEn, prm.NICVportContext.RoCEEn, 1)
	d.setAddress(netip.AddrFrom4([4]byte(be.AppendUint32(nil, 10<<24|hosts.Add(1)))))
	d.await("the link", func() bool { return prm.QueryVportStateOut.State.Bool(d.do(prm.CmdOpQueryVportState, nil)) })
	return d
}

func (d *driver) check(err error) {
	d.Helper()
	if err != nil {
		d.Fatal(err)
	}
}

func (d *driver) await(what string, done func() bool) {
	d.Helper()
	for start := time.Now(); !done(); runtime.Gosched() {
		if since := time.Since(start); since > waitLimit {
			d.Fatal("timed out waiting for ", what, d.card.Violations())
		} else if since > time.Millisecond {
			time.Sleep(100 * time.Microsecond)
		}
	}
}

// step runs manual cards until all are still.
func (d *driver) step() {
	for moved := d.card.config.Manual; moved; {
		moved = d.card.Step()
		for _, peer := range d.peers {
			moved = peer.card.Step() || moved
		}
	}
}

// wantViolation also forgives it.
func (d *driver) wantViolation(words string) {
	d.Helper()
	d.await("a violation about "+words, func() bool { d.step(); return len(d.card.Violations()) > 0 })
	if got := d.card.Violations()[0]; !strings.Contains(got.Error(), words) {
		d.Errorf("got %v, want a violation about %q", got, words)
	}
	d.card.mu.Lock()
	defer d.card.mu.Unlock()
	d.card.violations = nil
}

func (d *driver) alloc(size int) uint64 {
	iova := base + uint64(d.used)
	d.used += pages.RoundUp(size, cardPage)
	return iova
}

func (d *driver) at(iova uint64, size int) []byte { return d.memory[iova-base:][:size] }

// lastByte reads the byte that hands an entry over.
func lastByte(entry []byte) byte {
	word := atomic.LoadUint32((*uint32)(unsafe.Pointer(&entry[len(entry)-4])))
	return (*[4]byte)(unsafe.Pointer(&word))[3]
}

// in places a field of a nested structure.
func in(outer, f field) field {
	f.Offset += outer.Offset
	return f
}

// set takes pairs of a field and a value.
func set(b []byte, pairs ...any) []byte {
	for i := 0; i < len(pairs); i += 2 {
		switch f := pairs[i].(field); v := pairs[i+1].(type) {
		case []byte:
			copy(b[f.Offset/8:], v)
		case int:
			f.Set(b, uint64(v))
		case uint32:
			f.Set(b, uint64(v))
		default:
			f.Set(b, v.(uint64))
		}
	}
	return b
}

func build(size int, pairs ...any) []byte { return set(make([]byte, size), pairs...) }

func pageList(iova uint64, size int) (list []byte) {
	for at := iova &^ (cardPage - 1); at < iova+uint64(size); at += cardPage {
		list = be.AppendUint64(list, at)
	}
	return list
}

// submit posts a command in a slot. Only slot 0 may use mailboxes.
func (d *driver) submit(slot int, in []byte, outLength int) (entry []byte) {
	entry = d.at(d.queue+uint64(slot)*64, 64)
	clear(entry)
	for side, message := range [][]byte{in, make([]byte, outLength)} {
		for i := 0; 16+i*512 < len(message); i++ {
			iova := d.chains[side] + uint64(i)*1024
			block := d.at(iova, 576)
			clear(block)
			copy(block[:512], message[16+i*512:])
			be.PutUint64(block[560:], iova+1024)
			be.PutUint32(block[568:], uint32(i))
			block[573] = 42
		}
	}
	entry[0], entry[0x3c], entry[0x3f] = 7, 42, 1
	be.PutUint32(entry[4:], uint32(len(in)))
	be.PutUint64(entry[8:], d.chains[0])
	copy(entry[0x10:0x20], in)
	be.PutUint64(entry[0x30:], d.chains[1])
	be.PutUint32(entry[0x38:], uint32(outLength))
	if d.tamper != nil {
		d.tamper(entry)
	}
	d.card.WriteRegister(0x18, 1<<slot)
	return entry
}

func (d *driver) collect(entry []byte) (out []byte) {
	d.Helper()
	d.await("a command", func() bool { return lastByte(entry)&1 == 0 })
	out = bytes.Clone(entry[0x20:0x30])
	length := int(be.Uint32(entry[0x38:]))
	for i := uint64(0); len(out) < length; i++ {
		out = append(out, d.at(d.chains[1]+i*1024, 512)...)
	}
	return out[:length]
}

func message(opcode uint16, in []byte) []byte {
	if in == nil {
		in = make([]byte, handlers[opcode].in.ByteSize)
	}
	be.PutUint16(in, opcode)
	return in
}

func (d *driver) try(opcode uint16, in []byte) []byte {
	d.Helper()
	return d.collect(d.submit(0, message(opcode, in), 16+4096))
}

func (d *driver) do(opcode uint16, in []byte) []byte {
	d.Helper()
	out := d.try(opcode, in)
	if out[0] != 0 {
		d.Fatal(d.lastRefusal())
	}
	return out
}

func (d *driver) lastRefusal() string {
	all := d.card.Refusals()
	return fmt.Sprint(all[max(0, len(all)-1):])
}

func (d *driver) wantRefusal(words string, opcode uint16, in []byte) []byte {
	d.Helper()
	out := d.try(opcode, in)
	if out[0] == 0 || !strings.Contains(d.lastRefusal(), words) {
		d.Errorf("%s: status %#x, %s; want a refusal about %q", prm.CommandName(opcode), out[0], d.lastRefusal(), words)
	}
	return out
}

func (d *driver) queryPages(kind int) int {
	return prm.QueryPagesOut.NumPages.Int(d.do(prm.CmdOpQueryPages, build(16, prm.NopIn.OpMod, kind)))
}

func givePagesIn(list []byte) []byte {
	return append(build(16, prm.NopIn.OpMod, 1, prm.ManagePagesIn.InputNumEntries, len(list)/8), list...)
}

func (d *driver) givePages(n int) {
	d.Helper()
	if n > 0 {
		d.do(prm.CmdOpManagePages, givePagesIn(pageList(d.alloc(n*cardPage), n*cardPage)))
	}
}

func (d *driver) generalCaps(current int) []byte {
	return d.do(prm.CmdOpQueryHCACap, build(16, prm.NopIn.OpMod, capGeneral<<1|current))[16:]
}

func setCapsIn(kind int, block []byte) []byte {
	return append(build(16, prm.NopIn.OpMod, kind<<1), block...)
}

func registerIn(id, opMod int, data []byte) []byte {
	return append(build(16, prm.NopIn.OpMod, opMod, prm.AccessRegisterIn.RegisterID, id), data...)
}

func (d *driver) accessRegister(id, opMod int, data []byte) []byte {
	return d.try(prm.CmdOpAccessReg, registerIn(id, opMod, data))[16:]
}

func (d *driver) modifyVport(selector field, pairs ...any) {
	d.Helper()
	context := build(prm.NICVportContext.ByteSize+64, pairs...)
	d.do(prm.CmdOpModifyNICVportContext, append(build(256, in(prm.ModifyNICVportContextIn.FieldSelect, selector), 1), context...))
}

func (d *driver) setAddress(ip netip.Addr, more ...any) {
	d.Helper()
	gid := ip.As16()
	entry := build(32, prm.RoCEAddrLayout.SourceL3Address, gid[:], prm.RoCEAddrLayout.SourceMAC4732, d.mac[:], prm.RoCEAddrLayout.RoCEVersion, 2)
	prm.RoCEAddrLayout.RoCEL3Type.SetBool(entry, ip.Is6())
	d.do(prm.CmdOpSetRoCEAddress, append(make([]byte, 16), set(entry, more...)...))
	d.ip = ip
}

func (d *driver) keyIn(iova uint64, size int, more ...any) []byte {
	const shift = 21
	var list []byte
	for at := iova &^ (1<<shift - 1); at < iova+uint64(size) || len(list)%16 != 0; at += 1 << shift {
		list = be.AppendUint64(list, at)
	}
	context := build(64, prm.Mkc.AccessMode10, 1, prm.Mkc.Lr, 1, prm.Mkc.Lw, 1, prm.Mkc.Rr, 1, prm.Mkc.Rw, 1, prm.Mkc.A, 1,
		prm.Mkc.QPN, 0xffffff, prm.Mkc.Mkey70, 0x5a, prm.Mkc.PD, d.pd, prm.Mkc.StartAddr, iova, prm.Mkc.Len, size,
		prm.Mkc.LogPageSize, shift, prm.Mkc.TranslationsOctwordSize, len(list)/16)
	return append(build(272, prm.CreateMkeyIn.MemoryKeyMkeyEntry, set(context, more...), prm.CreateMkeyIn.TranslationsOctwordActualSize, len(list)/16), list...)
}

func (d *driver) newKey(iova uint64, size int, more ...any) uint32 {
	d.Helper()
	return prm.CreateMkeyOut.MkeyIndex.Uint32(d.do(prm.CmdOpCreateMkey, d.keyIn(iova, size, more...)))<<8 | 0x5a
}

// store is a 64-bit store to the UAR.
func (d *driver) store(register int, value []byte) {
	atomic.StoreUint64((*uint64)(unsafe.Pointer(&d.window.Bytes()[register])), binary.NativeEndian.Uint64(value))
}

func putRecord(record []byte, value uint32) {
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&record[0])), binary.NativeEndian.Uint32(be.AppendUint32(nil, value)))
}

// testRing is an EQ or a CQ.
type testRing struct {
	*driver
	number, index  uint32
	logSize, width int
	entries        []byte
	record         []byte
}

func (d *driver) newRing(logSize, width int, preset byte) (r *testRing, list []byte) {
	iova := d.alloc(width << logSize)
	r = &testRing{driver: d, logSize: logSize, width: width, entries: d.at(iova, width<<logSize)}
	for i := range 1 << logSize {
		r.entries[(i+1)*width-1] = preset
	}
	return r, pageList(iova, width<<logSize)
}

func (d *driver) newEQ(logSize int, events uint64) *testRing {
	d.Helper()
	r, list := d.newRing(logSize, 64, 1)
	context := build(64, prm.EQC.LogEQSize, logSize, prm.EQC.UARPage, d.uar)
	r.number = prm.CreateEQOut.EQNumber.Uint32(d.do(prm.CmdOpCreateEQ,
		append(build(272, prm.CreateEQIn.EQContextEntry, context, prm.CreateEQIn.EventBitmask.At(0), events), list...)))
	return r
}

func (d *driver) newCQ(logSize int, more ...any) *testRing {
	d.Helper()
	record := d.alloc(8)
	context := set(build(64, prm.CQC.LogCQSize, logSize, prm.CQC.UARPage, d.uar, prm.CQC.CEQNOrApuElement, d.events.number, prm.CQC.DbrAddr, record), more...)
	r, list := d.newRing(logSize, 64<<prm.CQC.CQESz.Get(context), 0xf1)
	r.record = d.at(record, 8)
	putRecord(r.record[4:], 2<<28)
	r.number = prm.CreateCQOut.CQN.Uint32(d.do(prm.CmdOpCreateCQ, append(build(272, prm.CreateCQIn.CQContext, context), list...)))
	return r
}

func (r *testRing) entry(index uint32) []byte {
	return r.entries[int(index&(1<<r.logSize-1))*r.width:][:r.width]
}

func (r *testRing) ready() bool {
	r.step()
	owner := lastByte(r.entry(r.index))
	return uint32(owner&1) == r.index>>r.logSize&1 && owner>>4 != 15
}

func (r *testRing) next() []byte {
	r.Helper()
	r.await("an entry", r.ready)
	entry := bytes.Clone(r.entry(r.index))
	if r.index++; r.record != nil {
		putRecord(r.record, r.index&mask24)
	}
	return entry
}

func (r *testRing) wantEmpty() {
	r.Helper()
	if r.ready() {
		r.Errorf("unexpected entry %x", r.entry(r.index))
	}
}

// want takes a completion with an opcode and, if that is an error's, a syndrome.
func (r *testRing) want(opcode byte, syndrome ...byte) []byte {
	r.Helper()
	entry := r.next()
	if e := entry[r.width-64:]; e[63]>>4 != opcode || len(syndrome) > 0 && e[55] != syndrome[0] {
		r.Fatalf("got completion %x, want opcode %d %#x", e, opcode, syndrome)
	}
	return entry
}

func (r *testRing) wantEvent(kind byte) []byte {
	r.Helper()
	e := r.next()
	if e[1] != kind {
		r.Fatalf("got event %x, want type %#x", e, kind)
	}
	return e
}

func (r *testRing) arm(sequence, flags uint32) {
	word := sequence<<28 | flags | r.index&mask24
	putRecord(r.record[4:], word)
	r.store(0x20, be.AppendUint32(be.AppendUint32(nil, word), r.number))
}

// testQueue is a QP, or the half of one that an Ethernet queue or a shared queue has.
type testQueue struct {
	*driver
	number         uint32
	sendCQ, recvCQ *testRing
	sq, rq, record []byte
	sent, posted   uint16
}

const (
	logSQ, logRQ  = 6, 6
	receiveStride = 32
	testQKey      = 0x11223344
)

func (d *driver) qpIn(more ...any) (*testQueue, []byte) {
	const rqSize, sqSize = receiveStride << logRQ, 64 << logSQ
	iova, record := d.alloc(rqSize+sqSize), d.alloc(8)
	wide := prm.QPC.CsRes.Get(build(256, more...)) / 2
	q := &testQueue{
		driver: d, sendCQ: d.newCQ(8, prm.CQC.CQESz, wide), recvCQ: d.newCQ(8, prm.CQC.CQESz, wide),
		rq: d.at(iova, rqSize), sq: d.at(iova+rqSize, sqSize), record: d.at(record, 8),
	}
	context := set(build(prm.QPC.ByteSize, prm.QPC.PmState, 3, prm.QPC.PD, d.pd, prm.QPC.UARPage, d.uar, prm.QPC.CQNSnd, q.sendCQ.number,
		prm.QPC.CQNRcv, q.recvCQ.number, prm.QPC.LogSQSize, logSQ, prm.QPC.LogRQSize, logRQ, prm.QPC.LogRQStride, 1,
		prm.QPC.DbrAddr, record, prm.QPC.UserIndex, 77), more...)
	if prm.QPC.RQType.Bool(context) {
		q.sq = d.at(iova, sqSize)
	}
	return q, append(build(272, prm.CreateQPIn.QPC, context), pageList(iova, rqSize+sqSize)...)
}

func (d *driver) newQP(more ...any) *testQueue {
	d.Helper()
	q, in := d.qpIn(more...)
	q.number = prm.CreateQPOut.QPN.Uint32(d.do(prm.CmdOpCreateQP, in))
	return q
}

// transitionIn has the fields of every step, since each step ignores those of the others.
func (q *testQueue) transitionIn(peer *testQueue, more ...any) []byte {
	const nearWrap = 1<<24 - 5
	gid := peer.ip.As16()
	context := build(prm.QPC.ByteSize, inPath(prm.Ads.VhcaPortNum), 1, prm.QPC.QKey, testQKey,
		prm.QPC.Rre, 1, prm.QPC.Rwe, 1, prm.QPC.Rae, 1, prm.QPC.AtomicMode, 3, prm.QPC.MTU, 3, prm.QPC.LogMsgMax, 30,
		prm.QPC.RemoteQPN, peer.number, prm.QPC.NextRcvPSN, nearWrap, prm.QPC.NextSendPSN, nearWrap, prm.QPC.MinRNRNak, 1,
		prm.QPC.LogRraMax, 2, prm.QPC.LogSraMax, 2, prm.QPC.RetryCount, 7, prm.QPC.RNRRetry, 7, inPath(prm.Ads.AckTimeout), 16,
		inPath(prm.Ads.RgidRip), gid[:], inPath(prm.Ads.Rmac4732), peer.mac[:], inPath(prm.Ads.UDPSport), 0xc123, inPath(prm.Ads.HopLimit), 64)
	return build(prm.Rst2initQPIn.ByteSize, prm.Rst2initQPIn.QPN, q.number, prm.Rst2initQPIn.QPC, set(context, more...))
}

func (q *testQueue) connect(peer *testQueue, more ...any) {
	q.Helper()
	for _, opcode := range []uint16{prm.CmdOpRst2initQP, prm.CmdOpInit2rtrQP, prm.CmdOpRtr2rtsQP} {
		q.do(opcode, q.transitionIn(peer, more...))
	}
}

func connect(a, b *testQueue, more ...any) (_, _ *testQueue) {
	a.Helper()
	a.connect(b, more...)
	b.connect(a, more...)
	return a, b
}

// twoCards share a LAN, unless the config names a network.
func twoCards(tb testing.TB, config Config) (a, b *driver) {
	tb.Helper()
	if config.LAN == nil && config.Dir == "" {
		config.LAN = NewLAN()
	}
	a = open(tb, config)
	config.Seed++
	b = open(tb, config)
	a.peers, b.peers = []*driver{b}, []*driver{a}
	return a, b
}

// looped returns two connected QPs of one card.
func (d *driver) looped(more ...any) (a, b *testQueue) { return connect(d.newQP(), d.newQP(), more...) }

var manual = Config{Manual: true}

func segment(first, second uint32, address uint64) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, first), second), address)
}

func (d *driver) data(iova uint64, size int) []byte { return segment(uint32(size), d.key, iova) }

func remote(iova uint64, key uint32) []byte {
	return be.AppendUint64(be.AppendUint64(nil, iova), uint64(key)<<32)
}

func padded(b []byte) []byte { return append(b, make([]byte, -len(b)&15)...) }

func inline(b []byte) []byte { return padded(append(be.AppendUint32(nil, 1<<31|uint32(len(b))), b...)) }

// wqe builds a signalled one. The op_mod goes above the opcode.
func (q *testQueue) wqe(opcode int, immediate uint32, segments ...[]byte) []byte {
	body := bytes.Join(segments, nil)
	w := be.AppendUint32(nil, uint32(opcode>>8)<<24|uint32(q.sent)<<8|uint32(opcode&0xff))
	w = be.AppendUint32(w, q.number<<8|uint32(1+len(body)/16))
	return append(be.AppendUint32(be.AppendUint32(w, 8), immediate), body...)
}

func (q *testQueue) write(w []byte) {
	for i, b := range w {
		q.sq[(int(q.sent)*64+i)%len(q.sq)] = b
	}
	q.sent += uint16(len(w)+63) / 64
}

func (q *testQueue) ring(w []byte) {
	q.write(w)
	putRecord(q.record[4:], uint32(q.sent))
	q.store(0x800, w)
}

func (q *testQueue) post(opcode int, immediate uint32, segments ...[]byte) {
	q.ring(q.wqe(opcode, immediate, segments...))
}

func (q *testQueue) receive(segments ...[]byte) {
	entry := q.rq[int(q.posted)*receiveStride%len(q.rq):][:receiveStride]
	copy(entry, append(bytes.Join(segments, nil), segment(0, 0x100, 0)...))
	q.posted++
	putRecord(q.record, uint32(q.posted))
}

// buffer returns new memory, filled with bytes that depend on where they are.
func (d *driver) buffer(size int) (uint64, []byte) {
	iova := d.alloc(size+3) + 3
	b := d.at(iova, size)
	for i := range b {
		b[i] = byte(uint32(iova+uint64(i))*2654435761>>24) ^ d.mac[5]
	}
	return iova, b
}
