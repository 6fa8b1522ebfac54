package hca

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"strings"

	"github.com/mlx5/mlx5/internal/prm"
)

// Speed is the rate of a link. It is zero if the link is down or of a kind newer than this driver.
type Speed struct {
	Mbps int `json:"mbps"`

	// On InfiniBand.
	Lanes      int    `json:"lanes,omitzero"`
	Generation string `json:"generation,omitzero"` // such as HDR
}

func (s Speed) String() string {
	if s.Mbps == 0 {
		return "unknown"
	}
	text := fmt.Sprint(float64(s.Mbps)/1000, " Gb/s")
	if s.Lanes > 0 {
		text += fmt.Sprintf(" (%dx %s)", s.Lanes, s.Generation)
	}
	return text
}

// Megabits a second by bit of the speed register, from enum mlx5e_link_mode and
// mlx5e_ext_link_mode in Linux's include/linux/mlx5/port.h.
var (
	legacyModes = [33]int{
		0: 1000, 1000, 10000, 10000, 10000, 20000, 40000, 40000, 56000,
		12: 10000, 10000, 10000, 40000, 40000, 18: 50000,
		20: 100000, 100000, 100000, 100000, 100, 1000, 10000, 25000, 25000, 25000, 50000, 50000,
	}
	extendedModes = [33]int{
		0: 100, 1000, 3: 5000, 10000, 40000, 25000, 50000, 50000, 100000, 100000, 100000, 200000, 200000,
		15: 400000, 400000, 19: 800000,
	}
)

// By bit, as enum ib_port_speed and rate_show have them in Linux's InfiniBand core.
var (
	laneSpeeds = [17]Speed{
		{2500, 1, "SDR"}, {5000, 1, "DDR"}, {10000, 1, "QDR"}, {10000, 1, "FDR10"}, {14000, 1, "FDR"},
		{25000, 1, "EDR"}, {50000, 1, "HDR"}, {100000, 1, "NDR"}, {200000, 1, "XDR"},
	}
	laneCounts = [17]int{1, 2, 4, 8, 12}
)

// Speed asks the card for the rate of its link.
func (d *Device) Speed(ctx context.Context) (Speed, error) {
	ptys := portRegister(prm.PtysReg.Layout, prm.PtysReg.LocalPort)
	prm.PtysReg.ProtoMask.Set(ptys, prm.PtysEn)
	if d.caps.InfiniBand {
		prm.PtysReg.ProtoMask.Set(ptys, prm.PtysIB)
	}
	ptys, err := d.ReadRegister(ctx, prm.RegPtys, ptys)
	if err != nil {
		return Speed{}, err
	}
	return decodeSpeed(ptys, d.caps.InfiniBand), nil
}

func decodeSpeed(ptys []byte, infiniBand bool) Speed {
	if infiniBand {
		lane := laneSpeeds[bits.TrailingZeros16(uint16(prm.PtysReg.IBProtoOper.Get(ptys)))]
		lanes := laneCounts[bits.TrailingZeros16(uint16(prm.PtysReg.IBLinkWidthOper.Get(ptys)))]
		if lane.Mbps*lanes == 0 {
			return Speed{}
		}
		return Speed{lane.Mbps * lanes, lanes, lane.Generation}
	}
	if mode := prm.PtysReg.ExtEthProtoOper.Uint32(ptys); mode != 0 {
		return Speed{Mbps: extendedModes[bits.TrailingZeros32(mode)]}
	}
	return Speed{Mbps: legacyModes[bits.TrailingZeros32(prm.PtysReg.EthProtoOper.Uint32(ptys))]}
}

// Temperature is the reading of one sensor, in degrees Celsius.
type Temperature struct {
	Sensor   string  `json:"sensor"` // "chip" or "module"
	Celsius  float64 `json:"celsius"`
	Critical float64 `json:"critical_celsius,omitzero"` // 0 if the card names none
}

// Temperatures reads the chip's sensor, and that of the cable module if it has one.
// It follows Linux's mlx5/core/hwmon.c.
func (d *Device) Temperatures(ctx context.Context) ([]Temperature, error) {
	const chipSensor, firstModuleSensor = 0, 64
	if err := d.need(ctx, featureSensors, "reading the temperature"); err != nil {
		return nil, err
	}
	chip, err := d.readSensor(ctx, "chip", chipSensor)
	if err != nil {
		return nil, err
	}
	var module Temperature
	number, err := d.moduleNumber(ctx)
	if err == nil {
		module, err = d.readSensor(ctx, "module", firstModuleSensor+number)
	}
	if module.Celsius == 0 { // as a passive cable reads
		return []Temperature{chip}, unlessRefused(err)
	}
	return []Temperature{chip, module}, nil
}

