package hca

import (
	"errors"
	"math/bits"
	"runtime"
	"slices"
	"sync"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// RecordSize is the size of a Buffer for a doorbell record: a cache line to itself on every processor.
const RecordSize = 128

// Buffer is zeroed memory for a queue's ring or doorbell record. No key covers it,
// so no peer can reach it.
//
// It belongs to the [Object] made with it. Once that is closed, the bytes stay as
// they are, and are given to no one else, for as long as the Buffer is reachable:
// a queue's owner may be in the middle of a post or a poll.
type Buffer struct {
	slab   *slab
	offset int
}

// Bytes returns the memory, whose size is a power of two.
func (b *Buffer) Bytes() []byte { return b.slab.bytes[b.offset:][:b.slab.bufferSize:b.slab.bufferSize] }

// IOVA is where the card sees the first byte.
func (b *Buffer) IOVA() vfio.IOVA { return b.slab.iova + vfio.IOVA(b.offset) }

// AppendPages appends to a command the list of pages that lays buffers end to end,
// and returns the size of those pages as queue contexts give it. Each buffer must be at least 4 KiB.
// Buffers are aligned and contiguous for the card, so unlike Linux we need no offset into the
// first page, and choose the size of pages freely.
func AppendPages(command []byte, buffers ...*Buffer) (in []byte, logPageSize uint64) {
	size := pages.HugeSize
	for _, b := range buffers {
		size = min(size, len(b.Bytes()))
	}
	for _, b := range buffers {
		for at := 0; at < len(b.Bytes()); at += size {
			page := prm.CmdPAS.New()
			address := uint64(b.IOVA()) + uint64(at)
			prm.CmdPAS.PaH.Set(page, address>>32)
			prm.CmdPAS.PaL.Set(page, uint64(uint32(address)/pageSize))
			command = append(command, page...)
		}
	}
	return command, logOfPages(size)
}

// bufferPool carves Buffers out of huge pages, which spares the processor's and the
// IOMMU's translation caches, and the kernel's limited number of mappings.
type bufferPool struct {
	dma *mapper

	mu    sync.Mutex
	slabs map[int][]*slab // by buffer size
	err   error           // from unmapping slabs
}

// slab is one mapping, cut into buffers of one size.
type slab struct {
	mapping
	pool       *bufferPool
	bufferSize int

	// Guarded by pool.mu.
	fresh    int   // the offset from which nothing has been handed out
	reusable []int // offsets whose Buffers are gone
	live     int   // buffers that the card may use
}

// get returns a buffer of at least size bytes.
func (p *bufferPool) get(size int) (*Buffer, error) {
	size = 1 << bits.Len(uint(max(size, RecordSize)-1))
	p.mu.Lock()
	defer p.mu.Unlock()
	i := slices.IndexFunc(p.slabs[size], func(s *slab) bool { return len(s.reusable) > 0 || s.fresh < len(s.bytes) })
	if i < 0 {
		memory, err := p.dma.allocate(max(size, pages.HugeSize))
		if err != nil {
			return nil, err
		}
		s := &slab{mapping: memory, pool: p, bufferSize: size}
		runtime.AddCleanup(s, func(b []byte) { _ = pages.Unmap(b) }, memory.bytes)
		if p.slabs == nil {
			p.slabs = map[int][]*slab{}
		}
		p.dropIdle(size, 0)
		i, p.slabs[size] = len(p.slabs[size]), append(p.slabs[size], s)
	}
	s := p.slabs[size][i]
	s.live++
	b := &Buffer{s, s.fresh}
	if n := len(s.reusable) - 1; n >= 0 {
		b.offset, s.reusable = s.reusable[n], s.reusable[:n]
		clear(b.Bytes())
	} else {
		s.fresh += size
	}
	return b, nil
}

// free is called once the card has finished with b.
func (b *Buffer) free() {
	s, p := b.slab, b.slab.pool
	runtime.AddCleanup(b, func(offset int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		s.reusable = append(s.reusable, offset)
	}, b.offset)

	p.mu.Lock()
	defer p.mu.Unlock()
	if s.live--; s.live == 0 {
		// One spare slab saves a queue that comes and goes from mapping a huge page each time.
		spare := 0
		if s.bufferSize < pages.HugeSize {
			spare = 1
		}
		p.dropIdle(s.bufferSize, spare)
	}
}

// dropIdle unmaps the slabs of one size that the card no longer uses, but for a number of spares.
func (p *bufferPool) dropIdle(size, spare int) {
	p.slabs[size] = slices.DeleteFunc(p.slabs[size], func(s *slab) bool {
		if s.live > 0 {
			return false
		}
		if spare--; spare >= 0 {
			return false
		}
		p.err = errors.Join(p.err, p.dma.remove(s.mapping))
		if unused := s.bytes[pages.RoundUp(s.fresh, int(p.dma.unit)):]; len(unused) > 0 {
			_ = pages.Retire(unused) // refused for part of a reserved huge page, which then waits for the cleanup
		}
		return true
	})
}

// release unmaps the spare slabs.
func (p *bufferPool) release() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for size := range p.slabs {
		p.dropIdle(size, 0)
	}
	return p.err
}
