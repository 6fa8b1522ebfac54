package emu

import (
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

// responder is the receiving half of a QP.
type responder struct {
	expectedPSN psn
	messages    uint32 // the MSN
	nakSent     bool   // for expectedPSN

	// The message that has begun to arrive.
	arriving  requestKind
	arrived   uint64
	target    span // of a write
	receive   receive
	receiving bool // receive is taken and not complete

	replies []reply
	atomics []reply // the latest, so that a repeated one is answered and not run
}

// A reply waits its turn, since an acknowledgement may not overtake the data of a read.
type reply struct {
	opcode   wire.Opcode // ReadResponseFirst until a read has begun
	psn      psn
	syndrome wire.Syndrome
	messages uint32
	original uint64
	source   span
	repeated bool
}

func (c *Card) queueReply(q *queuePair, r reply) {
	r.messages = q.messages
	if last := len(q.replies) - 1; last >= 0 && r.opcode == wire.Acknowledge && q.replies[last].opcode == wire.Acknowledge &&
		q.replies[last].syndrome == wire.ACKWithoutCredits {
		q.replies = q.replies[:last] // the later one says as much
	}
	q.replies = append(q.replies, r)
	if len(q.replies) == 1 && r.opcode != wire.ReadResponseFirst {
		c.sendReply(q)
	} else {
		c.schedule(&q.sq.task)
	}
}

func (c *Card) answer(q *queuePair, at psn, syndrome wire.Syndrome) {
	c.queueReply(q, reply{opcode: wire.Acknowledge, psn: at, syndrome: syndrome})
}

// sendReply sends one packet of the oldest reply, and reports whether there was any.
func (c *Card) sendReply(q *queuePair) bool {
	if len(q.replies) == 0 {
		return false
	}
	r := &q.replies[0]
	p := wire.Transport{
		BTH:  wire.BTH{Opcode: r.opcode, PSN: uint32(r.psn) & mask24},
		AETH: wire.AETH{Syndrome: r.syndrome, MSN: r.messages}, Original: r.original,
	}
	if r.opcode == wire.ReadResponseFirst || r.opcode == wire.ReadResponseMiddle {
		p.Payload = c.payload[:min(q.mtu, r.source.length)]
		if !c.transfer(q.domain, r.source.key, r.source.address, p.Payload, remoteRead) {
			q.replies = nil
			c.reject(q, r.psn, wire.NAKRemoteAccess)
			return false
		}
		switch {
		case r.source.length > q.mtu:
		case r.opcode == wire.ReadResponseFirst:
			p.Opcode = wire.ReadResponseOnly
		default:
			p.Opcode = wire.ReadResponseLast
		}
		r.opcode, r.psn = wire.ReadResponseMiddle, r.psn+1
		r.source.address, r.source.length = r.source.address+uint64(q.mtu), r.source.length-uint32(len(p.Payload))
	}
	if p.Opcode.Last() {
		q.replies = slices.Delete(q.replies, 0, 1)
	}
	c.sendToPeer(q, &p)
	return true
}

// reject answers a request that cannot be served, which breaks the connection.
func (c *Card) reject(q *queuePair, at psn, syndrome wire.Syndrome) {
	for c.answer(q, at, syndrome); len(q.replies) > 0; {
		c.sendReply(q)
	}
	switch {
	case q.state == stateError:
	case syndrome == wire.NAKRemoteAccess:
		q.counters.count(prm.QueryQCounterOut.RespRemoteAccessErrors)
		c.raiseFor(prm.EventTypeWQAccessError, q.base())
	case syndrome == wire.NAKInvalidRequest:
		q.counters.count(prm.QueryQCounterOut.RespRemoteInvalidRequest)
		c.raiseFor(prm.EventTypeWQInvalReqError, q.base())
	}
	c.failQP(q)
}

func kindOf(opcode wire.Opcode) requestKind {
	switch {
	case opcode <= wire.SendOnlyImmediate, opcode == wire.SendLastInvalidate, opcode == wire.SendOnlyInvalidate:
		return sendRequest
	case opcode <= wire.WriteOnlyImmediate:
		return writeRequest
	case opcode == wire.ReadRequest:
		return readRequest
	case opcode == wire.CompareSwap, opcode == wire.FetchAdd, opcode == maskedCompareSwap, opcode == maskedFetchAdd:
		return atomicRequest
	}
	return localRequest
}

// handleRequest takes a packet from the peer's requester.
func (c *Card) handleRequest(q *queuePair, p *wire.Transport) {
	at := q.expectedPSN.nearest(p.PSN)
	if at < q.expectedPSN {
		c.handleDuplicate(q, p, at)
		return
	}
	if at > q.expectedPSN {
		if !q.nakSent {
			q.nakSent = true
			q.counters.count(prm.QueryQCounterOut.OutOfSequence)
			c.answer(q, q.expectedPSN, wire.NAKSequence)
		}
		return
	}
	q.nakSent = false
	switch syndrome := c.serve(q, p, at); syndrome {
	case wire.ACK:
	case wire.RNRNAK:
		q.nakSent = true
		q.counters.count(prm.QueryQCounterOut.OutOfBuffer)
		c.answer(q, at, wire.RNRNAK|wire.Syndrome(prm.QPC.MinRNRNak.Get(q.context)))
	default:
		c.reject(q, at, syndrome)
	}
}

func (c *Card) serve(q *queuePair, p *wire.Transport, at psn) wire.Syndrome {
	kind, size := kindOf(p.Opcode), uint32(len(p.Payload))
	if kind == localRequest || size > q.mtu || !p.Opcode.Last() && size != q.mtu ||
		p.Opcode.First() && q.arriving != localRequest || !p.Opcode.First() && q.arriving != kind {
		return wire.NAKInvalidRequest
	}
	if p.Opcode.First() {
		q.arrived = 0
	}
	var syndrome wire.Syndrome
	switch kind {
	case readRequest:
		return c.serveRead(q, p, at)
	case atomicRequest:
		return c.serveAtomic(q, p, at)
	case writeRequest:
		syndrome = c.serveWrite(q, p)
	default:
		syndrome = c.serveSend(q, p)
	}
	if syndrome != wire.ACK {
		return syndrome
	}
	q.expectedPSN, q.arriving = at+1, kind
	if p.Opcode.Last() {
		q.arriving = localRequest
		q.messages++
	}
	if p.AckRequest || p.Opcode.Last() {
		c.answer(q, at, wire.ACKWithoutCredits)
	}
	return wire.ACK
}

func (c *Card) handleDuplicate(q *queuePair, p *wire.Transport, at psn) {
	q.counters.count(prm.QueryQCounterOut.DuplicateRequest)
	kind := kindOf(p.Opcode)
	if kind != readRequest && kind != atomicRequest {
		if p.AckRequest || p.Opcode.Last() {
			c.answer(q, q.expectedPSN-1, wire.ACKWithoutCredits)
		}
		return
	}
	// The requester has gone back, and will ask again for all that follows.
	q.replies = slices.DeleteFunc(q.replies, func(r reply) bool { return r.psn+packetsFor(uint64(r.source.length), q.mtu) > at })
	if kind == readRequest {
		if syndrome := c.startRead(q, p, at); syndrome != wire.ACK {
			c.reject(q, at, syndrome)
		}
	} else if i := slices.IndexFunc(q.atomics, func(r reply) bool { return r.psn == at }); i >= 0 {
		c.queueReply(q, q.atomics[i])
	}
}

// permits checks a remote access. An empty one needs no key.
func (c *Card) permits(q *queuePair, s span, wanted rights) bool {
	return q.rights&wanted != 0 && (s.length == 0 || c.authorize(q.domain, s, wanted) != nil)
}

// hasReplyRoom holds the peer to the number of reads and atomics that log_rra_max allows.
func (q *queuePair) hasReplyRoom() bool {
	room := 1 << prm.QPC.LogRraMax.Get(q.context)
	for _, r := range q.replies {
		if r.opcode != wire.Acknowledge && !r.repeated {
			room--
		}
	}
	return room > 0
}

func (c *Card) serveRead(q *queuePair, p *wire.Transport, at psn) wire.Syndrome {
	q.messages++
	syndrome := c.startRead(q, p, at)
	if syndrome == wire.ACK {
		q.counters.count(prm.QueryQCounterOut.RxReadRequests)
		q.expectedPSN = at + packetsFor(uint64(p.RETH.Length), q.mtu)
	}
	return syndrome
}

func (c *Card) startRead(q *queuePair, p *wire.Transport, at psn) wire.Syndrome {
	source := span{p.RETH.Length, p.RETH.Key, p.RETH.Address}
	switch {
	case uint64(source.length) > q.maxMessage, at == q.expectedPSN && !q.hasReplyRoom():
		return wire.NAKInvalidRequest
	case !c.permits(q, source, remoteRead):
		return wire.NAKRemoteAccess
	}
	c.queueReply(q, reply{opcode: wire.ReadResponseFirst, psn: at, syndrome: wire.ACKWithoutCredits, source: source, repeated: at < q.expectedPSN})
	return wire.ACK
}

func (c *Card) serveWrite(q *queuePair, p *wire.Transport) wire.Syndrome {
	if p.Opcode.First() {
		if q.target = (span{p.RETH.Length, p.RETH.Key, p.RETH.Address}); !c.permits(q, q.target, remoteWrite) {
			return wire.NAKRemoteAccess
		}
	}
	end, immediate := q.arrived+uint64(len(p.Payload)), p.Opcode.Headers()&wire.HasImmediate != 0
	switch {
	case end > uint64(q.target.length), p.Opcode.Last() && end != uint64(q.target.length):
		return wire.NAKInvalidRequest
	case immediate && !c.takeReceive(q):
		return wire.RNRNAK
	case !c.transfer(q.domain, q.target.key, q.target.address+q.arrived, p.Payload, remoteWrite):
		return wire.NAKRemoteAccess
	}
	if q.arrived = end; p.Opcode.Last() {
		q.counters.count(prm.QueryQCounterOut.RxWriteRequests)
	}
	if immediate {
		c.completeReceive(q, p, &completion{}, nil)
	}
	return wire.ACK
}

func (c *Card) serveSend(q *queuePair, p *wire.Transport) wire.Syndrome {
	if p.Opcode.First() && !c.takeReceive(q) {
		return wire.RNRNAK
	}
	offset := q.arrived
	q.arrived += uint64(len(p.Payload))
	var scattered []byte
	switch {
	case q.arrived > q.receive.capacity:
		c.failReceive(q, failLocalLength)
		return wire.NAKInvalidRequest
	case q.arrived <= uint64(q.scatterReceives):
		scattered = p.Payload
	case !c.fillReceive(q, offset, p.Payload):
		return wire.NAKRemoteOperation
	}
	if p.Opcode.Headers()&wire.HasInvalidate != 0 && !c.invalidate(q.domain, p.Invalidate) {
		c.failReceive(q, failMemoryOperation)
		return wire.NAKInvalidRequest
	}
	if p.Opcode.Last() {
		c.completeReceive(q, p, &completion{}, scattered)
	}
	return wire.ACK
}

func (c *Card) takeReceive(q *queuePair) bool {
	q.receiving = q.rq != nil && c.take(q.rq, &q.receive)
	if q.receiving && q.shared != nil {
		c.checkLimit(q.shared)
	}
	return q.receiving
}

// fillReceive writes into the receive that was taken, or fails it.
func (c *Card) fillReceive(q *queuePair, offset uint64, b []byte) bool {
	ok := c.scatter(domain{q.rq.pd, q.number}, q.receive.list, offset, b)
	if !ok {
		c.failReceive(q, failReceiveKey)
	}
	return ok
}

func (c *Card) completeReceive(q *queuePair, p *wire.Transport, e *completion, scattered []byte) {
	opcode := byte(prm.CQERespSend)
	switch has := p.Opcode.Headers(); {
	case has&wire.HasInvalidate != 0:
		opcode = prm.CQERespSendInv
		be.PutUint32(e[cqeImmediate:], p.Invalidate)
	case has&wire.HasImmediate != 0:
		if opcode = prm.CQERespSendImm; kindOf(p.Opcode) == writeRequest {
			opcode = prm.CQERespWrImm
		}
		be.PutUint32(e[cqeImmediate:], p.Immediate)
	case q.service == serviceGSI:
		be.PutUint32(e[cqeImmediate:], uint32(p.PKey))
	default:
		be.PutUint32(e[cqeImmediate:], c.random.Uint32())
	}
	if p.Solicited {
		e[cqeOwner] |= cqeSolicited
	}
	be.PutUint32(e[cqeByteCount:], uint32(q.arrived))
	c.endReceive(q, opcode, e, scattered)
}

func (c *Card) failReceive(q *queuePair, f failure) {
	q.counters.countFailure(responderFailures, f)
	var e completion
	e.setFailure(f)
	c.endReceive(q, prm.CQERespErr, &e, nil)
}

func (c *Card) endReceive(q *queuePair, opcode byte, e *completion, scattered []byte) {
	index := q.sq.userIndex
	if index == noUserIndex && q.shared != nil {
		index = q.shared.number
	}
	q.receiving = false
	e.name(opcode, q.number, index, q.receive.counter)
	c.complete(q.receiveCQ, e, scattered)
}
