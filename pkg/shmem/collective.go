package shmem

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
)

// Broadcast copies the root's data to every other member's. It may be any memory.
func Broadcast[T any](t *Team, data []T, root int) error {
	start, err := t.context.now(), cmp.Or(t.err(), checkType[T](), checkRank(root, t.size))
	if err == nil {
		err = t.broadcast(tagOf(broadcasting, len(data), sizeOf[T](), root), bytesOf(data), root)
	}
	return t.context.observed(start, "Broadcast", root, len(data)*sizeOf[T](), err)
}

// broadcast passes data down a binomial tree, each piece as soon as it has come.
func (t *Team) broadcast(tag tag, data []byte, root int) error {
	place := t.before(t.rank, root)
	heard := bits.Len(uint(place)) // the round after that in which this member hears
	for piece := range slices.Chunk(data, slotSize) {
		if place > 0 {
			if err := t.receive(heard-1, tag, func(slot []byte) { copy(piece, slot) }); err != nil {
				return err
			}
		}
		for k := heard; place+1<<k < t.size; k++ {
			if err := t.send(k, tag, piece); err != nil {
				return err
			}
		}
	}
	return nil
}

// Reduce combines the members' src element by element, and gives every member the very same
// result at the start of dst. Both may be any memory, and may be the same slice.
//
// combine is [Sum] or one of its kin, or any associative and commutative function of that form.
func Reduce[T any](t *Team, dst, src []T, combine func(into, from []T)) error {
	start, err := t.context.now(), cmp.Or(t.err(), checkType[T](), checkRoom(len(dst), len(src)))
	if err == nil && sizeOf[T]() > slotSize {
		err = fmt.Errorf("%w: an element of a reduction is limited to %d bytes", ErrLength, slotSize)
	}
	if err == nil {
		err = reduce(t, dst[:copy(dst, src)], combine)
	}
	return t.observed(start, "Reduce", len(src)*sizeOf[T](), err)
}

// reduce combines up a binomial tree whose root is the last member, so that messages go the usual way, and broadcasts.
func reduce[T any](t *Team, data []T, combine func(into, from []T)) error {
	tag, place := tagOf(reducing, len(data), sizeOf[T]()), t.size-1-t.rank
	parent := min(bits.TrailingZeros(uint(place)), len(t.rounds)) // the round in which this member sends
	for piece := range slices.Chunk(data, slotSize/sizeOf[T]()) {
		for k := 0; k < parent && place+1<<k < t.size; k++ {
			if err := t.receive(k, tag, func(slot []byte) { combine(piece, sliceOf[T](slot)[:len(piece)]) }); err != nil {
				return err
			}
		}
		if place > 0 {
			if err := t.send(parent, tag, bytesOf(piece)); err != nil {
				return err
			}
		}
	}
	return t.broadcast(tag, bytesOf(data), t.size-1)
}

// Collect joins the members' src, which may differ in length, in rank order at the start
// of every member's dst. It returns how many elements that makes. Both may be any memory.
func Collect[T any](t *Team, dst, src []T) (n int, err error) {
	start := t.context.now()
	if err = cmp.Or(t.err(), checkType[T]()); err == nil {
		n, err = t.collect(bytesOf(dst), bytesOf(src), sizeOf[T]())
	}
	return n, t.observed(start, "Collect", len(src)*sizeOf[T](), err)
}

func (t *Team) collect(dst, src []byte, size int) (int, error) {
	// With the room that each has, all refuse a short dst together.
	type lengths struct{ src, dst int64 }
	all, tag := make([]lengths, t.size), tagOf(collecting, size)
	all[t.rank] = lengths{int64(len(src)), int64(len(dst))}
	if err := t.gather(tag, bytesOf(all), evenly(sizeOf[lengths]())); err != nil {
		return 0, err
	}
	starts, total, room := make([]int, t.size+1), int64(0), int64(len(dst))
	for i, l := range all {
		total, room = total+l.src, min(room, l.dst)
		starts[i+1] = int(total)
	}
	if total > room {
		return 0, fmt.Errorf("%w: a member's destination has %d elements, and needs %d", ErrLength, room/int64(size), total/int64(size))
	}
	copy(dst[starts[t.rank]:], src)
	return int(total) / size, t.gather(tag, dst, func(rank int) int { return starts[rank] })
}

