package mad

import (
	"errors"
	"fmt"
)

// Causes of failure, for [errors.Is]. A closed agent gives [net.ErrClosed].
var (
	ErrTimeout         = errors.New("no answer")
	ErrMalformed       = errors.New("malformed management datagram")
	ErrTooLarge        = errors.New("message too large")
	ErrAborted         = errors.New("multi-packet transfer aborted")
	ErrClassTaken      = errors.New("the management class already has a handler")
	ErrNotInfiniBand   = errors.New("subnet queries need an InfiniBand port, and this one is Ethernet")
	ErrNoSubnetManager = errors.New("no subnet manager has configured this port; start one, such as opensm, on the fabric")
	ErrTIDsExhausted   = errors.New("too many transaction ids are in flight")

	// ErrNoRecords is the subnet administrator's answer when nothing matches.
	ErrNoRecords error = StatusError{ClassSubnetAdmin, StatusNoRecords}
)

// RequestError is a request that failed.
type RequestError struct {
	Addr      Addr
	Class     Class
	Attribute AttributeID
	Err       error // a StatusError, or one that wraps a cause above
}

func (e *RequestError) Error() string {
	return fmt.Sprintf("%s of %v: %v", attributeName(e.Class, e.Attribute), e.Addr, e.Err)
}

func (e *RequestError) Unwrap() error { return e.Err }

func (m *Message) failed(err error) error {
	return &RequestError{Addr: m.Addr, Class: m.Class, Attribute: m.Attribute, Err: err}
}
