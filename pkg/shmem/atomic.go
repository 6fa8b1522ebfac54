package shmem

import "github.com/mlx5/mlx5/pkg/qp"

// Integer is the types that have every atomic, and that can be waited on.
type Integer interface {
	~int32 | ~uint32 | ~int64 | ~uint64
}

// Word is the types that can be fetched, set and swapped atomically.
type Word interface{ Integer | ~float32 | ~float64 }

// AtomicInc adds 1 to a symmetric word on a PE. Like every atomic, it is one operation of that PE's card.
func AtomicInc[T Integer](c *Context, word *T, pe int) error {
	return addTo(c, "AtomicInc", word, 1, pe)
}

// AtomicAdd adds to a symmetric word on a PE.
func AtomicAdd[T Integer](c *Context, word *T, value T, pe int) error {
	return addTo(c, "AtomicAdd", word, value, pe)
}

// AtomicSet stores a value in a symmetric word on a PE.
func AtomicSet[T Word](c *Context, word *T, value T, pe int) error {
	return c.updateAs("AtomicSet", addressOf(word), changeOf(swap, value), pe)
}

// AtomicAnd clears the bits that are clear in value.
func AtomicAnd[T Integer](c *Context, word *T, value T, pe int) error {
	return c.updateAs("AtomicAnd", addressOf(word), changeOf(and, value), pe)
}

// AtomicOr sets the bits that are set in value.
func AtomicOr[T Integer](c *Context, word *T, value T, pe int) error {
	return c.updateAs("AtomicOr", addressOf(word), changeOf(or, value), pe)
}

// AtomicXor flips the bits that are set in value.
func AtomicXor[T Integer](c *Context, word *T, value T, pe int) error {
	return c.updateAs("AtomicXor", addressOf(word), changeOf(xor, value), pe)
}

// AtomicFetch returns the value of a symmetric word on a PE.
func AtomicFetch[T Word](c *Context, word *T, pe int) (T, error) {
	return fetch(c, "AtomicFetch", word, changeOf[T](add, 0), pe)
}

// AtomicFetchInc is AtomicInc that returns the old value.
func AtomicFetchInc[T Integer](c *Context, word *T, pe int) (old T, err error) {
	return fetch(c, "AtomicFetchInc", word, changeOf[T](add, 1), pe)
}

// AtomicFetchAdd is AtomicAdd that returns the old value.
func AtomicFetchAdd[T Integer](c *Context, word *T, value T, pe int) (old T, err error) {
	return fetch(c, "AtomicFetchAdd", word, changeOf(add, value), pe)
}

// AtomicSwap is AtomicSet that returns the old value.
func AtomicSwap[T Word](c *Context, word *T, value T, pe int) (old T, err error) {
	return fetch(c, "AtomicSwap", word, changeOf(swap, value), pe)
}

// AtomicCompareSwap stores value if the word equals compare. It returns the old value either way.
func AtomicCompareSwap[T Integer](c *Context, word *T, compare, value T, pe int) (old T, err error) {
	return fetch(c, "AtomicCompareSwap", word, comparisonOf(compare, value), pe)
}

// AtomicFetchAnd is AtomicAnd that returns the old value.
func AtomicFetchAnd[T Integer](c *Context, word *T, value T, pe int) (old T, err error) {
	return fetch(c, "AtomicFetchAnd", word, changeOf(and, value), pe)
}

// AtomicFetchOr is AtomicOr that returns the old value.
func AtomicFetchOr[T Integer](c *Context, word *T, value T, pe int) (old T, err error) {
	return fetch(c, "AtomicFetchOr", word, changeOf(or, value), pe)
}

// AtomicFetchXor is AtomicXor that returns the old value.
func AtomicFetchXor[T Integer](c *Context, word *T, value T, pe int) (old T, err error) {
	return fetch(c, "AtomicFetchXor", word, changeOf(xor, value), pe)
}

// AtomicFetchNBI is AtomicFetch that does not wait. old may be any memory, and has the value after the next Quiet.
func AtomicFetchNBI[T Word](c *Context, old, word *T, pe int) error {
	return fetchLater(c, "AtomicFetchNBI", old, word, changeOf[T](add, 0), pe)
}

