package mad

import (
	"bytes"
	"fmt"
	"strconv"
	"unicode/utf16"
)

// The positions in this file are checked against libibmad's table of fields.

// AttributeSMInfo is the one subnet management attribute that a subnet manager
// answers itself, and not the port's firmware.
const AttributeSMInfo AttributeID = 0x20

// NodeDescription is the text that a node's administrator gave it. It may hold
// any bytes but NUL; its String and JSON forms are safe to print.
type NodeDescription string

func (*NodeDescription) describe() descriptor { return descriptor{ClassSubnet, 0x10, 64} }

func (d *NodeDescription) fields(c codec) {
	if c.writing {
		copy(c.b[:64], *d)
		return
	}
	text, _, _ := bytes.Cut(c.b[:64], []byte{0})
	*d = NodeDescription(text)
}

// String returns the text in quotes, with whatever is not printable escaped.
func (d NodeDescription) String() string { return strconv.Quote(string(d)) }

// MarshalJSON escapes all that is not printable. Package json alone would let
// C1 controls and changes of writing direction through to a terminal.
func (d NodeDescription) MarshalJSON() ([]byte, error) {
	b := []byte{'"'}
	for _, r := range string(d) {
		if strconv.IsPrint(r) && r != '"' && r != '\\' {
			b = append(b, string(r)...)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			b = fmt.Appendf(b, `\u%04x`, unit)
		}
	}
	return append(b, '"'), nil
}

// NodeInfo identifies a node, and the port by which the request reached it.
type NodeInfo struct {
	BaseVersion  uint8
	ClassVersion uint8
	Type         NodeType
	NumPorts     uint8
	SystemGUID   GUID
	GUID         GUID
	PortGUID     GUID
	PartitionCap uint16
	DeviceID     uint16
	Revision     uint32
	LocalPort    uint8
	VendorID     uint32
}

func (*NodeInfo) describe() descriptor { return descriptor{ClassSubnet, 0x11, 40} }

func (a *NodeInfo) fields(c codec) {
	number(c, &a.BaseVersion, 0, 8)
	number(c, &a.ClassVersion, 8, 8)
	number(c, &a.Type, 16, 8)
	number(c, &a.NumPorts, 24, 8)
	number(c, &a.SystemGUID, 32, 64)
	number(c, &a.GUID, 96, 64)
	number(c, &a.PortGUID, 160, 64)
	number(c, &a.PartitionCap, 224, 16)
	number(c, &a.DeviceID, 240, 16)
	number(c, &a.Revision, 256, 32)
	number(c, &a.LocalPort, 288, 8)
	number(c, &a.VendorID, 296, 24)
}

// SwitchInfo describes a switch as a whole.
type SwitchInfo struct {
	LinearFDBCap                uint16
	RandomFDBCap                uint16
	MulticastFDBCap             uint16
	LinearFDBTop                LID
	DefaultPort                 uint8
	DefaultMulticastPrimaryPort uint8
	DefaultMulticastOtherPort   uint8
	LifeTime                    uint8
	PortStateChange             bool
	OptimizedSLToVL             uint8
	LIDsPerPort                 uint16
	PartitionEnforcementCap     uint16
	InboundEnforcementCap       bool
	OutboundEnforcementCap      bool
	FilterRawInboundCap         bool
	FilterRawOutboundCap        bool
	EnhancedPort0               bool
	MulticastFDBTop             LID
}

func (*SwitchInfo) describe() descriptor { return descriptor{ClassSubnet, 0x12, 20} }

func (a *SwitchInfo) fields(c codec) {
	number(c, &a.LinearFDBCap, 0, 16)
	number(c, &a.RandomFDBCap, 16, 16)
	number(c, &a.MulticastFDBCap, 32, 16)
	number(c, &a.LinearFDBTop, 48, 16)
	number(c, &a.DefaultPort, 64, 8)
	number(c, &a.DefaultMulticastPrimaryPort, 72, 8)
	number(c, &a.DefaultMulticastOtherPort, 80, 8)
	number(c, &a.LifeTime, 88, 5)
	c.flag(&a.PortStateChange, 93)
	number(c, &a.OptimizedSLToVL, 94, 2)
	number(c, &a.LIDsPerPort, 96, 16)
	number(c, &a.PartitionEnforcementCap, 112, 16)
	c.flag(&a.InboundEnforcementCap, 128)
	c.flag(&a.OutboundEnforcementCap, 129)
	c.flag(&a.FilterRawInboundCap, 130)
	c.flag(&a.FilterRawOutboundCap, 131)
	c.flag(&a.EnhancedPort0, 132)
	number(c, &a.MulticastFDBTop, 144, 16)
}

