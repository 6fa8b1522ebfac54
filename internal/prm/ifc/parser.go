package ifc

import (
	"cmp"
	"fmt"
	"go/constant"
	"slices"
	"strings"
)

// parser consumes the tokens of one structure.
type parser struct {
	*Headers
	tokens []string
}

func (p *parser) peek() string {
	if len(p.tokens) == 0 {
		return ""
	}
	return p.tokens[0]
}

func (p *parser) next() string {
	t := p.peek()
	p.tokens = p.tokens[min(1, len(p.tokens)):]
	return t
}

// body reads members up to the closing brace.
func (p *parser) body(union bool) (*Struct, error) {
	s := &Struct{Union: union}
	for p.peek() != "}" {
		m, err := p.member()
		if err != nil {
			return nil, err
		}
		if !union {
			m.Offset = s.Bits
		}
		s.Bits = max(s.Bits, m.Offset+m.Bits)
		if m.Name != "" {
			s.Members = append(s.Members, m)
			continue
		}
		for _, inner := range m.Type.Members { // C lifts the members of an unnamed union
			inner.Offset += m.Offset
			if !inner.Reserved() {
				s.Members = append(s.Members, inner)
			}
		}
	}
	p.next()
	return s, nil
}

func (p *parser) member() (Member, error) {
	t, err := p.memberType()
	if err != nil {
		return Member{}, err
	}
	m := Member{Type: t, Bits: 1}
	if t != nil {
		m.Bits = t.Bits
	}
	if t == nil || p.peek() != ";" {
		m.Name = p.next()
	}
	var dimensions []string
	for strings.HasPrefix(p.peek(), "[") {
		dimensions = append(dimensions, strings.Trim(p.next(), "[]"))
	}
	for i, dimension := range slices.Backward(dimensions) {
		count, ok := p.evaluate(cmp.Or(dimension, "0")) // an empty one is a list of any length
		if !ok {
			return Member{}, fmt.Errorf("%s has the size %q", m.Name, dimension)
		}
		if t != nil || i < len(dimensions)-1 { // the last dimension of a u8 is its width
			m.Stride = m.Bits
		}
		n, _ := constant.Int64Val(count)
		m.Bits *= int(n)
	}
	if end := p.next(); end != ";" {
		return Member{}, fmt.Errorf("%q after %s", end, m.Name)
	}
	return m, nil
}

// memberType returns nil for plain bits.
func (p *parser) memberType() (t *Struct, err error) {
	switch kind := p.next(); kind {
	case "u8":
	case "struct", "union":
		name := p.next()
		if name == "{" {
			return p.body(kind == "union")
		}
		if t = p.Structs[strings.TrimSuffix(strings.TrimPrefix(name, "mlx5_ifc_"), "_bits")]; t == nil {
			err = fmt.Errorf("unknown type %s", name)
		}
	default:
		err = fmt.Errorf("unexpected %q", kind)
	}
	return t, err
}
