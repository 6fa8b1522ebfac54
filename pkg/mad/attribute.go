package mad

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"
)

// Attribute is a pointer to one of this package's attribute structs, such as
// [*NodeInfo]. Other attributes travel as the bytes of a [Message].
type Attribute interface {
	describe() descriptor
	// fields lists each field once with its position, for reading and for writing.
	fields(c codec)
}

type descriptor struct {
	class Class
	id    AttributeID
	size  int
}

var attributes = []Attribute{
	new(NodeDescription), new(NodeInfo), new(SwitchInfo), new(PortInfo), new(PKeyBlock),
	new(ForwardingBlock), new(MulticastBlock), new(SMInfo), new(MellanoxPortInfo),
	new(NodeRecord), new(PathRecord), new(MulticastMember),
	new(ClassPortInfo), new(PortCounters), new(ExtendedCounters),
}

func attributeName(class Class, id AttributeID) string {
	if class == ClassSubnetDirected {
		class = ClassSubnet
	}
	for _, a := range attributes {
		if d := a.describe(); d.class == class && d.id == id {
			return reflect.TypeOf(a).Elem().Name()
		}
	}
	return fmt.Sprintf("attribute %#04x in class %#02x", uint16(id), uint8(class))
}

// Marshal returns an attribute as it is on the wire. Each value is cut to its field's width.
func Marshal(a Attribute) []byte {
	b := make([]byte, a.describe().size)
	a.fields(codec{b: b, writing: true})
	return b
}

// Unmarshal reads an attribute from the start of b.
func Unmarshal(b []byte, a Attribute) error {
	d := a.describe()
	if len(b) < d.size {
		return fmt.Errorf("%w: %s takes %d bytes, not %d", ErrMalformed, attributeName(d.class, d.id), d.size, len(b))
	}
	a.fields(codec{b: b})
	return nil
}

// Request returns the message that applies a method to an attribute. The
// attribute's value goes along, except in a subnet management Get, which has no use for it.
func Request(to Addr, method Method, modifier uint32, a Attribute) Message {
	d := a.describe()
	m := Message{Addr: to, Class: d.class, Method: method, Attribute: d.id, Modifier: modifier}
	if d.class != ClassSubnet || method != MethodGet {
		m.Data = Marshal(a)
	}
	return m
}

// Decode reads the attribute that m carries into a.
func (m *Message) Decode(a Attribute) error {
	if err := m.carries(a); err != nil {
		return err
	}
	if err := Unmarshal(m.Data, a); err != nil {
		return m.failed(err)
	}
	return nil
}

func (m *Message) carries(a Attribute) error {
	if d := a.describe(); m.Attribute != d.id {
		return m.failed(fmt.Errorf("%w: it came in place of %s", ErrMalformed, attributeName(d.class, d.id)))
	}
	return nil
}

// Get reads a subnet or performance management attribute into a. The modifier
// selects the port of a [PortInfo] or the block of a table. Counters select their
// port by a field, which must be set beforehand.
func (c *Client) Get(ctx context.Context, from Addr, modifier uint32, a Attribute) error {
	return c.exchange(ctx, Request(from, MethodGet, modifier, a), a)
}

// Set writes an attribute, and replaces a with the value that the node then has.
func (c *Client) Set(ctx context.Context, to Addr, modifier uint32, a Attribute) error {
	return c.exchange(ctx, Request(to, MethodSet, modifier, a), a)
}

func (c *Client) exchange(ctx context.Context, request Message, result Attribute) error {
	if _, err := c.agent.Subnet(); err != nil {
		return request.failed(err)
	}
	response, err := c.Do(ctx, &request)
	if err != nil {
		return err
	}
	return response.Decode(result)
}

// codec moves fields between a struct and its bytes. Positions are in bits from
// the attribute's first, most significant bit, as in the specification's tables.
type codec struct {
	b       []byte
	writing bool // b starts as zeros
}

// from returns the codec of an attribute nested at a byte offset.
func (c codec) from(offset int) codec { return codec{c.b[offset:], c.writing} }

// number moves an integer. One of 64 bits starts on a byte.
func number[T ~uint8 | ~uint16 | ~uint32 | ~uint64](c codec, p *T, at, width uint) {
	span := c.b[at/8 : (at+width+7)/8]
	shift, mask := -(at+width)%8, ^uint64(0)>>(64-width)
	if c.writing {
		for i, v := len(span)-1, uint64(*p)&mask<<shift; i >= 0; i, v = i-1, v>>8 {
			span[i] |= byte(v)
		}
		return
	}
	var v uint64
	for _, b := range span {
		v = v<<8 | uint64(b)
	}
	*p = T(v >> shift & mask)
}

func (c codec) flag(p *bool, at uint) {
	bit := byte(0x80) >> (at % 8)
	if !c.writing {
		*p = c.b[at/8]&bit != 0
	} else if *p {
		c.b[at/8] |= bit
	}
}

// gid moves a GID. All zeros on the wire is the zero Addr.
func (c codec) gid(p *netip.Addr, at uint) {
	switch b := (*[16]byte)(c.b[at/8:]); {
	case c.writing:
		*b = p.As16()
	case *b == [16]byte{}:
		*p = netip.Addr{}
	default:
		*p = netip.AddrFrom16(*b)
	}
}
