package emu

import (
	"cmp"
	"encoding/binary"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

// A register is one of those behind ACCESS_REG. Its functions work on a copy of what
// the driver sent, which becomes the reply.
type accessRegister struct {
	layout      prm.Layout
	read, write func(*Card, []byte) error
	offeredBy   *field
}

var registers = map[uint64]accessRegister{
	prm.RegHostEndianness: {layout: prm.Layout{ByteSize: 16}, write: (*Card).writeEndianness},
	prm.RegPmtu:           {layout: prm.PmtuReg.Layout, read: (*Card).readMTU, write: (*Card).writeMTU},
	prm.RegPaos:           {layout: prm.PaosReg.Layout, read: (*Card).readPortStatus, write: (*Card).writePortStatus},
	prm.RegPtys:           {layout: prm.PtysReg.Layout, read: (*Card).readSpeed},
	prm.RegPfcc:           {layout: prm.PfccReg.Layout, read: (*Card).readPause},
	prm.RegPpcnt:          {layout: prm.PpcntReg.Layout, read: (*Card).readPortCounters},
	prm.RegDtor:           {layout: prm.DtorReg.Layout, read: (*Card).readTimeouts, offeredBy: &prm.CmdHCACap.Dtor},
	prm.RegNodeDesc:       {layout: prm.Layout{ByteSize: 64}, read: (*Card).readDescription},
}

func init() {
	register(prm.CmdOpAccessReg, prm.AccessRegisterIn.Layout, prm.AccessRegisterOut.Layout, (*Card).accessRegister)
}

func (c *Card) accessRegister(cmd *command) error {
	id := prm.AccessRegisterIn.RegisterID.Get(cmd.in)
	given, data := prm.AccessRegisterIn.RegisterData.Bytes(cmd.in), prm.AccessRegisterOut.RegisterData.Bytes(cmd.out)
	r := registers[id]
	if own, ok := infiniBandRegisters[id]; ok && c.ib != nil {
		r = own
	}
	access := r.read
	if cmd.opMod == prm.AccessRegisterInOpModWrite {
		access = r.write
	}
	switch {
	case access == nil || cmd.opMod > 1 || r.offeredBy != nil && c.offers(*r.offeredBy) != nil:
		return refuse(badParameter, "register %#x is not offered with op_mod %d", id, cmd.opMod)
	case c.profile.virtual && r.read == nil:
		return refuse(badOpcode, "a VF may not write register %#x", id)
	case len(given) < r.layout.ByteSize:
		return refuse(badInputLength, "%d bytes for a register of %d", len(given), r.layout.ByteSize)
	case len(data) < r.layout.ByteSize:
		return refuse(badOutputLength, "room for %d bytes of a register of %d", len(data), r.layout.ByteSize)
	}
	if c.profile.virtual { // Linux writes a VF's port registers too, but the port is the PF's
		access = r.read
	}
	copy(data, given)
	return access(c, data)
}

func (c *Card) writeEndianness(data []byte) error {
	order, ok := map[byte]binary.ByteOrder{0: binary.LittleEndian, 0x80: binary.BigEndian}[data[0]]
	if ok {
		c.hostOrder = order
	}
	return need(ok, "no such byte order")
}

func (c *Card) readMTU(data []byte) error {
	prm.PmtuReg.MaxMTU.Set(data, maxMTU)
	prm.PmtuReg.AdminMTU.Set(data, c.port.mtu)
	prm.PmtuReg.OperMTU.Set(data, c.port.mtu)
	return within(prm.PmtuReg.LocalPort, data, 1, 1)
}

func (c *Card) writeMTU(data []byte) error {
	if err := cmp.Or(within(prm.PmtuReg.LocalPort, data, 1, 1), within(prm.PmtuReg.AdminMTU, data, shortestFrame, maxMTU)); err != nil {
		return err
	}
	c.port.mtu = prm.PmtuReg.AdminMTU.Get(data)
	return c.readMTU(data)
}

func portStatus(up bool) uint64 {
	if up {
		return prm.PortUp
	}
	return prm.PortDown
}

func (c *Card) readPortStatus(data []byte) error {
	prm.PaosReg.AdminStatus.Set(data, portStatus(c.port.adminUp))
	prm.PaosReg.OperStatus.Set(data, portStatus(c.port.up))
	return within(prm.PaosReg.LocalPort, data, 1, 1)
}

func (c *Card) writePortStatus(data []byte) error {
	if !prm.PaosReg.Ase.Bool(data) {
		return c.readPortStatus(data)
	}
	if err := cmp.Or(within(prm.PaosReg.LocalPort, data, 1, 1), within(prm.PaosReg.AdminStatus, data, prm.PortUp, prm.PortDown)); err != nil {
		return err
	}
	if c.port.adminUp = prm.PaosReg.AdminStatus.Get(data) == prm.PortUp; !c.port.adminUp {
		c.setLink(false)
	}
	c.raiseLink()
	return c.readPortStatus(data)
}

func (c *Card) readSpeed(data []byte) error {
	prm.PtysReg.EthProtoCapability.Set(data, c.profile.linkMode)
	prm.PtysReg.EthProtoAdmin.Set(data, c.profile.linkMode)
	if c.port.up {
		prm.PtysReg.EthProtoOper.Set(data, c.profile.linkMode)
	}
	return within(prm.PtysReg.LocalPort, data, 1, 1)
}

// readPause reports the default, global pause, which is what holds a sender back on an emulated network.
func (c *Card) readPause(data []byte) error {
	prm.PfccReg.Pptx.Set(data, 1)
	prm.PfccReg.Pprx.Set(data, 1)
	return within(prm.PfccReg.LocalPort, data, 1, 1)
}

func (c *Card) readTimeouts(data []byte) error {
	const inSeconds = 1
	for f, timeout := range map[field]time.Duration{
		prm.DtorReg.PcieToggleTo: 2 * time.Second, prm.DtorReg.HealthPollTo: 2 * time.Second, prm.DtorReg.FullCrdumpTo: time.Minute,
		prm.DtorReg.FWResetTo: time.Minute, prm.DtorReg.FlushOnErrTo: 2 * time.Second, prm.DtorReg.PCISyncUpdateTo: 2 * time.Second,
		prm.DtorReg.TearDownTo: 10 * time.Second, prm.DtorReg.FsmReactivateTo: 5 * time.Second, prm.DtorReg.ReclaimPagesTo: 5 * time.Second,
		prm.DtorReg.ReclaimVfsPagesTo: 2 * time.Minute,
	} {
		prm.DefaultTimeout.ToMultiplier.Set(f.Bytes(data), inSeconds)
		prm.DefaultTimeout.ToValue.Set(f.Bytes(data), uint64(timeout/time.Second))
	}
	return nil
}

func (c *Card) readDescription(data []byte) error {
	copy(data, "emulated "+c.config.Profile)
	return nil
}
