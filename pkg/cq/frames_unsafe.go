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

// locate returns the frame that a byte count describes, unless it is a filler or would lie outside the memory.
func (f *Frames) locate(position, count uint32) (frame []byte, ok bool) {
	offset, length := uint(position&f.mask)*uint(f.strideSize), uint(count&lengthBits)
	if int32(count) < 0 || offset+length > uint(len(f.memory)) {
		return nil, false
	}
	return (*[lengthBits]byte)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(f.memory)), offset))[:length:length], true
}

// takePlain adds to frames[:n] those whose entries are neither compressed nor out of
// the ordinary, up to the ring's end.
//
//go:nocheckptr
func (f *Frames) takePlain(frames [][]byte, n int) int {
	index, position, first := f.taken&f.mask, f.position, n
	frames = frames[:min(len(frames), n+int(f.mask+1-index))]
	want := f.owner(f.taken) | be.Byte(3, prm.CQERespSend<<4)
	for next := uintptr(index) * entrySize; uint(n) < uint(len(frames)); n, next = n+1, next+entrySize {
		e := (*frameEntry)(unsafe.Add(f.ring.first, next))
		if atomic.LoadUint32(&e.tail)&be.Byte(3, kindBits|formatBits|ownerBit) != want {
			break
		}
		mmio.Acquire()
		count := be.Swap32(e.length)
		frame, ok := f.locate(position, count)
		if !ok {
			break
		}
		frames[n], f.details[uint8(n)] = frame, Details{e.timestamp, e.hash, e.status}
		position += count>>stridesShift + f.implied
	}
	f.taken, f.position = f.taken+uint32(n-first), position
	return n
}

// takeCompressed adds to frames[:n] those of the run in hand.
//
//go:nocheckptr
func (f *Frames) takeCompressed(frames [][]byte, n int) int {
	status, done := f.ring.at(f.taken&f.mask).status, f.run.done
	for ; done < f.run.count && uint(n) < uint(len(frames)); done++ {
		array := f.ring.at((f.taken + max(done&^(minisPerEntry-1), 1)) & f.mask)
		mini := &(*[minisPerEntry]miniEntry)(unsafe.Pointer(array))[done%minisPerEntry]
		count := be.Swap32(mini.length)
		frame, ok := f.locate(f.position, count)
		if !ok {
			f.skip(count)
			continue
		}
		frames[n], f.details[uint8(n)] = frame, Details{0, mini.hash & f.hashes, status}
		f.position += count>>stridesShift + f.implied
		n++
	}
	if f.run.done = done; done == f.run.count {
		f.endRun()
	}
	return n
}

// endRun gives the entries of a run this pass's owner bit. The card left them stale or
// filled them with lengths, either of which could pass for new in the next.
func (f *Frames) endRun() {
	end := f.taken + f.run.count
	for count := f.taken + 1; count != end; count++ {
		f.ring.at(count & f.mask).tail = f.owner(count) | be.Byte(3, prm.CQEInvalid<<4)
	}
	f.taken, f.run.count = end, 0
}
