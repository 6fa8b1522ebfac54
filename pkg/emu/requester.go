package emu

import (
	"slices"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

// A psn is a packet sequence number that does not wrap. The wire carries its low 24 bits.
type psn int64

// nearest returns the psn closest to p that has the given low bits.
func (p psn) nearest(low uint32) psn { return p + psn(int32((low-uint32(p))<<8)>>8) }

const (
	sendWindow  = 128 // packets not yet acknowledged
	ackInterval = 32
	rnrForever  = 7

	// Cards also have a floor, and a process that plays a peer may not be running.
	shortestAckTimeout = 10 * time.Millisecond
)

// requester is the sending half of a QP. It goes back to the oldest unacknowledged
// packet on any loss, as chapter 9.7 of the InfiniBand specification has it.
type requester struct {
	requests []*request // fetched and not complete
	cursor   int        // the first with packets still to send

	oldestPSN psn // not yet acknowledged
	nextPSN   psn // to be sent
	sentPSN   psn // after the furthest ever sent
	freePSN   psn // after the last request
	rewoundTo psn // so that one gap causes one retry

	maxReads            int
	ackTimeout          time.Duration // 0 for none
	retries, rnrRetries uint64
	deadline            time.Duration // 0 for none
	paused              bool          // until the deadline, by an RNR NAK
	timed               bool          // listed in Card.timed
}

func (c *Card) ackTimeout(code uint64) time.Duration {
	if code == 0 {
		return 0
	}
	return max(4096*time.Nanosecond<<code, shortestAckTimeout, c.config.AckTimeout)
}

// rnrDelay decodes the timer of an RNR NAK: 0.01, 0.02, 0.03, 0.04, 0.06, 0.08 ms and so on, with 0 the longest.
func rnrDelay(code wire.Syndrome) time.Duration {
	const unit = 10 * time.Microsecond
	switch code &= 0x1f; code {
	case 0:
		return unit << 16
	case 1:
		return unit
	}
	return unit * time.Duration(2+code&1) << (code/2 - 1)
}

// runQP sends a burst of replies and requests.
func (c *Card) runQP(q *queuePair) (more bool) {
	if q.state == stateError {
		c.flushQP(q)
		return false
	}
	for range burst {
		replied := c.sendReply(q)
		if !c.advance(q) && !replied {
			return false
		}
	}
	return true
}

// advance takes one step in the send queue, and reports whether it could.
func (c *Card) advance(q *queuePair) bool {
	if q.state != stateRTS || q.paused || q.cursor == len(q.requests) && !c.fetchRequest(q) {
		return false
	}
	r := q.requests[q.cursor]
	if r.failure == 0 && (r.end > q.sentPSN || r.kind == localRequest) && !q.mayStart(r) {
		return false
	}
	if r.failure == 0 {
		r.failure = c.execRequest(q, r)
	}
	if r.failure == 0 && q.nextPSN >= r.end {
		q.cursor++
	}
	c.retire(q)
	return r.failure == 0
}

func (c *Card) fetchRequest(q *queuePair) bool {
	if q.sq.fetched == q.sq.posted {
		return false
	}
	r := &request{failure: failLocalOperation, first: q.freePSN}
	var ok bool
	if r.wqe, ok = c.fetch(&q.sq, nil); ok {
		r.failure = c.parse(q, r)
	}
	if r.failure == 0 {
		r.failure = c.checkKeys(q, r)
	}
	if r.kind != localRequest {
		q.freePSN += packetsFor(r.length, q.mtu)
	}
	r.end = q.freePSN
	if r.awaitsReply() && r.has(wqeSignalled) && r.length <= uint64(q.scatterReplies) {
		r.reply = make([]byte, r.length)
	}
	q.requests = append(q.requests, r)
	return true
}

// mayStart applies fences and the limit on reads and atomics in flight.
func (q *queuePair) mayStart(r *request) bool {
	if q.nextPSN-q.oldestPSN >= sendWindow && !r.awaitsReply() {
		return false
	}
	if !r.awaitsReply() && !r.has(wqeFence) {
		return true
	}
	reads := 0
	for _, earlier := range q.requests[:q.cursor] {
		if earlier.awaitsReply() {
			reads++
		}
	}
	return reads == 0 || reads < q.maxReads && !r.has(wqeFence)
}

// execRequest sends the next packet of a request, or does what needs none.
func (c *Card) execRequest(q *queuePair, r *request) failure {
	p := wire.Transport{BTH: wire.BTH{PSN: uint32(q.nextPSN) & mask24, AckRequest: true}}
	offset, after := uint64(q.nextPSN-r.first)*uint64(q.mtu), q.nextPSN+1
	p.RETH = wire.RETH{Address: r.remote.address + offset, Key: r.remote.key, Length: uint32(r.length - offset)}
	switch r.kind {
	case localRequest:
		again := r.ran
		if r.ran = true; again || r.opcode() != prm.OpcodeUMR {
			return 0
		}
		return c.runUMR(q.domain, r.wqe)
	case readRequest:
		p.Opcode, after = wire.ReadRequest, r.end
	case atomicRequest:
		r.atomic.encode(&p, r.remote)
	default:
		last := after == r.end
		p.Opcode, p.Payload = r.packetOpcode(offset == 0, last), c.payload[:min(uint64(q.mtu), r.length-offset)]
		p.Immediate, p.Invalidate = r.immediate(), r.immediate()
		p.Solicited, p.AckRequest = last && r.has(wqeSolicited), last || after%ackInterval == 0
		if !c.gather(q.domain, r.pieces, offset, p.Payload) {
			return failLocalProtection
		}
	}
	q.nextPSN, q.sentPSN = after, max(q.sentPSN, after)
	if r.kind == datagramRequest {
		q.oldestPSN = after
		return c.sendDatagram(q, r, &p)
	}
	c.sendToPeer(q, &p)
	if q.deadline == 0 {
		c.restartTimer(q)
	}
	return 0
}

// retire completes the requests that are done.
func (c *Card) retire(q *queuePair) {
	for len(q.requests) > 0 {
		r := q.requests[0]
		if r.failure != 0 {
			q.requests = q.requests[1:]
			c.failRequest(q, r, r.failure)
			c.failQP(q)
			return
		}
		if r.end > q.oldestPSN || r.kind == localRequest && !r.ran {
			return
		}
		q.requests[0] = nil
		q.requests, q.cursor = q.requests[1:], max(0, q.cursor-1)
		if r.has(wqeSignalled) {
			length := c.random.Uint32()
			if r.awaitsReply() {
				length = uint32(r.length)
			}
			c.completeSend(&q.sq, r.wqe, 0, length, r.reply)
		}
	}
}

func (c *Card) failRequest(q *queuePair, r *request, f failure) {
	q.counters.countFailure(requesterFailures, f)
	c.completeSend(&q.sq, r.wqe, f, 0, nil)
}

// abort fails the oldest request.
func (c *Card) abort(q *queuePair, f failure) {
	if len(q.requests) > 0 {
		q.requests[0].failure = f
		c.retire(q)
	}
}

func (c *Card) setDeadline(q *queuePair, after time.Duration) {
	q.deadline = c.transportTime() + after
	c.nextTimeout = min(c.nextTimeout, q.deadline)
	if !q.timed {
		q.timed, c.timed = true, append(c.timed, q)
	}
}

// restartTimer waits longer after each retry, up to the four times that the specification allows.
func (c *Card) restartTimer(q *queuePair) {
	q.deadline, q.paused = 0, false
	if q.ackTimeout != 0 && q.oldestPSN < q.nextPSN {
		c.setDeadline(q, q.ackTimeout<<min(q.retries, 2))
	}
}

func (c *Card) expireTimers() {
	if c.transportTime() < c.nextTimeout {
		return
	}
	timed := c.timed
	c.timed, c.nextTimeout = nil, never
	for _, q := range timed {
		switch q.timed = false; {
		case q.deadline == 0:
		case q.deadline > c.transportTime():
			c.setDeadline(q, q.deadline-c.transportTime())
		case q.paused:
			c.rewind(q)
		default:
			q.counters.count(prm.QueryQCounterOut.LocalAckTimeoutErr)
			c.retry(q)
		}
	}
}

func (c *Card) retry(q *queuePair) {
	if q.retries++; q.retries > prm.QPC.RetryCount.Get(q.context) {
		c.abort(q, failRetries)
		return
	}
	c.rewind(q)
}

func (c *Card) rewind(q *queuePair) {
	q.nextPSN, q.rewoundTo, q.cursor, q.deadline, q.paused = q.oldestPSN, q.oldestPSN, 0, 0, false
	c.schedule(&q.sq.task)
}

// progress notes that all packets before upTo have arrived.
func (c *Card) progress(q *queuePair, upTo psn) {
	if upTo <= q.oldestPSN {
		return
	}
	q.oldestPSN, q.nextPSN, q.retries, q.rnrRetries = upTo, max(q.nextPSN, upTo), 0, 0
	c.retire(q)
	if q.state == stateRTS {
		c.restartTimer(q)
		c.schedule(&q.sq.task)
	}
}

// acknowledge makes progress up to a PSN, but not past a reply that has not come. That reply
// was lost, so it retries and returns false.
func (c *Card) acknowledge(q *queuePair, upTo psn) bool {
	i := slices.IndexFunc(q.requests, func(r *request) bool { return r.first >= upTo || r.awaitsReply() })
	if i < 0 || max(q.requests[i].first, q.oldestPSN) >= upTo {
		c.progress(q, upTo)
		return q.state == stateRTS
	}
	c.progress(q, q.requests[i].first)
	if q.state == stateRTS && q.rewoundTo != q.oldestPSN {
		q.counters.count(prm.QueryQCounterOut.ImpliedNakSeqErr)
		c.retry(q)
	}
	return false
}

var nakFailures = map[wire.Syndrome]failure{
	wire.NAKInvalidRequest: failInvalidRequest, wire.NAKRemoteAccess: failRemoteAccess, wire.NAKRemoteOperation: failRemoteOperation,
}

// handleResponse takes an acknowledgement, or the reply to a read or atomic.
func (c *Card) handleResponse(q *queuePair, p *wire.Transport) {
	at := q.oldestPSN.nearest(p.PSN)
	if q.state != stateRTS || at < q.oldestPSN || at >= q.sentPSN {
		return
	}
	switch kind := p.AETH.Syndrome.Kind(); {
	case p.Opcode == wire.Acknowledge && kind == wire.ACK:
		c.midMessage = len(q.requests) > 0 && q.requests[0].end > at+1
		c.acknowledge(q, at+1)
	case !c.acknowledge(q, at):
	case kind == wire.ACK:
		c.takeReply(q, p, at)
	case kind == wire.RNRNAK:
		c.waitForReceiver(q, rnrDelay(p.AETH.Syndrome))
	case kind == wire.NAKSequence:
		q.counters.count(prm.QueryQCounterOut.PacketSeqErr)
		c.retry(q)
	case nakFailures[kind] != 0:
		c.abort(q, nakFailures[kind])
	}
}

func (c *Card) waitForReceiver(q *queuePair, delay time.Duration) {
	if q.paused {
		return
	}
	q.counters.count(prm.QueryQCounterOut.RNRNakRetryErr)
	q.rnrRetries++
	if limit := prm.QPC.RNRRetry.Get(q.context); limit != rnrForever && q.rnrRetries > limit {
		c.abort(q, failRNRRetries)
		return
	}
	q.paused, q.retries = true, 0
	c.setDeadline(q, delay)
}

func (c *Card) takeReply(q *queuePair, p *wire.Transport, at psn) {
	if len(q.requests) == 0 {
		return
	}
	r, data := q.requests[0], p.Payload
	offset := uint64(at-r.first) * uint64(q.mtu)
	switch atomic := p.Opcode == wire.AtomicAcknowledge; {
	case atomic && r.kind == atomicRequest:
		data = c.atomicReply(r, p.Original)
	case atomic || r.kind != readRequest || uint64(len(data)) != min(uint64(q.mtu), r.length-offset):
		c.abort(q, failBadResponse)
		return
	}
	if r.reply != nil {
		copy(r.reply, data)
	} else if !c.scatter(q.domain, r.pieces, offset, data) {
		c.abort(q, failLocalProtection)
		return
	}
	c.progress(q, at+1)
}
