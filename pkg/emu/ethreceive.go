package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

// A striding queue's contexts count from these, and its completions split their byte count:
// Linux's include/linux/mlx5/device.h.
const (
	logStridesBase    = 9
	logStrideSizeBase = 6
	fewestLogStrides  = 3  // with ext_stride_num_range
	leastLogBuffer    = 14 // MLX5_MPRQ_LOG_MIN_STRIDE_WQE_SIZE in DPDK
	cqeFiller         = 1 << 31
	cqeStridesShift   = 16
)

type ethernetRQ struct {
	object
	receiveQueue
	context   []byte
	status    uint64
	cq        *completionQueue
	userIndex uint32
	counters  *counterSet
	flusher   flusher
	receive   receive

	// A striding queue packs frames into one receive until its strides are used.
	strides, nextStride uint64 // strides is 0 on a plain queue
	logStrideSize       uint64
	shift               uint64
}

func init() {
	register(prm.CmdOpCreateRQ, prm.CreateRQIn.Layout, prm.CreateRQOut.Layout, (*Card).createRQ)
	register(prm.CmdOpModifyRQ, prm.ModifyRQIn.Layout, prm.ModifyRQOut.Layout, (*Card).modifyRQ)
	register(prm.CmdOpQueryRQ, prm.QueryRQIn.Layout, prm.QueryRQOut.Layout, func(c *Card, cmd *command) error {
		q, err := c.rqs.get(prm.QueryRQIn.RQN.Uint32(cmd.in))
		if err == nil {
			prm.RQC.State.Set(q.context, q.status)
			copy(prm.QueryRQOut.RQContext.Bytes(cmd.out), q.context)
		}
		return err
	})
	register(prm.CmdOpDestroyRQ, prm.DestroyRQIn.Layout, prm.DestroyRQOut.Layout, func(c *Card, cmd *command) error {
		q, err := c.rqs.remove(c, prm.DestroyRQIn.RQN.Uint32(cmd.in))
		if err == nil {
			c.flushing = without(c.flushing, &q.flusher)
			q.counters.hold(-1)
		}
		return err
	})
}

func (c *Card) createRQ(cmd *command) error {
	context := tail(prm.CreateRQIn.Ctx, cmd.in)
	wq := tail(prm.RQC.WQ, context)
	q := &ethernetRQ{context: prm.CreateRQIn.Ctx.Bytes(cmd.in), userIndex: prm.RQC.UserIndex.Uint32(context)}
	var uses []*object
	var badQueue, noCQ, noCounters error
	q.receiveQueue, uses, badQueue = c.newReceiveQueue("RQ", wq)
	q.cq, noCQ = c.cqs.get(prm.RQC.CQN.Uint32(context))
	q.counters, noCounters = c.findCounters(prm.RQC.CounterSetID.Uint32(context))
	err := cmp.Or(c.offers(prm.CmdHCACap.LogMaxRQ), noCQ, noCounters, within(prm.RQC.State, context, queueReset, queueReset),
		within(prm.RQC.MemRQType, context, 0, 0), within(prm.RQC.ScatterFcs, context, 0, 0), within(prm.RQC.TsFormat, context, 0, 0),
		within(prm.WQ.WQType, wq, 0, prm.WQTypeCyclicStridingRQ), badQueue, c.readStrides(q, wq))
	if err != nil {
		return err
	}
	q.flusher.flush = func() bool { return c.flushRQ(q) }
	if err := c.rqs.create(c, cmd, prm.CreateRQOut.RQN, q, append(uses, q.cq.base())...); err != nil {
		return err
	}
	q.counters.hold(1)
	return nil
}

func (c *Card) readStrides(q *ethernetRQ, wq []byte) error {
	if prm.WQ.WQType.Get(wq) < prm.WQTypeLinkedListStridingRQ {
		return nil
	}
	logStrides := logStridesBase + int(int8(prm.WQ.LogWQENumOfStrides.Get(wq)<<4)>>4) // the field is signed
	q.strides = 1 << logStrides
	q.logStrideSize, q.shift = logStrideSizeBase+prm.WQ.LogWQEStrideSize.Get(wq), 2*prm.WQ.TwoByteShiftEn.Get(wq)
	err := cmp.Or(c.offers(prm.CmdHCACap.StridingRQ), need(q.strides<<q.logStrideSize >= 1<<leastLogBuffer, "a buffer of strides is too small"))
	if logStrides < logStridesBase {
		return cmp.Or(c.offers(prm.CmdHCACap.ExtStrideNumRange), need(logStrides >= fewestLogStrides, "too few strides"), err)
	}
	return err
}