// AtomicFetchIncNBI is AtomicFetchInc in the manner of [AtomicFetchNBI].
func AtomicFetchIncNBI[T Integer](c *Context, old, word *T, pe int) error {
	return fetchLater(c, "AtomicFetchIncNBI", old, word, changeOf[T](add, 1), pe)
}

// AtomicFetchAddNBI is AtomicFetchAdd in the manner of [AtomicFetchNBI].
func AtomicFetchAddNBI[T Integer](c *Context, old, word *T, value T, pe int) error {
	return fetchLater(c, "AtomicFetchAddNBI", old, word, changeOf(add, value), pe)
}

// AtomicSwapNBI is AtomicSwap in the manner of [AtomicFetchNBI].
func AtomicSwapNBI[T Word](c *Context, old, word *T, value T, pe int) error {
	return fetchLater(c, "AtomicSwapNBI", old, word, changeOf(swap, value), pe)
}

// AtomicCompareSwapNBI is AtomicCompareSwap in the manner of [AtomicFetchNBI].
func AtomicCompareSwapNBI[T Integer](c *Context, old, word *T, compare, value T, pe int) error {
	return fetchLater(c, "AtomicCompareSwapNBI", old, word, comparisonOf(compare, value), pe)
}

// AtomicFetchAndNBI is AtomicFetchAnd in the manner of [AtomicFetchNBI].
func AtomicFetchAndNBI[T Integer](c *Context, old, word *T, value T, pe int) error {
	return fetchLater(c, "AtomicFetchAndNBI", old, word, changeOf(and, value), pe)
}

// AtomicFetchOrNBI is AtomicFetchOr in the manner of [AtomicFetchNBI].
func AtomicFetchOrNBI[T Integer](c *Context, old, word *T, value T, pe int) error {
	return fetchLater(c, "AtomicFetchOrNBI", old, word, changeOf(or, value), pe)
}

// AtomicFetchXorNBI is AtomicFetchXor in the manner of [AtomicFetchNBI].
func AtomicFetchXorNBI[T Integer](c *Context, old, word *T, value T, pe int) error {
	return fetchLater(c, "AtomicFetchXorNBI", old, word, changeOf(xor, value), pe)
}

func changeOf[T Word](kind changeKind, value T) change {
	return change{kind: kind, size: sizeOf[T](), value: bitsOf(value)}
}

func comparisonOf[T Integer](compare, value T) change {
	return change{compareSwap, sizeOf[T](), bitsOf(value), bitsOf(compare)}
}

// addTo has a short cut of its own, in which the request is written in line.
func addTo[T Integer](c *Context, name string, word *T, value T, pe int) error {
	if l, at := c.shortCut(addressOf(word), uintptr(sizeOf[T]()), pe); l != nil {
		if sizeOf[T]() == 8 {
			if l.qp.FetchAdd(0, c.sink8, at, uint64(value), 0) == nil {
				l.sent()
				return nil
			}
		} else if l.masked && l.qp.MaskedFetchAdd32(0, c.sink4, at, qp.MaskedAdd[uint32]{Add: uint32(value)}, 0) == nil {
			l.sent()
			return nil
		}
	}
	return c.updateAs(name, addressOf(word), changeOf(add, value), pe)
}

func (c *Context) updateAs(name string, address uintptr, a change, pe int) error {
	if l, at := c.shortCut(address, uintptr(a.size), pe); l != nil && l.masked && a.post(l.qp, 0, c.sink(a.size), at, 0) == nil {
		l.sent()
		return nil
	}
	return c.observed(c.now(), name, pe, a.size, c.update(address, a, pe))
}

func fetch[T Word](c *Context, name string, word *T, a change, pe int) (T, error) {
	start := c.now()
	old, err := c.fetch(addressOf(word), a, pe)
	return fromBits[T](old), c.observed(start, name, pe, a.size, err)
}

func fetchLater[T Word](c *Context, name string, old, word *T, a change, pe int) error {
	return c.observed(c.now(), name, pe, a.size, c.fetchLater(bytesAt(old), addressOf(word), a, pe))
}
