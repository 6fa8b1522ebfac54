//go:build linux

package emu

import (
	"bytes"
	"encoding/hex"
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/internal/prm"
)

// rawPort is a card with one SQ and an empty root table, and a LAN that records what it sends.
type rawPort struct {
	*testQueue
	lan           *LAN
	domain, table uint64
	entries       int
	wire          [][]byte
}

func openRaw(tb testing.TB, profile string) *rawPort {
	tb.Helper()
	p := &rawPort{lan: NewLAN()}
	d := open(tb, Config{Profile: profile, Manual: true, LAN: p.lan})
	p.lan.Tap(func(frame []byte) bool { p.wire = append(p.wire, slices.Clone(frame)); return true })
	p.domain = prm.AllocTransportDomainOut.TransportDomain.Get(d.do(prm.CmdOpAllocTransportDomain, nil))
	tis := prm.CreateTISOut.TISN.Get(d.do(prm.CmdOpCreateTIS, build(prm.CreateTISIn.ByteSize, in(prm.CreateTISIn.Ctx, prm.TISC.TransportDomain), p.domain)))
	ring, record := d.alloc(64<<logSQ), d.alloc(8)
	p.testQueue = &testQueue{driver: d, sendCQ: d.newCQ(8), sq: d.at(ring, 64<<logSQ), record: d.at(record, 8)}
	wq := build(192, prm.WQ.WQType, 1, prm.WQ.PD, d.pd, prm.WQ.UARPage, d.uar, prm.WQ.DbrAddr, record, prm.WQ.LogWQStride, 6, prm.WQ.LogWQSz, logSQ)
	context := build(240, prm.SQC.CQN, p.sendCQ.number, prm.SQC.TISLstSz, 1, prm.SQC.TISNum0, tis, prm.SQC.FlushInErrorEn, 1, prm.SQC.WQ, wq)
	p.number = prm.CreateSQOut.SQN.Uint32(d.do(prm.CmdOpCreateSQ, append(build(272, prm.CreateSQIn.Ctx, context), pageList(ring, len(p.sq))...)))
	d.do(prm.CmdOpModifySQ, build(272, prm.ModifySQIn.SQN, p.number, in(prm.ModifySQIn.Ctx, prm.SQC.State), 1))
	p.table = prm.CreateFlowTableOut.TableID.Get(d.do(prm.CmdOpCreateFlowTable, build(64, in(prm.CreateFlowTableIn.FlowTableContext, prm.FlowTableContext.LogSize), 4)))
	d.do(prm.CmdOpSetFlowTableRoot, build(64, prm.SetFlowTableRootIn.TableID, p.table))
	return p
}

// newRQ returns a ready queue. The pairs go into its RQ context.
func (p *rawPort) newRQ(cq *testRing, more ...any) *testQueue {
	ring, record := p.alloc(receiveStride<<logRQ), p.alloc(8)
	q := &testQueue{driver: p.driver, recvCQ: cq, rq: p.at(ring, receiveStride<<logRQ), record: p.at(record, 8)}
	wq := build(192, prm.WQ.WQType, 1, prm.WQ.PD, p.pd, prm.WQ.DbrAddr, record, prm.WQ.LogWQStride, 5, prm.WQ.LogWQSz, logRQ)
	context := set(build(240, prm.RQC.CQN, cq.number, prm.RQC.WQ, wq), more...)
	q.number = prm.CreateRQOut.RQN.Uint32(p.do(prm.CmdOpCreateRQ, append(build(272, prm.CreateRQIn.Ctx, context), pageList(ring, len(q.rq))...)))
	p.do(prm.CmdOpModifyRQ, build(272, prm.ModifyRQIn.RQN, q.number, in(prm.ModifyRQIn.Ctx, prm.RQC.State), 1))
	return q
}

func (p *rawPort) newTIR(pairs ...any) uint32 {
	context := set(build(240, prm.TIRC.TransportDomain, p.domain), pairs...)
	return prm.CreateTIROut.TIRN.Uint32(p.do(prm.CmdOpCreateTIR, build(272, prm.CreateTIRIn.Ctx, context)))
}

