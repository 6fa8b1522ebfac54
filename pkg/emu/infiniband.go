package emu

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// InfiniBand holds the settings of the profile "ib". With none, the port is active
// at once: a stand-in for a switch and its subnet manager gives each card on the
// network a LID and answers path queries, until a real subnet manager takes over.
type InfiniBand struct {
	// AwaitManager (sm=external) leaves the port initializing until a real subnet manager sets it up.
	AwaitManager bool
	// DriverRelays (sma=driver) models firmware that hands subnet and performance
	// management requests to the driver, and that has no virtual ports.
	DriverRelays bool
	// Simulator (ibsim=NAME) cables the port's management traffic to the ibsim with
	// this IBSIM_SOCKNAME, as the host called Node (from the variable SIM_HOST).
	Simulator, Node string
}

func (s *InfiniBand) parse(name vfio.Name) error {
	choose := func(key, no, yes string, choice *bool) error {
		value := strings.ToLower(cmp.Or(name.Settings[key], no))
		if *choice = value == yes; value != no && value != yes {
			return fmt.Errorf("emu: %s=%q is neither %s nor %s", key, value, no, yes)
		}
		return nil
	}
	if s.Simulator = name.Settings["ibsim"]; s.Simulator != "" {
		s.Node = os.Getenv("SIM_HOST")
	}
	return errors.Join(choose("sm", "builtin", "external", &s.AwaitManager), choose("sma", "firmware", "driver", &s.DriverRelays))
}

func init() {
	profiles["ib"] = infiniBandProfile(true)
	register(prm.CmdOpMADIfc, prm.MADIfcIn.Layout, prm.MADIfcOut.Layout, (*Card).processMAD)
	register(prm.CmdOpQueryHCAVportContext, prm.QueryHCAVportContextIn.Layout, prm.QueryHCAVportContextOut.Layout, onVport((*Card).queryHCAVport))
	register(prm.CmdOpModifyHCAVportContext, prm.ModifyHCAVportContextIn.Layout, prm.ModifyHCAVportContextOut.Layout, onVport((*Card).modifyHCAVport))
	register(prm.CmdOpQueryHCAVportGID, prm.QueryHCAVportGIDIn.Layout, prm.QueryHCAVportGIDOut.Layout, onVport((*Card).queryGID))
}

// infiniBandProfile is a ConnectX-6. No dump of one was at hand, so it is the
// ConnectX-6 Dx with its Ethernet half taken away.
func infiniBandProfile(virtualPorts bool) *profile {
	general := []setting{
		{prm.CmdHCACap.PortType, prm.CapPortTypeIB}, {prm.CmdHCACap.RoCE, 0}, {prm.CmdHCACap.EthNetOffloads, 0},
		{prm.CmdHCACap.NICFlowTable, 0}, {prm.CmdHCACap.EswitchManager, 0}, {prm.CmdHCACap.LogMaxTransportDomain, 0},
		{prm.CmdHCACap.LogMaxSQ, 0},
		{prm.CmdHCACap.DisableLocalLbUC, 0}, {prm.CmdHCACap.DisableLocalLbMc, 0},
	}
	if virtualPorts {
		general = append(general, setting{prm.CmdHCACap.IBVirt, 1})
	}
	p := connectX6Dx.with(map[int][]setting{capGeneral: general})
	p.deviceID, p.hardwareID, p.firmware[0], p.infiniBand = 0x101b, 0x20f, 20, true
	return p
}

// Fields of NodeInfo and PortInfo, from rdma-core's libibmad/fields.c.
var (
	nodeType      = bitsAt(16, 8)
	nodePorts     = bitsAt(24, 8)
	nodeSystem    = bitsAt(32, 64)
	nodeGUID      = bitsAt(96, 64)
	nodePortGUID  = bitsAt(160, 64)
	nodePKeys     = bitsAt(224, 16)
	nodeDevice    = bitsAt(240, 16)
	nodeLocalPort = bitsAt(288, 8)
	nodeVendor    = bitsAt(296, 24)

	portMKey         = bitsAt(0, 64)
	portPrefix       = bitsAt(64, 64)
	portLID          = bitsAt(128, 16)
	portSMLID        = bitsAt(144, 16)
	portCapabilities = bitsAt(160, 32)
	portLease        = bitsAt(208, 16)
	portLocal        = bitsAt(224, 8)
	portWidths       = bitsAt(232, 24) // enabled, supported, active
	portSpeedOffered = bitsAt(256, 4)
	portState        = bitsAt(260, 4)
	portPhysical     = bitsAt(264, 4)
	portProtection   = bitsAt(272, 2)
	portLMC          = bitsAt(277, 3)
	portSpeeds       = bitsAt(280, 8) // active, enabled
	portMTU          = bitsAt(288, 4)
	portSMSL         = bitsAt(292, 4)
	portVLs          = bitsAt(296, 4)
	portLargestMTU   = bitsAt(332, 4)
	portVLsInUse     = bitsAt(344, 4)
	portKeyFaults    = bitsAt(352, 16)
	portGUIDs        = bitsAt(400, 8)
	portReregister   = bitsAt(408, 1)
	portTimeout      = bitsAt(411, 5)
	portFastSpeeds   = bitsAt(496, 16) // active, supported, enabled
)

