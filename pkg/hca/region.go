package hca

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"math"
	"math/bits"
	"runtime"
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
)

// Access says what peers may do with a region. The card itself may always read and write it for us.
type Access uint8

// The kinds of Access, which can be combined.
const (
	Local            Access = 0
	RemoteRead       Access = 1 << 0
	RemoteWrite      Access = 1 << 1
	RemoteAtomic     Access = 1 << 2
	RemoteInvalidate Access = 1 << 3 // a peer's send may revoke the key, for us as well

	allAccess = RemoteRead | RemoteWrite | RemoteAtomic | RemoteInvalidate
)

// MaxRegion is the most bytes in one region.
const MaxRegion = min(1<<44, math.MaxInt-pages.HugeSize)

// LocalKey names a region to its own card.
type LocalKey uint32

// Region is registered memory: pinned, and the only memory that requests can name.
// It stays registered until it, its domain or its device is closed.
type Region struct {
	// What Span needs comes first.
	tag     atomic.Uint64 // the domain's, until Close
	address uint64        // of the first byte, in requests
	bytes   []byte
	wideKey uint64 // key, ready to be combined with a length

	key    LocalKey
	domain *Domain
	object *Object
}

// Alloc returns a region of new, zeroed memory on the card's NUMA node, in huge
// pages from 1 MiB up where the host has them. It lies outside the Go heap. Close
// gives up its pages; a slice that is still held then reads as zeros.
func (p *Domain) Alloc(ctx context.Context, size int, access Access) (*Region, error) {
	dma := p.device.dma
	var memory mapping
	return p.newRegion(ctx, size, access, func() (_ mapping, err error) {
		unit := int(dma.unit)
		if size >= pages.HugeSize/2 {
			unit = pages.HugeSize
		}
		memory, err = dma.allocate(pages.RoundUp(size, unit))
		return memory, err
	}, func() error { return pages.Retire(memory.bytes) })
}

// Register makes a region of the caller's own writable memory, from the Go heap or
// elsewhere. The region keeps it alive and in place. Memory from mmap must stay
// mapped until the region is closed.
func (p *Domain) Register(ctx context.Context, memory []byte, access Access) (*Region, error) {
	var pinner runtime.Pinner
	return p.newRegion(ctx, len(memory), access, func() (mapping, error) {
		pinner.Pin(&memory[0])
		added, err := p.device.dma.add(memory)
		if err != nil {
			pinner.Unpin()
		}
		return added, err
	}, func() error {
		pinner.Unpin()
		return nil
	})
}

// newRegion makes a key for the memory that acquire maps. If that succeeds, release runs once it is unmapped.
func (p *Domain) newRegion(ctx context.Context, size int, access Access, acquire func() (mapping, error), release func() error) (*Region, error) {
	if err := errors.Join(CheckLimit("the size of a region", size, 1, MaxRegion), CheckLimit("the access of a region", access, Local, allAccess)); err != nil {
		return nil, err
	}
	d, r := p.device, &Region{domain: p}
	var memory mapping
	object, err := d.Create(ctx, ObjectSpec{
		Kind:   "region",
		Uses:   []*Object{p.object},
		memory: true,
		Prepare: func([]*Buffer) (_ []byte, err error) {
			if memory, err = acquire(); err != nil {
				return nil, err
			}
			r.bytes = memory.bytes[:size:size]
			return r.describe(uint64(memory.iova), access), nil
		},
		Start: func(_ context.Context, o *Object) error {
			r.key |= LocalKey(o.Number() << 8)
			r.wideKey = uint64(r.key)
			r.tag.Store(uint64(p.tag))
			d.regions.Store(r.key, r)
			return nil
		},
		Stop: func(context.Context) error {
			r.tag.Store(uint64(closedTag))
			return nil
		},
		Destroy: prm.CmdOpDestroyMkey,
		Release: func() error {
			r.tag.Store(uint64(closedTag))
			d.regions.CompareAndDelete(r.key, r)
			d.AwaitFills()
			if memory.bytes == nil {
				return nil
			}
			return errors.Join(d.dma.remove(memory), release())
		},
	})
	if err != nil {
		return nil, err
	}
	r.object = object
	return r, nil
}

