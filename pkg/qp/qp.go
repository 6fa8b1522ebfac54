// Package qp has the work queues: reliable connections ([RC]), datagrams ([UD]) and
// shared receive queues ([SRQ]). Make them through a port.Port.
//
// # Posting
//
// A post writes a request into a ring, and Ring or RingRecv tells the card of all
// that have been posted: post many, ring once. Neither takes a lock, allocates,
// makes a system call or reads a device register. A post that returns an error has
// changed nothing. Until a request ends, its memory is the card's; inline data is
// copied, and is the caller's again at once.
//
// # Ending
//
// Every accepted request ends exactly once, on the completion queue. A receive always
// gets its own completion. Any other request gets one if it is [Signalled], fails or
// is flushed; otherwise a later one's completion ends it too. The request that fills
// the queue is always signalled, so polling always makes room after [ErrFull].
//
// # Owners
//
// A work queue belongs to the goroutine that polls its completion queue. With two
// completion queues, sending and receiving may have an owner each. Connect, Err and
// Close are safe from any goroutine.
package qp

import (
	"cmp"
	"errors"
	"time"

	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Limits of a request. Its length is limited by [hca.MaxMessage].
const (
	MaxInline = 896 // bytes
	MaxSpans  = 30
)

// The default depths. With the slack that the send ring needs, each takes a power of two.
const (
	DefaultSendDepth = 240
	DefaultRecvDepth = 256
)

// Errors that refuse a post. See also those of [hca.Span.Check].
var (
	ErrFull          = errors.New("the queue is full: ring it, poll its completion queue and try again")
	ErrNotConnected  = errors.New("the queue pair is not connected")
	ErrTooManySpans  = errors.New("the request has too many spans")
	ErrInlineTooLong = errors.New("inline data is limited to 896 bytes")
	ErrAtomicSize    = errors.New("the span for an atomic's old value must be as long as the operand")
	ErrMisaligned    = errors.New("an atomic's target must be aligned to its size")
	ErrOverMTU       = errors.New("a datagram cannot be longer than the path's MTU")
	ErrBadRequest    = errors.New("the queue cannot carry out this request")
)

// ErrConnected is returned for connecting a queue pair twice without a Reset.
var ErrConnected = errors.New("the queue pair is already connected")

// Flags change how a request is carried out.
type Flags uint8

// The Flags, which can be combined. Their values are those in the control segment.
const (
	// Signalled asks for a completion. Leaving it off most requests spares the bus and the processor.
	Signalled Flags = 0x08
	// Solicited marks a message as one that should wake its receiver.
	Solicited Flags = 0x02
	// Fence holds the request back until all earlier reads and atomics have ended.
	Fence Flags = 0x80

	allFlags = Signalled | Solicited | Fence
)

// Config describes a queue pair. Through a port.Port, the zero value is a good one.
type Config struct {
	// Domain holds the regions that the queue pair and its peer may use. A port supplies its own.
	Domain *hca.Domain
	// Network finds the way to peers. A port supplies itself.
	Network Network

	// CQ takes the completions. If it is nil, the queue pair has one of its own, which closes with it.
	CQ *cq.Queue
	// RecvCQ, if set, takes those of receives instead.
	RecvCQ *cq.Queue
	// SRQ, if set, supplies the receives. They complete on its completion queue.
	SRQ *SRQ

	// SendDepth is the room for requests in flight, in slots of 64 bytes, and at least 16.
	// Most take one; see [Slots].
	SendDepth int
	// RecvDepth is how many receives may be posted.
	RecvDepth int
	// RecvSpans is the most spans in one receive. The default is 1.
	RecvSpans int

	// Class is how the network treats the packets. The default is the Network's.
	Class *TrafficClass

	// AckTimeout is how long an RC queue pair waits for its peer before it sends
	// again. It is rounded up to 4.096 µs times a power of two. The default is 67 ms.
	AckTimeout time.Duration
	// Retries is how often it sends again before it gives up: 1 to 7, or -1 for never. The default is 7.
	Retries int
	// NotReadyRetries is the same for a peer that has posted no receive: 1 to 6, or -1
	// for never. The default is to go on for ever.
	NotReadyRetries int

	// QKey is what datagrams for a UD queue pair must carry. The default is [DefaultQKey].
	QKey uint32
}

// Slots is how many of a send queue's slots, at most, one RC request takes with that
// many spans or inline bytes. Up to two spans, or 28 bytes, take one. A datagram takes one more.
func Slots(spans, inline int) int {
	return int(inflight.Blocks(uint32(2 + max(spans, inlineSegments(inline)))))
}

// withDefaults fills in what is left out, and checks the rest.
func (c Config) withDefaults() (Config, error) {
	if c.Domain == nil || c.Network == nil {
		return c, errors.New("a queue pair needs a Domain and a Network: make it through a port")
	}
	c.SendDepth, c.RecvDepth = cmp.Or(c.SendDepth, DefaultSendDepth), cmp.Or(c.RecvDepth, DefaultRecvDepth)
	c.RecvSpans, c.QKey = cmp.Or(c.RecvSpans, 1), cmp.Or(c.QKey, DefaultQKey)
	c.AckTimeout, c.Retries = cmp.Or(c.AckTimeout, ackTimeoutUnit<<14), cmp.Or(c.Retries, maxRetries)
	most := c.Domain.Device().Capabilities().MaxQueueDepth
	err := errors.Join(
		hca.CheckLimit("SendDepth", c.SendDepth, 1, most-inflight.MaxBlocks),
		hca.CheckLimit("RecvDepth", c.RecvDepth, 1, most),
		hca.CheckLimit("RecvSpans", c.RecvSpans, 1, MaxSpans),
		hca.CheckLimit("AckTimeout, in nanoseconds,", c.AckTimeout, 1, ackTimeoutUnit<<31),
		hca.CheckLimit("Retries", c.Retries, -1, maxRetries),
		hca.CheckLimit("NotReadyRetries", c.NotReadyRetries, -1, maxRetries-1))
	if c.Class != nil {
		err = errors.Join(err, c.Class.Check())
	}
	if c.SRQ != nil {
		if c.RecvCQ != nil && c.RecvCQ != c.SRQ.cq {
			err = errors.Join(err, errors.New("RecvCQ must be the shared receive queue's, or nil"))
		}
		if c.Domain != c.SRQ.queue.Domain {
			err = errors.Join(err, errors.New("the shared receive queue belongs to another protection domain"))
		}
		c.RecvCQ = c.SRQ.cq
	}
	// With less, the unfreed rest of one long request could keep the queue full for ever.
	c.SendDepth = max(c.SendDepth, inflight.MaxBlocks)
	return c, err
}
