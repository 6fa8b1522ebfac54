package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

const (
	terminatorKey = 0x100 // ends a short scatter list
	anyQP         = mask24

	// With pg_access, the low bits of an entry in a page list.
	pageReadable = 1 << 0
	pageWritable = 1 << 1
	pageFlags    = 7

	syndromeNoTranslations = 0x03bf6f
)

// rights is a set of kinds of access.
type rights uint8

const (
	localRead rights = 1 << iota
	localWrite
	remoteRead
	remoteWrite
	remoteAtomic
)

type memoryKey struct {
	object
	context    []byte
	pages      []uint64
	pageRights bool // whether each entry of pages has rights of its own

	// From the context.
	free, physical, unbounded bool
	rights                    rights
	tag                       byte
	pd, qp                    uint32
	start, length, pageShift  uint64
}

func init() {
	register(prm.CmdOpCreateMkey, prm.CreateMkeyIn.Layout, prm.CreateMkeyOut.Layout, (*Card).createKey)
	register(prm.CmdOpDestroyMkey, prm.DestroyMkeyIn.Layout, prm.DestroyMkeyOut.Layout, func(c *Card, cmd *command) error {
		return c.mkeys.destroy(c, cmd, prm.DestroyMkeyIn.MkeyIndex)
	})
	register(prm.CmdOpQuerySpecialContexts, prm.QuerySpecialContextsIn.Layout, prm.QuerySpecialContextsOut.Layout, func(_ *Card, cmd *command) error {
		prm.QuerySpecialContextsOut.TerminateScatterListMkey.Set(cmd.out, terminatorKey)
		return nil
	})
}

func (k *memoryKey) readContext() {
	b := k.context
	k.free, k.unbounded = prm.Mkc.Free.Bool(b), prm.Mkc.Length64.Bool(b)
	k.physical = prm.Mkc.AccessMode10.Get(b) == prm.MkcAccessModePa
	k.tag, k.pd, k.qp = byte(prm.Mkc.Mkey70.Get(b)), prm.Mkc.PD.Uint32(b), prm.Mkc.QPN.Uint32(b)
	k.start, k.length, k.pageShift = prm.Mkc.StartAddr.Get(b), prm.Mkc.Len.Get(b), prm.Mkc.LogPageSize.Get(b)
	k.rights = 0
	for i, f := range []field{prm.Mkc.Lr, prm.Mkc.Lw, prm.Mkc.Rr, prm.Mkc.Rw, prm.Mkc.A} {
		k.rights |= rights(f.Get(b) << i)
	}
}

func (c *Card) createKey(cmd *command) error {
	k := &memoryKey{pageRights: prm.CreateMkeyIn.PgAccess.Bool(cmd.in)}
	k.context = append(k.context, prm.CreateMkeyIn.MemoryKeyMkeyEntry.Bytes(cmd.in)...)
	k.readContext()
	err := cmp.Or(within(prm.Mkc.AccessMode10, k.context, prm.MkcAccessModePa, prm.MkcAccessModeMTT), within(prm.Mkc.AccessMode42, k.context, 0, 0),
		need(k.physical || !k.unbounded, "length64 needs a physical key"),
		need(k.length == 0 || k.start+(k.length-1) >= k.start, "the key runs past the end of the address space"))
	if err == nil && !k.physical {
		err = k.readPages(cmd.in)
	}
	if err != nil {
		return err
	}
	if k.physical && k.unbounded && k.rights >= remoteRead {
		c.violate("a key that covers all memory was given remote rights")
	}
	if k.free { // Linux keeps a stock of these, in no domain
		return c.mkeys.create(c, cmd, prm.CreateMkeyOut.MkeyIndex, k)
	}
	pd, err := c.pds.get(k.pd)
	if err != nil {
		return err
	}
	return c.mkeys.create(c, cmd, prm.CreateMkeyOut.MkeyIndex, k, pd)
}

