package vfio

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strings"
)

var (
	// ErrNoEmulator is returned for the device "emu" by a program that does not link the emulator.
	ErrNoEmulator = errors.New(`this program does not include the emulator: import _ "github.com/mlx5/mlx5/pkg/emu"`)
	// ErrClosed is returned by the methods of a closed [Device].
	ErrClosed = fmt.Errorf("the device is closed: %w", fs.ErrClosed)
	// ErrNoIOVA means that no free range of device addresses is large enough.
	ErrNoIOVA = errors.New("the IOMMU's address space has no room")
	// ErrTooManyMappings means that the kernel's limit on the number of DMA mappings is reached.
	ErrTooManyMappings = errors.New("too many DMA mappings: register fewer and larger regions, " +
		"or raise /sys/module/vfio_iommu_type1/parameters/dma_entry_limit")
)

// NameError is a device name that cannot be read.
type NameError struct{ Text, Problem string }

func (e *NameError) Error() string { return fmt.Sprintf("device name %q: %s", e.Text, e.Problem) }

// SettingError is a setting in a [Name] that is unknown or has a bad value.
type SettingError struct{ Key, Problem string }

func (e *SettingError) Error() string { return fmt.Sprintf("device setting %q: %s", e.Key, e.Problem) }

// SetupError is any error that an operator can put right.
type SetupError interface {
	error
	// Explain returns the two halves of the message: what is wrong, and what to do.
	Explain() (problem, remedy string)
}

func message(e SetupError) string {
	problem, remedy := e.Explain()
	return problem + ": " + remedy
}

func join(addresses []Address) string {
	texts := make([]string, len(addresses))
	for i, a := range addresses {
		texts[i] = string(a)
	}
	return strings.Join(texts, ", ")
}

// NoDeviceError means that no device was named, and none is ready to be chosen.
type NoDeviceError struct {
	Unbound []Address // ConnectX functions that vfio-pci does not have
}

func (e *NoDeviceError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *NoDeviceError) Explain() (problem, remedy string) {
	problem = "no ConnectX function found"
	if len(e.Unbound) > 0 {
		problem = "no ConnectX function is bound to vfio-pci (found " + join(e.Unbound) + ")"
	}
	return problem, "run `hcactl doctor`, or try the emulator with `--device emu` or MLX5_DEVICE=emu"
}

// AmbiguousError means that no device was named, and several are ready.
type AmbiguousError struct{ Candidates []Address }

func (e *AmbiguousError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *AmbiguousError) Explain() (problem, remedy string) {
	return "several functions are available (" + join(e.Candidates) + ")", "name one with --device or MLX5_DEVICE"
}

const memlockRemedy = "raise it with `ulimit -l unlimited` (allowed by the line `USER - memlock unlimited` in /etc/security/limits.conf), " +
	"LimitMEMLOCK=infinity in a systemd unit, or the IPC_LOCK capability in a container"

// MemlockError means that pinning memory for DMA would pass the locked-memory limit.
type MemlockError struct {
	Wanted uint64 // bytes in the mapping that was refused
	Locked uint64 // bytes pinned before it
	Limit  uint64 // RLIMIT_MEMLOCK, in bytes
}

func (e *MemlockError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *MemlockError) Explain() (problem, remedy string) {
	return fmt.Sprintf("cannot pin %d bytes for DMA on top of %d: the locked-memory limit is %d bytes", e.Wanted, e.Locked, e.Limit),
		memlockRemedy
}

// NotFoundError means that no ConnectX function has the given address or interface name.
type NotFoundError struct {
	Name  string
	Found string // the vendor and device id of what is there instead, if anything
}

func (e *NotFoundError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *NotFoundError) Explain() (problem, remedy string) {
	problem = fmt.Sprintf("there is no PCI function %q", e.Name)
	if e.Found != "" {
		problem = fmt.Sprintf("%q is a %s, not a ConnectX-4 or later", e.Name, e.Found)
	}
	return problem, "`hcactl list` shows the functions that this driver can use"
}

// IOMMUFault is what is wrong with the IOMMU.
type IOMMUFault string

// The kinds of IOMMUFault.
const (
	IOMMUOff         IOMMUFault = "the IOMMU is off"
	IOMMUBypassed    IOMMUFault = "VFIO runs in no-IOMMU mode, where the card could reach all memory"
	IOMMUNoRemapping IOMMUFault = "the IOMMU does not remap interrupts"
	IOMMUNotType1    IOMMUFault = "the kernel offers no type 1 IOMMU"
)