// PortInfo is the state of the port that the modifier names. A switch keeps its
// addresses and capabilities in port 0.
type PortInfo struct {
	MKey                         uint64
	GIDPrefix                    uint64
	LID                          LID
	SMLID                        LID
	CapabilityMask               uint32
	DiagCode                     uint16
	MKeyLeasePeriod              uint16
	LocalPort                    uint8
	LinkWidthEnabled             Width
	LinkWidthSupported           Width
	LinkWidthActive              Width
	LinkSpeedSupported           uint8
	State                        PortState
	PhysicalState                PhysicalState
	LinkDownDefaultState         PhysicalState
	MKeyProtect                  uint8
	LMC                          uint8 // the port answers to 2^LMC LIDs
	LinkSpeedActive              uint8 // see Speed
	LinkSpeedEnabled             uint8
	NeighborMTU                  MTU
	SMSL                         uint8
	VLCap                        uint8
	InitType                     uint8
	VLHighLimit                  uint8
	VLArbitrationHighCap         uint8
	VLArbitrationLowCap          uint8
	InitTypeReply                uint8
	MTUCap                       MTU
	VLStallCount                 uint8
	HOQLife                      uint8
	OperationalVLs               uint8
	EnforcePartitionInbound      bool
	EnforcePartitionOutbound     bool
	FilterRawInbound             bool
	FilterRawOutbound            bool
	MKeyViolations               uint16
	PKeyViolations               uint16
	QKeyViolations               uint16
	GUIDCap                      uint8
	ClientReregister             bool
	MulticastPKeyTrapSuppression uint8
	SubnetTimeout                uint8
	ResponseTime                 uint8
	LocalPhysicalErrors          uint8
	OverrunErrors                uint8
	MaxCreditHint                uint16
	LinkSpeedExt2Active          uint8
	LinkSpeedExt2Supported       uint8
	LinkSpeedExt2Enabled         uint8
	LinkRoundTripLatency         uint32
	CapabilityMask2              uint16
	LinkSpeedExtActive           uint8
	LinkSpeedExtSupported        uint8
	LinkSpeedExtEnabled          uint8
}

func (*PortInfo) describe() descriptor { return descriptor{ClassSubnet, 0x15, 64} }

func (a *PortInfo) fields(c codec) {
	number(c, &a.MKey, 0, 64)
	number(c, &a.GIDPrefix, 64, 64)
	number(c, &a.LID, 128, 16)
	number(c, &a.SMLID, 144, 16)
	number(c, &a.CapabilityMask, 160, 32)
	number(c, &a.DiagCode, 192, 16)
	number(c, &a.MKeyLeasePeriod, 208, 16)
	number(c, &a.LocalPort, 224, 8)
	number(c, &a.LinkWidthEnabled, 232, 8)
	number(c, &a.LinkWidthSupported, 240, 8)
	number(c, &a.LinkWidthActive, 248, 8)
	number(c, &a.LinkSpeedSupported, 256, 4)
	number(c, &a.State, 260, 4)
	number(c, &a.PhysicalState, 264, 4)
	number(c, &a.LinkDownDefaultState, 268, 4)
	number(c, &a.MKeyProtect, 272, 2)
	number(c, &a.LMC, 277, 3)
	number(c, &a.LinkSpeedActive, 280, 4)
	number(c, &a.LinkSpeedEnabled, 284, 4)
	number(c, &a.NeighborMTU, 288, 4)
	number(c, &a.SMSL, 292, 4)
	number(c, &a.VLCap, 296, 4)
	number(c, &a.InitType, 300, 4)
	number(c, &a.VLHighLimit, 304, 8)
	number(c, &a.VLArbitrationHighCap, 312, 8)
	number(c, &a.VLArbitrationLowCap, 320, 8)
	number(c, &a.InitTypeReply, 328, 4)
	number(c, &a.MTUCap, 332, 4)
	number(c, &a.VLStallCount, 336, 3)
	number(c, &a.HOQLife, 339, 5)
	number(c, &a.OperationalVLs, 344, 4)
	c.flag(&a.EnforcePartitionInbound, 348)
	c.flag(&a.EnforcePartitionOutbound, 349)
	c.flag(&a.FilterRawInbound, 350)
	c.flag(&a.FilterRawOutbound, 351)
	number(c, &a.MKeyViolations, 352, 16)
	number(c, &a.PKeyViolations, 368, 16)
	number(c, &a.QKeyViolations, 384, 16)
	number(c, &a.GUIDCap, 400, 8)
	c.flag(&a.ClientReregister, 408)
	number(c, &a.MulticastPKeyTrapSuppression, 409, 2)
	number(c, &a.SubnetTimeout, 411, 5)
	number(c, &a.ResponseTime, 419, 5)
	number(c, &a.LocalPhysicalErrors, 424, 4)
	number(c, &a.OverrunErrors, 428, 4)
	number(c, &a.MaxCreditHint, 432, 16)
	number(c, &a.LinkSpeedExt2Active, 449, 2)
	number(c, &a.LinkSpeedExt2Supported, 451, 2)
	number(c, &a.LinkSpeedExt2Enabled, 453, 3)
	number(c, &a.LinkRoundTripLatency, 456, 24)
	number(c, &a.CapabilityMask2, 480, 16)
	number(c, &a.LinkSpeedExtActive, 496, 4)
	number(c, &a.LinkSpeedExtSupported, 500, 4)
	number(c, &a.LinkSpeedExtEnabled, 507, 5)
}

