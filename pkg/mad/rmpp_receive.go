package mad

import (
	"slices"
	"time"
)

const (
	receiveWindow = 32 // segments that a sender may have unacknowledged

	// At most maxAssembling unsolicited messages arrive at a time. Finished ones are
	// remembered, so that a repeated segment is acknowledged but not delivered again.
	maxAssembling = 16
	maxRemembered = 256
	// inboundIdle is how long a silent transfer keeps its place when others want it.
	inboundIdle = 5 * time.Second
)

// assembly is a message that is arriving in segments. It takes them in order
// only: a sender repeats everything after the last one acknowledged.
type assembly struct {
	first     Datagram
	data      []byte
	have      uint32 // segments so far
	windowEnd uint32
	complete  bool
	heard     time.Time
}

// add takes a data packet. It says whether to acknowledge now, or why the transfer must end.
func (r *assembly) add(d *Datagram, limit int) (acknowledge bool, fault rmppStatus) {
	h := d.MAD.rmpp()
	switch {
	case h.version != rmppVersion:
		return false, rmppBadVersion
	case h.status != 0:
		return false, rmppBadStatus
	case h.segment == 0 || (h.segment == 1) != (h.flags&rmppFirst != 0):
		return false, rmppBadSegment
	case h.segment <= r.have || r.complete:
		return true, 0
	case h.segment > r.have+1:
		return false, 0
	}
	if h.segment == 1 {
		r.first, r.windowEnd = *d, 1
	}
	from, _ := d.MAD.Class().data()
	data := d.MAD[from:]
	before := uint64(r.have) * rmppPayload
	promised := uint64(r.first.MAD.rmpp().length) // a sender that does not know says 0
	last := h.flags&rmppLast != 0
	if last {
		if h.length < uint32(from-rmppEnd) || h.length > rmppPayload || promised != 0 && promised != before+uint64(h.length) {
			return false, rmppBadLength
		}
		data = d.MAD[from : rmppEnd+h.length]
	} else if promised != 0 && promised <= before+rmppPayload {
		return false, rmppBadLength
	}
	if len(r.data)+len(data) > limit || promised/rmppPayload*uint64(Size-from) > uint64(limit) {
		return false, rmppNoResources
	}
	// The buffer grows with what has come, never with what was promised.
	r.data = append(r.data, data...)
	r.have, r.complete = h.segment, last
	if !last && r.have == r.windowEnd {
		r.windowEnd += receiveWindow
		return true, 0
	}
	return last, 0
}

func (r *assembly) acknowledgement() Datagram {
	return r.first.answerRMPP(rmppHeader{kind: rmppAck, segment: r.have, length: r.windowEnd})
}

// take moves the finished message into m.
func (r *assembly) take(m *Message) {
	m.decode(&r.first)
	m.Data, r.data = slices.Clip(r.data), nil
}

// assemble adds d to r and queues the packet that answers it.
func (a *Agent) assemble(r *assembly, d *Datagram, limit int) error {
	acknowledge, fault := r.add(d, limit)
	switch {
	case fault != 0:
		a.stats.Malformed++
		a.answers = append(a.answers, d.answerRMPP(ending(fault)))
		return fault.fault()
	case acknowledge:
		a.answers = append(a.answers, r.acknowledgement())
	}
	return nil
}

// responseSegment handles a data packet of a response. c is nil if nobody waits for it.
func (a *Agent) responseSegment(c *call, d *Datagram) {
	if c == nil {
		// Our last acknowledgement was lost, or the request was given up. Either way
		// the sender should stop repeating itself.
		if h := d.MAD.rmpp(); h.flags&rmppLast != 0 {
			a.answers = append(a.answers, d.answerRMPP(rmppHeader{kind: rmppAck, segment: h.segment, length: h.segment}))
		}
		return
	}
	if c.segments == nil {
		c.segments = new(assembly)
	}
	if err := a.assemble(c.segments, d, MaxMessage); err != nil {
		a.finish(c, err)
	} else if c.segments.complete {
		c.segments.take(&c.reply)
		a.finish(c, nil)
	}
}

func (a *Agent) unsolicitedSegment(h *handler, d *Datagram) {
	key, now := a.transferKey(d, true), time.Now()
	r := a.inbound[key]
	if r == nil || r.complete && now.Sub(r.heard) > inboundIdle {
		if d.MAD.rmpp().segment > 1 {
			a.stats.Stale++
			return
		}
		if !a.makeRoom(now) {
			a.stats.Overflowed++
			a.answers = append(a.answers, d.answerRMPP(ending(rmppNoResources)))
			return
		}
		r = new(assembly)
		a.inbound[key] = r
	}
	delivered := r.complete
	if !delivered && !h.hasRoom(len(r.data)+Size) {
		a.stats.Overflowed++ // left unacknowledged, so the sender tries again
		return
	}
	r.heard = now
	if a.assemble(r, d, MaxUnsolicited) != nil {
		delete(a.inbound, key)
	} else if r.complete && !delivered {
		m := new(Message)
		r.take(m)
		a.enqueue(h, m)
	}
}

// makeRoom forgets idle transfers and reports whether another may begin.
func (a *Agent) makeRoom(now time.Time) bool {
	var (
		assembling int
		oldest     *assembly
		oldestKey  transferKey
	)
	for key, r := range a.inbound {
		switch {
		case now.Sub(r.heard) > inboundIdle:
			delete(a.inbound, key)
		case !r.complete:
			assembling++
		case oldest == nil || r.heard.Before(oldest.heard):
			oldest, oldestKey = r, key
		}
	}
	if len(a.inbound) >= maxRemembered {
		delete(a.inbound, oldestKey)
	}
	return assembling < maxAssembling
}
