package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

// After the control segment comes struct mlx5_wqe_eth_seg of Linux's include/linux/mlx5/qp.h.
const (
	ethChecksumFlags = segmentSize + 4
	ethSegmentSize   = segmentSize + 6 // TCP's, with segmentation offload
	ethInlineSize    = segmentSize + 12
	ethInline        = segmentSize + 14

	inlineL2 = ethernetHeader + vlanTagSize
)

// States of an SQ or RQ.
const (
	queueReset = prm.RQCStateRst
	queueReady = prm.RQCStateRdy
	queueError = prm.RQCStateErr
)

// ethernet is the objects of raw Ethernet.
type ethernet struct {
	domains    table[*object]
	tises      table[*sendInterface]
	sqs        table[*ethernetSQ]
	rqs        table[*ethernetRQ]
	rqts       table[*queueTable]
	tirs       table[*receiveInterface]
	flowTables table[*flowTable]
	flowGroups table[*flowGroup]
	root       *flowTable
	compressed []*completionQueue // those with completions held back
}

func newEthernet(c *Card) ethernet {
	return ethernet{
		domains: newTable[*object]("transport domain", 1, mask24, c.limit(prm.CmdHCACap.LogMaxTransportDomain)),
		tises:   newTable[*sendInterface]("TIS", 1, mask24, c.limit(prm.CmdHCACap.LogMaxTIS)),
		// Doorbells and events name these as they do QPs, so their numbers lie below those.
		sqs:        newTable[*ethernetSQ]("SQ", 0x1000, 0x7fff, c.limit(prm.CmdHCACap.LogMaxSQ)),
		rqs:        newTable[*ethernetRQ]("RQ", 0x8000, 0xffff, c.limit(prm.CmdHCACap.LogMaxRQ)),
		rqts:       newTable[*queueTable]("RQT", 1, mask24, c.limit(prm.CmdHCACap.LogMaxRQT)),
		tirs:       newTable[*receiveInterface]("TIR", 1, mask24, c.limit(prm.CmdHCACap.LogMaxTIR)),
		flowTables: newTable[*flowTable]("flow table", 0x40000, mask24, 1<<c.flowCap(prm.FlowTablePropLayout.LogMaxFtNum)),
		flowGroups: newTable[*flowGroup]("flow group", 1, mask24, mask24),
	}
}

// sendInterface is a TIS.
type sendInterface struct {
	object
	domain *object
}

type ethernetSQ struct {
	object
	sendQueue
	context []byte
	status  uint64
	tis     *sendInterface // nil on a queue that only changes keys
	domain  domain
	flusher flusher
	scratch []byte
}

func init() {
	register(prm.CmdOpAllocTransportDomain, prm.AllocTransportDomainIn.Layout, prm.AllocTransportDomainOut.Layout, func(c *Card, cmd *command) error {
		if err := c.offers(prm.CmdHCACap.EthNetOffloads); err != nil {
			return err
		}
		return c.domains.create(c, cmd, prm.AllocTransportDomainOut.TransportDomain, &object{})
	})
	register(prm.CmdOpDeallocTransportDomain, prm.DeallocTransportDomainIn.Layout, prm.DeallocTransportDomainOut.Layout, func(c *Card, cmd *command) error {
		return c.domains.destroy(c, cmd, prm.DeallocTransportDomainIn.TransportDomain)
	})
	register(prm.CmdOpCreateTIS, prm.CreateTISIn.Layout, prm.CreateTISOut.Layout, func(c *Card, cmd *command) error {
		d, err := c.domains.get(prm.TISC.TransportDomain.Uint32(prm.CreateTISIn.Ctx.Bytes(cmd.in)))
		if err != nil {
			return err
		}
		return c.tises.create(c, cmd, prm.CreateTISOut.TISN, &sendInterface{domain: d}, d)
	})
	register(prm.CmdOpDestroyTIS, prm.DestroyTISIn.Layout, prm.DestroyTISOut.Layout, func(c *Card, cmd *command) error {
		return c.tises.destroy(c, cmd, prm.DestroyTISIn.TISN)
	})
	register(prm.CmdOpCreateSQ, prm.CreateSQIn.Layout, prm.CreateSQOut.Layout, (*Card).createSQ)
	register(prm.CmdOpModifySQ, prm.ModifySQIn.Layout, prm.ModifySQOut.Layout, (*Card).modifySQ)
	register(prm.CmdOpQuerySQ, prm.QuerySQIn.Layout, prm.QuerySQOut.Layout, func(c *Card, cmd *command) error {
		q, err := c.sqs.get(prm.QuerySQIn.SQN.Uint32(cmd.in))
		if err == nil {
			prm.SQC.State.Set(q.context, q.status)
			copy(prm.QuerySQOut.SQContext.Bytes(cmd.out), q.context)
		}
		return err
	})
	register(prm.CmdOpDestroySQ, prm.DestroySQIn.Layout, prm.DestroySQOut.Layout, func(c *Card, cmd *command) error {
		q, err := c.sqs.remove(c, prm.DestroySQIn.SQN.Uint32(cmd.in))
		if err == nil {
			c.flushing = without(c.flushing, &q.flusher)
			c.detachSender(&q.sendQueue)
		}
		return err
	})
}

