package shmem

import (
	"encoding/binary"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

var native = binary.NativeEndian

type changeKind uint8

const (
	add changeKind = iota
	compareSwap
	swap
	and
	or
	xor
)

// change is an atomic operation on a word of 4 or 8 bytes.
type change struct {
	kind           changeKind
	size           int
	value, compare uint64
}

// standard reports whether every card with atomics has this one.
func (a change) standard() bool { return a.size == 8 && a.kind <= compareSwap }

// masks gives the operands of a masked compare-swap that has the effect of a.
func (a change) masks() qp.MaskedSwap[uint64] {
	const all = ^uint64(0)
	switch a.kind {
	case compareSwap:
		return qp.MaskedSwap[uint64]{Compare: a.compare, CompareMask: all, Swap: a.value, SwapMask: all}
	case and:
		return qp.MaskedSwap[uint64]{Swap: a.value, SwapMask: ^a.value}
	case or:
		return qp.MaskedSwap[uint64]{Swap: a.value, SwapMask: a.value}
	}
	return qp.MaskedSwap[uint64]{Swap: a.value, SwapMask: all}
}

// post makes a one request.
func (a change) post(q *qp.RC, id uint64, old hca.Span, at hca.Remote, flags qp.Flags) error {
	switch {
	case a.size == 8 && a.kind == add:
		return q.FetchAdd(id, old, at, a.value, flags)
	case a.size == 8 && a.kind == compareSwap:
		return q.CompareSwap(id, old, at, a.compare, a.value, flags)
	case a.size == 8 && a.kind == xor: // an addition without carries
		return q.MaskedFetchAdd64(id, old, at, qp.MaskedAdd[uint64]{Add: a.value, Boundary: ^uint64(0)}, flags)
	case a.size == 8:
		return q.MaskedCompareSwap64(id, old, at, a.masks(), flags)
	case a.kind == add:
		return q.MaskedFetchAdd32(id, old, at, qp.MaskedAdd[uint32]{Add: uint32(a.value)}, flags)
	case a.kind == xor:
		return q.MaskedFetchAdd32(id, old, at, qp.MaskedAdd[uint32]{Add: uint32(a.value), Boundary: ^uint32(0)}, flags)
	}
	m := a.masks()
	return q.MaskedCompareSwap32(id, old, at, qp.MaskedSwap[uint32]{
		Compare: uint32(m.Compare), CompareMask: uint32(m.CompareMask), Swap: uint32(m.Swap), SwapMask: uint32(m.SwapMask),
	}, flags)
}

// apply returns what a makes of a word, perhaps with a carry above it.
func (a change) apply(old uint64) uint64 {
	switch a.kind {
	case add:
		return old + a.value
	case xor:
		return old ^ a.value
	}
	m := a.masks()
	if (old^m.Compare)&m.CompareMask != 0 {
		return old
	}
	return old&^m.SwapMask | m.Swap&m.SwapMask
}

func (c *Context) reachWord(address uintptr, size, pe int) (*link, hca.Remote, error) {
	if _, err := c.checkWords(address, size, 1); err != nil {
		return nil, hca.Remote{}, err
	}
	return c.reach(address, size, pe)
}

// update makes a change without waiting for it.
func (c *Context) update(address uintptr, a change, pe int) error {
	l, at, err := c.reachWord(address, a.size, pe)
	if err != nil {
		return err
	}
	if !l.masked && !a.standard() {
		_, err := c.imitate(l, at, a)
		return err
	}
	return c.post(l, &request{verb: atomically, local: c.sink(a.size), remote: at, change: a, flushed: true})
}

func (c *Context) sink(size int) hca.Span {
	if size == 4 {
		return c.sink4
	}
	return c.sink8
}

// fetch makes a change, and returns the word's old value.
func (c *Context) fetch(address uintptr, a change, pe int) (uint64, error) {
	l, at, err := c.reachWord(address, a.size, pe)
	if err != nil {
		return 0, err
	}
	return c.fetchAt(l, at, a)
}

func (c *Context) fetchAt(l *link, at hca.Remote, a change) (uint64, error) {
	if !l.masked && !a.standard() {
		return c.imitate(l, at, a)
	}
	to, err := c.stage(a.size)
	if err != nil {
		return 0, err
	}
	if err := c.complete(l, &request{verb: atomically, local: c.buffer.Span(to, a.size), remote: at, change: a}); err != nil {
		return 0, err
	}
	c.used = to
	return c.oldValue(l.qp, to, a.size), c.err()
}

// fetchLater makes a change, and has the next Quiet deliver the word's old value.
func (c *Context) fetchLater(old []byte, address uintptr, a change, pe int) error {
	l, at, err := c.reachWord(address, a.size, pe)
	if err != nil {
		return err
	}
	if !l.masked && !a.standard() {
		bits, err := c.imitate(l, at, a)
		putWord(old, bits)
		return err
	}
	to, err := c.stage(a.size)
	if err != nil {
		return err
	}
	if err := c.post(l, &request{verb: atomically, local: c.buffer.Span(to, a.size), remote: at, change: a, flushed: true}); err != nil {
		return err
	}
	c.deliveries = append(c.deliveries, delivery{old, to, l.qp})
	return nil
}

// imitate makes a change between cards that lack masked atomics, by compare-swaps on the 8 bytes that hold the word.
func (c *Context) imitate(l *link, at hca.Remote, a change) (uint64, error) {
	within := int(at.Address % 8)
	for guess := uint64(0); ; {
		var memory [8]byte
		native.PutUint64(memory[:], guess)
		word := memory[within:][:a.size]
		old := getWord(word)
		putWord(word, a.apply(old))
		found, err := c.fetchAt(l, at.Add(-within), change{kind: compareSwap, size: 8, compare: guess, value: native.Uint64(memory[:])})
		if err != nil || found == guess {
			return old, err
		}
		guess = found
	}
}

func getWord(word []byte) uint64 {
	if len(word) == 4 {
		return uint64(native.Uint32(word))
	}
	return native.Uint64(word)
}

func putWord(word []byte, bits uint64) {
	if len(word) == 4 {
		native.PutUint32(word, uint32(bits))
	} else {
		native.PutUint64(word, bits)
	}
}