func (p *rawPort) groupIn(enable int, mask []byte) []byte {
	return build(1024, prm.CreateFlowGroupIn.TableID, p.table, prm.CreateFlowGroupIn.StartFlowIndex, p.entries, prm.CreateFlowGroupIn.EndFlowIndex, p.entries,
		prm.CreateFlowGroupIn.MatchCriteriaEnable, enable, prm.CreateFlowGroupIn.MatchCriteria, mask)
}

// entryIn makes a group of one entry for it. The pairs are the outer fields to match.
func (p *rawPort) entryIn(tir uint32, pairs ...any) []byte {
	mask := make([]byte, 64)
	for i := 0; i < len(pairs); i += 2 {
		f := pairs[i].(field)
		f.Set(mask, 1<<f.Width-1)
	}
	group := prm.CreateFlowGroupOut.GroupID.Get(p.do(prm.CmdOpCreateFlowGroup, p.groupIn(min(len(pairs), 1), mask)))
	context := build(prm.FlowContext.ByteSize, prm.FlowContext.GroupID, group, prm.FlowContext.Action, 4, prm.FlowContext.DestinationListSize, 1,
		prm.FlowContext.FlowTag, 100+p.entries, prm.FlowContext.MatchValue, build(64, pairs...))
	in := build(prm.SetFteIn.ByteSize, prm.SetFteIn.TableID, p.table, prm.SetFteIn.FlowIndex, p.entries, prm.SetFteIn.FlowContext, context)
	p.entries++
	return be.AppendUint64(in, uint64(2<<24|tir)<<32)
}

func (p *rawPort) steer(q *testQueue, pairs ...any) {
	p.do(prm.CmdOpSetFlowTableEntry, p.entryIn(p.newTIR(prm.TIRC.InlineRQN, q.number), pairs...))
}

// tcpFrame has checksums that gopacket worked out.
func tcpFrame(mac [6]byte, from, to string, vlan uint16, payload []byte) []byte {
	source, target := netip.MustParseAddrPort(from), netip.MustParseAddrPort(to)
	ether := &layers.Ethernet{SrcMAC: net.HardwareAddr{2, 0, 0, 0, 0, 9}, DstMAC: mac[:], EthernetType: layers.EthernetTypeIPv4}
	var ip gopacket.NetworkLayer = &layers.IPv4{Version: 4, TTL: 9, Protocol: layers.IPProtocolTCP, SrcIP: source.Addr().AsSlice(), DstIP: target.Addr().AsSlice()}
	if source.Addr().Is6() {
		ether.EthernetType = layers.EthernetTypeIPv6
		ip = &layers.IPv6{Version: 6, NextHeader: layers.IPProtocolTCP, SrcIP: source.Addr().AsSlice(), DstIP: target.Addr().AsSlice()}
	}
	tcp := &layers.TCP{SrcPort: layers.TCPPort(source.Port()), DstPort: layers.TCPPort(target.Port()), ACK: true}
	must(0, tcp.SetNetworkLayerForChecksum(ip))
	stack := []gopacket.SerializableLayer{ether, ip.(gopacket.SerializableLayer), tcp, gopacket.Payload(payload)}
	if vlan != 0 {
		stack = slices.Insert(stack, 1, gopacket.SerializableLayer(&layers.Dot1Q{VLANIdentifier: vlan, Type: ether.EthernetType}))
		ether.EthernetType = layers.EthernetTypeDot1Q
	}
	b := gopacket.NewSerializeBuffer()
	must(0, gopacket.SerializeLayers(b, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...))
	return b.Bytes()
}

func (p *rawPort) frameTo(port string, vlan uint16, size int) []byte {
	return tcpFrame(p.mac, "192.0.2.9:1", "192.0.2.1:"+port, vlan, bytes.Repeat([]byte{byte(size)}, size))
}

func ethSegment(flags byte, header []byte) []byte {
	return padded(append(be.AppendUint16([]byte{4: flags, 11: 0}, uint16(len(header))), header...))
}

