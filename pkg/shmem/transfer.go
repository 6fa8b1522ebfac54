package shmem

import (
	"fmt"

	"github.com/mlx5/mlx5/pkg/hca"
)

const (
	// longestInline fills four of a send queue's slots.
	longestInline = 220
	// longestCopied is the most that a blocking put from the heap copies, to save waiting for the card to read it.
	longestCopied = 8 << 10
)

// PutValue stores a value in a symmetric variable on a PE.
func PutValue[T any](c *Context, dst *T, value T, pe int) error {
	data := bytesAt(&value)
	if l, at := c.shortCut(addressOf(dst), uintptr(len(data)), pe); l != nil && len(data) <= longestInline {
		if l.qp.WriteInline(0, data, at, 0) == nil {
			l.sent()
			return nil
		}
	}
	return c.observed(c.now(), "PutValue", pe, len(data), c.put(addressOf(dst), data, pe, blocking))
}

// GetValue returns the value of a symmetric variable on a PE.
func GetValue[T any](c *Context, src *T, pe int) (value T, err error) {
	err = c.observed(c.now(), "GetValue", pe, sizeOf[T](), c.get(bytesAt(&value), addressOf(src), pe))
	return value, err
}

// Put copies src, which may be any memory, to the start of the symmetric dst on a PE.
// When it returns, src may be changed. Large puts are fastest from the symmetric heap.
func Put[T any](c *Context, dst, src []T, pe int) error {
	size := len(src) * sizeOf[T]()
	if len(src) <= len(dst) && size <= longestInline && c.putInline(startOf(dst), bytesOf(src), pe) {
		return nil
	}
	return c.observed(c.now(), "Put", pe, size, putSlice(c, dst, src, pe, blocking))
}

// PutNBI is Put that does not wait for the card to read src, which must stay as it is until the next Quiet.
func PutNBI[T any](c *Context, dst, src []T, pe int) error {
	size := len(src) * sizeOf[T]()
	switch {
	case len(src) > len(dst):
	case size <= longestInline && c.putInline(startOf(dst), bytesOf(src), pe):
		return nil
	case c.putDirect(startOf(dst), startOf(src), size, pe):
		return nil
	}
	return c.observed(c.now(), "PutNBI", pe, size, putSlice(c, dst, src, pe, nonBlocking))
}

// Get copies the symmetric src on a PE to the start of dst, which may be any memory.
func Get[T any](c *Context, dst, src []T, pe int) error {
	start, err := c.now(), checkRoom(len(dst), len(src))
	if err == nil {
		err = c.get(bytesOf(dst[:len(src)]), startOf(src), pe)
	}
	return c.observed(start, "Get", pe, len(bytesOf(src)), err)
}

// GetNBI is Get that does not wait. dst must be left alone until the next Quiet, and then has the data.
func GetNBI[T any](c *Context, dst, src []T, pe int) error {
	start, err := c.now(), checkRoom(len(dst), len(src))
	if err == nil {
		err = c.getLater(bytesOf(dst[:len(src)]), startOf(src), pe)
	}
	return c.observed(start, "GetNBI", pe, len(bytesOf(src)), err)
}

// Stride picks Count elements: every Src-th of a source, for every Dst-th of a destination.
type Stride struct{ Dst, Src, Count int }

func (s Stride) check(dst, src int) error {
	if s.Dst < 1 || s.Src < 1 || s.Count < 0 ||
		s.Count > 0 && (dst == 0 || src == 0 || s.Count-1 > min((dst-1)/s.Dst, (src-1)/s.Src)) {
		return fmt.Errorf("%w: %+v, for a destination of %d elements and a source of %d", ErrLength, s, dst, src)
	}
	return nil
}

// checkStrided checks all of a strided transfer, so that a bad one moves nothing.
func checkStrided[T any](c *Context, dst, src, symmetric []T, s Stride, pe int) error {
	if err := s.check(len(dst), len(src)); err != nil {
		return err
	}
	_, _, err := c.reach(startOf(symmetric), len(bytesOf(symmetric)), pe)
	return err
}

// PutStrided is Put for elements that lie apart. Each is a request of its own.
func PutStrided[T any](c *Context, dst, src []T, s Stride, pe int) error {
	start, err := c.now(), checkStrided(c, dst, src, dst, s, pe)
	for i := 0; i < s.Count && err == nil; i++ {
		err = c.put(addressOf(&dst[i*s.Dst]), bytesAt(&src[i*s.Src]), pe, blocking)
	}
	return c.observed(start, "PutStrided", pe, s.Count*sizeOf[T](), err)
}

// GetStrided is Get for elements that lie apart. Each is a request of its own. It ends with a Quiet.
func GetStrided[T any](c *Context, dst, src []T, s Stride, pe int) error {
	start, err := c.now(), checkStrided(c, dst, src, src, s, pe)
	for i := 0; i < s.Count && err == nil; i++ {
		err = c.getLater(bytesAt(&dst[i*s.Dst]), addressOf(&src[i*s.Src]), pe)
	}
	if err == nil {
		err = c.quiet()
	}
	return c.observed(start, "GetStrided", pe, s.Count*sizeOf[T](), err)
}

// SignalOp is how a [Signal] changes its word.
type SignalOp uint8

// The kinds of SignalOp.
const (
	SignalSet SignalOp = iota
	SignalAdd
)

// Signal is an atomic change to a symmetric word that follows a put. The target waits for it with [Wait].
type Signal struct {
	Word  *uint64
	Value uint64
	Op    SignalOp
}

