package qp

import (
	"unsafe"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/pkg/hca"
)

// maxShortInline is the most that putShort takes.
const maxShortInline = 64

// putShort writes 1 to 64 inline bytes, after the word that counts them, from the
// start of a segment on. They must not cross the ring's end. It moves two runs that
// may overlap, and for a constant length all but those moves fold away.
func putShort(segment *uint64, data []byte) {
	putShortFrom(segment, unsafe.Pointer(unsafe.SliceData(data)), len(data))
}

func putShortFrom(segment *uint64, from unsafe.Pointer, n int) {
	inlinedDo(func() {
		type run = [16]byte // a wider assignment would call memmove
		*(*uint32)(unsafe.Pointer(segment)) = inlineHeader(n)
		to := unsafe.Add(unsafe.Pointer(segment), 4)
		switch {
		case n == 64:
			target, source := (*[4]run)(to), (*[4]run)(from)
			target[0] = source[0]
			target[1] = source[1]
			target[2] = source[2]
			target[3] = source[3]
		case n > 32:
			*(*run)(to) = *(*run)(from)
			*(*run)(unsafe.Add(to, 16)) = *(*run)(unsafe.Add(from, 16))
			*(*run)(unsafe.Add(to, n-32)) = *(*run)(unsafe.Add(from, n-32))
			*(*run)(unsafe.Add(to, n-16)) = *(*run)(unsafe.Add(from, n-16))
		case n > 16:
			*(*run)(to) = *(*run)(from)
			*(*run)(unsafe.Add(to, n-16)) = *(*run)(unsafe.Add(from, n-16))
		case n > 8:
			*(*[8]byte)(to) = *(*[8]byte)(from)
			*(*[8]byte)(unsafe.Add(to, n-8)) = *(*[8]byte)(unsafe.Add(from, n-8))
		case n == 8:
			*(*[8]byte)(to) = *(*[8]byte)(from)
		case n >= 4:
			*(*[4]byte)(to) = *(*[4]byte)(from)
			*(*[4]byte)(unsafe.Add(to, n-4)) = *(*[4]byte)(unsafe.Add(from, n-4))
		default:
			*(*byte)(to) = *(*byte)(from)
			*(*byte)(unsafe.Add(to, n/2)) = *(*byte)(unsafe.Add(from, n/2))
			*(*byte)(unsafe.Add(to, n-1)) = *(*byte)(unsafe.Add(from, n-1))
		}
	})
}

// putInline is putShort for any length but 0. When lengths vary, each branch on them
// may be mispredicted, so all but the two commonest go straight to one call.
func putInline(segment *uint64, data []byte) {
	inlinedCopy(func() {
		switch from := unsafe.Pointer(unsafe.SliceData(data)); len(data) {
		case 8:
			putShortFrom(segment, from, 8)
		case 64:
			putShortFrom(segment, from, 64)
		default:
			*(*uint32)(unsafe.Pointer(segment)) = be.Swap32(uint32(len(data)) | 1<<31)
			copy((*[MaxInline]byte)(unsafe.Add(unsafe.Pointer(segment), 4))[:len(data)], data)
		}
	})
}

func inlinedCopy(body func()) { body() }

// putSpans writes data segments, which must not cross the ring's end, into room that is
// free. It returns 0 only if every span has the tag and together they are not too long.
// The first few are written out, so that for a list of constant length no loop is left.
func putSpans(segment *uint64, spans []hca.Span, tag hca.Tag) uint64 {
	return inlinedWord(func() (fault uint64) {
		var length uint64
		to := unsafe.Pointer(segment)
		put := func(i int) {
			first, second, has := spans[i].Segment()
			*(*uint64)(unsafe.Add(to, i*16)), *(*uint64)(unsafe.Add(to, i*16+8)) = first, second
			fault, length = fault|uint64(has^tag), length+uint64(be.Swap32(be.First(first)))
		}
		if put(0); len(spans) > 1 {
			put(1)
		}
		if len(spans) > 2 {
			put(2)
		}
		for i := 3; i < len(spans); i++ {
			put(i)
		}
		return fault | (length-1)/hca.MaxMessage
	})
}

func inlinedWord(body func() uint64) uint64 { return body() }

func inlinedDo(body func()) { body() }

// putVector writes a destination after the control segment, in the widest moves that Go makes in line.
func putVector(block *inflight.Block, to *Destination) {
	segments := (*[4]inflight.Segment)(unsafe.Pointer(block))
	segments[1] = to.vector[0]
	segments[2] = to.vector[1]
	segments[3] = to.vector[2]
}
