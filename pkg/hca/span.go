package hca

import (
	"errors"

	"github.com/mlx5/mlx5/internal/be"
)

const logMaxMessage = 30

// MaxMessage is the most bytes that one request can move.
const MaxMessage = 1 << logMaxMessage

// Errors for a span that cannot be posted.
var (
	ErrOutOfRange  = errors.New("the span is not inside its region")
	ErrTooLong     = errors.New("a request cannot move more than 1 GiB")
	ErrOtherDomain = errors.New("wrong key: the span's region belongs to another protection domain")
	ErrStaleSpan   = errors.New("wrong key: the span's region is closed")
)

// Tags below every domain's say why a span names no memory.
const (
	emptyTag Tag = iota
	outOfRangeTag
	tooLongTag
	closedTag
	lastFaultTag = closedTag
)

// Span is part of a [Region], ready for the card. The zero Span is empty. Making
// one is cheap, and it can be used any number of times.
type Span struct {
	// The 16 bytes of struct mlx5_wqe_data_seg in Linux's include/linux/mlx5/qp.h.
	lengthAndKey, address uint64
	tag                   Tag
}

// Span returns length bytes at offset. If they are not all inside the region, or
// are more than [MaxMessage], then posting the span is refused with the reason.
func (r *Region) Span(offset, length int) Span {
	return inlinedSpan(func() Span {
		tag := Tag(r.tag.Load())
		// Each of these is a conditional move, and for a constant length at most two are left.
		if uint(length) > MaxMessage {
			tag = tooLongTag
		}
		if length == 0 { // which the card would take for 2 GiB
			tag = emptyTag
		}
		if length < 0 {
			tag = outOfRangeTag
		}
		if offset < 0 {
			tag = outOfRangeTag
		}
		if uint(offset)+uint(length) > uint(len(r.bytes)) {
			tag = outOfRangeTag
		}
		return Span{be.Swap64(uint64(length)<<32 | r.wideKey), be.Swap64(r.address + uint64(offset)), tag}
	})
}

// inlinedSpan gets body into its caller's caller although that is over the compiler's
// budget, which charges a closure a flat price. Losing this would cost speed only.
func inlinedSpan(body func() Span) Span { return body() }

// All returns the whole region as a Span.
func (r *Region) All() Span { return r.Span(0, len(r.bytes)) }

// Len is the span's length in bytes. It means nothing for a span that cannot be posted.
func (s Span) Len() int { return int(be.Swap32(be.First(s.lengthAndKey))) }

// Segment is for those who build queues. The two words, stored in order, are a data
// segment. It may be posted as it is if tag is the domain's; otherwise see [Span.Check].
func (s Span) Segment() (first, second uint64, tag Tag) { return s.lengthAndKey, s.address, s.tag }

// Check says why the span cannot be used in a domain. An empty span can, but makes no segment.
func (s Span) Check(domain Tag) error {
	switch s.tag {
	case domain, emptyTag:
		return nil
	case outOfRangeTag:
		return ErrOutOfRange
	case tooLongTag:
		return ErrTooLong
	case closedTag:
		return ErrStaleSpan
	}
	return ErrOtherDomain
}

// HasLen reports whether Len is a small length. For a constant it is the cheaper test.
func (s Span) HasLen(length uint8) bool { return be.First(s.lengthAndKey) == be.Byte(3, length) }
