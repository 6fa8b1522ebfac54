package emu

import "github.com/mlx5/mlx5/internal/prm"

// A UMR WQE changes a key. After the control segment come struct mlx5_wqe_umr_ctrl_seg of
// Linux's include/linux/mlx5/qp.h, a key context, and a page list or a pointer to one.
const (
	umrFlags      = 16
	umrOctowords  = 20
	umrOffset     = 22
	umrMask       = 24
	umrOffsetHigh = 32
	umrContext    = 64
	umrList       = 128
)

var umrFields = []struct {
	mask uint64
	field
}{
	{prm.MkeyMaskLen, prm.Mkc.Len}, {prm.MkeyMaskLen, prm.Mkc.Length64}, {prm.MkeyMaskPageSize, prm.Mkc.LogPageSize},
	{prm.MkeyMaskStartAddr, prm.Mkc.StartAddr}, {prm.MkeyMaskPD, prm.Mkc.PD}, {prm.MkeyMaskEnRinval, prm.Mkc.EnRinval},
	{prm.MkeyMaskKey, prm.Mkc.Mkey70}, {prm.MkeyMaskQPN, prm.Mkc.QPN}, {prm.MkeyMaskLr, prm.Mkc.Lr}, {prm.MkeyMaskLw, prm.Mkc.Lw},
	{prm.MkeyMaskRr, prm.Mkc.Rr}, {prm.MkeyMaskRw, prm.Mkc.Rw}, {prm.MkeyMaskA, prm.Mkc.A}, {prm.MkeyMaskFree, prm.Mkc.Free},
}

func (c *Card) runUMR(d domain, wqe []byte) failure {
	if len(wqe) < umrList {
		return failLocalOperation
	}
	flags, k := wqe[umrFlags], c.mkeys.items[be.Uint32(wqe[wqeImmediate:])>>8]
	// Each check is named for the state in which it fails.
	if k == nil || !prm.Mkc.UMREn.Bool(k.context) || flags&prm.UMRCheckFree != 0 && k.free || flags&prm.UMRCheckNotFree != 0 && !k.free {
		return failMemoryOperation
	}
	if f := c.updatePages(d, k, wqe); f != 0 {
		return f
	}
	for _, u := range umrFields {
		if be.Uint64(wqe[umrMask:])&u.mask != 0 {
			u.Set(k.context, u.Get(wqe[umrContext:]))
		}
	}
	k.readContext()
	return 0
}

func (c *Card) updatePages(d domain, k *memoryKey, wqe []byte) failure {
	count, first := 2*uint64(be.Uint16(wqe[umrOctowords:])), uint64(0)
	if wqe[umrFlags]&prm.UMRTranslationOffsetEn != 0 {
		first = 2 * (uint64(be.Uint32(wqe[umrOffsetHigh:]))<<16 | uint64(be.Uint16(wqe[umrOffset:])))
	}
	list := wqe[umrList:]
	switch inline := wqe[umrFlags]&prm.UMRInline != 0; {
	case count == 0:
		return 0
	case k.physical || first+count > pagesInUMR(2*prm.Mkc.TranslationsOctwordSize.Get(k.context)):
		return failMemoryOperation
	case inline && uint64(len(list)) < 8*count, !inline && len(list) < segmentSize:
		return failLocalOperation
	case !inline:
		source := readSpan(list)
		if list = make([]byte, 8*count); !c.transfer(d, source.key, source.address, list, localRead) {
			return failLocalProtection
		}
	}
	if missing := int(first+count) - len(k.pages); missing > 0 {
		k.pages = append(k.pages, make([]uint64, missing)...)
	}
	for i := range count {
		k.pages[first+i] = be.Uint64(list[8*i:])
	}
	return 0
}

// pagesInUMR rounds up to the 64 bytes in which a UMR writes.
func pagesInUMR(pages uint64) uint64 { return (pages + 7) &^ 7 }
