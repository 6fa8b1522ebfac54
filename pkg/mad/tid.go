package mad

import "sync/atomic"

// TID is a transaction id: it pairs a response with its request. Some of its bits
// count, and the others name the owner.
type TID uint64

// TIDLayout says which bits of a TID count.
type TIDLayout uint8

const (
	// Counter32 counts in the low half. The upper half is left to the stack below:
	// Linux's MAD layer and ibsim write their own numbers there, so responses are
	// matched without it.
	Counter32 TIDLayout = iota
	// Owner24 has a 24-bit owner in bits 63..40 and a 16-bit counter in bits
	// 39..24. It needs a transport that leaves those bits alone.
	Owner24
)

func (l TIDLayout) counter() (shift uint, mask TID) {
	if l == Owner24 {
		return 24, 0xffff << 24
	}
	return 0, 0xffffffff
}

// matched returns the bits of t that a response must repeat.
func (l TIDLayout) matched(t TID) TID {
	if l == Owner24 {
		return t &^ 0xffffff
	}
	return t & 0xffffffff
}

// Counter returns the counter of t.
func (l TIDLayout) Counter(t TID) uint32 {
	shift, mask := l.counter()
	return uint32(t & mask >> shift)
}

// Owner returns the owner bits of t as a number.
func (l TIDLayout) Owner(t TID) uint32 {
	if l == Owner24 {
		return uint32(t >> 40)
	}
	return uint32(t >> 32)
}

// TID joins an owner and a counter, each cut to its width.
func (l TIDLayout) TID(owner, counter uint32) TID {
	if l == Owner24 {
		return l.withCounter(TID(owner)<<40, counter)
	}
	return l.withCounter(TID(owner)<<32, counter)
}

// Next returns the id after t. The counter wraps, and no other bit changes.
func (l TIDLayout) Next(t TID) TID { return l.withCounter(t, l.Counter(t)+1) }

func (l TIDLayout) withCounter(t TID, counter uint32) TID {
	shift, mask := l.counter()
	return t&^mask | TID(counter)<<shift&mask
}

// MaxTIDs is how many ids of one allocator can be in flight.
const MaxTIDs = 1 << 16

// TIDAllocator hands out transaction ids. It is safe from any goroutine, takes no
// lock and does not allocate.
type TIDAllocator struct {
	layout TIDLayout
	first  TID

	counter  atomic.Uint32
	inFlight atomic.Int32
	// taken has a bit for each value of the counter's low 16 bits. Two ids in
	// flight thus differ there, however often the counter has wrapped.
	taken [MaxTIDs / 32]atomic.Uint32
}

// NewTIDAllocator returns an allocator that counts up from first and keeps its owner bits.
func NewTIDAllocator(layout TIDLayout, first TID) *TIDAllocator {
	a := &TIDAllocator{layout: layout, first: first}
	a.counter.Store(layout.Counter(first))
	return a
}

// Acquire returns the next id that is not in flight, or [ErrTIDsExhausted].
func (a *TIDAllocator) Acquire() (TID, error) {
	if a.inFlight.Add(1) > MaxTIDs {
		a.inFlight.Add(-1)
		return 0, ErrTIDsExhausted
	}
	for { // the count above has reserved a bit, so this finds one
		n := a.counter.Add(1) - 1
		if word, bit := a.bit(n); word.Or(bit)&bit == 0 {
			return a.layout.withCounter(a.first, n), nil
		}
	}
}

// Release ends the flight of an id. Call it once for each id acquired.
func (a *TIDAllocator) Release(t TID) {
	if word, bit := a.bit(a.layout.Counter(t)); word.And(^bit)&bit != 0 {
		a.inFlight.Add(-1)
	}
}

func (a *TIDAllocator) bit(counter uint32) (*atomic.Uint32, uint32) {
	return &a.taken[counter%MaxTIDs/32], 1 << (counter % 32)
}