func TestSendFillsChecksums(t *testing.T) {
	p := openRaw(t, "cx4lx")
	for _, want := range [][]byte{
		tcpFrame([6]byte{2}, "192.0.2.1:1", "192.0.2.9:2", 0, []byte("seven b")),
		tcpFrame([6]byte{2}, "[2001:db8::1]:1", "[2001:db8::9]:2", 7, []byte("seven b")),
	} {
		at, frame := p.buffer(len(want))
		copy(frame, want)
		if frame[len(frame)-11]++; want[14] == 0x45 {
			frame[24]++
		}
		p.post(prm.OpcodeSend, 0, ethSegment(0xc0, frame[:18]), p.data(at+18, len(frame)-18))
		if p.sendCQ.want(prm.CQEReq); !bytes.Equal(p.wire[len(p.wire)-1], want) {
			t.Errorf("sent %x, want %x", p.wire[len(p.wire)-1], want)
		}
	}
	p.post(prm.OpcodeSend, 0, ethSegment(0, nil), p.data(p.alloc(64), 64))
	p.post(prm.OpcodeNop, 0)
	if e := p.sendCQ.want(prm.CQEReqErr, 0x01); e[54] != 0x68 {
		t.Errorf("a send with no inline header completed as %x", e)
	}
	p.sendCQ.want(prm.CQEReqErr, 0x05)
}

func TestMultiPacketSend(t *testing.T) {
	for profile, offered := range map[string]bool{"cx6dx": true, "cx4lx": false} {
		p := openRaw(t, profile)
		at, long := p.buffer(200)
		short := bytes.Repeat([]byte{2}, 20)
		p.post(prm.OpcodeEnhancedMpsw, 0, ethSegment(0, nil), inline(short), p.data(at, len(long)))
		if !offered {
			p.sendCQ.want(prm.CQEReqErr, 0x02)
		} else if p.sendCQ.want(prm.CQEReq); !slices.EqualFunc(p.wire, [][]byte{append(short, make([]byte, 40)...), long}, bytes.Equal) {
			t.Errorf("sent %x", p.wire)
		}
	}
}

func TestSteeringChecks(t *testing.T) {
	p := openRaw(t, "")
	outside := set(p.entryIn(0, prm.FteMatchSetLyr24.TCPDport, 1), in(in(prm.SetFteIn.FlowContext, prm.FlowContext.MatchValue), prm.FteMatchSetLyr24.Frag), 1)
	for syndrome, out := range map[uint32][]byte{
		0x7e1580: p.wantRefusal("mask is zero", prm.CmdOpCreateFlowGroup, p.groupIn(1, nil)),
		0x17faa8: p.wantRefusal("not enabled", prm.CmdOpCreateFlowGroup, p.groupIn(1, []byte{0: 1, 128: 1})),
		0x3ad328: p.wantRefusal("outside", prm.CmdOpSetFlowTableEntry, outside),
	} {
		if be.Uint32(out[4:]) != syndrome {
			t.Errorf("reply %x, want syndrome %#x", out[:8], syndrome)
		}
	}
	p.wantRefusal("no TIR", prm.CmdOpSetFlowTableEntry, p.entryIn(999))
	p.wantRefusal("in use", prm.CmdOpDestroyFlowTable, build(64, prm.DestroyFlowTableIn.TableID, p.table))
}

func TestDestinations(t *testing.T) {
	for profile, mayMix := range map[string]bool{"cx6dx": true, "cx4lx": false} {
		p := openRaw(t, profile)
		next := prm.CreateFlowTableOut.TableID.Get(p.do(prm.CmdOpCreateFlowTable, build(64, in(prm.CreateFlowTableIn.FlowTableContext, prm.FlowTableContext.Level), 1)))
		tir := uint64(prm.IfcFlowDestinationTypeTIR<<24|p.newTIR(prm.TIRC.InlineRQN, p.newRQ(p.newCQ(4)).number)) << 32
		table := (prm.IfcFlowDestinationTypeFlowTable<<24 | next) << 32
		entry := set(p.entryIn(0)[:prm.SetFteIn.ByteSize], in(prm.SetFteIn.FlowContext, prm.FlowContext.DestinationListSize), 2)
		leading := func(first, second uint64) []byte {
			return be.AppendUint64(be.AppendUint64(slices.Clone(entry), first), second)
		}
		p.wantRefusal("follows a table", prm.CmdOpSetFlowTableEntry, leading(table, tir))
		if mayMix {
			p.do(prm.CmdOpSetFlowTableEntry, leading(tir, table))
		} else {
			p.wantRefusal("nic_rx_multi_path_tirs", prm.CmdOpSetFlowTableEntry, leading(tir, table))
		}
	}
}

