package hca

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/mlx5/mlx5/internal/prm"
)

// Words of the initialization segment that only struct mlx5_init_seg names
// (Linux, include/linux/mlx5/device.h).
const (
	commandTimeoutRegister = 0xff8
	queueTimeoutRegister   = 0xffc
)

// The defaults of Linux's mlx5/core/lib/tout.c.
const (
	firmwareStartTimeout  = 120 * time.Second
	queueStartTimeout     = 2 * time.Second
	defaultCommandTimeout = time.Minute
)

const commandInterfaceRevision = 5

// bringUp follows mlx5_function_enable and mlx5_function_open in Linux's mlx5/core/main.c.
func (d *Device) bringUp(ctx context.Context, config Config) error {
	for _, step := range []func(context.Context) error{
		d.identify,
		func(ctx context.Context) error { return d.startCommands(ctx, config) },
		d.enable,
		d.setISSI,
		func(ctx context.Context) error { return d.pages.giveStartup(ctx, prm.QueryPagesInOpModBootPages) },
		d.setHostEndianness,
		d.setCapabilities,
		func(ctx context.Context) error { return d.pages.giveStartup(ctx, prm.QueryPagesInOpModInitPages) },
		d.initialize,
		d.setDriverVersion,
		d.readCapabilities,
		d.readBoardID,
		d.startEvents,
		d.allocateCounterSet,
		d.startLink,
	} {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// register reads a field of the initialization segment.
func (d *Device) register(f prm.Field) uint32 {
	word := d.function.ReadRegister(f.Offset / 32 * 4)
	f.Offset %= 32
	return f.Uint32(binary.BigEndian.AppendUint32(nil, word))
}

// setBusMaster allows or forbids DMA. Memory decoding stays on, so that a late doorbell cannot fault.
func (d *Device) setBusMaster(on bool) error {
	const commandRegister, memorySpace, busMaster = 4, 1 << 1, 1 << 2 // PCI Local Bus Specification 3.0, 6.2.2
	var command [2]byte
	if err := d.function.ReadConfig(commandRegister, command[:]); err != nil {
		return err
	}
	command[0] = command[0]&^busMaster | memorySpace
	if on {
		command[0] |= busMaster
	}
	return d.function.WriteConfig(commandRegister, command[:])
}

// onTheBus reports whether the function answers in configuration space. It asks for
// the class code, since vfio-pci gives the vendor and device ids from its own copy.
func (d *Device) onTheBus() bool {
	const revisionAndClass = 8 // PCI Local Bus Specification 3.0, 6.1
	var word [4]byte
	return d.function.ReadConfig(revisionAndClass, word[:]) == nil && word != [4]byte{0xff, 0xff, 0xff, 0xff}
}

// awaitFirmware waits for the initializing bit to clear. Like Linux, it also outwaits
// a BAR that reads as all ones, unless the function has left the bus.
func (d *Device) awaitFirmware(ctx context.Context, limit time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, limit,
		fmt.Errorf("%w: still initializing after %v; try a power cycle", ErrTimeout, limit))
	defer cancel()
	for d.register(prm.InitialSeg.Initializing) != 0 {
		if h := d.readHealth(); h.Gone && !d.onTheBus() {
			return &HealthError{h}
		}
		select {
		case <-time.After(2 * time.Millisecond):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return nil
}

// timeouts returns how long a command, and the start of the command queue, may take.
func (d *Device) timeouts() (command, queue time.Duration) {
	if d.function.ReadRegister(queueTimeoutRegister) == 0 {
		return defaultCommandTimeout, queueStartTimeout
	}
	read := func(offset int) time.Duration {
		units := [...]time.Duration{time.Millisecond, time.Second, time.Minute, time.Hour}
		word := d.function.ReadRegister(offset)
		return time.Duration(word&0xfffff) * units[word>>29&3]
	}
	return max(read(commandTimeoutRegister), time.Second), max(read(queueTimeoutRegister), queueStartTimeout)
}

func (d *Device) startCommands(ctx context.Context, config Config) (err error) {
	if err := d.setBusMaster(true); err != nil {
		return err
	}
	if err := d.awaitFirmware(ctx, firmwareStartTimeout); err != nil {
		return err
	}
	if revision := d.register(prm.InitialSeg.CmdInterfaceRev); revision != commandInterfaceRevision {
		return &UnsupportedError{Feature: fmt.Sprintf("command interface revision %d", revision)}
	}
	d.info.Firmware = fmt.Sprintf("%d.%d.%04d", d.register(prm.InitialSeg.FWRevMajor),
		d.register(prm.InitialSeg.FWRevMinor), d.register(prm.InitialSeg.FWRevSubminor))

	commandTimeout, queueTimeout := d.timeouts()
	if config.CommandTimeout > 0 {
		commandTimeout = config.CommandTimeout
	}
	if d.commands, err = newCommandQueue(d, commandTimeout, config.Trace); err != nil {
		return err
	}
	return d.awaitFirmware(ctx, queueTimeout)
}

// enable starts to watch health only once firmware has answered. Until then the
// function may read as disabled, which afterwards is fatal.
func (d *Device) enable(ctx context.Context) error {
	if _, err := d.exec(ctx, NewCommand(prm.CmdOpEnableHCA, 0, prm.EnableHCAIn.ByteSize), prm.EnableHCAOut.ByteSize); err != nil {
		return err
	}
	d.health.latest.Store(new(d.readHealth()))
	d.workers.Go(d.watchHealth)
	return nil
}

// setISSI selects the interface revision that has Ethernet objects and user indexes in completions.
func (d *Device) setISSI(ctx context.Context) error {
	const issi = 1
	out, err := d.exec(ctx, NewCommand(prm.CmdOpQueryISSI, 0, prm.QueryISSIIn.ByteSize), prm.QueryISSIOut.ByteSize)
	if err != nil {
		return err
	}
	if prm.QueryISSIOut.SupportedISSIDw0.Get(out)&(1<<issi) == 0 {
		return &UnsupportedError{Feature: "firmware without ISSI 1"}
	}
	in := NewCommand(prm.CmdOpSetISSI, 0, prm.SetISSIIn.ByteSize)
	prm.SetISSIIn.CurrentISSI.Set(in, issi)
	_, err = d.exec(ctx, in, prm.SetISSIOut.ByteSize)
	return err
}

// setHostEndianness tells the card how the targets of atomics are stored. A VF follows its PF.
func (d *Device) setHostEndianness(ctx context.Context) error {
	if d.info.VF {
		return nil
	}
	register := make([]byte, 16) // struct mlx5_reg_host_endianness in mlx5/core/main.c
	if cpu.IsBigEndian {
		register[0] = 0x80
	}
	_, err := d.WriteRegister(ctx, prm.RegHostEndianness, register)
	return err
}

func (d *Device) initialize(ctx context.Context) error {
	in := NewCommand(prm.CmdOpInitHCA, 0, prm.InitHCAIn.ByteSize)
	if prm.CmdHCACap.SwOwnerID.Bool(d.caps.general) {
		rand.Read(prm.InitHCAIn.SwOwnerID.Bytes(in))
	}
	_, err := d.exec(ctx, in, prm.InitHCAOut.ByteSize)
	return err
}

func (d *Device) setDriverVersion(ctx context.Context) error {
	if !prm.CmdHCACap.DriverVersion.Bool(d.caps.general) {
		return nil
	}
	in := NewCommand(prm.CmdOpSetDriverVersion, 0, prm.SetDriverVersionIn.ByteSize)
	copy(prm.SetDriverVersionIn.DriverVersion.Bytes(in), "Linux,mlx5-go,1.0.0") // system, driver, version
	_, err := d.exec(ctx, in, prm.SetDriverVersionOut.ByteSize)
	return unlessRefused(err) // only a management controller reads it, and Linux ignores a refusal too
}

func (d *Device) allocateCounterSet(ctx context.Context) (err error) {
	d.counterSet, err = d.Create(ctx, ObjectSpec{
		Kind:    "counter set",
		Create:  NewCommand(prm.CmdOpAllocQCounter, 0, prm.AllocQCounterIn.ByteSize),
		Destroy: prm.CmdOpDeallocQCounter,
		core:    true,
	})
	return err
}

// CounterSet is the number of the set in which this device's queues count their drops and retries.
func (d *Device) CounterSet() uint8 { return uint8(d.counterSet.number) }
