package vfio

import (
	"fmt"
	"strings"
)

// InUseError means that Linux would lose something with a function.
type InUseError struct {
	Address Address
	Uses    []string
}

func (e *InUseError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *InUseError) Explain() (problem, remedy string) {
	return fmt.Sprintf("Linux is using %s (%s)", e.Address, strings.Join(e.Uses, "; ")),
		"bind a VF instead with --vfs 1, or end those uses, or cut them off with --force"
}

// HasVFsError means that a PF cannot change drivers, because that destroys its VFs.
type HasVFsError struct {
	Address Address
	VFs     int
}

func (e *HasVFsError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *HasVFsError) Explain() (problem, remedy string) {
	return fmt.Sprintf("%s has %d VFs, which a change of its driver would destroy", e.Address, e.VFs),
		fmt.Sprintf("bind one of them instead, or remove them with `echo 0 | sudo tee %s/sriov_numvfs`", e.Address.dir())
}

// VFCountError means that a function cannot be given the number of VFs asked for.
type VFCountError struct {
	Address               Address
	Wanted, Enabled, Most int
}

func (e *VFCountError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *VFCountError) Explain() (problem, remedy string) {
	if e.Wanted > 0 && e.Wanted <= e.Most {
		return fmt.Sprintf("%s has %d VFs, which a change to %d would destroy", e.Address, e.Enabled, e.Wanted),
			"bind one of them by its own address, which `hcactl list` shows"
	}
	return fmt.Sprintf("%s allows %d VFs, not %d", e.Address, e.Most, e.Wanted),
		fmt.Sprintf("on a PF, raise the limit with `sudo mstconfig -d %s set SRIOV_EN=1 NUM_OF_VFS=%d` and reboot", e.Address, max(e.Wanted, 1))
}

// OwnerError means that [BindOptions.Owner] names an unknown user or group.
type OwnerError struct{ Name string }

func (e *OwnerError) Error() string { return message(e) }

// Explain implements [SetupError].
func (e *OwnerError) Explain() (problem, remedy string) {
	return fmt.Sprintf("no local user or group is called %q", e.Name), "give its number, which `id` prints"
}
