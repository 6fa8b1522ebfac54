package vfio

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
)

// BindOptions adjust [Bind].
type BindOptions struct {
	DryRun bool   // check, and list the steps, but change nothing
	Force  bool   // take a function that Linux is using
	Owner  string // USER[:GROUP], by name or number, for the group's node under /dev/vfio
	// VFs, if not 0, leaves the named PF with Linux and binds its VFs instead. They are
	// created if it has none. A PF that has some other number of them is refused.
	VFs int
}

// Change is what [Bind] or [Unbind] did, or would do. It does not outlast a reboot.
type Change struct {
	Functions []Address `json:"functions"`
	Steps     []string  `json:"steps"`    // as shell commands; none if all was in place
	Warnings  []string  `json:"warnings"` // uses that were overridden, and what still stands in the way
}

// Bind hands a function, named by PCI address or interface, to vfio-pci. It needs root.
// A function that Linux is using is refused with an [InUseError]. Binding twice is
// harmless, and after a failure each function has its old driver back.
func Bind(name string, options BindOptions) (Change, error) { return thisMachine.bind(name, options) }

// Unbind gives a function back to Linux's mlx5_core, in the manner of [Bind].
// One that a process has open is refused with a [BusyError].
func Unbind(name string, dryRun bool) (Change, error) { return thisMachine.unbind(name, dryRun) }

// binder makes a Change.
type binder struct {
	system
	Change
	dryRun bool
	moved  []binding
}

// binding is a function's driver and driver_override, either of which may be empty.
type binding struct {
	address          Address
	driver, override string
}

func (s system) newBinder(dryRun bool) *binder {
	return &binder{system: s, Change: Change{[]Address{}, []string{}, []string{}}, dryRun: dryRun}
}

func (s system) bind(name string, options BindOptions) (Change, error) {
	b := s.newBinder(options.DryRun)
	err := b.bind(name, options)
	return b.finish(err)
}

func (b *binder) bind(name string, options BindOptions) error {
	a, err := b.find(name)
	if err != nil {
		return err
	}
	uid, gid, err := lookUpOwner(options.Owner)
	if err := cmp.Or(err, b.checkIOMMU(a)); err != nil {
		return err
	}
	if options.VFs == 0 {
		b.Functions = []Address{a}
	} else if err := b.provideVFs(a, options.VFs); err != nil {
		return err
	}
	pending := slices.DeleteFunc(slices.Clone(b.Functions), func(a Address) bool { return isVFIO(b.driver(a)) })
	for _, a := range pending {
		if err := b.checkIdle(a, options.Force); err != nil {
			return err
		}
	}
	if err := b.load(b.missingModules()...); err != nil {
		return err
	}
	for _, a := range pending {
		if err := b.move(binding{a, vfioDriver, vfioDriver}); err != nil {
			return err
		}
	}
	for _, a := range b.Functions {
		held := slices.DeleteFunc(b.heldNeighbours(a), func(m Member) bool { return slices.Contains(b.Functions, m.Address) })
		if len(held) > 0 {
			b.Warnings = append(b.Warnings, (&GroupError{a, b.group(a), held}).Error())
		}
		if node := groupNode(b.group(a)); options.Owner != "" {
			if err := b.step("chown "+options.Owner+" "+node, func() error { return os.Chown(b.path(node), uid, gid) }); err != nil {
				return err
			}
		}
	}
	return nil
}

// provideVFs sets b.Functions, except in a dry run that would create them.
func (b *binder) provideVFs(a Address, count int) error {
	switch pf := b.describe(a); {
	case count < 0 || count > pf.MaxVFs || pf.VFs != 0 && pf.VFs != count:
		return &VFCountError{a, count, pf.VFs, pf.MaxVFs}
	case pf.VFs == 0 && pf.Driver != linuxDriver:
		return fmt.Errorf("only %s can create VFs for %s: run `hcactl unbind %[2]s` first", linuxDriver, a)
	case pf.VFs == 0:
		if err := b.echo(strconv.Itoa(count), a.dir()+"/sriov_numvfs"); err != nil {
			return err
		}
		if b.dryRun {
			b.Steps = append(b.Steps, "# then bind each new VF")
			return nil
		}
	}
	for i := range count {
		vf, err := ParseAddress(b.link(a.dir(), "virtfn"+strconv.Itoa(i)))
		if err != nil {
			return fmt.Errorf("VF %d of %s did not appear", i, a)
		}
		b.Functions = append(b.Functions, vf)
	}
	return nil
}

func (b *binder) checkIdle(a Address, force bool) error {
	f := b.describe(a)
	if f.VFs > 0 {
		return &HasVFsError{a, f.VFs}
	}
	uses := b.uses(f)
	if len(uses) > 0 && !force {
		return &InUseError{a, uses}
	}
	for _, use := range uses {
		b.Warnings = append(b.Warnings, "forced although "+use)
	}
	return nil
}