func bitsAt(offset, width int) field { return field{Offset: offset, Width: width} }

const (
	portDown, portInit, portArmed, portActive = 1, 2, 3, 4
	physicalPolling, physicalUp               = 2, 5
	typeAdapter, typeSwitch                   = 1, 2

	capabilityIsSM       = 1 << 1
	capabilityFastSpeeds = 1 << 14
	capabilityCM         = 1 << 16
	capabilityReregister = 1 << 25

	defaultPrefix = 0xfe80 << 48
	gidCount      = 8
	pkeyCount     = 128
)

// attribute is the data of a subnet management packet.
type attribute = [64]byte

// infiniBand is the port of a card with the profile "ib".
type infiniBand struct {
	nodeInfo, portInfo, description attribute
	pkeys                           [pkeyCount]uint16

	standIn   *standIn   // nil if the port awaits a subnet manager
	managed   bool       // the stand-in is in charge just now
	simulator *simulator // if not nil, it owns the attributes above and we mirror them
}

func newNodeInfo(kind, ports, guid uint64) attribute {
	a := attribute{1, 1}
	for f, v := range map[field]uint64{
		nodeType: kind, nodePorts: ports, nodeSystem: guid, nodeGUID: guid, nodePortGUID: guid, nodePKeys: pkeyCount, nodeLocalPort: 1, nodeVendor: 0x02c9,
	} {
		f.Set(a[:], v)
	}
	return a
}

// newPortInfo describes a 4x EDR link that has just come up.
func newPortInfo() (a attribute) {
	for f, v := range map[field]uint64{
		portPrefix: defaultPrefix, portCapabilities: capabilityFastSpeeds | capabilityReregister, portLocal: 1,
		portWidths: 0x030302, portSpeedOffered: 7, portSpeeds: 0x47, portFastSpeeds: 0x2303,
		portState: portInit, portPhysical: physicalUp, portMTU: 5, portLargestMTU: 5, portVLs: 1, portVLsInUse: 1, portGUIDs: gidCount,
	} {
		f.Set(a[:], v)
	}
	return a
}

// startInfiniBand readies the port, if it is one, before the card is plugged in.
func (c *Card) startInfiniBand() (err error) {
	settings := c.config.InfiniBand
	if !c.profile.infiniBand {
		if settings != (InfiniBand{}) {
			return errors.New("emu: sm, sma and ibsim are settings of the profile ib, as in emu:ib,ibsim=NAME")
		}
		return nil
	}
	if settings.DriverRelays {
		c.profile = infiniBandProfile(false)
		c.powerOn()
	}
	guid := prm.NICVportContext.NodeGUID.Get(c.port.vport)
	ib := &infiniBand{nodeInfo: newNodeInfo(typeAdapter, 1, guid), portInfo: newPortInfo(), pkeys: [pkeyCount]uint16{defaultPKey}}
	nodeDevice.Set(ib.nodeInfo[:], uint64(c.profile.deviceID))
	copy(ib.description[:], "emulated ib")
	switch c.ib = ib; {
	case settings.Simulator != "":
		ib.simulator, err = c.attachSimulator()
	case !settings.AwaitManager:
		ib.standIn, err = joinStandIn(c.config, guid)
	}
	return err
}

func (c *Card) stopInfiniBand() error {
	switch {
	case c.ib == nil:
	case c.ib.simulator != nil:
		return c.ib.simulator.detach()
	case c.ib.standIn != nil:
		return c.ib.standIn.leave()
	}
	return nil
}