func (k *memoryKey) readPages(in []byte) error {
	room, given := 2*prm.Mkc.TranslationsOctwordSize.Get(k.context), 2*prm.CreateMkeyIn.TranslationsOctwordActualSize.Get(in)
	list := prm.CreateMkeyIn.KlmPASMTT.Bytes(in)
	switch {
	case room == 0:
		return refuse(badParameter, "translations_octword_size is 0").with(syndromeNoTranslations)
	case given > room:
		return refuse(badParameter, "%d pages for a key with room for %d", given, room)
	case given > uint64(len(list))/8:
		return refuse(badInputLength, "%d pages in a list of %d", given, len(list)/8)
	}
	k.pages = make([]uint64, given)
	for i := range k.pages {
		k.pages[i] = be.Uint64(list[8*i:])
	}
	if k.free {
		return nil
	}
	if err := cmp.Or(within(prm.Mkc.LogPageSize, k.context, cardPageShift, 31), need(k.length > 0, "the key is empty")); err != nil {
		return err
	}
	mask := uint64(1)<<k.pageShift - 1
	needed := (k.start&mask+k.length-1)>>k.pageShift + 1
	if needed > given {
		return refuse(badParameter, "%d bytes from %#x need %d pages, and the list has %d", k.length, k.start, needed, given)
	}
	for _, page := range k.pages[:needed] {
		if page&mask&^pageFlags != 0 {
			return refuse(badParameter, "page %#x is not aligned to 2^%d", page, k.pageShift)
		}
	}
	return nil
}

// A span is memory named by a key, as in a WQE's data segment.
type span struct {
	length, key uint32
	address     uint64
}

// A domain is who is using a key.
type domain struct{ pd, queue uint32 }

func (c *Card) findKey(d domain, key uint32) *memoryKey {
	k := c.mkeys.items[key>>8]
	if k == nil || k.free || k.tag != byte(key) || k.pd != d.pd || k.qp != anyQP && k.qp != d.queue {
		return nil
	}
	return k
}

// authorize returns the key of s if it grants the rights over all of s, and otherwise nil.
func (c *Card) authorize(d domain, s span, wanted rights) *memoryKey {
	k := c.findKey(d, s.key)
	if k == nil || k.rights&wanted != wanted {
		return nil
	}
	if offset := s.address - k.start; !k.unbounded && (offset > k.length || uint64(s.length) > k.length-offset) {
		return nil
	}
	return k
}

// transfer moves b to or from the memory that a key names, as the right that is wanted implies.
func (c *Card) transfer(d domain, key uint32, address uint64, b []byte, wanted rights) bool {
	if len(b) == 0 {
		return true
	}
	k := c.authorize(d, span{uint32(len(b)), key, address}, wanted)
	return k != nil && c.transferThrough(k, address, b, wanted&(localWrite|remoteWrite) != 0)
}

func (c *Card) transferThrough(k *memoryKey, address uint64, b []byte, d direction) bool {
	const what = "registered memory"
	if k.physical {
		return c.dma(address, b, d, what)
	}
	mask := uint64(1)<<k.pageShift - 1
	flag := uint64(pageReadable)
	if d == toHost {
		flag = pageWritable
	}
	for offset := address - k.start&^mask; len(b) > 0; {
		index, n := offset>>k.pageShift, min(uint64(len(b)), mask+1-offset&mask)
		if index >= uint64(len(k.pages)) || k.pageRights && k.pages[index]&flag == 0 {
			return false
		}
		if !c.dma(k.pages[index]&^pageFlags+offset&mask, b[:n], d, what) {
			return false
		}
		b, offset = b[n:], offset+n
	}
	return true
}

// invalidate frees a key at a peer's request.
func (c *Card) invalidate(d domain, key uint32) bool {
	k := c.findKey(d, key)
	if k == nil || !prm.Mkc.EnRinval.Bool(k.context) {
		return false
	}
	prm.Mkc.Free.Set(k.context, 1)
	k.free = true
	return true
}
