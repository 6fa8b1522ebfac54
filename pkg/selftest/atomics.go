package selftest

import (
	"encoding/binary"
	"fmt"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// start is what the target of each atomic holds beforehand. No two bytes are alike, so a wrong order shows.
const start uint64 = 0x01020304_fffefdfc

// atomicBench runs atomics on the middle one of three words.
type atomicBench struct {
	*bench
	q           *qp.RC
	size        int
	old, target *hca.Region
}

func (b *bench) atomics(has bool, feature string, size int) atomicBench {
	if !has {
		b.must(lacks(feature))
	}
	q, _ := b.pair(qp.Config{})
	return atomicBench{b, q, size, b.region(size, hca.Local), b.region(3*size, hca.RemoteAtomic)}
}

func (a atomicBench) word(v uint64) []byte {
	if a.size == 4 {
		return binary.NativeEndian.AppendUint32(nil, uint32(v))
	}
	return binary.NativeEndian.AppendUint64(nil, v)
}

// try checks that what post does turns start into want, and returns start.
func (a atomicBench) try(op cq.Op, want uint64, post func(old hca.Span, at hca.Remote) error) {
	memory := a.target.Bytes()
	copy(memory[a.size:], a.word(start))
	expected := append([]byte(nil), memory...)
	copy(expected[a.size:], a.word(want))
	a.scramble(a.old.Bytes())
	a.finish(a.q, op, post(a.old.All(), a.target.Remote().Add(a.size)))

	a.expect(string(memory) == string(expected), "%v left %x in place of %x", op, memory, expected)
	old := uint64(a.q.Old32(a.old.Bytes()))
	if a.size == 8 {
		old = a.q.Old64(a.old.Bytes())
	}
	a.expect(string(a.word(old)) == string(a.word(start)), "%v returned %#x as the old value", op, old)
}

func (a atomicBench) order() (string, error) {
	if a.size == 8 && a.port.Device().Capabilities().HostOrderAtomics {
		return fmt.Sprintf("%d bytes, replies in host order", a.size), nil
	}
	return fmt.Sprintf("%d bytes, replies big-endian", a.size), nil
}

func fetchAdd(b *bench) (string, error) {
	a := b.atomics(b.port.Device().Capabilities().Atomics, "atomics", 8)
	const add = 0x10_00020304
	a.try(cq.OpFetchAdd, start+add, func(old hca.Span, at hca.Remote) error { return a.q.FetchAdd(1, old, at, add, qp.Signalled) })
	return a.order()
}

func compareSwap(b *bench) (string, error) {
	a := b.atomics(b.port.Device().Capabilities().Atomics, "atomics", 8)
	const swap = 0x11223344_55667788
	for compare, want := range map[uint64]uint64{start: swap, start + 1: start} {
		a.try(cq.OpCompareSwap, want, func(old hca.Span, at hca.Remote) error {
			return a.q.CompareSwap(1, old, at, compare, swap, qp.Signalled)
		})
	}
	return a.order()
}

func masked32(b *bench) (string, error) {
	a := b.atomics(b.port.Device().Capabilities().MaskedAtomics, "masked atomics", 4)
	return masked(a, a.q.MaskedFetchAdd32, a.q.MaskedCompareSwap32)
}

func masked64(b *bench) (string, error) {
	a := b.atomics(b.port.Device().Capabilities().MaskedAtomics, "masked atomics", 8)
	return masked(a, a.q.MaskedFetchAdd64, a.q.MaskedCompareSwap64)
}

func masked[T uint32 | uint64](a atomicBench,
	add func(uint64, hca.Span, hca.Remote, qp.MaskedAdd[T], qp.Flags) error,
	swap func(uint64, hca.Span, hca.Remote, qp.MaskedSwap[T], qp.Flags) error,
) (string, error) {
	narrow := func(v uint64) T { return T(v) }
	before, v := narrow(start), narrow(0x0a0b0c0d_10203040)
	for m, want := range map[qp.MaskedAdd[T]]T{
		{Add: v}:                  before + v, // on 4 bytes, the carry must not reach the next word
		{Add: v, Boundary: ^T(0)}: before ^ v,
		{Add: 4, Boundary: 0x80}:  before &^ 0xff,
	} {
		a.try(cq.OpMaskedFetchAdd, uint64(want), func(old hca.Span, at hca.Remote) error { return add(1, old, at, m, qp.Signalled) })
	}
	for m, want := range map[qp.MaskedSwap[T]]T{
		{Swap: v, SwapMask: ^T(0)}:                                      v,
		{Compare: 0xfc, CompareMask: 0xff, Swap: v, SwapMask: 0xff00}:   before&^0xff00 | v&0xff00,
		{Compare: 0xfd, CompareMask: 0xff, Swap: v, SwapMask: 0xff00}:   before,
		{Compare: before, CompareMask: ^T(0), Swap: v, SwapMask: ^T(0)}: v,
	} {
		a.try(cq.OpMaskedCompareSwap, uint64(want), func(old hca.Span, at hca.Remote) error { return swap(1, old, at, m, qp.Signalled) })
	}
	return a.order()
}