func (d *Device) readSensor(ctx context.Context, name string, index uint64) (Temperature, error) {
	mtmp := prm.MtmpReg.New()
	prm.MtmpReg.SensorIndex.Set(mtmp, index)
	mtmp, err := d.ReadRegister(ctx, prm.RegMtmp, mtmp)
	if err != nil {
		return Temperature{}, err
	}
	degrees := func(eighths prm.Field) float64 { return float64(int16(eighths.Get(mtmp))) / 8 }
	return Temperature{name, degrees(prm.MtmpReg.Temperature), degrees(prm.MtmpReg.TempThresholdHi)}, nil
}

// ErrNoModule is wrapped by the error for a cage that is empty, or whose module does not answer.
var ErrNoModule = errors.New("no cable module answers")

// Module is the cable or transceiver in the port. Its text is the module's own: escape it before printing.
type Module struct {
	Type         string `json:"type"` // such as QSFP28
	Vendor       string `json:"vendor,omitzero"`
	PartNumber   string `json:"part_number,omitzero"`
	SerialNumber string `json:"serial_number,omitzero"`
}

// moduleMap says where a module's memory has its three 16-byte names.
type moduleMap struct{ vendor, part, serial uint64 }

var (
	sff8472 = moduleMap{20, 40, 68}
	sff8636 = moduleMap{148, 168, 196}
	cmis    = moduleMap{129, 148, 166}

	// moduleTypes goes by the identifier in byte 0 (SFF-8024).
	moduleTypes = map[byte]struct {
		name string
		moduleMap
	}{
		0x03: {"SFP", sff8472}, 0x0c: {"QSFP", sff8636}, 0x0d: {"QSFP+", sff8636}, 0x11: {"QSFP28", sff8636},
		0x18: {"QSFP-DD", cmis}, 0x19: {"OSFP", cmis}, 0x1b: {"DSFP", cmis}, 0x1e: {"QSFP (CMIS)", cmis},
	}
)

// Module reads what the cable or transceiver says of itself.
func (d *Device) Module(ctx context.Context) (Module, error) {
	number, err := d.moduleNumber(ctx)
	if err != nil {
		return Module{}, err
	}
	identifier, err := d.readModule(ctx, number, 0, 1)
	if err != nil {
		return Module{}, err
	}
	kind, known := moduleTypes[identifier[0]]
	if !known {
		return Module{Type: fmt.Sprintf("type %#02x", identifier[0])}, nil
	}
	m := Module{Type: kind.name}
	for offset, name := range map[uint64]*string{kind.vendor: &m.Vendor, kind.part: &m.PartNumber, kind.serial: &m.SerialNumber} {
		text, err := d.readModule(ctx, number, offset, 16)
		if err != nil {
			return Module{}, err
		}
		*name = strings.Trim(string(text), " \x00")
	}
	return m, nil
}

func (d *Device) moduleNumber(ctx context.Context) (uint64, error) {
	pmlp, err := d.ReadRegister(ctx, prm.RegPmlp, portRegister(prm.PmlpReg.Layout, prm.PmlpReg.LocalPort))
	if err != nil {
		return 0, err
	}
	return within(prm.PmlpReg.Lane0ModuleMapping, prm.Lane2ModuleMapping.Module).Get(pmlp), nil
}

// readModule reads from page 0, following mlx5_query_mcia in Linux's mlx5/core/port.c.
func (d *Device) readModule(ctx context.Context, number, offset, size uint64) ([]byte, error) {
	mcia := prm.MciaReg.New()
	prm.MciaReg.Module.Set(mcia, number)
	prm.MciaReg.I2cDeviceAddress.Set(mcia, prm.I2cAddrLow)
	prm.MciaReg.DeviceAddress.Set(mcia, offset)
	prm.MciaReg.Size.Set(mcia, size)
	mcia, err := d.ReadRegister(ctx, prm.RegMcia, mcia)
	if err != nil {
		return nil, err
	}
	if status := prm.MciaReg.Status.Get(mcia); status != 0 {
		return nil, fmt.Errorf("%w (status %#x)", ErrNoModule, status)
	}
	return prm.MciaReg.Dwords.Bytes(mcia)[:size], nil
}
