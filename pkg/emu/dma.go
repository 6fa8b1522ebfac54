package emu

import (
	"fmt"
	"os"
	"slices"
	"sort"
	"sync/atomic"
	"syscall"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/pkg/vfio"
)

const (
	cardPageShift = 12
	cardPage      = 1 << cardPageShift
	maxMappings   = 65535 // the default of vfio_iommu_type1's dma_entry_limit
)

func usableIOVAs() []vfio.Range {
	return []vfio.Range{{First: 0, Last: 0xfedfffff}, {First: 0xfef00000, Last: 1<<39 - 1}}
}

type mapping struct {
	iova     uint64
	memory   []byte
	writable bool
}

func (m *mapping) last() uint64 { return m.iova + uint64(len(m.memory)) - 1 }

// addressSpace is the IOMMU.
type addressSpace struct {
	mappings []*mapping // ascending
	bytes    uint64
	recent   *mapping
	epoch    uint64 // changes whenever memory found earlier may be gone
	barrier  atomic.Uint32
}

// fence orders the card's accesses to memory on weakly ordered processors.
func (a *addressSpace) fence() { a.barrier.Add(1) }

// search returns the index of the first mapping that ends at or after iova.
func (a *addressSpace) search(iova uint64) int {
	return sort.Search(len(a.mappings), func(i int) bool { return a.mappings[i].last() >= iova })
}

// find returns the memory from iova to the end of its mapping, or nil.
func (a *addressSpace) find(iova uint64, write bool) []byte {
	m := a.recent
	if m == nil || iova < m.iova || iova > m.last() {
		i := a.search(iova)
		if i == len(a.mappings) || a.mappings[i].iova > iova {
			return nil
		}
		m = a.mappings[i]
		a.recent = m
	}
	if write && !m.writable {
		return nil
	}
	return m.memory[iova-m.iova:]
}

func (a *addressSpace) insert(m *mapping) error {
	i := a.search(m.iova)
	if i < len(a.mappings) && a.mappings[i].iova <= m.last() {
		return fmt.Errorf("emu: mapping at IOVA %#x overlaps another: %w", m.iova, syscall.EEXIST)
	}
	a.mappings = slices.Insert(a.mappings, i, m)
	a.bytes += uint64(len(m.memory))
	return nil
}

// remove unmaps first to last, and keeps the parts of mappings that reach outside them.
func (a *addressSpace) remove(first, last uint64) {
	from := a.search(first)
	to := from
	var kept []*mapping
	for ; to < len(a.mappings) && a.mappings[to].iova <= last; to++ {
		m := a.mappings[to]
		if m.iova < first {
			kept = append(kept, &mapping{m.iova, m.memory[:first-m.iova], m.writable})
		}
		if m.last() > last {
			kept = append(kept, &mapping{last + 1, m.memory[last+1-m.iova:], m.writable})
		}
		a.bytes -= min(m.last(), last) - max(m.iova, first) + 1
	}
	a.mappings = slices.Replace(a.mappings, from, to, kept...)
	a.recent = nil
	a.epoch++
}

// MapDMA implements [vfio.Device]. It refuses what the kernel does, with the same errno.
func (c *Card) MapDMA(iova vfio.IOVA, memory []byte, access vfio.Access) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	size, limit := uint64(len(memory)), uint64(c.config.MemlockLimit)
	usable := func(r vfio.Range) bool { return r.First <= iova && iova <= r.Last && size-1 <= uint64(r.Last-iova) }
	switch {
	case c.closed:
		return os.ErrClosed
	case size == 0 || (uint64(iova)^uint64(pages.Address(memory)))%uint64(c.config.PageSize) != 0:
		return fmt.Errorf("emu: %d bytes at address %#x and IOVA %#x do not lie alike in pages of %d bytes: %w",
			size, pages.Address(memory), uint64(iova), c.config.PageSize, syscall.EINVAL)
	case access != vfio.ReadOnly && access != vfio.ReadWrite:
		return fmt.Errorf("emu: mapping with no access: %w", syscall.EINVAL)
	case !slices.ContainsFunc(usableIOVAs(), usable):
		return fmt.Errorf("emu: %d bytes at IOVA %#x are outside the usable ranges: %w", size, uint64(iova), syscall.EINVAL)
	case len(c.iommu.mappings) >= maxMappings:
		return fmt.Errorf("emu: more than %d mappings: %w", maxMappings, syscall.ENOSPC)
	case limit != 0 && c.iommu.bytes+size > limit:
		return &vfio.MemlockError{Wanted: size, Locked: c.iommu.bytes, Limit: limit}
	}
	return c.iommu.insert(&mapping{uint64(iova), memory, access == vfio.ReadWrite})
}

// UnmapDMA implements [vfio.Device].
func (c *Card) UnmapDMA(iova vfio.IOVA, size int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return os.ErrClosed
	}
	i, all := c.iommu.search(uint64(iova)), c.iommu.mappings
	if i == len(all) || all[i].iova != uint64(iova) || len(all[i].memory) != size {
		return fmt.Errorf("emu: no mapping of %d bytes at IOVA %#x: %w", size, uint64(iova), syscall.EINVAL)
	}
	c.unmap(all[i].iova, all[i].last())
	return nil
}

