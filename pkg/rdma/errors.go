package rdma

import (
	"bytes"
	"errors"
	"fmt"
)

// Causes of failure, for [errors.Is]. What is closed gives [net.ErrClosed].
var (
	ErrNoAnswer     = errors.New("the peer's connection manager does not answer")
	ErrDisconnected = errors.New("the peer has disconnected")
	ErrPeerLost     = errors.New("the peer has vanished")
	ErrAddressInUse = errors.New("the port already has a listener with that number")
	ErrAnswered     = errors.New("the request has already been accepted or rejected")
	ErrNoOffer      = errors.New("the peer offered no memory")
	ErrOutsideOffer = errors.New("that is outside the memory that the peer offered")
	ErrProtocol     = errors.New("the peer does not keep to the stream protocol")
)

// Reason is why a connection manager refuses a connection. Test for one with [errors.Is].
type Reason uint16 //nolint:errname // named as the protocol names it, like syscall.Errno

// The common kinds of Reason, from enum ib_cm_rej_reason in Linux's include/rdma/ib_cm.h.
//
//nolint:errname // as above
const (
	NoResources     Reason = 3
	TimedOut        Reason = 4
	Unsupported     Reason = 5
	UnknownID       Reason = 6
	NoListener      Reason = 8
	BadTransport    Reason = 9
	Stale           Reason = 10
	BadGID          Reason = 12
	BadMTU          Reason = 26
	Declined        Reason = 28 // by the application, as with [Request.Reject]
	BadClassVersion Reason = 31
)

var reasons = map[Reason]string{
	NoResources:     "the peer's backlog is full, or it is out of resources",
	TimedOut:        "the peer gave up waiting",
	Unsupported:     "the peer does not support the request",
	UnknownID:       "the peer does not know the connection",
	NoListener:      "nothing listens there",
	BadTransport:    "the peer does not take that kind of connection",
	Stale:           "the peer still has an earlier connection to this queue pair",
	BadGID:          "the peer has no way back to this address",
	BadMTU:          "the peer cannot use the path's MTU",
	Declined:        "the peer's application declined",
	BadClassVersion: "the peer speaks another version of the protocol",
}

func (r Reason) Error() string {
	if text, ok := reasons[r]; ok {
		return text
	}
	return fmt.Sprint("reason ", uint16(r))
}

// RejectedError is a peer's refusal of a connection.
type RejectedError struct {
	Reason Reason
	Data   []byte // private data, padded with zeros to [MaxRejectData] bytes
}

func (e *RejectedError) Error() string {
	if said := bytes.TrimRight(e.Data, "\x00"); len(said) > 0 {
		return fmt.Sprintf("connection refused: %v: %q", e.Reason, said)
	}
	return fmt.Sprintf("connection refused: %v", e.Reason)
}

// Unwrap returns Reason.
func (e *RejectedError) Unwrap() error { return e.Reason }
