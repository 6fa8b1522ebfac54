package cq

import (
	"math/bits"
	"sync/atomic"
	"unsafe"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/uar"
)

// reader walks the ring. Taking an entry only moves a pointer; counting, flipping
// the owner bit and telling the card are done once a stride.
type reader struct {
	next  uintptr // address of the next entry; not a pointer, which would cost a write barrier
	turn  uintptr // address at which the stride ends
	step  uintptr
	owner uint32 // the owner bit of this pass, in its place in entry.tail

	counted         uint32 // entries taken before this stride
	entries, stride uint32
	ring, record    *hca.Buffer
	halfWrapped     atomic.Bool // set every 2^31 entries, after which an older count could pass for a recent one
}

func (r *reader) init(ring, record *hca.Buffer, step, stride int) {
	*r = reader{step: uintptr(step), entries: uint32(len(ring.Bytes()) / step), stride: uint32(stride), ring: ring, record: record}
	for i := range r.entries {
		// As if from the pass before the first, so that the owner bit alone shows an entry to be new.
		r.at(i).tail = be.Swap32(0xff<<8 | prm.CQEInvalid<<4 | ownerBit)
	}
	r.beginStride()
}

// at returns the entry that is written after count others. It is the second half of one of 128 bytes.
func (r *reader) at(count uint32) *entry {
	return (*entry)(unsafe.Pointer(&r.whole(count)[r.step-entrySize]))
}

func (r *reader) whole(count uint32) []byte {
	return r.ring.Bytes()[uintptr(count%r.entries)*r.step:][:r.step]
}

// current returns the next entry, which the card may not have written.
func (r *reader) current() *entry { return *(**entry)(unsafe.Pointer(&r.next)) }

func (r *reader) ownerAt(count uint32) uint32 { return be.Byte(3, uint8(count/r.entries&ownerBit)) }

func (r *reader) beginStride() {
	r.next = uintptr(unsafe.Pointer(r.at(r.counted)))
	r.turn = r.next + uintptr(r.stride)*r.step
	r.owner = r.ownerAt(r.counted)
}

// advance takes the current entry, which the caller must have finished reading.
func (r *reader) advance() {
	if r.next += r.step; r.next == r.turn {
		r.endStride()
	}
}

func (r *reader) endStride() {
	if r.counted += r.stride; r.counted<<1 == 0 {
		r.halfWrapped.Store(true)
	}
	uar.Publish(mmio.Word32(r.record.Bytes(), 0), r.counted&0xffffff)
	r.beginStride()
}

// taken is how many entries have been, modulo 2^32.
func (r *reader) taken() uint32 { return r.counted + r.stride - uint32(r.leftInStride()) }

func (r *reader) leftInStride() int {
	return int((r.turn - r.next) >> bits.TrailingZeros(uint(r.step)))
}

// written reports whether the card has written the entry after count others.
func (r *reader) written(count uint32) bool {
	ours := (atomic.LoadUint32(&r.at(count).tail)^r.ownerAt(count))&be.Byte(3, ownerBit) == 0
	mmio.Acquire()
	return ours
}

// table finds a work queue's record by the user index in its completions.
type table[T any] struct{ slots unsafe.Pointer }

func newTable[T any](size int) table[T] { return table[T]{unsafe.Pointer(&make([]*T, size)[0])} }

// at takes an index that has been masked to the table's size.
func (t table[T]) at(index uint32) *unsafe.Pointer {
	return (*unsafe.Pointer)(unsafe.Add(t.slots, uintptr(index)*unsafe.Sizeof(t.slots)))
}

func (t table[T]) get(index uint32) *T    { return (*T)(atomic.LoadPointer(t.at(index))) }
func (t table[T]) set(index uint32, v *T) { atomic.StorePointer(t.at(index), unsafe.Pointer(v)) }

func (e *entry) after(step uintptr) *entry { return (*entry)(unsafe.Add(unsafe.Pointer(e), step)) }

func (e *entry) bytes() *[entrySize]byte { return (*[entrySize]byte)(unsafe.Pointer(e)) }