func (c *Card) createSQ(cmd *command) error {
	context := tail(prm.CreateSQIn.Ctx, cmd.in)
	wq := tail(prm.SQC.WQ, context)
	q := &ethernetSQ{context: prm.CreateSQIn.Ctx.Bytes(cmd.in)}
	q.logSize, q.userIndex, q.record = prm.WQ.LogWQSz.Get(wq), prm.SQC.UserIndex.Uint32(context), record{iova: prm.WQ.DbrAddr.Get(wq) + 4}
	pd, noPD := c.pds.get(prm.WQ.PD.Uint32(wq))
	var noUAR, noCQ, noTIS, badRing error
	q.uar, noUAR = c.uars.get(prm.WQ.UARPage.Uint32(wq))
	q.cq, noCQ = c.cqs.get(prm.SQC.CQN.Uint32(context))
	if prm.SQC.TISLstSz.Bool(context) {
		q.tis, noTIS = c.tises.get(prm.SQC.TISNum0.Uint32(context))
	}
	q.ring, badRing = c.newRing("SQ", prm.WQ.PAS.Bytes(wq), prm.WQ.LogWQPgSz.Get(wq), prm.WQ.PageOffset.Get(wq), basicBlock<<q.logSize)
	err := cmp.Or(c.offers(prm.CmdHCACap.LogMaxSQ), noPD, noUAR, noCQ, noTIS,
		within(prm.SQC.State, context, queueReset, queueReset), within(prm.SQC.TISLstSz, context, 0, 1), within(prm.SQC.TsFormat, context, 0, 0),
		within(prm.SQC.AllowMultiPktSendWQE, context, 0, 0), within(prm.WQ.WQType, wq, prm.WQTypeCyclic, prm.WQTypeCyclic),
		within(prm.WQ.LogWQStride, wq, 6, 6), within(prm.WQ.LogWQSz, wq, 0, c.capability(prm.CmdHCACap.LogMaxWQSz)), c.checkRecord(q.record.iova), badRing)
	if err != nil {
		return err
	}
	uses := []*object{pd, q.cq.base()}
	if q.tis != nil {
		uses = append(uses, q.tis.base())
	}
	if err := c.sqs.create(c, cmd, prm.CreateSQOut.SQN, q, uses...); err != nil {
		return err
	}
	q.owner, q.domain = q.base(), domain{pd.number, q.number}
	q.work, q.flusher.flush = func() bool { return c.runSQ(q) }, func() bool { return c.flushSends(&q.sendQueue) }
	c.attachSender(&q.sendQueue)
	return nil
}

// checkQueueStep allows the transitions of an SQ or RQ. The driver must know the present state.
func checkQueueStep(o *object, is, claimed, to uint64) error {
	if claimed != is {
		return refuse(badState, "%v is in state %d, not %d", o, is, claimed)
	}
	return need(to == queueReady && is != queueError || is != queueReset && (to == queueError || to == queueReset), "%v cannot go from state %d to %d", o, is, to)
}

func (c *Card) modifySQ(cmd *command) error {
	q, err := c.sqs.get(prm.ModifySQIn.SQN.Uint32(cmd.in))
	if err != nil {
		return err
	}
	to := prm.SQC.State.Get(prm.ModifySQIn.Ctx.Bytes(cmd.in))
	if err := cmp.Or(checkQueueStep(q.base(), q.status, prm.ModifySQIn.SQState.Get(cmd.in), to), within(prm.ModifySQIn.ModifyBitmask, cmd.in, 0, 0)); err != nil {
		return err
	}
	c.latchDoorbells(&q.sendQueue)
	switch to {
	case queueError:
		c.failSQ(q)
	case queueReady:
		q.status, q.state = to, sendRunning
	default:
		c.flushing = without(c.flushing, &q.flusher)
		q.status, q.state, q.posted, q.fetched = to, sendStopped, 0, 0
	}
	return nil
}

func (c *Card) failSQ(q *ethernetSQ) {
	if q.status == queueError {
		return
	}
	q.status, q.state = queueError, sendStopped
	if prm.SQC.FlushInErrorEn.Bool(q.context) {
		q.state = sendFlushing
		c.startFlushing(&q.flusher)
	}
}

func (c *Card) runSQ(q *ethernetSQ) (more bool) {
	for range burst {
		if q.state != sendRunning || q.fetched == q.posted {
			return false
		}
		w, ok := c.fetch(&q.sendQueue, q.scratch)
		f := failLocalOperation
		if q.scratch = w; ok {
			f = c.runEthernetWQE(q, w)
		}
		if f != 0 || w.has(wqeSignalled) {
			c.completeSend(&q.sendQueue, w, f, c.random.Uint32(), nil)
		}
		if f != 0 {
			c.failSQ(q)
		}
	}
	return true
}

func (c *Card) ethernetCap(f field) uint64 { return f.Get(c.caps[capEthernet]) }