// uses says what Linux would lose with a function. What cannot be checked counts as a use.
func (s system) uses(f Function) (uses []string) {
	note := func(subject, verb string, found []string, err error) {
		const most = 5
		if len(found) > most {
			found = append(found[:most], fmt.Sprintf("%d more", len(found)-most))
		}
		if err != nil {
			uses = append(uses, fmt.Sprintf("%q could not be checked (%v)", subject, err))
		} else if len(found) > 0 {
			uses = append(uses, fmt.Sprintf("%q %s %s", subject, verb, strings.Join(found, ", ")))
		}
	}
	for _, netdev := range f.Interfaces {
		found, err := s.networkUses(netdev)
		note(netdev, "carries", found, err)
		var uppers []string
		for _, entry := range s.names(f.Address.dir(), "net", netdev) {
			if upper, ok := strings.CutPrefix(entry, "upper_"); ok {
				uppers = append(uppers, strconv.Quote(upper))
			}
		}
		note(netdev, "belongs to the bond, bridge or VLAN", uppers, nil)
	}
	for _, device := range f.RDMADevices {
		found, err := s.rdmaUsers(device)
		note(device, "has RDMA users:", found, err)
	}
	// sysfs keeps such a folder, but hides its entries from other namespaces.
	for _, class := range [][2]string{{"net", "interface"}, {"infiniband", "RDMA device"}} {
		if s.exists(f.Address.dir(), class[0]) && len(s.names(f.Address.dir(), class[0])) == 0 {
			uses = append(uses, "its "+class[1]+" is in another network namespace")
		}
	}
	if f.Driver == linuxDriver && !f.VF {
		if switchdev, err := s.inSwitchdevMode(f.Address); switchdev || err != nil {
			note(string(f.Address), "is in", []string{"switchdev mode"}, err)
		}
	}
	return uses
}

func (s system) unbind(name string, dryRun bool) (Change, error) {
	b := s.newBinder(dryRun)
	err := b.unbind(name)
	return b.finish(err)
}

func (b *binder) unbind(name string) error {
	a, err := b.find(name)
	if err != nil {
		return err
	}
	b.Functions = []Address{a}
	f := b.describe(a)
	if f.Driver != linuxDriver {
		// The kernel would make us wait, for as long as the holder lives.
		if holders := b.holders()[groupNode(f.Group)]; isVFIO(f.Driver) && len(holders) > 0 {
			return &BusyError{a, holders}
		}
		if f.VFs > 0 {
			return &HasVFsError{a, f.VFs}
		}
	}
	if !b.exists(driversDir, linuxDriver) {
		// Loading it probes every card that has no driver, so it comes first.
		if err := b.load(linuxDriver); err != nil {
			return err
		}
	}
	return b.move(binding{a, linuxDriver, ""})
}

func (b *binder) load(modules ...string) error {
	for _, module := range modules {
		if err := b.step("modprobe "+module, func() error { return b.loadModule(module) }); err != nil {
			return err
		}
	}
	return nil
}

func (b *binder) binding(a Address) binding {
	return binding{a, b.driver(a), strings.TrimPrefix(b.text(a.dir(), "driver_override"), "(null)")}
}

// move goes through driver_override, since new_id would capture every card of the same model.
func (b *binder) move(to binding) error {
	a, from := to.address, b.binding(to.address)
	b.moved = append(b.moved, from)
	override := from.override
	var writes [][2]string
	if from.driver != to.driver && to.driver != "" {
		override = to.driver
		writes = append(writes, [2]string{override, a.dir() + "/driver_override"})
	}
	if from.driver != to.driver && from.driver != "" {
		writes = append(writes, [2]string{string(a), a.dir() + "/driver/unbind"})
	}
	if from.driver != to.driver && to.driver != "" {
		writes = append(writes, [2]string{string(a), "/sys/bus/pci/drivers_probe"})
	}
	if override != to.override {
		writes = append(writes, [2]string{to.override, a.dir() + "/driver_override"})
	}
	for _, w := range writes {
		if err := b.echo(w[0], w[1]); err != nil {
			return err
		}
	}
	if !b.dryRun && b.driver(a) != to.driver { // drivers_probe does not report a failed probe
		return fmt.Errorf("%s did not accept %s: dmesg may say why", to.driver, a)
	}
	return nil
}

func (b *binder) echo(value, path string) error {
	return b.step(strings.Join(strings.Fields("echo "+value+" > "+path), " "), func() error { return b.write(b.path(path), value) })
}

func (b *binder) step(command string, do func() error) error {
	if !b.dryRun {
		if err := do(); errors.Is(err, fs.ErrPermission) {
			return fmt.Errorf("%s: this needs root: %w", command, err)
		} else if err != nil {
			return fmt.Errorf("%s: %w", command, err)
		}
	}
	b.Steps = append(b.Steps, command)
	return nil
}

// finish puts the old drivers back after a failure.
func (b *binder) finish(err error) (Change, error) {
	if err != nil {
		for _, old := range slices.Backward(b.moved) {
			if failure := b.move(old); failure != nil {
				err = errors.Join(err, fmt.Errorf("restoring the driver of %s: %w", old.address, failure))
			}
		}
	}
	return b.Change, err
}

// lookUpOwner returns -1 for a part that is left out.
func lookUpOwner(owner string) (uid, gid int, err error) {
	name, group, _ := strings.Cut(trim(owner), ":")
	if u, err := user.Lookup(name); err == nil && name != "" {
		name = u.Uid
	}
	if g, err := user.LookupGroup(group); err == nil && group != "" {
		group = g.Gid
	}
	ids := [2]int{-1, -1}
	for i, text := range []string{name, group} {
		if text == "" {
			continue
		}
		id, err := strconv.ParseUint(text, 10, 32)
		if err != nil {
			return 0, 0, &OwnerError{text}
		}
		ids[i] = int(id)
	}
	return ids[0], ids[1], nil
}
