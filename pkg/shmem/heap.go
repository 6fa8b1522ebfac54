package shmem

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
)

// alignment is that of every allocation: a cache line.
const alignment = 64

// New allocates a zeroed symmetric variable. It is collective, as [Make] is.
func New[T any](p *PE) (*T, error) {
	s, err := allocate[T](p, "New", 1)
	if err != nil {
		return nil, err
	}
	return &s[0], nil
}

// Make allocates a zeroed symmetric slice, aligned to 64 bytes. T cannot hold pointers.
// Every PE must make the same call, which includes a barrier and uses the default context.
func Make[T any](p *PE, length int) ([]T, error) { return allocate[T](p, "Make", length) }

// Free gives back what [New] returned. It is collective, and begins with a barrier.
func Free[T any](p *PE, variable *T) error {
	return p.context.observed(p.context.now(), "Free", noTarget, sizeOf[T](), p.free(addressOf(variable), false))
}

// FreeSlice gives back what [Make] returned. It is collective, and begins with a barrier.
func FreeSlice[T any](p *PE, s []T) error {
	return p.context.observed(p.context.now(), "FreeSlice", noTarget, len(s)*sizeOf[T](), p.free(startOf(s), cap(s) == 0))
}

func allocate[T any](p *PE, name string, length int) ([]T, error) {
	start, err := p.context.now(), cmp.Or(p.Err(), checkType[T]())
	var memory []byte
	if err == nil {
		memory, err = p.allocate(length, sizeOf[T]())
	}
	if p.context.observed(start, name, noTarget, len(memory), err) != nil {
		return nil, err
	}
	return sliceOf[T](memory), nil
}

// allocate needs no word with the other PEs on where: the same calls leave their allocators the same.
func (p *PE) allocate(length, size int) ([]byte, error) {
	if length < 0 {
		return nil, fmt.Errorf("%w: %d elements", ErrLength, length)
	}
	if length == 0 {
		return nil, p.world.barrier(tagOf(allocating, 0))
	}
	offset, ok := 0, length <= len(p.heap)/size
	if ok {
		offset, ok = p.allocator.take(length * size)
	}
	if !ok {
		return nil, fmt.Errorf("%w: no room for %d elements of %d bytes in a heap of %d; raise %s or Config.HeapSize",
			ErrHeapFull, length, size, len(p.heap), HeapSizeVariable)
	}
	return p.heap[offset:][:length*size], p.world.barrier(tagOf(allocating, length*size))
}

func (p *PE) free(address uintptr, empty bool) error {
	if empty {
		return p.world.barrier(tagOf(freeing, -1))
	}
	offset, err := p.context.check(address, 1)
	if err != nil {
		return err
	}
	size, ok := p.allocator.taken[offset]
	if !ok {
		return ErrNotAllocated
	}
	if err := p.world.barrier(tagOf(freeing, offset)); err != nil {
		return err
	}
	clear(p.heap[offset:][:size])
	p.allocator.give(offset)
	return nil
}

func checkType[T any]() error {
	if t := reflect.TypeFor[T](); t.Size() == 0 || !isPlain(t) {
		return fmt.Errorf("%w, and not %v", ErrType, t)
	}
	return nil
}

// isPlain reports whether a type's bytes mean the same in another process.
func isPlain(t reflect.Type) bool {
	switch t.Kind() {
	case reflect.Array:
		return isPlain(t.Elem())
	case reflect.Struct:
		for i := range t.NumField() { //nolint:modernize // the iterator allocates
			if !isPlain(t.Field(i).Type) {
				return false
			}
		}
		return true
	}
	return t.Kind() >= reflect.Bool && t.Kind() <= reflect.Complex128
}

// allocator hands out the first gap that fits.
type allocator struct {
	gaps  []gap       // in order, and never touching
	taken map[int]int // size by offset
}

type gap struct{ start, end int }

func newAllocator(size int) allocator { return allocator{[]gap{{0, size}}, map[int]int{}} }

func aligned(size int) int { return (size + alignment - 1) &^ (alignment - 1) }

func (a *allocator) take(size int) (offset int, ok bool) {
	size = aligned(size)
	i := slices.IndexFunc(a.gaps, func(g gap) bool { return g.end-g.start >= size })
	if i < 0 {
		return 0, false
	}
	offset = a.gaps[i].start
	if a.gaps[i].start += size; a.gaps[i].start == a.gaps[i].end {
		a.gaps = slices.Delete(a.gaps, i, i+1)
	}
	a.taken[offset] = size
	return offset, true
}

func (a *allocator) give(offset int) {
	freed := gap{offset, offset + a.taken[offset]}
	delete(a.taken, offset)
	from, _ := slices.BinarySearchFunc(a.gaps, offset, func(g gap, offset int) int { return cmp.Compare(g.start, offset) })
	to := from
	if from > 0 && a.gaps[from-1].end == freed.start {
		from--
		freed.start = a.gaps[from].start
	}
	if to < len(a.gaps) && a.gaps[to].start == freed.end {
		freed.end = a.gaps[to].end
		to++
	}
	a.gaps = slices.Replace(a.gaps, from, to, freed)
}
