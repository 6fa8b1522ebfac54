package mad

import (
	"context"
	"fmt"
	"time"
)

// sendBurst bounds the segments on the wire, whatever window the receiver grants.
const sendBurst = 64

// transfer is a message that is leaving in segments.
type transfer struct {
	headers *Datagram
	data    []byte
	each    int // bytes of data in a segment

	total, sent, acknowledged, windowEnd uint32
}

func newTransfer(headers *Datagram, data []byte) *transfer {
	from, _ := headers.MAD.Class().data()
	each := Size - from
	return &transfer{headers: headers, data: data, each: each, total: uint32(max(1, (len(data)+each-1)/each)), windowEnd: 1}
}

func (t *transfer) segment(n uint32) Datagram {
	h := rmppHeader{kind: rmppData, segment: n}
	padding := t.total*uint32(t.each) - uint32(len(t.data))
	if n == 1 {
		h.flags, h.length = rmppFirst, t.total*rmppPayload-padding
	}
	if n == t.total {
		h.flags, h.length = h.flags|rmppLast, rmppPayload-padding
	}
	d := t.headers.withRMPP(h)
	copy(d.MAD[Size-t.each:], t.data[int(n-1)*t.each:])
	return d
}

// due appends the segments that the window allows. A receiver acknowledges only
// at the end of its window, so more is true if it must be filled in several bursts.
func (t *transfer) due(batch []Datagram) (_ []Datagram, more bool) {
	end := min(t.windowEnd, t.total)
	for t.sent < end && len(batch) < sendBurst {
		t.sent++
		batch = append(batch, t.segment(t.sent))
	}
	return batch, t.sent < end
}

// acknowledge takes a control packet that is not a STOP or an ABORT.
func (t *transfer) acknowledge(h rmppHeader) (progress bool, fault rmppStatus) {
	switch {
	case h.version != rmppVersion:
		return false, rmppBadVersion
	case h.kind != rmppAck:
		return false, rmppBadKind
	case h.status != 0:
		return false, rmppBadStatus
	case h.length < h.segment:
		return false, rmppWindowTooSmall
	case h.segment > min(t.total, t.windowEnd):
		return false, rmppSegmentTooBig
	}
	progress = h.segment > t.acknowledged
	t.acknowledged = max(t.acknowledged, h.segment)
	t.sent = max(t.sent, t.acknowledged)
	t.windowEnd = max(t.windowEnd, h.length)
	return progress, 0
}

// sendSegments sends data by RMPP and returns once the peer has all of it.
func (a *Agent) sendSegments(ctx context.Context, headers *Datagram, data []byte, timeout time.Duration, attempts int) error {
	key, control := a.transferKey(headers, false), make(chan rmppHeader, sendBurst)
	a.mu.Lock()
	if a.outbound[key] != nil {
		a.mu.Unlock()
		return fmt.Errorf("%w: a transfer with this TID is under way", ErrAborted)
	}
	a.outbound[key] = control
	a.mu.Unlock()
	defer func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.outbound, key)
	}()
	abort := func(s rmppStatus, cause error) error {
		last, cancel := context.WithTimeout(a.life, timeout)
		defer cancel()
		_ = a.send(last, []Datagram{headers.withRMPP(ending(s))}) // the peer also has a timer
		return cause
	}

	t := newTransfer(headers, data)
	timer := time.NewTimer(timeout)
	defer timer.Stop()
	var batch []Datagram
	for silent := 0; t.acknowledged < t.total; {
		for more := true; more; {
			batch, more = t.due(batch[:0])
			if err := a.send(ctx, batch); err != nil {
				return err
			}
		}
		select {
		case h := <-control:
			if h.kind == rmppStop || h.kind == rmppAbort {
				return abortError(h.status)
			}
			if progress, fault := t.acknowledge(h); fault != 0 {
				return abort(fault, fault.fault())
			} else if progress {
				silent = 0
				timer.Reset(timeout)
			}
		case <-timer.C:
			if silent++; silent == attempts {
				return abort(rmppTooManyRetries, ErrTimeout)
			}
			a.count(&a.stats.Retries, 1)
			t.sent = t.acknowledged
			timer.Reset(timeout)
		case <-ctx.Done():
			return abort(rmppUnspecified, context.Cause(ctx))
		case <-a.Done():
			return a.Err()
		}
	}
	return nil
}