func (c *Card) modifyRQ(cmd *command) error {
	const setVSD, setCounters = prm.ModifyRQInModifyBitmaskVsd, prm.ModifyRQInModifyBitmaskRQCounterSetID
	q, err := c.rqs.get(prm.ModifyRQIn.RQN.Uint32(cmd.in))
	if err != nil {
		return err
	}
	given, mask := prm.ModifyRQIn.Ctx.Bytes(cmd.in), prm.ModifyRQIn.ModifyBitmask.Get(cmd.in)
	to, counters := prm.RQC.State.Get(given), q.counters
	if mask&setCounters != 0 {
		counters, err = c.findCounters(prm.RQC.CounterSetID.Uint32(given))
		err = cmp.Or(c.offers(prm.CmdHCACap.ModifyRQCounterSetID), err)
	}
	err = cmp.Or(err, checkQueueStep(q.base(), q.status, prm.ModifyRQIn.RQState.Get(cmd.in), to),
		need(mask&^(setVSD|setCounters) == 0, "modify_bitmask %#x asks for what the card does not offer", mask))
	if err != nil {
		return err
	}
	q.counters.hold(-1)
	q.counters = counters
	q.counters.hold(1)
	if mask&setVSD != 0 {
		prm.RQC.Vsd.Set(q.context, prm.RQC.Vsd.Get(given))
	}
	switch to {
	case queueError:
		c.failRQ(q)
	case queueReset:
		c.flushing = without(c.flushing, &q.flusher)
		q.posted, q.taken, q.next, q.nextStride = 0, 0, 0, 0
	}
	q.status = to
	return nil
}

func (c *Card) failRQ(q *ethernetRQ) {
	if q.status != queueError && prm.RQC.FlushInErrorEn.Bool(q.context) {
		c.startFlushing(&q.flusher)
	}
	q.status = queueError
}

func (c *Card) flushRQ(q *ethernetRQ) (flushed bool) {
	for ; q.nextStride != 0 || c.take(&q.receiveQueue, &q.receive); flushed = true {
		c.failFrame(q, failFlushed)
	}
	return flushed
}

// failFrame ends the receive that was taken.
func (c *Card) failFrame(q *ethernetRQ, f failure) {
	var e completion
	e.setFailure(f)
	if q.strides != 0 {
		be.PutUint16(e[cqeWQEID:], q.receive.counter)
	}
	q.nextStride = 0
	e.name(prm.CQERespErr, q.number, q.userIndex, q.receive.counter)
	c.complete(q.cq, &e, nil)
}

// receiveEthernet passes a frame through the vport's filter and the flow tables.
func (c *Card) receiveEthernet(frame []byte, from origin) {
	if c.root == nil || !c.vportAccepts([6]byte(frame)) {
		c.stats.FramesDropped++
		return
	}
	c.portCounts.vport[received][trafficOf(frame)].add(frame)
	a := arrival{headers: parseHeaders(frame), from: from}
	a.key = a.matchKey()
	if c.steer(c.root, &a); !a.delivered {
		c.stats.FramesDropped++
	}
}

func (c *Card) vportAccepts(mac [6]byte) bool {
	context := c.port.vport
	switch trafficOf(mac[:]) {
	case unicastTraffic:
		return c.ownsMAC(mac) || prm.NICVportContext.PromiscUC.Bool(context) || prm.NICVportContext.PromiscAll.Bool(context)
	case broadcastTraffic: // is one more group to the switch that a PF keeps for its VFs (Linux, esw_add_mc_addr)
		if !c.profile.virtual {
			return true
		}
	}
	return c.port.listed(prm.NvprtListTypeMc, mac) || prm.NICVportContext.PromiscMc.Bool(context) || prm.NICVportContext.PromiscAll.Bool(context)
}

// An arrival is a frame on its way through steering.
type arrival struct {
	headers
	key       matchKey
	from      origin
	flowTag   uint32
	delivered bool
}

// deliverFrame puts a frame in a queue, and completes e, which has the frame's hash.
func (c *Card) deliverFrame(q *ethernetRQ, a *arrival, e *completion) {
	if q.status != queueReady {
		return
	}
	frame := a.frame
	a.describe(e)
	if a.tag != 0 && !prm.RQC.Vsd.Bool(q.context) {
		e[cqeHeaderType] |= cqeVLANStripped
		copy(e[cqeVLAN:], frame[14:16])
		c.frame = append(append(c.frame[:0], frame[:12]...), frame[12+vlanTagSize:]...)
		frame = c.frame
	}
	length := uint64(len(frame))
	strides := (q.shift + length + 1<<q.logStrideSize - 1) >> q.logStrideSize
	if q.nextStride != 0 && q.nextStride+strides > q.strides {
		c.completeFrame(q, a, *e, cqeFiller, q.strides-q.nextStride)
	}
	if q.nextStride == 0 && !c.take(&q.receiveQueue, &q.receive) {
		q.counters.count(prm.QueryQCounterOut.OutOfBuffer)
		return
	}
	switch offset := q.nextStride<<q.logStrideSize + q.shift; {
	case offset+length > q.receive.capacity:
		c.failFrame(q, failLocalLength)
		c.failRQ(q)
	case !c.scatter(domain{q.pd, q.number}, q.receive.list, offset, frame):
		c.failFrame(q, failReceiveKey)
		c.failRQ(q)
	default:
		a.delivered = true
		if q.strides != 0 {
			c.stats.StridedFrames++
		}
		c.completeFrame(q, a, *e, uint32(length+q.shift), strides)
	}
}

func (c *Card) completeFrame(q *ethernetRQ, a *arrival, e completion, count uint32, strides uint64) {
	counter := q.receive.counter
	if q.strides != 0 {
		be.PutUint16(e[cqeWQEID:], counter)
		count, counter = count|uint32(strides)<<cqeStridesShift, uint16(q.nextStride)
		q.nextStride = (q.nextStride + strides) % q.strides
	}
	be.PutUint32(e[cqeByteCount:], count)
	e.name(prm.CQERespSend, a.flowTag, q.userIndex, counter) // the tag stands where a QP's number would
	c.compress(q.cq, &q.receiveQueue, &e)
}