func TestL2EntryIsNotOverwritten(t *testing.T) {
	d := open(t, Config{})
	d.do(prm.CmdOpSetL2TableEntry, nil)
	d.wantRefusal("has an entry", prm.CmdOpSetL2TableEntry, nil)
	d.do(prm.CmdOpDeleteL2TableEntry, nil)
	d.do(prm.CmdOpSetL2TableEntry, nil)
}

func TestVFMustAskForBroadcasts(t *testing.T) {
	p := openRaw(t, "vf")
	q := p.newRQ(p.newCQ(4))
	p.steer(q)
	q.receive(p.data(p.alloc(100), 100))
	broadcast := bytes.Repeat([]byte{0xff}, 60)
	p.lan.Inject(broadcast)
	q.recvCQ.wantEmpty()
	p.modifyVport(prm.ModifyNICVportFieldSelect.Promisc, prm.NICVportContext.PromiscMc, 1)
	p.lan.Inject(broadcast)
	q.recvCQ.want(prm.CQERespSend)
}

func TestReceive(t *testing.T) {
	p := openRaw(t, "")
	counters := prm.AllocQCounterOut.CounterSetID.Get(p.do(prm.CmdOpAllocQCounter, nil))
	web, rest := p.newRQ(p.newCQ(8), prm.RQC.CounterSetID, counters), p.newRQ(p.newCQ(8), prm.RQC.Vsd, 1)
	p.steer(web, prm.FteMatchSetLyr24.TCPDport, 80, prm.FteMatchSetLyr24.FirstVid, 7)
	p.steer(rest)
	at := p.alloc(cardPage)
	arrives := func(q *testQueue, frame, want []byte, checks, kind byte, tag uint32) {
		t.Helper()
		q.receive(p.data(at, 2000))
		p.lan.Inject(frame)
		if e := q.recvCQ.want(prm.CQERespSend); !bytes.Equal(p.at(at, byteCount(e)), want) || e[28] != checks || e[29] != kind || be.Uint32(e[56:]) != tag {
			t.Errorf("received %x with completion %x", p.at(at, byteCount(e)), e)
		}
	}
	arrives(web, p.frameTo("80", 7, 33), p.frameTo("80", 0, 33), 7, 0x49, 100)
	other := p.frameTo("81", 7, 33)
	arrives(rest, other, other, 7, 0x48, 101)
	other[70]++
	arrives(rest, other, other, 3, 0x48, 101)

	p.lan.Inject(p.frameTo("80", 7, 33))
	web.recvCQ.wantEmpty()
	if n := prm.QueryQCounterOut.OutOfBuffer.Get(p.do(prm.CmdOpQueryQCounter, build(32, prm.QueryQCounterIn.CounterSetID, counters))); n != 1 {
		t.Errorf("out_of_buffer is %d", n)
	}

	rest.receive(p.data(at, 2000))
	for first, promiscuity := range map[byte]field{4: prm.NICVportContext.PromiscUC, 5: prm.NICVportContext.PromiscMc} {
		other[0] = first
		p.lan.Inject(other)
		rest.recvCQ.wantEmpty()
		p.modifyVport(prm.ModifyNICVportFieldSelect.Promisc, promiscuity, 1)
		arrives(rest, other, other, 3, 0x48, 101)
	}
	p.lan.Inject(p.frameTo("81", 0, 1500)) // above the MTU
	rest.recvCQ.wantEmpty()
	data := p.accessRegister(prm.RegPpcnt, 1, build(256, prm.PpcntReg.LocalPort, 1))
	if got := in(prm.PpcntReg.CounterSet, prm.Eth8023CntrsGrpDataLayout.AFrameTooLongErrorsLow).Get(data); got != 1 {
		t.Errorf("%d frames were too long", got)
	}
}

