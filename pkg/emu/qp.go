package emu

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

// Services and states of a QP.
const (
	serviceRC  = prm.QPStRC
	serviceUD  = prm.QPStUD
	serviceGSI = prm.QPStQp1
	serviceUMR = prm.QPStRegUMR // Linux's own queue for changing keys

	stateReset = prm.QPStateRst
	stateInit  = prm.QPStateInit
	stateRTR   = prm.QPStateRtr
	stateRTS   = prm.QPStateRts
	stateError = prm.QPStateErr

	gsiNumber = 1
	gsiQKey   = 0x80010000

	syndromeBadService = 0x48b5c0
)

// Values of cs_req and cs_res: Linux's include/linux/mlx5/qp.h and the driver's mlx5_ib.h.
var (
	requesterScatter = map[uint64]uint32{0: 0, 0x11: 32, 0x22: 64}
	responderScatter = map[uint64]uint32{0: 0, 1: 32, 2: 64}
)

type queuePair struct {
	object
	created []byte // the context as of CREATE_QP
	context []byte
	service uint64
	state   uint64
	domain  domain

	sq        sendQueue
	rq        *receiveQueue // nil if there is none
	shared    *sharedQueue
	receiveCQ *completionQueue
	flusher   flusher

	// The most bytes that go into a completion instead of a buffer.
	scatterReplies, scatterReceives uint32

	connection
	requester
	responder
}

// connection is what the transitions have set.
type connection struct {
	route      wire.Route
	routeIndex int // of the source address
	lidRoute   lidRoute
	loopback   bool
	remote     uint32
	mtu        uint32
	maxMessage uint64
	qkey       uint32
	rights     rights
	counters   *counterSet
}

func (q *queuePair) datagram() bool {
	return q.service == serviceUD || q.service == serviceGSI || q.service == serviceSMI
}

func init() {
	register(prm.CmdOpCreateQP, prm.CreateQPIn.Layout, prm.CreateQPOut.Layout, (*Card).createQP)
	register(prm.CmdOpDestroyQP, prm.DestroyQPIn.Layout, prm.DestroyQPOut.Layout, (*Card).destroyQP)
	register(prm.CmdOpQueryQP, prm.QueryQPIn.Layout, prm.QueryQPOut.Layout, (*Card).queryQP)
}

func (c *Card) createQP(cmd *command) error {
	context := prm.CreateQPIn.QPC.Bytes(cmd.in)
	q := &queuePair{created: context, context: slices.Clone(context), service: prm.QPC.St.Get(context)}
	switch {
	case !slices.Contains([]uint64{serviceRC, serviceUD, serviceGSI, serviceUMR}, q.service) && (q.service != serviceSMI || c.ib == nil):
		return refuse(badParameter, "service type %#x is not offered on this port", q.service).with(syndromeBadService)
	case q.service == serviceGSI && c.gsi != nil, q.service == serviceSMI && c.smi != nil:
		return refuse(resourceBusy, "the port already has its QP0 or QP1")
	}
	uses, err := c.linkQP(q)
	if err == nil {
		err = cmp.Or(c.layOutQP(q, prm.CreateQPIn.PAS.Bytes(cmd.in)), q.readScatter(),
			within(prm.QPC.PmState, context, prm.QPPmMigrated, prm.QPPmMigrated), within(prm.QPC.WQSignature, context, 0, 0),
			within(prm.QPC.TsFormat, context, 0, 0), within(prm.CreateQPIn.OptParamMask, cmd.in, 0, 0))
	}
	if err == nil {
		err = c.reservePages(cmd)
	}
	if err == nil {
		err = c.qps.create(c, cmd, prm.CreateQPOut.QPN, q, uses...)
	}
	if err != nil {
		return err
	}
	q.domain = domain{prm.QPC.PD.Uint32(context), q.number}
	q.sq.owner, q.sq.work = q.base(), func() bool { return c.runQP(q) }
	q.flusher.flush = func() bool { return c.flushQP(q) }
	c.attachSender(&q.sq)
	switch q.service {
	case serviceGSI:
		c.gsi = q
	case serviceSMI:
		c.smi = q
	}
	return nil
}

// linkQP finds the objects that a QP uses.
func (c *Card) linkQP(q *queuePair) ([]*object, error) {
	pd, noPD := c.pds.get(prm.QPC.PD.Uint32(q.context))
	var noUAR, noSendCQ, noReceiveCQ, noRMP error
	q.sq.uar, noUAR = c.uars.get(prm.QPC.UARPage.Uint32(q.context))
	q.sq.cq, noSendCQ = c.cqs.get(prm.QPC.CQNSnd.Uint32(q.context))
	q.receiveCQ, noReceiveCQ = c.cqs.get(prm.QPC.CQNRcv.Uint32(q.context))
	switch prm.QPC.RQType.Get(q.context) {
	case prm.SRQRQ:
		q.shared, noRMP = c.rmps.get(prm.QPC.SrqnRMPNXrqn.Uint32(q.context))
	case prm.NonZeroRQ, prm.ZeroLenRQ:
	default:
		noRMP = refuse(badParameter, "no such rq_type")
	}
	if q.service == serviceUMR { // Linux names its domain only in the transitions
		pd, noPD = &object{}, nil
	}
	if err := cmp.Or(noPD, noUAR, noSendCQ, noReceiveCQ, noRMP); err != nil {
		return nil, err
	}
	uses := []*object{pd, q.sq.cq.base(), q.receiveCQ.base()}
	if q.shared != nil {
		q.rq, uses = &q.shared.receiveQueue, append(uses, q.shared.base())
	}
	return uses, nil
}