// trainInfiniBand acts on a link that has gone up or down. The port forgets its subnet manager, as after a reset.
func (c *Card) trainInfiniBand() {
	ib := c.ib
	c.port.mtu, c.port.vportMTU = maxMTU, maxMTU
	if ib.simulator == nil {
		capabilities := portCapabilities.Get(ib.portInfo[:])
		ib.portInfo, ib.pkeys = newPortInfo(), [pkeyCount]uint16{defaultPKey}
		portCapabilities.Set(ib.portInfo[:], capabilities)
		if ib.managed = ib.standIn != nil && ib.standIn.members()[realManager] == 0; ib.managed {
			activate(&ib.portInfo, ib.standIn.lid)
		}
	}
	c.raiseStateChange()
}

// portInfo returns the attribute as it reads now.
func (c *Card) portInfo() []byte {
	info := slices.Clone(c.ib.portInfo[:])
	if !c.port.up {
		portState.Set(info, portDown)
		portPhysical.Set(info, physicalPolling)
	}
	return info
}

func (c *Card) raisePortChange(subtype byte) {
	c.raise(prm.EventTypePortChange, &event{eventSubtype: subtype, eventData + 8: 1 << 4})
}

func (c *Card) raiseStateChange() {
	switch portState.Get(c.portInfo()) {
	case portDown:
		c.raisePortChange(prm.PortChangeSubtypeDown)
	case portInit:
		c.raisePortChange(prm.PortChangeSubtypeInitialized)
	case portActive:
		c.raisePortChange(prm.PortChangeSubtypeActive)
	}
}

// changePort takes new values from a subnet manager, and tells the driver.
func (c *Card) changePort(info *attribute, pkeys *[pkeyCount]uint16) {
	before, keysBefore := c.ib.portInfo, c.ib.pkeys
	c.ib.portInfo, c.ib.pkeys = *info, *pkeys
	differs := func(f field) bool { return f.Get(before[:]) != f.Get(info[:]) }
	for subtype, changed := range []bool{
		prm.PortChangeSubtypeLID: differs(portLID), prm.PortChangeSubtypePkey: keysBefore != *pkeys, prm.PortChangeSubtypeGUID: differs(portPrefix),
	} {
		if changed {
			c.raisePortChange(byte(subtype))
		}
	}
	if differs(portState) {
		c.raiseStateChange()
	}
}

func (ib *infiniBand) gid() (gid [16]byte) {
	copy(gid[:], portPrefix.Bytes(ib.portInfo[:]))
	copy(gid[8:], nodePortGUID.Bytes(ib.nodeInfo[:]))
	return gid
}

// setCapabilities changes the bits of the capability mask that software owns.
func (ib *infiniBand) setCapabilities(mask, value uint64) {
	portCapabilities.Set(ib.portInfo[:], portCapabilities.Get(ib.portInfo[:])&^mask|value&mask)
	if ib.standIn != nil && mask&capabilityIsSM != 0 {
		ib.standIn.announce(value&capabilityIsSM != 0)
		ib.managed = ib.managed && value&capabilityIsSM == 0
	}
}

func onVport(run func(*Card, *command) error) func(*Card, *command) error {
	return func(c *Card, cmd *command) error {
		if err := c.offers(prm.CmdHCACap.IBVirt); err != nil {
			return err
		}
		return run(c, cmd)
	}
}

func (c *Card) queryHCAVport(cmd *command) error {
	vport, info := prm.QueryHCAVportContextOut.HCAVportContext.Bytes(cmd.out), c.portInfo()
	for to, from := range map[field]field{
		prm.HCAVportContext.PortPhysicalState: portPhysical, prm.HCAVportContext.PortState: portState, prm.HCAVportContext.VportState: portState,
		prm.HCAVportContext.CapMask1: portCapabilities, prm.HCAVportContext.LID: portLID, prm.HCAVportContext.Lmc: portLMC,
		prm.HCAVportContext.SubnetTimeout: portTimeout, prm.HCAVportContext.SmLID: portSMLID, prm.HCAVportContext.SmSl: portSMSL,
	} {
		to.Set(vport, from.Get(info))
	}
	for to, from := range map[field]field{
		prm.HCAVportContext.SystemImageGUID: nodeSystem, prm.HCAVportContext.NodeGUID: nodeGUID, prm.HCAVportContext.PortGUID: nodePortGUID,
	} {
		to.Set(vport, from.Get(c.ib.nodeInfo[:]))
	}
	prm.HCAVportContext.HasSmi.Set(vport, 1)
	prm.HCAVportContext.CapMask1FieldSelect.Set(vport, capabilityIsSM|capabilityCM)
	return within(prm.QueryHCAVportContextIn.VportNumber, cmd.in, 0, 0)
}