// The values are those of Microsoft's "Verifying the RSS Hash Calculation".
func TestRSS(t *testing.T) {
	key := must(hex.DecodeString("6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa"))
	p := openRaw(t, "")
	queues := []*testQueue{p.newRQ(p.newCQ(4)), p.newRQ(p.newCQ(4))}
	list := be.AppendUint32(be.AppendUint32(nil, queues[0].number), queues[1].number)
	rqt := prm.CreateRQTOut.RQTN.Get(p.do(prm.CmdOpCreateRQT, append(build(272, prm.CreateRQTIn.RQTContext, build(240, prm.RQTC.RQTMaxSize, 2, prm.RQTC.RQTActualSize, 2)), list...)))
	for i, test := range []struct {
		from, to       string
		ipv6, selected int
		hash           uint32
	}{
		{"66.9.149.187:2794", "161.142.100.80:1766", 0, 15, 0x51ccc178},
		{"199.92.111.2:14230", "65.69.140.83:4739", 0, 15, 0xc626b0ea},
		{"24.19.198.95:12898", "12.22.207.184:38024", 0, 3, 0xd2d0a5de},
		{"38.27.205.30:48228", "209.142.163.6:2217", 0, 15, 0xafc7327f},
		{"[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", 1, 15, 0x40207d3d},
		{"[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", 1, 3, 0x2cc18cd5},
	} {
		tir := p.newTIR(prm.TIRC.DispType, 1, prm.TIRC.IndirectTable, rqt, prm.TIRC.RxHashFn, 2, prm.TIRC.RxHashToeplitzKey, key,
			prm.TIRC.RxHashFieldSelectorOuter, build(4, prm.RxHashFieldSelect.L3ProtType, test.ipv6, prm.RxHashFieldSelect.SelectedFields, test.selected))
		p.do(prm.CmdOpSetFlowTableEntry, p.entryIn(tir, prm.FteMatchSetLyr24.FirstVid, i+1))
		q := queues[test.hash%2]
		q.receive(p.data(p.alloc(100), 100))
		p.lan.Inject(tcpFrame(p.mac, test.from, test.to, uint16(i+1), nil))
		if got := be.Uint32(q.recvCQ.want(prm.CQERespSend)[12:]); got != test.hash {
			t.Errorf("%s: hash %#x, want %#x", test.from, got, test.hash)
		}
	}
}

// expand reads the next completion or run of them, as byte counts and stride indexes.
func (r *testRing) expand() (counts []uint32, strides []uint16) {
	first := r.index
	title := r.want(prm.CQERespSend)
	if title[63]>>2&3 != 3 {
		return []uint32{uint32(byteCount(title))}, []uint16{be.Uint16(title[60:])}
	}
	for i := range uint32(byteCount(title)) {
		mini := r.entry(first + max(1, i&^7))[i%8*8:]
		counts, strides = append(counts, be.Uint32(mini[4:])), append(strides, be.Uint16(mini[2:]))
	}
	for ; r.index < first+uint32(len(counts)); r.index++ {
		r.entry(r.index)[63] = 0xf0
	}
	putRecord(r.record, r.index)
	return counts, strides
}

func TestStridesAndCompression(t *testing.T) {
	const bufferSize = 64 << 9
	p := openRaw(t, "")
	q := p.newRQ(p.newCQ(7, prm.CQC.CQECompEn, 1, prm.CQC.MiniCQEResFormat, 3), in(prm.RQC.WQ, prm.WQ.WQType), 3)
	p.steer(q)
	buffers, current, fillers := p.alloc(40*bufferSize), uint64(0), 0
	for i := range uint64(40) {
		q.receive(make([]byte, 16), p.data(buffers+i*bufferSize, bufferSize))
	}
	for batch := range 20 {
		var want [][]byte
		for i := range 50 {
			want = append(want, p.frameTo("80", 0, 6+(batch*50+i)*37%1400))
			p.lan.Inject(want[i])
		}
		for len(want) > 0 {
			counts, strides := q.recvCQ.expand()
			for i, count := range counts {
				if count>>31 != 0 {
					fillers++
				} else if got := p.at(buffers+current*bufferSize+64*uint64(strides[i]), int(count&0xffff)); bytes.Equal(got, want[0]) {
					want = want[1:]
				} else {
					t.Fatalf("got %x, want %x", got, want[0])
				}
				current += uint64(uint32(strides[i])+count>>16&0x7fff) / 512
			}
		}
	}
	if s := p.card.Stats(); fillers == 0 || s.StridedFrames != 1000 || s.CompressedCompletions < 500 {
		t.Errorf("%d fillers; %+v", fillers, s)
	}
}
