package vfio

import (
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
		"raise it with `ulimit -l unlimited` (allowed by the line `USER - memlock unlimited` in /etc/security/limits.conf), " +
			"LimitMEMLOCK=infinity in a systemd unit, or the IPC_LOCK capability in a container"
}
