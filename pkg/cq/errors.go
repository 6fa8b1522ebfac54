package cq

import (
	"errors"
	"fmt"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

var (
	// ErrQueueFailed is the cause of a flush when the card has not said why the queue failed.
	ErrQueueFailed = errors.New("the queue has failed")
	// ErrUnexpected is wrapped by the error for an entry that matches no request.
	ErrUnexpected = errors.New("the card wrote a completion that matches no request")
)

// Error is a request that failed or was flushed. After the first, its work queue
// accepts nothing more and flushes all that it has in flight.
type Error struct {
	ID       uint64 // what the request was posted with
	Op       Op
	Queue    uint32 // the number of its work queue
	Syndrome Syndrome
	Cause    error // of a flush: what stopped the queue

	// The rest is the card's, for its vendor.
	VendorSyndrome       uint8
	HardwareSyndrome     uint8
	HardwareSyndromeType uint8
	Counter              uint16 // the request's index in its ring
}

func (e *Error) Error() string {
	request := fmt.Sprintf("%v %d on queue %#x", e.Op, e.ID, e.Queue)
	if e.Cause != nil {
		return fmt.Sprintf("%s was flushed: %v", request, e.Cause)
	}
	return fmt.Sprintf("%s failed: %s (syndrome %#x, vendor syndrome %#x)", request, e.Meaning(), uint8(e.Syndrome), e.VendorSyndrome)
}

// Meaning says what went wrong, and what is likely to mend it.
func (e *Error) Meaning() string {
	if e.Syndrome == LocalLength && e.VendorSyndrome == 0x68 { // seen on a real ConnectX-4 Lx
		return e.Syndrome.Error() + "; this card needs an Ethernet frame's header inside the request"
	}
	if remedy := syndromes[e.Syndrome].remedy; remedy != "" {
		return e.Syndrome.Error() + "; " + remedy
	}
	return e.Syndrome.Error()
}

// Unwrap lets [errors.Is] find the syndrome, and the cause of a flush.
func (e *Error) Unwrap() []error {
	if e.Cause != nil {
		return []error{e.Syndrome, e.Cause}
	}
	return []error{e.Syndrome}
}

// DecodeError reads the 64 bytes in which a card reports a failure. They do not hold the request's id.
func DecodeError(raw []byte) (*Error, error) {
	var e entry
	if copy(e.bytes()[:], raw); len(raw) != entrySize {
		return nil, &hca.FormatError{What: "completion", Problem: fmt.Sprintf("%d bytes, not %d", len(raw), entrySize)}
	}
	if e.kind() != prm.CQEReqErr && e.kind() != prm.CQERespErr {
		return nil, &hca.FormatError{What: "error completion", Problem: fmt.Sprintf("its opcode is %d, not 13 or 14", e.kind())}
	}
	return e.failure(), nil
}

func (e *entry) failure() *Error {
	queue := be.Swap32(e.queue)
	failure := &Error{
		Op: Op(queue >> 24), Queue: queue & 0xffffff, Counter: uint16(e.counter()),
		HardwareSyndrome: e.syndromes[0], HardwareSyndromeType: e.syndromes[1],
		VendorSyndrome: e.syndromes[2], Syndrome: Syndrome(e.syndromes[3]),
	}
	if e.kind() == prm.CQERespErr {
		failure.Op = OpRecv
	}
	return failure
}

// Syndrome is why a request did not succeed. Test for one with [errors.Is].
type Syndrome uint8 //nolint:errname // named as the hardware names it, like syscall.Errno

// The kinds of Syndrome.
//
//nolint:errname // as above
const (
	LocalLength      Syndrome = prm.CQESyndromeLocalLengthErr
	LocalOperation   Syndrome = prm.CQESyndromeLocalQPOpErr
	LocalProtection  Syndrome = prm.CQESyndromeLocalProtErr
	Flushed          Syndrome = prm.CQESyndromeWrFlushErr
	KeyChange        Syndrome = prm.CQESyndromeMwBindErr
	BadResponse      Syndrome = prm.CQESyndromeBadRespErr
	LocalAccess      Syndrome = prm.CQESyndromeLocalAccessErr
	RemoteInvalid    Syndrome = prm.CQESyndromeRemoteInvalReqErr
	RemoteAccess     Syndrome = prm.CQESyndromeRemoteAccessErr
	RemoteOperation  Syndrome = prm.CQESyndromeRemoteOpErr
	RetriesExhausted Syndrome = prm.CQESyndromeTransportRetryExcErr
	ReceiverNotReady Syndrome = prm.CQESyndromeRNRRetryExcErr
	RemoteAborted    Syndrome = prm.CQESyndromeRemoteAbortedErr
)

func (s Syndrome) Error() string {
	if known, ok := syndromes[s]; ok {
		return known.meaning
	}
	return "unknown error"
}

var syndromes = map[Syndrome]struct{ meaning, remedy string }{
	LocalLength:      {"local length error", "the message is longer than the receive's buffer, or than the path allows"},
	LocalOperation:   {"local queue pair operation error", "the card found the request malformed, or the queue pair cannot do it"},
	LocalProtection:  {"local protection error", "a buffer's key is wrong: was its region closed or invalidated?"},
	Flushed:          {"flushed", "an earlier failure stopped the queue, so look for that"},
	KeyChange:        {"memory management error", "the card refused to change a key"},
	BadResponse:      {"bad response", "the peer's answer does not fit the request"},
	LocalAccess:      {"local access error", "the peer's write with an immediate named memory that its key does not give it"},
	RemoteInvalid:    {"remote invalid request", "the peer's buffer is too short, or it does not allow this operation"},
	RemoteAccess:     {"remote access error", "wrong key: check the remote key, the range, and the access that the peer's region grants"},
	RemoteOperation:  {"remote operation error", "the peer could not carry it out: look at its errors"},
	RetriesExhausted: {"transport retries exhausted", "the peer does not answer: check that it is up and connected, and the addresses, VLAN and MTU"},
	ReceiverNotReady: {"receiver-not-ready retries exhausted", "the peer has posted no receive"},
	RemoteAborted:    {"aborted by the peer", ""},
}

// RoomError is a completion queue's refusal of a work queue that could make it overrun.
type RoomError struct {
	Wanted, Free, Capacity int // completions
	Queues, MaxQueues      int
	Closed                 int // work queues that keep their room until the completion queue is polled empty
}

func (e *RoomError) Error() string {
	text := fmt.Sprintf("the completion queue has room for %d more of its %d completions, and the work queue needs %d: raise its Capacity",
		e.Free, e.Capacity, e.Wanted)
	if e.Queues == e.MaxQueues {
		text = fmt.Sprintf("the completion queue already serves %d work queues: raise its Queues", e.Queues)
	}
	if e.Closed > 0 {
		text += fmt.Sprintf(", or poll it until it is empty, which frees the room of %d closed ones", e.Closed)
	}
	return text
}