func (c *Card) unmap(first, last uint64) {
	if page, held := c.pages.heldWithin(first, last); held {
		c.violate("page %#x was unmapped while firmware held it", page)
	}
	c.iommu.remove(first, last)
}

// Peek returns the live memory at iova, or nil unless one mapping holds all n bytes.
func (c *Card) Peek(iova vfio.IOVA, n int) []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	if memory := c.iommu.find(uint64(iova), false); n >= 0 && len(memory) >= n {
		return memory[:n:n]
	}
	return nil
}

// A direction is that of a DMA transfer.
type direction bool

const (
	fromHost direction = false
	toHost   direction = true
)

// reach returns the memory at iova, or nil after recording why the card cannot use it.
func (c *Card) reach(iova uint64, d direction, what string) []byte {
	memory := c.iommu.find(iova, bool(d))
	switch {
	case !c.pci.enabled(busMaster):
		c.violate("DMA for %s with bus mastering off", what)
		return nil
	case memory != nil:
	case c.iommu.find(iova, false) != nil:
		c.violate("%s at IOVA %#x is mapped read-only", what, iova)
	default:
		c.violate("%s at IOVA %#x is not mapped", what, iova)
	}
	return memory
}

// dma is one transaction on the bus.
func (c *Card) dma(iova uint64, b []byte, d direction, what string) bool {
	c.countDMA(len(b), d)
	c.iommu.fence()
	for len(b) > 0 {
		memory := c.reach(iova, d, what)
		if memory == nil {
			return false
		}
		n := min(len(memory), len(b))
		switch {
		case d == fromHost:
			move(b[:n], memory)
		case n > 8: // programs poll the end of a message, so that comes last
			move(memory, b[:n-8])
			c.iommu.fence()
			move(memory[n-8:], b[n-8:n])
		default:
			move(memory, b[:n])
		}
		b, iova = b[n:], iova+uint64(n)
	}
	return true
}

func (c *Card) countDMA(size int, d direction) {
	if d == toHost {
		c.stats.DMAWrites++
		c.stats.DMAWriteBytes += uint64(size)
	} else {
		c.stats.DMAReads++
		c.stats.DMAReadBytes += uint64(size)
	}
}

// publish writes an aligned entry whose last word hands it to the driver.
func (c *Card) publish(iova uint64, entry []byte, what string) bool {
	c.countDMA(len(entry), toHost)
	memory := c.reach(iova, toHost, what)
	if len(memory) < len(entry) {
		return false
	}
	last := len(entry) - 4
	move(memory, entry[:last])
	c.iommu.fence()
	storeWord(memory[last:], [4]byte(entry[last:]))
	return true
}

// A record is one word of a doorbell record.
type record struct {
	iova   uint64
	memory []byte // as of epoch
	epoch  uint64
}

// glance reads a record at no cost to the bus. It fails if the record is out of reach.
func (c *Card) glance(r *record) (uint32, bool) {
	if r.memory == nil || r.epoch != c.iommu.epoch {
		if r.memory, r.epoch = c.reach(r.iova, fromHost, "doorbell record"), c.iommu.epoch; r.memory == nil {
			return 0, false
		}
	}
	word := loadWord(r.memory)
	return be.Uint32(word[:]), true
}

// load reads a record as a card does.
func (c *Card) load(r *record) (uint32, bool) {
	c.countDMA(4, fromHost)
	return c.glance(r)
}

// A ring is the memory of a queue, given as a list of equal pages.
type ring struct {
	what      string
	pages     []uint64
	pageShift uint64
	offset    uint64
}

// newRing reads the page list of a context, where log_page_size counts from 4 KiB and
// page_offset is in 64ths of a page.
func (c *Card) newRing(what string, list []byte, logPageSize, pageOffset, size uint64) (ring, error) {
	r := ring{what: what, pageShift: cardPageShift + logPageSize}
	r.offset = pageOffset << (r.pageShift - 6)
	count := (r.offset + size + 1<<r.pageShift - 1) >> r.pageShift
	if uint64(len(list))/8 < count {
		return r, refuse(badInputLength, "a %s of %d bytes needs %d pages, and the list has %d", what, size, count, len(list)/8)
	}
	for i := range count {
		page := be.Uint64(list[8*i:])
		if page&(1<<r.pageShift-1) != 0 {
			return r, refuse(badParameter, "%s page %#x is not aligned to 2^%d", what, page, r.pageShift)
		}
		if first := max(i<<r.pageShift, r.offset); c.iommu.find(page+first-i<<r.pageShift, false) == nil {
			return r, refuse(badParameter, "%s page %#x is not mapped", what, page)
		}
		r.pages = append(r.pages, page)
	}
	return r, nil
}

// at returns the IOVA of an entry. Entries never cross a page.
func (r *ring) at(offset uint64) uint64 {
	offset += r.offset
	return r.pages[offset>>r.pageShift] + offset&(1<<r.pageShift-1)
}