// CollectEqual is [Collect] in half the rounds, for when src has the same length on every member.
func CollectEqual[T any](t *Team, dst, src []T) error {
	start, err := t.context.now(), cmp.Or(t.err(), checkType[T]())
	if err == nil && len(dst)/t.size < len(src) {
		err = fmt.Errorf("%w: the destination has %d elements, and needs %d for each of %d members", ErrLength, len(dst), len(src), t.size)
	}
	if err == nil {
		copy(dst[t.rank*len(src):], src)
		err = t.gather(tagOf(collecting, len(src), sizeOf[T]()), bytesOf(dst), evenly(len(src)*sizeOf[T]()))
	}
	return t.observed(start, "CollectEqual", len(src)*sizeOf[T](), err)
}

func evenly(block int) func(rank int) int { return func(rank int) int { return rank * block } }

// gather fills in the other members' blocks of all, by Bruck's method: each round doubles the run of blocks that ends with one's own.
func (t *Team) gather(tag tag, all []byte, startOf func(rank int) int) error {
	run := func(last, count int) pieces {
		first := last + 1 - count
		if first >= 0 {
			return pieces{all[startOf(first):startOf(last+1)]}
		}
		return pieces{all[startOf(first+t.size):startOf(t.size)], all[:startOf(last+1)]}
	}
	for k := range t.rounds {
		count := min(1<<k, t.size-1<<k)
		if err := t.exchange(k, tag, run(t.rank, count), run(t.before(t.rank, 1<<k), count)); err != nil {
			return err
		}
	}
	return nil
}

// longestRelayed is the largest block of an all-to-all that is relayed in logarithmic rounds.
// Relaying moves a block (log N)/2 times on average, so larger ones go straight to their members.
const longestRelayed = 256

// AllToAll cuts src into one equal block for each member. Member i's block j becomes block i
// of member j's dst. dst must be symmetric, and must not overlap src, which may be any memory.
func AllToAll[T any](t *Team, dst, src []T) error {
	start, err := t.context.now(), cmp.Or(t.err(), checkType[T](), checkRoom(len(dst), len(src)))
	if err == nil && len(src)%t.size != 0 {
		err = fmt.Errorf("%w: %d elements do not divide among %d members", ErrLength, len(src), t.size)
	}
	if err == nil {
		err = t.allToAll(bytesOf(dst[:len(src)]), bytesOf(src))
	}
	return t.observed(start, "AllToAll", len(src)*sizeOf[T](), err)
}

func (t *Team) allToAll(dst, src []byte) error {
	c, size := t.context, len(src)/t.size
	offset, err := c.check(startOf(dst), len(dst))
	if err != nil || size == 0 {
		return err
	}
	if startOf(dst) < startOf(src)+uintptr(len(src)) && startOf(src) < startOf(dst)+uintptr(len(dst)) {
		return fmt.Errorf("%w: the source and the destination overlap", ErrArgument)
	}
	tag := tagOf(exchanging, size, offset)
	if size <= longestRelayed {
		return t.relay(tag, dst, src, size)
	}
	if err := t.sync(tag); err != nil { // every dst is free to be written
		return err
	}
	own := dst[t.rank*size:][:size]
	for places := 1; places < t.size; places++ {
		to := t.after(t.rank, places)
		if err := c.put(startOf(own), src[to*size:][:size], t.worldRank(to), nonBlocking); err != nil {
			return err
		}
	}
	copy(own, src[t.rank*size:])
	return t.barrier(tag)
}

// relay is Bruck's all-to-all: a block bound for the member d places on moves in the rounds that are the set bits of d.
func (t *Team) relay(tag tag, dst, src []byte, size int) error {
	// A block keeps its place in dst all along: that for d places on is where the block from d places back belongs.
	block := func(d int) []byte { return dst[t.before(t.rank, d)*size:][:size] }
	for d := range t.size {
		copy(block(d), src[t.after(t.rank, d)*size:])
	}
	t.scratch = slices.Grow(t.scratch[:0], len(src))
	for k := range t.rounds {
		out := t.scratch
		for d := 1 << k; d < t.size; d = (d + 1) | 1<<k {
			out = append(out, block(d)...)
		}
		in := out[len(out) : 2*len(out)] // at most half the blocks move in a round
		if err := t.exchange(k, tag, pieces{out}, pieces{in}); err != nil {
			return err
		}
		for d := 1 << k; d < t.size; d = (d + 1) | 1<<k {
			in = in[copy(block(d), in):]
		}
	}
	return nil
}