// describe picks the region's address and key byte, and returns its CREATE_MKEY.
//
// The memory is contiguous for the card, so a few large pages describe it whatever the
// host's page size. Its address is random: it tells peers nothing about this process,
// and a stale span or key is all but certain to miss whichever region gets the key next.
// Linux lets work requests rewrite every key; we do only where a peer may invalidate it.
func (r *Region) describe(iova uint64, access Access) []byte {
	const (
		logSmallestPage, logLargestPage = 12, 30
		lowestAddress                   = 1 << 46
	)
	size := uint64(len(r.bytes))
	logPage := min(max(bits.Len64(size-1), logSmallestPage), logLargestPage)
	page := uint64(1) << logPage
	var random [8]byte
	rand.Read(random[:])
	r.key = LocalKey(random[0])
	r.address = lowestAddress + binary.BigEndian.Uint64(random[:])%(lowestAddress/2)&^(page-1) + iova%page

	count := int((iova%page + size + page - 1) / page)
	pairs := (count + 1) / 2
	in := NewCommand(prm.CmdOpCreateMkey, 0, prm.CreateMkeyIn.ByteSize+16*pairs)
	list := prm.CreateMkeyIn.KlmPASMTT.Bytes(in)
	for i := range count {
		binary.BigEndian.PutUint64(list[8*i:], iova-iova%page+uint64(i)*page)
	}
	prm.CreateMkeyIn.TranslationsOctwordActualSize.Set(in, uint64(pairs))

	c := prm.CreateMkeyIn.MemoryKeyMkeyEntry.Bytes(in)
	prm.Mkc.AccessMode10.Set(c, prm.MkcAccessModeMTT)
	prm.Mkc.Lr.Set(c, 1)
	prm.Mkc.Lw.Set(c, 1)
	prm.Mkc.Rr.SetBool(c, access&RemoteRead != 0)
	prm.Mkc.Rw.SetBool(c, access&RemoteWrite != 0)
	prm.Mkc.A.SetBool(c, access&RemoteAtomic != 0)
	prm.Mkc.EnRinval.SetBool(c, access&RemoteInvalidate != 0)
	prm.Mkc.UMREn.SetBool(c, access&RemoteInvalidate != 0) // as on the keys that Linux lets peers invalidate
	prm.Mkc.QPN.Set(c, 0xffffff)                           // any queue pair
	prm.Mkc.Mkey70.Set(c, uint64(r.key))
	prm.Mkc.PD.Set(c, uint64(r.domain.object.Number()))
	prm.Mkc.StartAddr.Set(c, r.address)
	prm.Mkc.Len.Set(c, size)
	prm.Mkc.TranslationsOctwordSize.Set(c, uint64(pairs))
	prm.Mkc.LogPageSize.Set(c, uint64(logPage))
	return in
}

// Bytes returns the memory.
func (r *Region) Bytes() []byte { return r.bytes }

// Key is what requests on this card call the region.
func (r *Region) Key() LocalKey { return r.key }

// Remote returns what a peer needs in order to reach the region's first byte.
func (r *Region) Remote() Remote { return Remote{RemoteAddress(r.address), RemoteKey(r.key)} }

// Close deregisters the memory. When it returns, neither the card nor a peer can
// reach it, and requests that still name it fail. It is safe twice, and from any goroutine.
func (r *Region) Close() error { return r.object.Close() }

// Closed reports whether the region has been.
func (r *Region) Closed() bool { return Tag(r.tag.Load()) == closedTag }

// Region returns the domain's open region that has a key, or nil.
func (p *Domain) Region(key LocalKey) *Region {
	if found, ok := p.device.regions.Load(key); ok && found.(*Region).domain == p {
		return found.(*Region)
	}
	return nil
}

// Locate returns the memory that a data segment names, or nil unless it is all inside this region, and that is open.
// Write to it only during [Device.BeginFill].
func (r *Region) Locate(key LocalKey, address uint64, length int) []byte {
	offset := address - r.address
	if key != r.key || r.Closed() || offset > uint64(len(r.bytes)) || uint(length) > uint(len(r.bytes)-int(offset)) {
		return nil
	}
	return r.bytes[offset:][:length]
}
