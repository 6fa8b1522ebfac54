package mad

import (
	"cmp"
	"net/netip"
)

// The positions in this file are checked against libibmad's table of fields.

// ClassPortInfo says what a port offers in a class, and where else to ask. Every
// class but subnet management has it; [Client.Get] reads that of performance management.
type ClassPortInfo struct {
	BaseVersion          uint8
	ClassVersion         uint8
	CapabilityMask       uint16
	CapabilityMask2      uint32
	ResponseTime         uint8
	RedirectGID          netip.Addr
	RedirectTrafficClass uint8
	RedirectSL           uint8
	RedirectFlowLabel    uint32
	RedirectLID          LID
	RedirectPKey         uint16
	RedirectQP           uint32
	RedirectQKey         uint32
	TrapGID              netip.Addr
	TrapTrafficClass     uint8
	TrapSL               uint8
	TrapFlowLabel        uint32
	TrapLID              LID
	TrapPKey             uint16
	TrapHopLimit         uint8
	TrapQP               uint32
	TrapQKey             uint32
}

func (*ClassPortInfo) describe() descriptor { return descriptor{ClassPerformance, 0x01, 72} }

func (a *ClassPortInfo) fields(c codec) {
	number(c, &a.BaseVersion, 0, 8)
	number(c, &a.ClassVersion, 8, 8)
	number(c, &a.CapabilityMask, 16, 16)
	number(c, &a.CapabilityMask2, 32, 27)
	number(c, &a.ResponseTime, 59, 5)
	c.gid(&a.RedirectGID, 64)
	number(c, &a.RedirectTrafficClass, 192, 8)
	number(c, &a.RedirectSL, 200, 4)
	number(c, &a.RedirectFlowLabel, 204, 20)
	number(c, &a.RedirectLID, 224, 16)
	number(c, &a.RedirectPKey, 240, 16)
	number(c, &a.RedirectQP, 264, 24)
	number(c, &a.RedirectQKey, 288, 32)
	c.gid(&a.TrapGID, 320)
	number(c, &a.TrapTrafficClass, 448, 8)
	number(c, &a.TrapSL, 456, 4)
	number(c, &a.TrapFlowLabel, 460, 20)
	number(c, &a.TrapLID, 480, 16)
	number(c, &a.TrapPKey, 496, 16)
	number(c, &a.TrapHopLimit, 512, 8)
	number(c, &a.TrapQP, 520, 24)
	number(c, &a.TrapQKey, 544, 32)
}

// HasExtendedCounters reports whether a performance agent has the traffic counters of [ExtendedCounters].
func (a *ClassPortInfo) HasExtendedCounters() bool { return a.CapabilityMask&(1<<9|1<<10) != 0 }

// HasExtendedErrors reports whether it has the error counters of [ExtendedCounters] too.
func (a *ClassPortInfo) HasExtendedErrors() bool { return a.CapabilityMask2&(1<<1) != 0 }

// redirect points an address to where the agent asks to be called.
func (a *ClassPortInfo) redirect(to *Addr) {
	if a.RedirectGID.IsValid() {
		to.GID, to.MAC = a.RedirectGID.Unmap(), [6]byte{}
	}
	to.LID = cmp.Or(a.RedirectLID, to.LID)
	to.SL, to.QP, to.QKey = a.RedirectSL, a.RedirectQP, a.RedirectQKey
}

// PortCounters are the counters of the port that PortSelect names. They stop at
// their largest value. Data is counted in words of four bytes. A Set clears the
// counters that CounterSelect and CounterSelect2 name.
type PortCounters struct {
	PortSelect               uint8
	CounterSelect            uint16
	SymbolErrors             uint16
	LinkErrorRecoveries      uint8
	LinkDowned               uint8
	RcvErrors                uint16
	RcvRemotePhysicalErrors  uint16
	RcvSwitchRelayErrors     uint16
	XmitDiscards             uint16
	XmitConstraintErrors     uint8
	RcvConstraintErrors      uint8
	CounterSelect2           uint8
	LocalLinkIntegrityErrors uint8
	ExcessiveBufferOverruns  uint8
	QP1Dropped               uint16
	VL15Dropped              uint16
	XmitData                 uint32
	RcvData                  uint32
	XmitPackets              uint32
	RcvPackets               uint32
	XmitWait                 uint32
}