func (c *Card) modifyHCAVport(cmd *command) error {
	vport := prm.ModifyHCAVportContextIn.HCAVportContext.Bytes(cmd.in)
	mask := prm.HCAVportContext.CapMask1FieldSelect.Get(vport)
	err := cmp.Or(within(prm.HCAVportContext.FieldSelect, vport, 0, 0), need(mask&^(capabilityIsSM|capabilityCM) == 0, "capabilities %#x are not software's", mask))
	if err == nil {
		c.ib.setCapabilities(mask, prm.HCAVportContext.CapMask1.Get(vport))
	}
	return err
}

func (c *Card) queryGID(cmd *command) error {
	entry, gid := prm.QueryHCAVportGIDOut.GID.Bytes(cmd.out), c.ib.gid()
	if prm.QueryHCAVportGIDIn.GIDIndex.Bool(cmd.in) {
		clear(gid[8:])
	}
	prm.QueryHCAVportGIDOut.GidsNum.Set(cmd.out, 1)
	return cmp.Or(within(prm.QueryHCAVportGIDIn.GIDIndex, cmd.in, 0, gidCount-1), need(copy(entry, gid[:]) == len(gid), "no room for a GID"))
}

func (c *Card) queryPKey(cmd *command) error {
	entry := prm.QueryHCAVportPkeyOut.Pkey.Bytes(cmd.out)
	err := cmp.Or(within(prm.QueryHCAVportPkeyIn.PkeyIndex, cmd.in, 0, pkeyCount-1), need(len(entry) >= prm.Pkey.ByteSize, "no room for a P_Key"))
	if err != nil {
		return err
	}
	pkeys := &[pkeyCount]uint16{defaultPKey} // all that an Ethernet port has
	if c.ib != nil {
		pkeys = &c.ib.pkeys
	}
	prm.Pkey.Pkey.Set(entry, uint64(pkeys[prm.QueryHCAVportPkeyIn.PkeyIndex.Int(cmd.in)]))
	return nil
}

// infiniBandRegisters take the place of those of an Ethernet port.
var infiniBandRegisters = map[uint64]accessRegister{
	prm.RegPmtu: {layout: prm.PmtuReg.Layout, read: func(c *Card, data []byte) error {
		prm.PmtuReg.MaxMTU.Set(data, 4096)
		prm.PmtuReg.AdminMTU.Set(data, 4096)
		prm.PmtuReg.OperMTU.Set(data, 128<<min(portMTU.Get(c.portInfo()), 5))
		return within(prm.PmtuReg.LocalPort, data, 1, 1)
	}},
	prm.RegPtys: {layout: prm.PtysReg.Layout, read: func(_ *Card, data []byte) error {
		const width4x, speedEDR = 1 << 2, 1 << 5 // as Linux reads them in mlx5_query_hca_port
		prm.PtysReg.IBLinkWidthOper.Set(data, width4x)
		prm.PtysReg.IBProtoOper.Set(data, speedEDR)
		return within(prm.PtysReg.LocalPort, data, 1, 1)
	}},
	prm.RegPvlc: {layout: prm.PvlcReg.Layout, read: func(_ *Card, data []byte) error {
		prm.PvlcReg.VlHWCap.Set(data, 1)
		return within(prm.PvlcReg.LocalPort, data, 1, 1)
	}},
	prm.RegPcap: {layout: prm.PcapReg.Layout, write: func(c *Card, data []byte) error {
		c.ib.setCapabilities(capabilityIsSM|capabilityCM, prm.PcapReg.PortCapabilityMask.At(0).Get(data))
		return within(prm.PcapReg.LocalPort, data, 1, 1)
	}},
	prm.RegNodeDesc: {
		layout: prm.Layout{ByteSize: len(attribute{})},
		read:   func(c *Card, data []byte) error { copy(data, c.ib.description[:]); return nil },
		write:  func(c *Card, data []byte) error { c.ib.description = attribute(data); return nil },
	},
}