// IOMMUError means that no IOMMU can confine a function.
type IOMMUError struct {
	Address Address
	Fault   IOMMUFault
}

func (e *IOMMUError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *IOMMUError) Explain() (problem, remedy string) {
	switch problem = fmt.Sprintf("%s: %s", e.Address, e.Fault); e.Fault {
	case IOMMUNoRemapping:
		return problem, "enable interrupt remapping in the firmware settings, and remove intremap=off from the kernel command line"
	case IOMMUNotType1:
		return problem, "run `sudo modprobe vfio_iommu_type1` (POWER's sPAPR IOMMU is not supported)"
	}
	return problem, "enable VT-d, AMD-Vi or the SMMU in the firmware settings (a virtual machine needs a virtual IOMMU), " +
		"add `intel_iommu=on iommu=pt` to the kernel command line on Intel, and reboot"
}

// DriverError means that a function is not bound to vfio-pci.
type DriverError struct {
	Address Address
	Driver  string // "" if it has none
}

func (e *DriverError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *DriverError) Explain() (problem, remedy string) {
	return fmt.Sprintf("%s is bound to %s, not to vfio-pci", e.Address, cmp.Or(e.Driver, "no driver")),
		fmt.Sprintf("run `sudo hcactl bind %s --owner $USER`, which takes it away from Linux", e.Address)
}

// Member is a device in an IOMMU group.
type Member struct {
	Address Address `json:"address"`
	Driver  string  `json:"driver"`
}

// GroupError means that a function shares its IOMMU group with devices that the kernel drives.
type GroupError struct {
	Address Address
	Group   int
	Held    []Member
}

func (e *GroupError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *GroupError) Explain() (problem, remedy string) {
	var held, commands []string
	for _, m := range e.Held {
		held = append(held, fmt.Sprintf("%s (%s)", m.Address, m.Driver))
		commands = append(commands, fmt.Sprintf("echo %s | sudo tee %s/driver/unbind", m.Address, m.Address.dir()))
	}
	remedy = "use a VF or a slot with ACS, which gets a group of its own"
	if len(commands) > 0 {
		remedy += ", or, if Linux can do without them, run `" + strings.Join(commands, "; ") + "`"
	}
	return fmt.Sprintf("%s shares IOMMU group %d with devices that the kernel holds: %s",
		e.Address, e.Group, cmp.Or(strings.Join(held, ", "), "none shows in sysfs")), remedy
}

// NodeError means that a file under /dev/vfio is missing.
type NodeError struct{ Path string }

func (e *NodeError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *NodeError) Explain() (problem, remedy string) {
	return e.Path + " does not exist", "run `sudo modprobe vfio-pci`; in a container, pass that device in or request the function as a resource"
}

// PermissionError means that this user may not open a file under /dev/vfio.
type PermissionError struct{ Path string }

func (e *PermissionError) Error() string { return message(e) }

// Unwrap returns [fs.ErrPermission].
func (e *PermissionError) Unwrap() error { return fs.ErrPermission }

// Explain implements [SetupError].
func (e *PermissionError) Explain() (problem, remedy string) {
	remedy = "run `sudo chown $USER " + e.Path + "`, or give `hcactl bind` the flag --owner"
	if e.Path == containerNode {
		remedy = "run `sudo chmod 666 " + e.Path + "`, the mode that the kernel intends"
	}
	return "no permission to open " + e.Path, remedy
}

// BusyError means that a function's IOMMU group is open already.
type BusyError struct {
	Address Address
	Holders []Process // those that this user can see
}

func (e *BusyError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *BusyError) Explain() (problem, remedy string) {
	holder := "another user's or container's process"
	if len(e.Holders) > 0 {
		holder = e.Holders[0].String()
	}
	return fmt.Sprintf("%s is in use by %s", e.Address, holder),
		"an IOMMU group can be open only once, so stop that process or give each its own VF"
}

// TokenError means that the kernel refused the setting vf_token, or its absence.
type TokenError struct {
	Address  Address
	Unwanted bool
}

func (e *TokenError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *TokenError) Explain() (problem, remedy string) {
	if e.Unwanted {
		return fmt.Sprintf("%s takes no VF token, because its PF is not bound to vfio-pci", e.Address), "leave out vf_token"
	}
	return fmt.Sprintf("%s needs the VF token that its PF was opened with", e.Address), "add ,vf_token=UUID to the device name"
}
