package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

// receiveQueue is the ring of a QP, a shared queue or an Ethernet RQ.
type receiveQueue struct {
	ring
	logSize, logStride uint64
	linked             bool // each WQE names the next
	hasHead            bool // a segment comes before the scatter list
	record             record
	pd                 uint32

	posted, taken uint16
	next          uint16 // of a linked queue
}

// A receive is a WQE that has been taken from its ring.
type receive struct {
	counter  uint16
	list     []piece
	capacity uint64
}

func (c *Card) available(rq *receiveQueue) uint16 {
	word, ok := c.glance(&rq.record)
	if !ok || uint16(word) == rq.posted {
		return rq.posted - rq.taken
	}
	c.countDMA(4, fromHost)
	if ahead := uint16(word) - rq.taken; ahead > 1<<rq.logSize {
		c.violate("the receive doorbell record of a %s is %d entries ahead, in a ring of %d", rq.what, ahead, 1<<rq.logSize)
		return 0
	}
	rq.posted = uint16(word)
	return rq.posted - rq.taken
}

// take reads the next receive into r, and reports whether there was one.
func (c *Card) take(rq *receiveQueue, r *receive) bool {
	if rq.posted == rq.taken && c.available(rq) == 0 {
		return false
	}
	r.counter, r.list, r.capacity = rq.taken, r.list[:0], 0
	if rq.linked {
		r.counter = rq.next
	}
	var room [512]byte
	entry := room[:1<<rq.logStride]
	rq.taken++
	if !c.dma(rq.at(uint64(r.counter)&(1<<rq.logSize-1)<<rq.logStride), entry, fromHost, rq.what) {
		return true
	}
	if rq.hasHead { // struct mlx5_wqe_srq_next_seg
		rq.next, entry = be.Uint16(entry[2:]), entry[segmentSize:]
		if rq.linked && rq.next>>rq.logSize != 0 {
			c.violate("entry %d of a %s links to %d, outside its ring", r.counter, rq.what, rq.next)
		}
	}
	for ; len(entry) > 0; entry = entry[segmentSize:] {
		s := readSpan(entry)
		if s.key == terminatorKey {
			break
		}
		if s.key == 0 {
			c.violate("the scatter list in entry %d of a %s is short and has no terminator", r.counter, rq.what)
			break
		}
		r.list, r.capacity = append(r.list, piece{span: s}), r.capacity+uint64(s.length)
	}
	return true
}

// newReceiveQueue reads a work queue context, whose stride is an absolute shift.
func (c *Card) newReceiveQueue(what string, wq []byte) (receiveQueue, []*object, error) {
	rq := receiveQueue{
		logSize: prm.WQ.LogWQSz.Get(wq), logStride: prm.WQ.LogWQStride.Get(wq),
		record: record{iova: prm.WQ.DbrAddr.Get(wq)}, pd: prm.WQ.PD.Uint32(wq),
	}
	kind := prm.WQ.WQType.Get(wq)
	rq.linked = kind == prm.WQTypeLinkedList || kind == prm.WQTypeLinkedListStridingRQ
	rq.hasHead = kind != prm.WQTypeCyclic
	pd, noPD := c.pds.get(rq.pd)
	uses := []*object{pd}
	if rq.pd == 0 && rq.logSize == 0 { // Linux's queue for dropping frames, to which nothing is posted
		uses, noPD = nil, nil
	}
	var badRing error
	rq.ring, badRing = c.newRing(what, prm.WQ.PAS.Bytes(wq), prm.WQ.LogWQPgSz.Get(wq), prm.WQ.PageOffset.Get(wq), 1<<(rq.logSize+rq.logStride))
	return rq, uses, cmp.Or(noPD, within(prm.WQ.LogWQSz, wq, 0, c.capability(prm.CmdHCACap.LogMaxWQSz)),
		within(prm.WQ.LogWQStride, wq, c.capability(prm.CmdHCACap.LogMinStrideSzRQ), c.capability(prm.CmdHCACap.LogMaxStrideSzRQ)),
		need(!rq.hasHead || rq.logStride > 4, "the stride leaves no room for a data segment"),
		within(prm.WQ.WQSignature, wq, 0, 0), c.checkRecord(rq.record.iova), badRing)
}

// sharedQueue is an RMP, which is what a shared receive queue is at ISSI 1.
type sharedQueue struct {
	object
	receiveQueue
	context []byte
	limit   uint16 // raise an event when fewer receives are left; 0 if not armed
}

func init() {
	register(prm.CmdOpCreateRMP, prm.CreateRMPIn.Layout, prm.CreateRMPOut.Layout, (*Card).createRMP)
	register(prm.CmdOpModifyRMP, prm.ModifyRMPIn.Layout, prm.ModifyRMPOut.Layout, (*Card).modifyRMP)
	register(prm.CmdOpQueryRMP, prm.QueryRMPIn.Layout, prm.QueryRMPOut.Layout, (*Card).queryRMP)
	register(prm.CmdOpDestroyRMP, prm.DestroyRMPIn.Layout, prm.DestroyRMPOut.Layout, func(c *Card, cmd *command) error {
		return c.rmps.destroy(c, cmd, prm.DestroyRMPIn.RMPN)
	})
}

// tail returns a nested structure with the list that follows it.
func tail(f field, b []byte) []byte { return b[f.Offset/8:] }

func (c *Card) createRMP(cmd *command) error {
	context := tail(prm.CreateRMPIn.Ctx, cmd.in)
	wq := tail(prm.RMPC.WQ, context)
	rq, uses, err := c.newReceiveQueue("RMP", wq)
	err = cmp.Or(c.offers(prm.CmdHCACap.LogMaxRMP), within(prm.RMPC.State, context, prm.RMPCStateRdy, prm.RMPCStateRdy),
		within(prm.WQ.WQType, wq, prm.WQTypeLinkedList, prm.WQTypeLinkedList), err)
	if err != nil {
		return err
	}
	rmp := &sharedQueue{receiveQueue: rq, context: prm.CreateRMPIn.Ctx.Bytes(cmd.in), limit: uint16(prm.WQ.Lwm.Get(wq))}
	return c.rmps.create(c, cmd, prm.CreateRMPOut.RMPN, rmp, uses...)
}

func (c *Card) modifyRMP(cmd *command) error {
	rmp, err := c.rmps.get(prm.ModifyRMPIn.RMPN.Uint32(cmd.in))
	if err == nil && prm.RMPBitmask.Lwm.Bool(prm.ModifyRMPIn.Bitmask.Bytes(cmd.in)) {
		rmp.limit = uint16(prm.WQ.Lwm.Get(prm.RMPC.WQ.Bytes(prm.ModifyRMPIn.Ctx.Bytes(cmd.in))))
	}
	return err
}

func (c *Card) queryRMP(cmd *command) error {
	rmp, err := c.rmps.get(prm.QueryRMPIn.RMPN.Uint32(cmd.in))
	if err == nil {
		prm.WQ.Lwm.Set(prm.RMPC.WQ.Bytes(rmp.context), uint64(rmp.limit))
		copy(prm.QueryRMPOut.RMPContext.Bytes(cmd.out), rmp.context)
	}
	return err
}

func (c *Card) checkLimit(rmp *sharedQueue) {
	if rmp.limit != 0 && c.available(&rmp.receiveQueue) < rmp.limit {
		rmp.limit = 0
		c.raiseFor(prm.EventTypeSRQRQLimit, rmp.base())
	}
}
