//go:build linux

package emu

import (
	"os"
	"slices"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

func TestCreationRefusals(t *testing.T) {
	d := open(t, manual)
	for words, more := range map[string][]any{
		"no PD": {prm.QPC.PD, 1}, "no CQ": {prm.QPC.CQNRcv, 1}, "no UAR": {prm.QPC.UARPage, 1}, "no RMP": {prm.QPC.RQType, 1},
		"service type": {prm.QPC.St, 7}, "pm_state": {prm.QPC.PmState, 0}, "pages, and the list has": {prm.QPC.LogSQSize, 8},
		"not aligned": {prm.QPC.LogPageSize, 20}, "doorbell record": {prm.QPC.DbrAddr, 64}, "128-byte": {prm.QPC.CsReq, 0x22},
	} {
		_, in := d.qpIn(more...)
		d.wantRefusal(words, prm.CmdOpCreateQP, in)
	}
	at := d.alloc(1)
	for words, more := range map[string][]any{
		"log_page_size": {prm.Mkc.LogPageSize, 9}, "the list has": {prm.Mkc.Len, 8 << 20}, "not aligned": {prm.Mkc.LogPageSize, 30},
		"no PD": {prm.Mkc.PD, 1}, "is 0": {prm.Mkc.TranslationsOctwordSize, 0},
	} {
		d.wantRefusal(words, prm.CmdOpCreateMkey, d.keyIn(at, 1, more...))
	}
	d.newKey(0, 1, prm.Mkc.AccessMode10, 0, prm.Mkc.Length64, 1)
	d.wantViolation("remote rights")

	q := d.newQP()
	d.wantRefusal("in use", prm.CmdOpDestroyCQ, build(16, prm.DestroyCQIn.CQN, q.sendCQ.number))
	d.wantRefusal("in use", prm.CmdOpDeallocPD, build(16, prm.DeallocPDIn.PD, d.pd))
	d.wantRefusal("in use", prm.CmdOpDestroyEQ, build(16, prm.DestroyEQIn.EQNumber, d.events.number))
	d.do(prm.CmdOpDestroyQP, build(16, prm.DestroyQPIn.QPN, q.number))
	d.do(prm.CmdOpDestroyCQ, build(16, prm.DestroyCQIn.CQN, q.sendCQ.number))
	if out := d.wantRefusal("no QP", prm.CmdOp2rstQP, build(16, prm.QP2rstIn.QPN, q.number)); out[0] != 9 || be.Uint32(out[4:]) != 0x7ea02d {
		t.Errorf("reply %x is not a card's", out[:8])
	}
}

func TestQPsRunOutEarly(t *testing.T) {
	d := open(t, manual, func(d *driver) {
		d.do(prm.CmdOpSetHCACap, setCapsIn(capGeneral, set(d.generalCaps(1), prm.CmdHCACap.LogMaxQP, 4)))
	})
	_, in := d.qpIn()
	for range 14 {
		if number := prm.CreateQPOut.QPN.Get(d.do(prm.CmdOpCreateQP, in)); number < 1<<16 {
			t.Errorf("QP number %#x", number)
		}
	}
	d.wantRefusal("no more QPs", prm.CmdOpCreateQP, in)
}

func TestTransitionRefusals(t *testing.T) {
	d := open(t, Config{Profile: "cx4lx", Manual: true})
	q := d.newQP()
	d.wantRefusal("state 0", prm.CmdOpInit2rtrQP, q.transitionIn(q))
	d.wantRefusal("vhca_port_num", prm.CmdOpRst2initQP, q.transitionIn(q, inPath(prm.Ads.VhcaPortNum), 0))
	d.do(prm.CmdOpRst2initQP, q.transitionIn(q, prm.QPC.Rwe, 0))
	d.wantRefusal("opt_param_mask", prm.CmdOpInit2rtrQP, set(q.transitionIn(q), prm.Rst2initQPIn.OptParamMask, 0x40))
	for words, more := range map[string][]any{
		"mtu": {prm.QPC.MTU, 6}, "log_rra_max": {prm.QPC.LogRraMax, 5}, "source port": {inPath(prm.Ads.UDPSport), 4791},
		"no RoCEv2 address": {inPath(prm.Ads.SrcAddrIndex), 3}, "fl_rc_qp": {inPath(prm.Ads.Fl), 1}, "rlid": {inPath(prm.Ads.Rlid), 1},
	} {
		d.wantRefusal(words, prm.CmdOpInit2rtrQP, q.transitionIn(q, more...))
	}
	d.modifyVport(prm.ModifyNICVportFieldSelect.RoCEEn)
	d.wantRefusal("roce_en", prm.CmdOpInit2rtrQP, q.transitionIn(q))
	d.modifyVport(prm.ModifyNICVportFieldSelect.RoCEEn, prm.NICVportContext.RoCEEn, 1)

	// The right to write comes without its mask bit, and so is ignored.
	d.do(prm.CmdOpInit2rtrQP, q.transitionIn(q))
	d.wantRefusal("log_sra_max", prm.CmdOpRtr2rtsQP, q.transitionIn(q, prm.QPC.LogSraMax, 5))
	d.do(prm.CmdOpRtr2rtsQP, q.transitionIn(q, prm.QPC.MTU, 1))
	context := prm.QueryQPOut.QPC.Bytes(d.do(prm.CmdOpQueryQP, build(16, prm.QueryQPIn.QPN, q.number)))
	if prm.QPC.Rwe.Bool(context) || prm.QPC.MTU.Get(context) != 3 || prm.QPC.State.Get(context) != 3 {
		t.Errorf("context %x", context)
	}
}

func TestForcedLoopback(t *testing.T) {
	d := open(t, manual)
	d.modifyVport(prm.ModifyNICVportFieldSelect.RoCEEn)
	a, b := d.looped(inPath(prm.Ads.Fl), 1, prm.QPC.MTU, 5)
	exchange(a, b, 10000)
}

func TestDoorbellViolations(t *testing.T) {
	d := open(t, manual)
	otherUAR := prm.AllocUAROut.UAR.Get(d.do(prm.CmdOpAllocUAR, nil))
	for words, misuse := range map[string]func(q *testQueue, nop []byte){
		"record held 0": func(q *testQueue, nop []byte) { q.write(nop); q.store(0x800, nop) },
		"record held 2": func(q *testQueue, nop []byte) { q.write(nop); q.post(prm.OpcodeNop, 0); q.store(0x800, nop) },
		"WQE starts with": func(q *testQueue, nop []byte) {
			q.ring(nop)
			nop[3]++
			q.store(0x800, nop)
		},
		"has index 7": func(q *testQueue, nop []byte) {
			nop[2] = 7
			q.write(nop)
			q.post(prm.OpcodeNop, 0)
		},
		"has 0 segments": func(q *testQueue, nop []byte) {
			nop[7] = 0
			q.write(nop)
			q.post(prm.OpcodeNop, 0)
		},
		"rung through UAR": func(q *testQueue, _ []byte) {
			elsewhere := d.newQP(prm.QPC.UARPage, otherUAR)
			elsewhere.connect(q)
			elsewhere.post(prm.OpcodeNop, 0)
		},
		"no terminator": func(q *testQueue, _ []byte) {
			q.receive(d.data(base, 1), make([]byte, 16))
			q.post(prm.OpcodeSend, 0)
		},
		"not mapped": func(q *testQueue, _ []byte) {
			q.post(prm.OpcodeSend, 0, segment(1, d.newKey(1<<30, 1), 1<<30))
		},
	} {
		q := d.newQP()
		q.connect(q)
		misuse(q, q.wqe(prm.OpcodeNop, 0))
		d.wantViolation(words)
	}
}

func TestNothingMovesWithoutADoorbell(t *testing.T) {
	a, _ := open(t, manual).looped()
	nop := a.wqe(prm.OpcodeNop, 0)
	a.write(nop)
	putRecord(a.record[4:], 1)
	a.sendCQ.wantEmpty()
	before := a.card.Stats()
	a.store(0x900, nop)
	a.sendCQ.want(prm.CQEReq)
	after := a.card.Stats()
	got := []uint64{after.RegisterWrites - before.RegisterWrites, after.DMAReadBytes - before.DMAReadBytes, after.DMAWriteBytes - before.DMAWriteBytes}
	if want := []uint64{1, 4 + 64, 64}; !slices.Equal(got, want) {
		t.Errorf("register writes, bytes read and bytes written: %v, want %v", got, want)
	}
}

func TestOverwrittenStoresAreFound(t *testing.T) {
	a, b := open(t, manual).looped()
	for sequence := range uint32(6) {
		for _, q := range []*testQueue{a, b} {
			q.sendCQ.arm(sequence&3, 0)
			q.post(prm.OpcodeNop, 0)
		}
		for _, q := range []*testQueue{a, b} {
			q.sendCQ.want(prm.CQEReq)
			q.events.wantEvent(prm.EventTypeComp)
		}
		a.events.wantEmpty()
	}
}

func TestArming(t *testing.T) {
	d := open(t, manual)
	interrupt := must(d.card.Interrupts(1))[0]
	a, b := d.looped()
	send := func(flags byte) {
		b.receive()
		w := a.wqe(prm.OpcodeSend, 0)
		w[11] = flags
		a.ring(w)
		d.step()
	}
	send(0)
	d.events.wantEmpty()
	b.recvCQ.arm(0, 0) // with a completion waiting
	if e := d.events.wantEvent(prm.EventTypeComp); be.Uint32(e[56:]) != b.recvCQ.number {
		t.Errorf("event %x", e)
	}
	b.recvCQ.arm(0, 0)
	send(0)
	d.events.wantEmpty()
	b.recvCQ.arm(1, 1<<24)
	send(0)
	d.events.wantEmpty()
	send(2)

	if n := d.card.Stats().Interrupts; n != 0 {
		t.Errorf("%d interrupts from an EQ that was not armed", n)
	}
	d.card.WriteRegister(int(d.uar)*cardPage+0x40, d.events.number<<24|d.events.index)
	d.check(interrupt.SetReadDeadline(time.Now().Add(waitLimit)))
	must(interrupt.Read(make([]byte, 8)))
	d.events.wantEvent(prm.EventTypeComp)
}

func TestOverruns(t *testing.T) {
	d := open(t, manual)
	small := d.newCQ(1)
	q := d.newQP(prm.QPC.CQNSnd, small.number)
	q.connect(q)
	q.post(prm.OpcodeNop, 0)
	q.post(prm.OpcodeNop, 0)
	small.want(prm.CQEReq)
	q.post(prm.OpcodeNop, 0)
	d.events.wantEmpty()
	q.post(prm.OpcodeNop, 0)
	d.wantViolation("overran")
	if e := d.events.wantEvent(prm.EventTypeCQError); be.Uint32(e[32:]) != small.number || e[43] != 1 {
		t.Errorf("event %x", e)
	}

	d.newEQ(1, 1<<prm.EventTypeCmd)
	for range 3 {
		d.do(prm.CmdOpNop, nil)
	}
	d.wantViolation("overran")
}

func TestUARsFollowThePageSize(t *testing.T) {
	for uar4k, want := range [][2]int{{0x10 << 16, 0x11 << 16}, {0x10 << 12, 0x20 << 12}} {
		d := enable(t, manual)
		d.do(prm.CmdOpSetHCACap, setCapsIn(capGeneral, set(d.generalCaps(1), prm.CmdHCACap.LogUARPageSz, 4, prm.CmdHCACap.UAR4k, uar4k)))
		d.givePages(d.queryPages(2))
		d.do(prm.CmdOpInitHCA, make([]byte, 16))
		for _, offset := range want {
			d.uar = prm.AllocUAROut.UAR.Get(d.do(prm.CmdOpAllocUAR, nil))
			eq := d.newEQ(1, 0)
			must(d.card.MapBAR(offset, os.Getpagesize()))
			d.card.WriteRegister(offset+0x40, eq.number<<24) // a violation anywhere else
		}
	}
}

func TestUMR(t *testing.T) {
	d := open(t, manual)
	a, _ := d.looped()
	first, second := d.alloc(cardPage), d.alloc(cardPage)
	key := d.newKey(0, 1, prm.Mkc.Free, 1, prm.Mkc.UMREn, 1, prm.Mkc.TranslationsOctwordSize, 4)
	control := make([]byte, 48)
	control[0], control[5] = prm.UMRInline|prm.UMRCheckNotFree, 4
	be.PutUint64(control[8:], prm.MkeyMaskFree|prm.MkeyMaskLen|prm.MkeyMaskStartAddr|prm.MkeyMaskPageSize)
	context := build(64, prm.Mkc.StartAddr, 0x7fff, prm.Mkc.Len, 2, prm.Mkc.LogPageSize, 12)
	a.post(prm.OpcodeUMR, key, control, context, words(8, second|3, first|3, 0, 0, 0, 0, 0, 0))
	a.post(prm.OpcodeRDMAWrite, 0, remote(0x7fff, key), inline([]byte{1, 2}))
	a.post(prm.OpcodeUMR, key, control, context, make([]byte, 64))
	a.sendCQ.want(prm.CQEReq)
	a.sendCQ.want(prm.CQEReq)
	a.sendCQ.want(prm.CQEReqErr, 0x06)
	if d.at(second, cardPage)[cardPage-1] != 1 || d.at(first, 1)[0] != 2 {
		t.Error("the write missed the key's pages")
	}
}

func TestCompletionIndexWraps(t *testing.T) {
	a, _ := open(t, manual).looped()
	const start = 1<<24 - 512 // an even number of passes, so the ring looks new
	a.card.mu.Lock()
	a.card.cqs.items[a.sendCQ.number].produced = start
	a.card.mu.Unlock()
	a.sendCQ.index = start
	putRecord(a.sendCQ.record, start)
	for i := range uint32(1100) {
		a.sendCQ.arm(i&3, 0)
		a.events.wantEmpty()
		a.post(prm.OpcodeNop, 0)
		a.sendCQ.want(prm.CQEReq)
		a.events.wantEvent(prm.EventTypeComp)
		a.card.WriteRegister(int(a.uar)*cardPage+0x48, a.events.number<<24|a.events.index)
	}
}

func TestAStoreHiddenInACrowdIsFound(t *testing.T) {
	d := open(t, manual)
	queues := make([]*testQueue, 2*sweepStep+1)
	for i := range queues {
		queues[i] = d.newQP()
		queues[i].connect(queues[i])
	}
	for range 3 {
		for _, q := range queues {
			q.post(prm.OpcodeNop, 0)
		}
		for _, q := range queues {
			q.sendCQ.want(prm.CQEReq)
		}
	}
}
