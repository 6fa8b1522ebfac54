package emu

import (
	"bytes"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// Types of capability.
const (
	capGeneral  = prm.CapGeneral
	capEthernet = prm.CapEthernetOffloads
	capAtomic   = prm.CapAtomic
	capRoCE     = prm.CapRoCE
	capFlow     = prm.CapFlowTable
	capESwitch  = prm.CapEswitch
	capESWFlow  = prm.CapEswitchFlowTable

	capSize = 4096
)

// capGates has the general bit that offers each other type.
var capGates = map[int]field{
	capEthernet: prm.CmdHCACap.EthNetOffloads, capAtomic: prm.CmdHCACap.Atomic, capRoCE: prm.CmdHCACap.RoCE,
	capFlow: prm.CmdHCACap.NICFlowTable, capESwitch: prm.CmdHCACap.EswitchManager, capESWFlow: prm.CmdHCACap.EswitchManager,
}

// writableCaps may be set to anything up to their maximum.
var writableCaps = map[int][]field{
	capGeneral: {
		prm.CmdHCACap.LogMaxQP, prm.CmdHCACap.PkeyTableSize, prm.CmdHCACap.GIDTableSize, prm.CmdHCACap.CmdifChecksum,
		prm.CmdHCACap.LogUARPageSz, prm.CmdHCACap.UAR4k, prm.CmdHCACap.CacheLine128byte, prm.CmdHCACap.LogMaxCurrentUCList,
	},
	capRoCE:   {prm.RoCECap.SwRRoCESrcUDPPort},
	capAtomic: {prm.AtomicCaps.AtomicReq8bEndiannessMode},
}

// hiddenAtISSI0 reads 0 until SET_ISSI.
var hiddenAtISSI0 = []field{
	prm.CmdHCACap.EthNetOffloads, prm.CmdHCACap.NICFlowTable, prm.CmdHCACap.LogMaxTransportDomain, prm.CmdHCACap.LogMaxRQ,
	prm.CmdHCACap.LogMaxSQ, prm.CmdHCACap.LogMaxTIR, prm.CmdHCACap.LogMaxTIS, prm.CmdHCACap.LogMaxRMP, prm.CmdHCACap.LogMaxRQT,
	prm.CmdHCACap.LogMaxRQTSize, prm.CmdHCACap.LogMaxWQSz, prm.CmdHCACap.BasicCyclicRcvWQE, prm.CmdHCACap.CQEVersion, prm.CmdHCACap.PadTxEthPacket,
	prm.CmdHCACap.LogMaxStrideSzRQ, prm.CmdHCACap.LogMinStrideSzRQ, prm.CmdHCACap.LogMaxStrideSzSQ, prm.CmdHCACap.LogMinStrideSzSQ,
}

const syndromeCapAboveMax = 0x537801

func init() {
	register(prm.CmdOpQueryHCACap, prm.QueryHCACapIn.Layout, prm.QueryHCACapOut.Layout, (*Card).queryCaps)
	register(prm.CmdOpSetHCACap, prm.SetHCACapIn.Layout, prm.SetHCACapOut.Layout, (*Card).setCaps)
}

// capability reads a current general capability.
func (c *Card) capability(f field) uint64 {
	if c.issi == 0 && slices.Contains(hiddenAtISSI0, f) {
		return 0
	}
	return f.Get(c.caps[capGeneral])
}

func (c *Card) limit(logarithm field) int { return 1 << c.capability(logarithm) }

func (c *Card) offers(f field) error {
	return need(c.capability(f) != 0, "the card does not offer %s", f.Name)
}

// visibleCaps returns a copy of a block as the driver sees it.
func (c *Card) visibleCaps(kind int, current bool) []byte {
	blocks := c.caps
	if !current {
		blocks = c.capabilities(true)
	}
	block := make([]byte, capSize)
	copy(block, blocks[kind])
	if kind == capGeneral && c.issi == 0 {
		for _, f := range hiddenAtISSI0 {
			f.Set(block, 0)
		}
	}
	return block
}

func (c *Card) checkCapType(kind int) error {
	if gate, known := capGates[kind]; known {
		return c.offers(gate)
	}
	return need(kind == capGeneral, "the card offers no capabilities of type %#x", kind)
}

func (c *Card) queryCaps(cmd *command) error {
	kind := int(cmd.opMod >> 1)
	copy(prm.QueryHCACapOut.Capability.Bytes(cmd.out), c.visibleCaps(kind, cmd.opMod&1 != 0))
	return c.checkCapType(kind)
}

func (c *Card) setCaps(cmd *command) error {
	kind := int(cmd.opMod >> 1)
	if err := c.checkCapType(kind); err != nil {
		return err
	}
	if c.phase != enabled || len(c.pages.held) < c.bootPages() {
		return refuse(badSystemState, "SET_HCA_CAP belongs between the boot pages and INIT_HCA")
	}
	given, maximum := prm.SetHCACapIn.Capability.Bytes(cmd.in), c.visibleCaps(kind, false)
	expected, updated := c.visibleCaps(kind, true), bytes.Clone(c.caps[kind])
	if kind == capAtomic { // Linux sends zeros for what it does not set
		prm.AtomicCaps.AtomicReq8bEndiannessMode.Set(maximum, prm.AtomicCaps.SupportedAtomicReq8bEndiannessMode1.Get(maximum))
	}
	for _, f := range writableCaps[kind] {
		if f.Get(given) > f.Get(maximum) {
			return refuse(badParameter, "%s is %d, above its maximum of %d", f.Name, f.Get(given), f.Get(maximum)).with(syndromeCapAboveMax)
		}
		f.Set(expected, f.Get(given))
		f.Set(updated, f.Get(given))
	}
	for i := range expected {
		if differ := expected[i] ^ given[i]; differ != 0 && (kind != capAtomic || differ&given[i] != 0) {
			return refuse(badParameter, "read-only bits %#02x of byte %#x differ from the current capabilities", differ, i)
		}
	}
	if kind == capGeneral && prm.CmdHCACap.CmdifChecksum.Bool(given) {
		return refuse(badParameter, "cmdif_checksum is set, and the emulator signs nothing")
	}
	c.caps[kind] = updated
	return nil
}

// capabilities returns the profile's, as the Config changes them.
func (c *Card) capabilities(maximum bool) map[int][]byte {
	blocks := c.profile.capabilities(maximum)
	prm.CmdHCACap.UMRModifyEntitySizeDisabled.SetBool(blocks[prm.CapGeneral], c.config.NoUMRResize)
	return blocks
}
