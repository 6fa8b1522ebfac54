package emu

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// The layouts and their use are those of port.c and hwmon.c in Linux's mlx5/core.

const (
	moduleNumber = 1 // not 0, so that a driver has to ask
	moduleSensor = 64 + moduleNumber
	moduleAbsent = 3 // a status of MCIA

	usualCelsius, criticalCelsius = 48, 105
	usualModuleCelsius            = 36.5
)

// surroundings is what a test can change from outside. Its zero value is a card at ease with a cable in it.
type surroundings struct {
	warmer    float64 // than usual
	module    []byte  // its memory, if not the usual
	unplugged bool
}

// SetTemperature sets what the chip's sensor reads, in degrees Celsius.
func (c *Card) SetTemperature(celsius float64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.surroundings.warmer = celsius - usualCelsius
}

// SetModule puts in a cable module with this memory, of which 256 bytes can be
// read. With nil it empties the cage. The link does not change.
func (c *Card) SetModule(memory []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.surroundings.module, c.surroundings.unplugged = slices.Concat(memory, make([]byte, prm.EepromPageLength)), memory == nil
}

// AdvanceCounters adds n to every queue counter, to bring them near their wrap at 2^32.
func (c *Card) AdvanceCounters(n uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, set := range c.counters.items {
		for word := range slices.Chunk(set.values[prm.QueryQCounterOut.RxWriteRequests.Offset/8:], 4) {
			be.PutUint32(word, be.Uint32(word)+n)
		}
	}
}

func init() {
	registers[prm.RegMcam] = accessRegister{layout: prm.McamReg.Layout, read: (*Card).readManagementMask, offeredBy: &prm.CmdHCACap.McamReg}
	registers[prm.RegMtcap] = accessRegister{layout: prm.MtcapReg.Layout, read: (*Card).listSensors, offeredBy: &prm.CmdHCACap.McamReg}
	// A write only starts the recording of the highest temperature.
	registers[prm.RegMtmp] = accessRegister{layout: prm.MtmpReg.Layout, read: (*Card).readSensor, write: (*Card).readSensor, offeredBy: &prm.CmdHCACap.McamReg}
	registers[prm.RegPmlp] = accessRegister{layout: prm.PmlpReg.Layout, read: (*Card).readLanes}
	registers[prm.RegMcia] = accessRegister{layout: prm.MciaReg.Layout, read: (*Card).readModule}
}

func (c *Card) readManagementMask(data []byte) error {
	if prm.McamReg.AccessRegGroup.Get(data) == prm.McamRegsFirst128 {
		prm.McamAccessReg.Mtmp.SetBool(prm.McamReg.MngAccessRegCapMask.Bytes(data), !c.profile.virtual)
	}
	return nil
}

func (c *Card) listSensors(data []byte) error {
	prm.MtcapReg.SensorCount.Set(data, 1)
	prm.MtcapReg.SensorMap.Set(data, 1)
	return nil
}

func (c *Card) readSensor(data []byte) error {
	var celsius, critical float64
	switch index := prm.MtmpReg.SensorIndex.Get(data); {
	case c.profile.virtual || index != 0 && index != moduleSensor:
		return refuse(badParameter, "the function has no sensor %d", index)
	case index == 0:
		celsius, critical = usualCelsius+c.surroundings.warmer, criticalCelsius
		copy(prm.MtmpReg.SensorNameHi.Bytes(data), "asic")
	case !c.surroundings.unplugged:
		celsius, critical = usualModuleCelsius, 70
	}
	for f, degrees := range map[field]float64{prm.MtmpReg.Temperature: celsius, prm.MtmpReg.MaxTemperature: celsius, prm.MtmpReg.TempThresholdHi: critical} {
		f.Set(data, uint64(uint16(int16(degrees*8))))
	}
	return nil
}

func (c *Card) hasSFP() bool { return c.profile.linkMode == link25GBaseCR }

func (c *Card) readLanes(data []byte) error {
	lanes := []field{prm.PmlpReg.Lane0ModuleMapping, prm.PmlpReg.Lane1ModuleMapping, prm.PmlpReg.Lane2ModuleMapping, prm.PmlpReg.Lane3ModuleMapping}
	if c.hasSFP() {
		lanes = lanes[:1]
	}
	prm.PmlpReg.Width.Set(data, uint64(len(lanes)))
	for i, lane := range lanes {
		prm.Lane2ModuleMapping.Module.Set(lane.Bytes(data), moduleNumber)
		prm.Lane2ModuleMapping.TxLane.Set(lane.Bytes(data), uint64(i))
	}
	return within(prm.PmlpReg.LocalPort, data, 1, 1)
}

// usualModule is an SFP28 (SFF-8472) or a QSFP28 with one page (SFF-8636).
func (c *Card) usualModule() []byte {
	const flatMemory = 4
	memory := make([]byte, prm.EepromPageLength)
	vendor, part, serial := 148, 168, 196
	if c.hasSFP() {
		memory[0], memory[1] = prm.ModuleIDSfp, 4
		vendor, part, serial = 20, 40, 68
	} else {
		memory[0], memory[2], memory[128] = prm.ModuleIDQsfp28, flatMemory, prm.ModuleIDQsfp28
	}
	for offset, text := range map[int]string{vendor: "Emulated", part: "EMU-CABLE", serial: "EMU0001"} {
		copy(memory[offset:], fmt.Sprintf("%-16s", text))
	}
	return memory
}

func (c *Card) readModule(data []byte) error {
	const mostAtOnce = 48 // without mcia_32dwords
	offset, size := prm.MciaReg.DeviceAddress.Int(data), prm.MciaReg.Size.Int(data)
	err := cmp.Or(within(prm.MciaReg.Module, data, moduleNumber, moduleNumber), within(prm.MciaReg.Size, data, 1, mostAtOnce),
		within(prm.MciaReg.I2cDeviceAddress, data, prm.I2cAddrLow, prm.I2cAddrHigh),
		need(offset+size <= prm.EepromPageLength, "%d bytes at %d cross the end of a module's page", size, offset))
	if err != nil {
		return err
	}
	memory := c.surroundings.module
	if memory == nil {
		memory = c.usualModule()
	}
	if c.surroundings.unplugged {
		prm.MciaReg.Status.Set(data, moduleAbsent)
	} else if prm.MciaReg.I2cDeviceAddress.Get(data) == prm.I2cAddrLow && (offset < 128 || !prm.MciaReg.PageNumber.Bool(data)) {
		copy(prm.MciaReg.Dwords.Bytes(data), memory[offset:offset+size])
	}
	return nil
}