// layOutQP finds the receive ring and, after it, the send ring.
func (c *Card) layOutQP(q *queuePair, list []byte) error {
	context, records := q.context, prm.QPC.DbrAddr.Get(q.context)
	sq := &q.sq
	sq.logSize, sq.userIndex, sq.record = prm.QPC.LogSQSize.Get(context), prm.QPC.UserIndex.Uint32(context), record{iova: records + 4}
	own := prm.QPC.RQType.Get(context) == prm.NonZeroRQ
	if own {
		q.rq = &receiveQueue{
			logSize: prm.QPC.LogRQSize.Get(context), logStride: 4 + prm.QPC.LogRQStride.Get(context),
			record: record{iova: records}, pd: prm.QPC.PD.Uint32(context),
		}
		sq.start = 1 << (q.rq.logSize + q.rq.logStride)
		widest := uint64(bits.Len64(c.capability(prm.CmdHCACap.MaxWQESzRQ)/segmentSize) - 1)
		if err := cmp.Or(within(prm.QPC.LogRQStride, context, 0, widest), need(sq.start >= basicBlock, "the RQ is under 64 bytes")); err != nil {
			return err
		}
	}
	size := sq.start
	if !prm.QPC.NoSQ.Bool(context) {
		size += basicBlock << sq.logSize
	}
	var err error
	sq.ring, err = c.newRing("QP", list, prm.QPC.LogPageSize.Get(context), prm.QPC.PageOffset.Get(context), size)
	if own {
		q.rq.ring = sq.ring
	}
	return cmp.Or(err, c.checkRecord(records), c.checkRecord(records+4))
}

func (q *queuePair) readScatter() error {
	var knownRequest, knownResponse bool
	q.scatterReplies, knownRequest = requesterScatter[prm.QPC.CsReq.Get(q.context)]
	q.scatterReceives, knownResponse = responderScatter[prm.QPC.CsRes.Get(q.context)]
	return cmp.Or(need(knownRequest && knownResponse, "no such cs_req or cs_res"),
		need(2*uint64(q.scatterReplies) <= q.sq.cq.entrySize && 2*uint64(q.scatterReceives) <= q.receiveCQ.entrySize,
			"scattering 64 bytes needs 128-byte completions"))
}

func (c *Card) findQP(number uint32) (*queuePair, error) {
	if q := c.qps.items[number]; q != nil {
		return q, nil
	}
	return nil, refuse(badState, "there is no QP %#x", number).with(syndromeNoSuchQP)
}

func (c *Card) destroyQP(cmd *command) error {
	q, err := c.findQP(prm.DestroyQPIn.QPN.Uint32(cmd.in))
	if err != nil {
		return err
	}
	c.resetQP(q)
	c.detachSender(&q.sq)
	switch q {
	case c.gsi:
		c.gsi = nil
	case c.smi:
		c.smi = nil
	}
	_, err = c.qps.remove(c, q.number)
	c.releasePages()
	return err
}

func (c *Card) queryQP(cmd *command) error {
	q, err := c.findQP(prm.QueryQPIn.QPN.Uint32(cmd.in))
	if err != nil {
		return err
	}
	context := prm.QueryQPOut.QPC.Bytes(cmd.out)
	copy(context, q.context)
	prm.QPC.State.Set(context, q.state)
	prm.QPC.NextSendPSN.Set(context, uint64(q.nextPSN&mask24))
	prm.QPC.NextRcvPSN.Set(context, uint64(q.expectedPSN&mask24))
	prm.QPC.HWSQWqebbCounter.Set(context, uint64(q.sq.fetched))
	prm.QPC.SwSQWqebbCounter.Set(context, uint64(q.sq.posted))
	return nil
}

func (c *Card) resetQP(q *queuePair) {
	c.latchDoorbells(&q.sq)
	if q.state == stateError {
		c.flushing = without(c.flushing, &q.flusher)
	}
	q.counters.hold(-1)
	q.state, q.context = stateReset, slices.Clone(q.created)
	q.connection, q.requester, q.responder = connection{}, requester{timed: q.timed}, responder{}
	q.sq.state, q.sq.posted, q.sq.fetched = sendStopped, 0, 0
	if q.rq != nil && q.shared == nil {
		q.rq.posted, q.rq.taken = 0, 0
	}
}

// failQP enters the error state, and flushes all that is outstanding.
func (c *Card) failQP(q *queuePair) {
	if q.state == stateError {
		return
	}
	q.state = stateError
	if !prm.QPC.NoSQ.Bool(q.context) {
		q.sq.state = sendFlushing
	}
	for _, r := range q.requests {
		c.failRequest(q, r, failFlushed)
	}
	if q.receiving {
		c.failReceive(q, failFlushed)
	}
	q.requests, q.cursor, q.replies, q.deadline = nil, 0, nil, 0
	c.startFlushing(&q.flusher)
	if q.shared != nil {
		c.raiseFor(prm.EventTypeSRQLastWQE, q.base())
	}
}

func (c *Card) flushQP(q *queuePair) bool {
	flushed := c.flushSends(&q.sq)
	for q.rq != nil && q.shared == nil && c.take(q.rq, &q.receive) {
		c.failReceive(q, failFlushed)
		flushed = true
	}
	return flushed
}
