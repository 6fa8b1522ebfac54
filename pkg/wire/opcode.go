package wire

import "fmt"

// Opcode is the first byte of a base transport header: a service in the top three
// bits and an operation in the rest.
type Opcode uint8

// Services, to be combined with an operation: UD | SendOnly.
const (
	RC Opcode = 0x00
	UC Opcode = 0x20
	UD Opcode = 0x60
)

// Operations. As they stand they are the opcodes of the RC service.
const (
	SendFirst Opcode = iota
	SendMiddle
	SendLast
	SendLastImmediate
	SendOnly
	SendOnlyImmediate
	WriteFirst
	WriteMiddle
	WriteLast
	WriteLastImmediate
	WriteOnly
	WriteOnlyImmediate
	ReadRequest
	ReadResponseFirst
	ReadResponseMiddle
	ReadResponseLast
	ReadResponseOnly
	Acknowledge
	AtomicAcknowledge
	CompareSwap
	FetchAdd
	_
	SendLastInvalidate
	SendOnlyInvalidate
)

// CongestionNotification is RoCEv2's CNP.
const CongestionNotification Opcode = 0x81

// Headers is a set of extended transport headers.
type Headers uint8

// The extended headers, in the order they take in a packet.
const (
	HasDETH Headers = 1 << iota
	HasRETH
	HasAtomicETH
	HasAETH
	HasAtomicAck
	HasImmediate
	HasInvalidate
)

type operation struct {
	name        string
	headers     Headers
	first, last bool
}

var operations = [32]operation{
	SendFirst:          {"send first", 0, true, false},
	SendMiddle:         {"send middle", 0, false, false},
	SendLast:           {"send last", 0, false, true},
	SendLastImmediate:  {"send last with immediate", HasImmediate, false, true},
	SendOnly:           {"send only", 0, true, true},
	SendOnlyImmediate:  {"send only with immediate", HasImmediate, true, true},
	WriteFirst:         {"write first", HasRETH, true, false},
	WriteMiddle:        {"write middle", 0, false, false},
	WriteLast:          {"write last", 0, false, true},
	WriteLastImmediate: {"write last with immediate", HasImmediate, false, true},
	WriteOnly:          {"write only", HasRETH, true, true},
	WriteOnlyImmediate: {"write only with immediate", HasRETH | HasImmediate, true, true},
	ReadRequest:        {"read request", HasRETH, true, true},
	ReadResponseFirst:  {"read response first", HasAETH, true, false},
	ReadResponseMiddle: {"read response middle", 0, false, false},
	ReadResponseLast:   {"read response last", HasAETH, false, true},
	ReadResponseOnly:   {"read response only", HasAETH, true, true},
	Acknowledge:        {"acknowledge", HasAETH, true, true},
	AtomicAcknowledge:  {"atomic acknowledge", HasAETH | HasAtomicAck, true, true},
	CompareSwap:        {"compare-swap", HasAtomicETH, true, true},
	FetchAdd:           {"fetch-add", HasAtomicETH, true, true},
	SendLastInvalidate: {"send last with invalidate", HasInvalidate, false, true},
	SendOnlyInvalidate: {"send only with invalidate", HasInvalidate, true, true},
}

// Service returns the top three bits, such as RC or UD.
func (o Opcode) Service() Opcode { return o & 0xe0 }

// Operation returns the opcode without its service.
func (o Opcode) Operation() Opcode { return o & 0x1f }

// describe takes an unknown opcode for a whole message with no extended header.
func (o Opcode) describe() operation {
	op := operations[o.Operation()]
	switch {
	case o.Service() == RC && op.name != "", o.Service() == UC && o.Operation() <= WriteOnlyImmediate:
		return op
	case o == UD|SendOnly, o == UD|SendOnlyImmediate:
		op.headers |= HasDETH
		return op
	}
	return operation{first: true, last: true}
}

// Headers returns the extended headers that follow the base header.
func (o Opcode) Headers() Headers { return o.describe().headers }

// First reports whether a packet with this opcode begins a message.
func (o Opcode) First() bool { return o.describe().first }

// Last reports whether a packet with this opcode ends a message.
func (o Opcode) Last() bool { return o.describe().last }

func (o Opcode) String() string {
	name := o.describe().name
	switch {
	case o == CongestionNotification:
		return "congestion notification"
	case name == "":
		return fmt.Sprintf("opcode %#02x", uint8(o))
	}
	return [...]string{"RC ", "UC ", "", "UD "}[o>>5] + name
}

// Syndrome is the first byte of an acknowledgement header.
type Syndrome uint8

// The syndromes. The low five bits of ACK count credits, and those of RNRNAK name a delay.
const (
	ACK                Syndrome = 0x00
	ACKWithoutCredits  Syndrome = 0x1f
	RNRNAK             Syndrome = 0x20
	NAKSequence        Syndrome = 0x60
	NAKInvalidRequest  Syndrome = 0x61
	NAKRemoteAccess    Syndrome = 0x62
	NAKRemoteOperation Syndrome = 0x63
)

// Kind returns ACK or RNRNAK without the low five bits, and any other syndrome whole.
func (s Syndrome) Kind() Syndrome {
	if s < 0x40 {
		return s & RNRNAK
	}
	return s
}