func (*PortCounters) describe() descriptor { return descriptor{ClassPerformance, 0x12, 44} }

func (a *PortCounters) fields(c codec) {
	number(c, &a.PortSelect, 8, 8)
	number(c, &a.CounterSelect, 16, 16)
	number(c, &a.SymbolErrors, 32, 16)
	number(c, &a.LinkErrorRecoveries, 48, 8)
	number(c, &a.LinkDowned, 56, 8)
	number(c, &a.RcvErrors, 64, 16)
	number(c, &a.RcvRemotePhysicalErrors, 80, 16)
	number(c, &a.RcvSwitchRelayErrors, 96, 16)
	number(c, &a.XmitDiscards, 112, 16)
	number(c, &a.XmitConstraintErrors, 128, 8)
	number(c, &a.RcvConstraintErrors, 136, 8)
	number(c, &a.CounterSelect2, 144, 8)
	number(c, &a.LocalLinkIntegrityErrors, 152, 4)
	number(c, &a.ExcessiveBufferOverruns, 156, 4)
	number(c, &a.QP1Dropped, 160, 16)
	number(c, &a.VL15Dropped, 176, 16)
	number(c, &a.XmitData, 192, 32)
	number(c, &a.RcvData, 224, 32)
	number(c, &a.XmitPackets, 256, 32)
	number(c, &a.RcvPackets, 288, 32)
	number(c, &a.XmitWait, 320, 32)
}

// ExtendedCounters are the 64-bit form of [PortCounters] (PortCountersExtended).
// [ClassPortInfo] says which of them a port has.
type ExtendedCounters struct {
	PortSelect               uint8
	CounterSelect            uint16
	CounterSelect2           uint32
	XmitData                 uint64
	RcvData                  uint64
	XmitPackets              uint64
	RcvPackets               uint64
	UnicastXmitPackets       uint64
	UnicastRcvPackets        uint64
	MulticastXmitPackets     uint64
	MulticastRcvPackets      uint64
	SymbolErrors             uint64
	LinkErrorRecoveries      uint64
	LinkDowned               uint64
	RcvErrors                uint64
	RcvRemotePhysicalErrors  uint64
	RcvSwitchRelayErrors     uint64
	XmitDiscards             uint64
	XmitConstraintErrors     uint64
	RcvConstraintErrors      uint64
	LocalLinkIntegrityErrors uint64
	ExcessiveBufferOverruns  uint64
	VL15Dropped              uint64
	XmitWait                 uint64
	QP1Dropped               uint64
}

func (*ExtendedCounters) describe() descriptor { return descriptor{ClassPerformance, 0x1d, 184} }

func (a *ExtendedCounters) fields(c codec) {
	number(c, &a.PortSelect, 8, 8)
	number(c, &a.CounterSelect, 16, 16)
	number(c, &a.CounterSelect2, 32, 32)
	number(c, &a.XmitData, 64, 64)
	number(c, &a.RcvData, 128, 64)
	number(c, &a.XmitPackets, 192, 64)
	number(c, &a.RcvPackets, 256, 64)
	number(c, &a.UnicastXmitPackets, 320, 64)
	number(c, &a.UnicastRcvPackets, 384, 64)
	number(c, &a.MulticastXmitPackets, 448, 64)
	number(c, &a.MulticastRcvPackets, 512, 64)
	number(c, &a.SymbolErrors, 576, 64)
	number(c, &a.LinkErrorRecoveries, 640, 64)
	number(c, &a.LinkDowned, 704, 64)
	number(c, &a.RcvErrors, 768, 64)
	number(c, &a.RcvRemotePhysicalErrors, 832, 64)
	number(c, &a.RcvSwitchRelayErrors, 896, 64)
	number(c, &a.XmitDiscards, 960, 64)
	number(c, &a.XmitConstraintErrors, 1024, 64)
	number(c, &a.RcvConstraintErrors, 1088, 64)
	number(c, &a.LocalLinkIntegrityErrors, 1152, 64)
	number(c, &a.ExcessiveBufferOverruns, 1216, 64)
	number(c, &a.VL15Dropped, 1280, 64)
	number(c, &a.XmitWait, 1344, 64)
	number(c, &a.QP1Dropped, 1408, 64)
}
