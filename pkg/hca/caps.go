package hca

import (
	"context"
	"math/bits"
	"os"
	"runtime"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// logMaxQP is what Linux asked of a real ConnectX-4 Lx, for which firmware took
// 50 MiB. Linux now asks for 18, which pins more.
const logMaxQP = 17

// Capabilities is what a card can do, and its limits.
type Capabilities struct {
	InfiniBand bool `json:"infiniband"` // the port is InfiniBand rather than Ethernet
	RoCE       bool `json:"roce"`       // version 2
	RC         bool `json:"rc"`
	UD         bool `json:"ud"`

	Atomics          bool `json:"atomics"`            // compare-swap and fetch-add on 8 bytes
	MaskedAtomics    bool `json:"masked_atomics"`     // their masked forms on 4 and 8 bytes
	HostOrderAtomics bool `json:"host_order_atomics"` // 8-byte replies are in host order, not big-endian

	MaxQPs        int `json:"max_qps"` //nolint:revive // the plural of QP
	MaxQueueDepth int `json:"max_queue_depth"`
	MaxSRQDepth   int `json:"max_srq_depth"`
	MaxCQDepth    int `json:"max_cq_depth"`
	MaxReads      int `json:"max_reads"` // reads and atomics in flight on a queue pair, each way
	MaxAddresses  int `json:"max_roce_addresses"`

	// TerminatorKey ends a receive's list of buffers early.
	TerminatorKey LocalKey `json:"-"`

	general, roce []byte
}

// General returns firmware's block of general capabilities, for experts. Do not change it.
func (c *Capabilities) General() []byte { return c.general }

// RoCEBlock is General for the RoCE capabilities, which are all zero on a card without RoCE.
func (c *Capabilities) RoCEBlock() []byte { return c.roce }

// Capabilities reports what the card can do.
func (d *Device) Capabilities() *Capabilities { return new(d.caps) }

// QueryCapabilities reads one block of capabilities, for experts: either those in force or the most on offer.
func (d *Device) QueryCapabilities(ctx context.Context, kind uint16, current bool) ([]byte, error) {
	mod := kind << 1
	if current {
		mod |= 1
	}
	out, err := d.Exec(ctx, NewCommand(prm.CmdOpQueryHCACap, mod, prm.QueryHCACapIn.ByteSize), prm.QueryHCACapOut.ByteSize)
	if err != nil {
		return nil, err
	}
	return prm.QueryHCACapOut.Capability.Bytes(out), nil
}

// changeCapabilities sets the block that change returns, if it returns one.
func (d *Device) changeCapabilities(ctx context.Context, kind uint16, change func(current, most []byte) []byte) error {
	current, err := d.QueryCapabilities(ctx, kind, true)
	if err != nil {
		return err
	}
	most, err := d.QueryCapabilities(ctx, kind, false)
	if err != nil {
		return err
	}
	block := change(current, most)
	if block == nil {
		return nil
	}
	in := NewCommand(prm.CmdOpSetHCACap, kind<<1, prm.SetHCACapIn.ByteSize)
	copy(prm.SetHCACapIn.Capability.Bytes(in), block)
	_, err = d.exec(ctx, in, prm.SetHCACapOut.ByteSize)
	return err
}

// setCapabilities follows set_hca_cap in Linux's mlx5/core/main.c.
func (d *Device) setCapabilities(ctx context.Context) error {
	err := d.changeCapabilities(ctx, prm.CapGeneral, func(current, most []byte) []byte {
		d.caps.general = chooseGeneral(current, most)
		return d.caps.general
	})
	if err == nil && prm.CmdHCACap.Atomic.Bool(d.caps.general) {
		err = d.changeCapabilities(ctx, prm.CapAtomic, chooseAtomic)
	}
	if err == nil && prm.CmdHCACap.RoCE.Bool(d.caps.general) {
		err = d.changeCapabilities(ctx, prm.CapRoCE, chooseRoCE)
	}
	return err
}

// chooseGeneral changes the fields we need and keeps all others, known or not. Unlike
// Linux it turns on nothing that obliges the driver to answer new events (releasing
// all pages, firmware update and sub-function handshakes) or that we do not use
// (DC, named keys, several ports, more interrupt vectors or addresses).
func chooseGeneral(current, most []byte) []byte {
	block := slices.Clone(current[:prm.CmdHCACap.ByteSize])
	prm.CmdHCACap.PkeyTableSize.Set(block, 0) // 128 entries
	prm.CmdHCACap.CmdifChecksum.Set(block, 0)
	prm.CmdHCACap.LogMaxQP.Set(block, min(logMaxQP, prm.CmdHCACap.LogMaxQP.Get(most)))
	prm.CmdHCACap.LogUARPageSz.Set(block, logOfPages(os.Getpagesize()))
	if prm.CmdHCACap.UAR4k.Bool(most) && os.Getpagesize() > pageSize {
		prm.CmdHCACap.UAR4k.Set(block, 1)
	}
	if prm.CmdHCACap.CacheLine128byte.Bool(most) {
		prm.CmdHCACap.CacheLine128byte.SetBool(block, longCacheLines)
	}
	if prm.CmdHCACap.RoCERwSupported.Bool(current) && prm.CmdHCACap.RoCE.Bool(most) {
		prm.CmdHCACap.RoCE.Set(block, 1)
	}
	return block
}

func chooseAtomic(current, _ []byte) []byte {
	if !prm.AtomicCaps.SupportedAtomicReq8bEndiannessMode1.Bool(current) {
		return nil
	}
	block := prm.AtomicCaps.New()
	prm.AtomicCaps.AtomicReq8bEndiannessMode.Set(block, 1)
	return block
}

// chooseRoCE lets us pick UDP source ports. Linux also allows sending out of order
// by default; we do not, since a write's last byte must land last.
func chooseRoCE(current, most []byte) []byte {
	if prm.RoCECap.SwRRoCESrcUDPPort.Bool(current) || !prm.RoCECap.SwRRoCESrcUDPPort.Bool(most) {
		return nil
	}
	prm.RoCECap.SwRRoCESrcUDPPort.Set(current, 1)
	return current[:prm.RoCECap.ByteSize]
}

func (d *Device) readCapabilities(ctx context.Context) error {
	general, err := d.QueryCapabilities(ctx, prm.CapGeneral, true)
	if err != nil {
		return err
	}
	atomic, roce := prm.AtomicCaps.New(), prm.RoCECap.New()
	if prm.CmdHCACap.Atomic.Bool(general) {
		if atomic, err = d.QueryCapabilities(ctx, prm.CapAtomic, true); err != nil {
			return err
		}
	}
	if prm.CmdHCACap.RoCE.Bool(general) {
		if roce, err = d.QueryCapabilities(ctx, prm.CapRoCE, true); err != nil {
			return err
		}
	}
	if d.caps, err = decodeCapabilities(general, atomic, roce); err != nil || !prm.CmdHCACap.TerminateScatterListMkey.Bool(general) {
		return err
	}
	in := NewCommand(prm.CmdOpQuerySpecialContexts, 0, prm.QuerySpecialContextsIn.ByteSize)
	out, err := d.exec(ctx, in, prm.QuerySpecialContextsOut.ByteSize)
	if err == nil {
		d.caps.TerminatorKey = LocalKey(prm.QuerySpecialContextsOut.TerminateScatterListMkey.Get(out))
	}
	return unlessRefused(err)
}

func decodeCapabilities(general, atomic, roce []byte) (Capabilities, error) {
	// Every known card meets these, so the data path takes them for granted.
	switch {
	case prm.CmdHCACap.CQEVersion.Get(general) != 1:
		return Capabilities{}, &UnsupportedError{Feature: "firmware without user indexes in completions"}
	case prm.CmdHCACap.LogMaxMsg.Get(general) < logMaxMessage:
		return Capabilities{}, &UnsupportedError{Feature: "firmware without messages of 1 GiB"}
	case prm.CmdHCACap.MaxWQESzSQ.Get(general) < 1024 || prm.CmdHCACap.MaxWQESzRQ.Get(general) < 512:
		return Capabilities{}, &UnsupportedError{Feature: "firmware without work requests of 1 KiB"}
	}
	limit := func(log prm.Field) int { return 1 << min(log.Int(general), 30) }
	offers := func(operations, sizes uint64) bool {
		return prm.AtomicCaps.AtomicOperations.Get(atomic)&operations == operations &&
			prm.AtomicCaps.AtomicSizeQP.Get(atomic)&sizes == sizes
	}
	const size4, size8 = prm.AtomicCapsAtomicSizeQP4Bytes, prm.AtomicCapsAtomicSizeQP8Bytes
	return Capabilities{
		InfiniBand:       prm.CmdHCACap.PortType.Get(general) == prm.CapPortTypeIB,
		RoCE:             prm.RoCECap.RoCEVersion.Get(roce)&prm.RoCEVersion2Cap != 0,
		RC:               prm.CmdHCACap.RC.Bool(general),
		UD:               prm.CmdHCACap.UD.Bool(general),
		Atomics:          offers(prm.AtomicOpsCmpSwap|prm.AtomicOpsFetchAdd, size8),
		MaskedAtomics:    offers(prm.AtomicOpsExtendedCmpSwap|prm.AtomicOpsExtendedFetchAdd, size4|size8),
		HostOrderAtomics: prm.AtomicCaps.AtomicReq8bEndiannessMode.Get(atomic) == 1,
		MaxQPs:           limit(prm.CmdHCACap.LogMaxQP),
		MaxQueueDepth:    min(limit(prm.CmdHCACap.LogMaxQPSz), 1<<15), // the rings count in 16 bits
		MaxSRQDepth:      min(limit(prm.CmdHCACap.LogMaxSRQSz), 1<<15),
		MaxCQDepth:       min(limit(prm.CmdHCACap.LogMaxCQSz), 1<<22),
		MaxReads:         min(limit(prm.CmdHCACap.LogMaxRaReqQP), limit(prm.CmdHCACap.LogMaxRaResQP), 128),
		MaxAddresses:     min(prm.RoCECap.RoCEAddressTableSize.Int(roce), 256),
		TerminatorKey:    0x100, // MLX5_TERMINATE_SCATTER_LIST_LKEY in Linux's include/linux/mlx5/qp.h
		general:          general,
		roce:             roce,
	}, nil
}

// logOfPages is a size that is a power of two, as queue contexts give it.
func logOfPages(size int) uint64 { return uint64(bits.TrailingZeros(uint(size / pageSize))) }

// longCacheLines is true where they are 128 bytes. Arm servers have 64.
const longCacheLines = runtime.GOARCH == "ppc64" || runtime.GOARCH == "ppc64le"