// MellanoxPortInfo is the vendor's addition to [PortInfo]. It alone tells an FDR10
// link, whose LinkSpeedActive here is 1, from a QDR one.
type MellanoxPortInfo struct {
	StateChangeEnable  uint8
	LinkSpeedSupported uint8
	LinkSpeedEnabled   uint8
	LinkSpeedActive    uint8
}

func (*MellanoxPortInfo) describe() descriptor { return descriptor{ClassSubnet, 0xff90, 16} }

func (a *MellanoxPortInfo) fields(c codec) {
	number(c, &a.StateChangeEnable, 24, 8)
	number(c, &a.LinkSpeedSupported, 56, 8)
	number(c, &a.LinkSpeedEnabled, 88, 8)
	number(c, &a.LinkSpeedActive, 120, 8)
}

// SMInfo describes a subnet manager.
type SMInfo struct {
	GUID     GUID
	Key      uint64
	Activity uint32
	Priority uint8
	State    SMState
}

func (*SMInfo) describe() descriptor { return descriptor{ClassSubnet, AttributeSMInfo, 21} }

func (a *SMInfo) fields(c codec) {
	number(c, &a.GUID, 0, 64)
	number(c, &a.Key, 64, 64)
	number(c, &a.Activity, 128, 32)
	number(c, &a.Priority, 160, 4)
	number(c, &a.State, 164, 4)
}

// PKeyBlock is 32 entries of a port's partition table. The modifier is the block's
// number; on a switch its upper half names the port.
type PKeyBlock [32]uint16

func (*PKeyBlock) describe() descriptor { return descriptor{ClassSubnet, 0x16, 64} }
func (a *PKeyBlock) fields(c codec)     { c.words(a[:]) }

// ForwardingBlock holds the port by which a switch sends on each of 64 LIDs, or
// [NoPort]. The modifier is the first of them divided by 64.
type ForwardingBlock [64]uint8

// NoPort marks a LID that a switch does not forward.
const NoPort = 0xff

func (*ForwardingBlock) describe() descriptor { return descriptor{ClassSubnet, 0x19, 64} }

func (a *ForwardingBlock) fields(c codec) {
	for i := range a {
		number(c, &a[i], 8*uint(i), 8)
	}
}

// MulticastBlock holds a mask of 16 ports for each of 32 multicast LIDs. The
// modifier has the block's number, and in its top four bits which 16 ports.
type MulticastBlock [32]uint16

func (*MulticastBlock) describe() descriptor { return descriptor{ClassSubnet, 0x1b, 64} }
func (a *MulticastBlock) fields(c codec)     { c.words(a[:]) }

func (c codec) words(w []uint16) {
	for i := range w {
		number(c, &w[i], 16*uint(i), 16)
	}
}