// PutSignal is Put followed by a signal. A PE that sees the signal sees all of the data.
func PutSignal[T any](c *Context, dst, src []T, s Signal, pe int) error {
	return c.observed(c.now(), "PutSignal", pe, len(bytesOf(src)), putSignal(c, dst, src, s, pe, blocking))
}

// PutSignalNBI is PutNBI followed by a signal.
func PutSignalNBI[T any](c *Context, dst, src []T, s Signal, pe int) error {
	return c.observed(c.now(), "PutSignalNBI", pe, len(bytesOf(src)), putSignal(c, dst, src, s, pe, nonBlocking))
}

func putSignal[T any](c *Context, dst, src []T, s Signal, pe int, mode mode) error {
	signal := change{kind: swap, size: 8, value: s.Value}
	if s.Op == SignalAdd {
		signal.kind = add
	} else if s.Op != SignalSet {
		return ErrArgument
	}
	if _, err := c.checkWords(addressOf(s.Word), 8, 1); err != nil {
		return err
	}
	if err := putSlice(c, dst, src, pe, mode); err != nil {
		return err
	}
	// No fence: a connection's atomics never overtake its earlier writes.
	return c.update(addressOf(s.Word), signal, pe)
}

// mode says whether a put's source must be free again when it returns.
type mode bool

const blocking, nonBlocking mode = true, false

func putSlice[T any](c *Context, dst, src []T, pe int, mode mode) error {
	if err := checkRoom(len(dst), len(src)); err != nil {
		return err
	}
	return c.put(startOf(dst), bytesOf(src), pe, mode)
}

// putInline is the short cut for a few bytes. It reports whether it could be taken.
func (c *Context) putInline(to uintptr, data []byte, pe int) bool {
	l, at := c.shortCut(to, uintptr(len(data)), pe)
	if l == nil || l.qp.WriteInline(0, data, at, 0) != nil {
		return false
	}
	l.sent()
	return true
}

// putDirect is the short cut from heap to heap.
func (c *Context) putDirect(to, from uintptr, length, pe int) bool {
	l, at := c.shortCut(to, uintptr(length), pe)
	offset, inHeap := c.offsetOf(from, length)
	if l == nil || !inHeap || l.qp.Write(0, c.region.Span(offset, length), at, 0) != nil {
		return false
	}
	l.sent()
	return true
}

func (c *Context) put(to uintptr, data []byte, pe int, mode mode) error {
	l, at, err := c.reach(to, len(data), pe)
	if err != nil {
		return err
	}
	return c.write(l, at, data, mode)
}

// write sends data by the cheapest way: inside the request, straight from the heap, or through the staging buffer.
func (c *Context) write(l *link, at hca.Remote, data []byte, mode mode) error {
	if len(data) == 0 {
		return nil
	}
	if len(data) <= longestInline {
		return c.post(l, &request{verb: writeInline, inline: data, remote: at, flushed: true})
	}
	if from, inHeap := c.offsetOf(startOf(data), len(data)); inHeap && (mode == nonBlocking || len(data) > longestCopied) {
		return c.direct(l, write, from, at, len(data), mode)
	}
	for done := 0; done < len(data); {
		piece := data[done:][:min(stagingPiece, len(data)-done)]
		from, err := c.stage(len(piece))
		if err != nil {
			return err
		}
		copy(c.buffer.Bytes()[from:], piece)
		if err := c.post(l, &request{verb: write, local: c.buffer.Span(from, len(piece)), remote: at.Add(done), flushed: true}); err != nil {
			return err
		}
		done += len(piece)
	}
	return nil
}

// direct has the card move bytes between the two heaps.
func (c *Context) direct(l *link, verb verb, offset int, at hca.Remote, length int, mode mode) error {
	for done := 0; done < length; {
		n := min(hca.MaxMessage, length-done)
		err := c.post(l, &request{
			verb: verb, local: c.region.Span(offset+done, n), remote: at.Add(done),
			awaited: mode == blocking, flushed: verb == write || mode == nonBlocking,
		})
		if err != nil {
			return err
		}
		done += n
	}
	if mode == blocking {
		return c.await(l)
	}
	return nil
}

func (c *Context) get(into []byte, from uintptr, pe int) error {
	l, at, err := c.reach(from, len(into), pe)
	if err != nil {
		return err
	}
	return c.read(l, at, into)
}

func (c *Context) read(l *link, at hca.Remote, into []byte) error {
	if to, inHeap := c.offsetOf(startOf(into), len(into)); inHeap {
		return c.direct(l, read, to, at, len(into), blocking)
	}
	for done := 0; done < len(into); {
		n := min(stagingSize, len(into)-done)
		to, err := c.stage(n)
		if err != nil {
			return err
		}
		if err := c.complete(l, &request{verb: read, local: c.buffer.Span(to, n), remote: at.Add(done)}); err != nil {
			return err
		}
		done += copy(into[done:], c.buffer.Bytes()[to:][:n])
		c.used = to
	}
	return c.err()
}

func (c *Context) getLater(into []byte, from uintptr, pe int) error {
	l, at, err := c.reach(from, len(into), pe)
	if err != nil {
		return err
	}
	if to, inHeap := c.offsetOf(startOf(into), len(into)); inHeap {
		return c.direct(l, read, to, at, len(into), nonBlocking)
	}
	for done := 0; done < len(into); {
		piece := into[done:][:min(stagingPiece, len(into)-done)]
		to, err := c.stage(len(piece))
		if err != nil {
			return err
		}
		if err := c.post(l, &request{verb: read, local: c.buffer.Span(to, len(piece)), remote: at.Add(done), flushed: true}); err != nil {
			return err
		}
		c.deliveries = append(c.deliveries, delivery{to: piece, from: to})
		done += len(piece)
	}
	return nil
}
