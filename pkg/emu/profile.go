package emu

import (
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// A profile is a model of card. Its capabilities are those read from the real one, less
// the features that the emulator lacks.
type profile struct {
	deviceID   uint16
	hardwareID uint32
	firmware   [3]uint32
	barSize    int
	clockKHz   uint64
	virtual    bool
	infiniBand bool
	inlineMode uint64 // what the vport asks of Ethernet sends
	linkMode   uint64 // a bit of eth_proto_oper

	current map[int][]setting // by type; later settings win
	maximum map[int][]setting // where it differs
}

// From enum mlx5e_link_mode in Linux's include/linux/mlx5/port.h.
const (
	link100GBaseCR4 = 1 << 20
	link25GBaseCR   = 1 << 27
)

type setting struct {
	field
	value uint64
}

func on(fields ...field) (settings []setting) {
	for _, f := range fields {
		settings = append(settings, setting{f, 1})
	}
	return settings
}

func (p *profile) capabilities(maximum bool) map[int][]byte {
	blocks := map[int][]byte{}
	for kind, settings := range p.current {
		if maximum {
			settings = slices.Concat(settings, p.maximum[kind])
		}
		blocks[kind] = make([]byte, capSize)
		for _, s := range settings {
			s.Set(blocks[kind], s.value)
		}
	}
	return blocks
}

// with returns a copy of p with more current settings.
func (p profile) with(more map[int][]setting) *profile {
	base := p.current
	p.current = map[int][]setting{}
	for kind, settings := range base {
		p.current[kind] = slices.Concat(settings, more[kind])
	}
	return &p
}

var profiles = map[string]*profile{"cx4lx": connectX4Lx, "cx6dx": connectX6Dx, "vf": virtualFunction()}

func receiveTable(f field) field {
	f.Offset += prm.FlowTableNICCap.FlowTablePropertiesNICReceive.Offset
	return f
}

func matchable(fields ...field) []setting {
	for i := range fields {
		fields[i].Offset += receiveTable(prm.FlowTablePropLayout.FtFieldSupport).Offset
	}
	return on(fields...)
}

// common is what both cards report.
var common = map[int][]setting{
	capGeneral: append(on(
		prm.CmdHCACap.VportCounters, prm.CmdHCACap.VportGroupManager, prm.CmdHCACap.VhcaGroupManager, prm.CmdHCACap.NICFlowTable,
		prm.CmdHCACap.EswitchManager, prm.CmdHCACap.PortType, prm.CmdHCACap.NumPorts, prm.CmdHCACap.StatRateSupport,
		prm.CmdHCACap.CQEVersion, prm.CmdHCACap.StridingRQ, prm.CmdHCACap.SctrDataCQE, prm.CmdHCACap.EthNetOffloads,
		prm.CmdHCACap.RoCE, prm.CmdHCACap.Atomic, prm.CmdHCACap.CQOi, prm.CmdHCACap.CQModeration, prm.CmdHCACap.Qkv, prm.CmdHCACap.Pkv,
		prm.CmdHCACap.UD, prm.CmdHCACap.RC, prm.CmdHCACap.BF, prm.CmdHCACap.PadTxEthPacket, prm.CmdHCACap.BasicCyclicRcvWQE,
		prm.CmdHCACap.CQECompression, prm.CmdHCACap.EndPad, prm.CmdHCACap.BlockLbMc,
		prm.CmdHCACap.ReservedAt229, // no header names it, and a driver must hand it back as it is
	), []setting{
		{prm.CmdHCACap.LogMaxSRQSz, 15}, {prm.CmdHCACap.LogMaxQPSz, 15}, {prm.CmdHCACap.LogMaxQP, 14}, {prm.CmdHCACap.LogMaxSRQ, 23},
		{prm.CmdHCACap.LogMaxCQSz, 22}, {prm.CmdHCACap.LogMaxCQ, 24}, {prm.CmdHCACap.LogMaxEQSz, 22}, {prm.CmdHCACap.LogMaxMkey, 24},
		{prm.CmdHCACap.LogMaxMrwSz, 64}, {prm.CmdHCACap.LogMaxKlmListSize, 16}, {prm.CmdHCACap.LogMaxRaReqQP, 4},
		{prm.CmdHCACap.LogMaxRaResQP, 4}, {prm.CmdHCACap.LocalCaAckDelay, 16}, {prm.CmdHCACap.LogMaxMsg, 30}, {prm.CmdHCACap.UARSz, 5},
		{prm.CmdHCACap.LogPgSz, 12}, {prm.CmdHCACap.LogBFRegSize, 9}, {prm.CmdHCACap.MaxWQESzSQ, 1024}, {prm.CmdHCACap.MaxWQESzRQ, 512},
		{prm.CmdHCACap.LogMaxTransportDomain, 16}, {prm.CmdHCACap.LogMaxRQ, 23}, {prm.CmdHCACap.LogMaxSQ, 23},
		{prm.CmdHCACap.LogMaxTIS, 23}, {prm.CmdHCACap.LogMaxRMP, 23}, {prm.CmdHCACap.LogMaxRQTSize, 9},
		{prm.CmdHCACap.LogMaxStrideSzRQ, 9}, {prm.CmdHCACap.LogMinStrideSzRQ, 4}, {prm.CmdHCACap.LogMaxStrideSzSQ, 6},
		{prm.CmdHCACap.LogMinStrideSzSQ, 6}, {prm.CmdHCACap.LogMaxWQSz, 15}, {prm.CmdHCACap.LogMaxVLANList, 12},
		{prm.CmdHCACap.LogMaxCurrentMcList, 14}, {prm.CmdHCACap.LogMaxCurrentUCList, 10}, {prm.CmdHCACap.LogMaxL2Table, 16},
	}...),
	capEthernet: {
		{prm.PerProtocolNetworkingOffloadCaps.CsumCap, 1}, {prm.PerProtocolNetworkingOffloadCaps.VLANCap, 1},
		{prm.PerProtocolNetworkingOffloadCaps.MaxLsoCap, 18},
	},
	capAtomic: {{prm.AtomicCaps.AtomicOperations, 0xf}, {prm.AtomicCaps.AtomicSizeQP, 0x3c}},
	capRoCE: {
		{prm.RoCECap.L3Type, 7}, {prm.RoCECap.RRoCEDestUDPPort, 4791},
		{prm.RoCECap.RRoCEMinSrcUDPPort, 0xc000}, {prm.RoCECap.RRoCEMaxSrcUDPPort, 0xffff},
	},
	capFlow: append([]setting{
		{receiveTable(prm.FlowTablePropLayout.FtSupport), 1}, {receiveTable(prm.FlowTablePropLayout.ModifyRoot), 1},
		{receiveTable(prm.FlowTablePropLayout.LogMaxFtSize), 16}, {receiveTable(prm.FlowTablePropLayout.MaxFtLevel), 255},
		{receiveTable(prm.FlowTablePropLayout.LogMaxFtNum), 9}, {receiveTable(prm.FlowTablePropLayout.LogMaxDestination), 10},
		{receiveTable(prm.FlowTablePropLayout.LogMaxFlow), 25},
	}, matchable(
		prm.FlowTableFieldsSupported.OuterDmac, prm.FlowTableFieldsSupported.OuterSmac, prm.FlowTableFieldsSupported.OuterEtherType,
		prm.FlowTableFieldsSupported.OuterFirstPrio, prm.FlowTableFieldsSupported.OuterFirstCfi, prm.FlowTableFieldsSupported.OuterFirstVid,
		prm.FlowTableFieldsSupported.OuterSip, prm.FlowTableFieldsSupported.OuterDip, prm.FlowTableFieldsSupported.OuterFrag,
		prm.FlowTableFieldsSupported.OuterIPProtocol, prm.FlowTableFieldsSupported.OuterIPECN, prm.FlowTableFieldsSupported.OuterIPDSCP,
		prm.FlowTableFieldsSupported.OuterUDPSport, prm.FlowTableFieldsSupported.OuterUDPDport, prm.FlowTableFieldsSupported.OuterTCPSport,
		prm.FlowTableFieldsSupported.OuterTCPDport, prm.FlowTableFieldsSupported.OuterTCPFlags,
	)...),
}

var connectX4Lx = profile{
	deviceID: 0x1015, hardwareID: 0x20b, firmware: [3]uint32{14, 12, 1220}, barSize: 32 << 20, clockKHz: 275000,
	linkMode: link25GBaseCR, inlineMode: prm.InlineModeL2, current: common,
	maximum: map[int][]setting{capGeneral: {
		{prm.CmdHCACap.LogMaxQP, 23}, {prm.CmdHCACap.GIDTableSize, 4}, {prm.CmdHCACap.PkeyTableSize, 5},
		{prm.CmdHCACap.CmdifChecksum, 3}, {prm.CmdHCACap.LogUARPageSz, 8},
	}},
}.with(map[int][]setting{
	capGeneral: {
		{prm.CmdHCACap.LogMaxEQ, 8}, {prm.CmdHCACap.MaxQPCnt, 255}, {prm.CmdHCACap.LogMaxPD, 24}, {prm.CmdHCACap.LogMaxTIR, 23},
		{prm.CmdHCACap.LogMaxRQT, 16}, {prm.CmdHCACap.DeviceFrequencyMhz, 275}, {prm.CmdHCACap.ReservedAt20d, 3},
		{prm.CmdHCACap.CQECompressionTimeout, 8}, {prm.CmdHCACap.CQECompressionMaxNum, 16},
	},
	capEthernet: {{prm.PerProtocolNetworkingOffloadCaps.WQEInlineMode, 1}, {prm.PerProtocolNetworkingOffloadCaps.RSSIndTblCap, 9}},
	capRoCE:     {{prm.RoCECap.RoCEVersion, 7}, {prm.RoCECap.RoCEAddressTableSize, 256}},
})

// The dump of this card lacks the atomic and flow table blocks, the maximums and some general fields.
// What stands for them here is what Linux and UCX look for in the cards of its age.
var connectX6Dx = profile{
	deviceID: 0x101d, hardwareID: 0x212, firmware: [3]uint32{22, 39, 1002}, barSize: 32 << 20, clockKHz: 1000000,
	linkMode: link100GBaseCR4, current: common,
	maximum: map[int][]setting{
		capGeneral: {
			{prm.CmdHCACap.LogMaxQP, 17}, {prm.CmdHCACap.PkeyTableSize, 5}, {prm.CmdHCACap.CmdifChecksum, 3},
			{prm.CmdHCACap.LogUARPageSz, 8}, {prm.CmdHCACap.UAR4k, 1}, {prm.CmdHCACap.CacheLine128byte, 1},
		},
		capRoCE: {{prm.RoCECap.SwRRoCESrcUDPPort, 1}},
	},
}.with(map[int][]setting{
	capGeneral: append(on(
		prm.CmdHCACap.PcamReg, prm.CmdHCACap.McamReg, prm.CmdHCACap.QcamReg, prm.CmdHCACap.RoCEAccl,
		prm.CmdHCACap.CcQueryAllowed, prm.CmdHCACap.CcModifyAllowed,
		prm.CmdHCACap.Dtor, prm.CmdHCACap.FastTeardown, prm.CmdHCACap.DriverVersion, prm.CmdHCACap.SetDethSqpn, prm.CmdHCACap.SwOwnerID,
		prm.CmdHCACap.OutOfSeqCnt, prm.CmdHCACap.RetransmissionQCounters, prm.CmdHCACap.EnhancedErrorQCounters,
		prm.CmdHCACap.ModifyRQCounterSetID, prm.CmdHCACap.UMRExtendedTranslationOffset, prm.CmdHCACap.UMRPtrRlky, prm.CmdHCACap.UMRFence,
		prm.CmdHCACap.MiniCQERespStrideIndex, prm.CmdHCACap.DisableLocalLbUC, prm.CmdHCACap.DisableLocalLbMc, prm.CmdHCACap.ExtStrideNumRange,
	), []setting{
		{prm.CmdHCACap.LogMaxEQ, 7}, {prm.CmdHCACap.MaxQPCnt, 127}, {prm.CmdHCACap.LogMaxPD, 23}, {prm.CmdHCACap.LogMaxTIR, 16},
		{prm.CmdHCACap.LogMaxRQT, 20}, {prm.CmdHCACap.LogMaxRQTSize, 11}, {prm.CmdHCACap.DeviceFrequencyMhz, 1000},
		{prm.CmdHCACap.DeviceFrequencyKhz, 1000000}, {prm.CmdHCACap.CQECompressionTimeout, 2}, {prm.CmdHCACap.CQECompressionMaxNum, 64},
	}...),
	capEthernet: append(on(
		prm.PerProtocolNetworkingOffloadCaps.SelfLbEnModifiable, prm.PerProtocolNetworkingOffloadCaps.RegUMRSQ,
		prm.PerProtocolNetworkingOffloadCaps.EnhancedMultiPktSendWQE,
	), setting{prm.PerProtocolNetworkingOffloadCaps.WQEInlineMode, 2}, setting{prm.PerProtocolNetworkingOffloadCaps.RSSIndTblCap, 11}),
	capAtomic: on(prm.AtomicCaps.SupportedAtomicReq8bEndiannessMode1),
	capRoCE: append(on(prm.RoCECap.FlRCQPWhenRoCEDisabled, prm.RoCECap.FlRCQPWhenRoCEEnabled),
		setting{prm.RoCECap.RoCEVersion, 5}, setting{prm.RoCECap.RoCEAddressTableSize, 255}),
	capFlow: append(on(
		prm.FlowTableNICCap.NICRxMultiPathTirs,
		receiveTable(prm.FlowTablePropLayout.FlowModifyEn), receiveTable(prm.FlowTablePropLayout.IdentifiedMissTableMode),
		receiveTable(prm.FlowTablePropLayout.FlowTableModify), receiveTable(prm.FlowTablePropLayout.ResetRootToDefault),
	), matchable(prm.FlowTableFieldsSupported.OuterIPVersion)...),
})

// virtualFunction is a VF of a ConnectX-6 Dx whose PF is with Linux.
func virtualFunction() *profile {
	p := connectX6Dx.with(map[int][]setting{capGeneral: {
		{prm.CmdHCACap.VportGroupManager, 0}, {prm.CmdHCACap.VhcaGroupManager, 0}, {prm.CmdHCACap.EswitchManager, 0},
	}})
	p.deviceID, p.barSize, p.virtual = 0x101e, 8<<20, true
	return p
}
