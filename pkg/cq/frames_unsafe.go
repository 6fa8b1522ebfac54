package cq

import (
	"structs"
	"sync/atomic"
	"unsafe"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
)

// frameEntry is entry with the fields that describe an Ethernet frame.
type frameEntry struct {
	_         structs.HostLayout
	_         [12]byte
	hash      uint32
	_         [12]byte
	status    uint32 // which checksums are right, which headers there are, and a stripped VLAN tag
	_         [12]byte
	length    uint32
	timestamp uint64
	_         uint32
	tail      uint32
}

// miniEntry is struct mlx5_mini_cqe8 in Linux's include/linux/mlx5/device.h.
type miniEntry struct{ hash, length uint32 }

const minisPerEntry = 8

func (e *frameEntry) common() *entry { return (*entry)(unsafe.Pointer(e)) }

// frameRing is the entries of a [Frames]. Indexes must have been masked to its size.
type frameRing struct{ first unsafe.Pointer }

func newFrameRing(memory []byte) frameRing { return frameRing{unsafe.Pointer(&memory[0])} }

func (r frameRing) at(index uint32) *frameEntry {
	return (*frameEntry)(unsafe.Add(r.first, uintptr(index)*entrySize))
}

// locate returns where in the memory the frame that a byte count describes would lie. A filler lies beyond its end.
func (f *Frames) locate(position, count uint32) (offset, length uint) {
	// Two masks, because for ppc64 Go 1.26 makes one with bits at both ends into an
	// instruction that also fills the upper half of the register, and then uses all 64 bits.
	return uint(position&f.mask) * uint(f.strideSize), uint(count&lengthBits) | uint(count&fillerBit)
}

// frame takes what locate has found to be inside the memory. The array is only a way to slice it unchecked.
//
//go:nocheckptr
func (f *Frames) frame(offset, length uint) []byte {
	return (*[lengthBits]byte)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(f.memory)), offset))[: length&lengthBits : length&lengthBits]
}

// takePlain adds to frames[:n] those whose entries are neither compressed nor out of
// the ordinary, up to the ring's end.
func (f *Frames) takePlain(frames [][]byte, n int) int {
	index, position := f.taken&f.mask, f.position
	frames = frames[:min(len(frames), n+int(f.mask+1-index))]
	want := f.owner(f.taken) | be.Byte(3, prm.CQERespSend<<4)
	f.taken -= uint32(n)
	for next := uintptr(index) * entrySize; uint(n) < uint(len(frames)); n, next = n+1, next+entrySize {
		e := (*frameEntry)(unsafe.Add(f.ring.first, next))
		if atomic.LoadUint32(&e.tail)&be.Byte(3, kindBits|formatBits|ownerBit) != want {
			break
		}
		mmio.Acquire()
		count := be.Swap32(e.length)
		offset, length := f.locate(position, count)
		if offset+length > uint(len(f.memory)) {
			break
		}
		position += count>>stridesShift + f.implied
		f.origins[uint8(n)] = origin(next)
		frames[n] = f.frame(offset, length)
	}
	f.taken, f.position = f.taken+uint32(n), position
	return n
}

// takeCompressed adds to frames[:n] those of the run in hand.
func (f *Frames) takeCompressed(frames [][]byte, n int) int {
	title := origin(f.taken&f.mask)*entrySize | packedOrigin
	for run := &f.run; n < len(frames); {
		group := run.done &^ (minisPerEntry - 1)
		array := (*[minisPerEntry]miniEntry)(unsafe.Pointer(f.ring.at((f.taken + max(group, 1)) & f.mask)))
		minis := array[run.done-group : min(run.count-group, minisPerEntry)]
		taken := f.takeMinis(frames, n, minis, title)
		if n += taken; taken < len(minis) && n < len(frames) {
			f.skip(be.Swap32(minis[taken].length))
			taken++
		}
		if run.done += uint32(taken); run.done == run.count {
			f.endRun()
			break
		}
	}
	return n
}

// takeMinis puts frames from frames[n] on, up to one that is out of the ordinary, and returns how many.
func (f *Frames) takeMinis(frames [][]byte, n int, minis []miniEntry, title origin) (taken int) {
	frames = frames[n:min(len(frames), n+len(minis))]
	minis, position := minis[:len(frames)], f.position
	for ; taken < len(frames); taken++ {
		count := be.Swap32(minis[taken].length)
		offset, length := f.locate(position, count)
		if offset+length > uint(len(f.memory)) {
			break
		}
		position += count>>stridesShift + f.implied
		f.origins[uint8(n+taken)] = title | origin(minis[taken].hash)<<32
		frames[taken] = f.frame(offset, length)
	}
	f.position = position
	return taken
}

// endRun gives the entries of a run this pass's owner bit. The card left them stale or
// filled them with lengths, either of which could pass for new in the next.
func (f *Frames) endRun() {
	ring, end := f.ring, f.taken+f.run.count
	for count := f.taken + 1; count != end; {
		index, tail := count&f.mask, f.owner(count)|be.Byte(3, prm.CQEInvalid<<4)
		stretch := min(end-count, f.mask+1-index)
		for stop := index + stretch; index < stop; index++ {
			ring.at(index).tail = tail
		}
		count += stretch
	}
	f.taken, f.run.count = end, 0
}