func (c *Card) runEthernetWQE(q *ethernetSQ, w wqe) failure {
	switch opcode := w.opcode(); {
	case opcode == prm.OpcodeNop:
		return 0
	case opcode == prm.OpcodeUMR && prm.SQC.RegUMR.Bool(q.context):
		return c.runUMR(q.domain, w)
	case q.tis == nil || len(w) < 2*segmentSize || w[wqeOpMod] != 0:
	case opcode == prm.OpcodeSend || opcode == prm.OpcodeLso:
		return c.sendOne(q, w)
	case opcode == prm.OpcodeEnhancedMpsw && c.ethernetCap(prm.PerProtocolNetworkingOffloadCaps.EnhancedMultiPktSendWQE) != 0:
		return c.sendMany(q, w)
	}
	return failLocalOperation
}

func (c *Card) sendOne(q *ethernetSQ, w wqe) failure {
	inlined := int(be.Uint16(w[ethInlineSize:]))
	end := (ethInline + inlined + segmentSize - 1) &^ (segmentSize - 1)
	if end > len(w) { // which also refuses VLAN insertion, a flag in the same field
		return failLocalOperation
	}
	pieces, length, ok := readPieces(w[end:])
	length += uint64(inlined)
	segmented := w.opcode() == prm.OpcodeLso
	switch {
	case !ok:
		return failLocalOperation
	case c.profile.inlineMode == prm.InlineModeL2 && uint64(inlined) < min(inlineL2, length):
		return failInlineHeader
	case length < ethernetHeader, length > maxFrame && !segmented, length > 1<<c.ethernetCap(prm.PerProtocolNetworkingOffloadCaps.MaxLsoCap):
		return failLocalLength
	case length > uint64(len(c.payload)):
		c.payload = make([]byte, length)
	}
	frame := c.payload[:length]
	if !c.gather(q.domain, pieces, 0, frame[copy(frame, w[ethInline:][:inlined]):]) {
		return failLocalProtection
	}
	if segmented {
		return c.sendSegments(q, w, frame[:inlined], frame[inlined:])
	}
	c.sendFrame(q, frame, w[ethChecksumFlags])
	return 0
}

// sendMany sends a frame for each data segment.
func (c *Card) sendMany(q *ethernetSQ, w wqe) failure {
	pieces, _, ok := readPieces(w[2*segmentSize:])
	if !ok || len(pieces) == 0 || be.Uint16(w[ethInlineSize:]) != 0 {
		return failLocalOperation
	}
	for i, p := range pieces {
		if p.length < ethernetHeader || p.length > maxFrame {
			return failLocalLength
		}
		if !c.gather(q.domain, pieces[i:i+1], 0, c.payload[:p.length]) {
			return failLocalProtection
		}
		c.stats.MultiPacketFrames++
		c.sendFrame(q, c.payload[:p.length], w[ethChecksumFlags])
	}
	return 0
}

// sendSegments cuts up TCP data. Linux refuses a card that cannot.
func (c *Card) sendSegments(q *ethernetSQ, w wqe, header, data []byte) failure {
	const finish, push, windowReduced = 0x01, 0x08, 0x80
	size := int(be.Uint16(w[ethSegmentSize:]))
	if len(header) < ethernetHeader || size == 0 {
		return failLocalOperation
	}
	h := parseHeaders(header)
	if h.transport == nil || h.protocol != protocolTCP {
		return failLocalOperation
	}
	ipAt, tcpAt := cap(header)-cap(h.ip), cap(header)-cap(h.transport)
	for i := 0; i*size < len(data); i++ {
		c.frame = append(append(c.frame[:0], header...), data[i*size:min((i+1)*size, len(data))]...)
		ip, tcp := c.frame[ipAt:], c.frame[tcpAt:]
		if h.version == 4 {
			be.PutUint32(ip[2:], uint32(len(ip))<<16|uint32(be.Uint16(ip[4:])+uint16(i))) // length and id
		} else {
			be.PutUint16(ip[4:], uint16(len(ip)-ipv6Header))
		}
		be.PutUint32(tcp[4:], be.Uint32(tcp[4:])+uint32(i*size))
		if i > 0 {
			tcp[tcpFlags] &^= windowReduced
		}
		if (i+1)*size < len(data) {
			tcp[tcpFlags] &^= finish | push
		}
		c.sendFrame(q, c.frame, w[ethChecksumFlags])
	}
	return 0
}

func (c *Card) sendFrame(q *ethernetSQ, frame []byte, checksumFlags byte) {
	if checksumFlags != 0 {
		h := parseHeaders(frame)
		h.fillChecksums(checksumFlags)
	}
	if !c.mayTransmit(frame) {
		return
	}
	c.portCounts.vport[sent][trafficOf(frame)].add(frame)
	frame = c.pad(frame)
	multicast := isMulticast(frame)
	if multicast && !prm.NICVportContext.DisableMcLocalLb.Bool(c.port.vport) ||
		!multicast && !prm.NICVportContext.DisableUCLocalLb.Bool(c.port.vport) && c.ownsMAC([6]byte(frame)) {
		if c.inbox.push(frame, loopedFrom(q.tis.domain)); !multicast {
			return
		}
	}
	c.transmit(frame)
}
