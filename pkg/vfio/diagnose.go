package vfio

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
)

// Severity says how much a [Finding] matters.
type Severity string

// The kinds of Severity.
const (
	Fine    Severity = "ok"
	Warning Severity = "warning" // the driver works, but not at its best
	Problem Severity = "problem" // opening the function would fail
)

// Finding is the result of one check of the set-up.
type Finding struct {
	Address  Address  `json:"address,omitempty"` // empty for the machine as a whole
	Check    string   `json:"check"`
	Severity Severity `json:"status"`
	Detail   string   `json:"detail"`
	Remedy   string   `json:"remedy,omitempty"`
}

// Diagnose says what stands between this process and a function, and changes nothing.
// The name is a PCI address or an interface. Without one, it looks at the functions
// that are allocated to the pod, or else bound to vfio-pci, or else at all.
func Diagnose(name string) ([]Finding, error) { return thisMachine.diagnose(name, os.Environ()) }

func (s system) diagnose(name string, environment []string) ([]Finding, error) {
	addresses, ready, err := s.candidates(environment)
	if name != "" {
		addresses = make([]Address, 1)
		addresses[0], err = s.find(name)
	} else if len(ready) > 0 {
		addresses = ready
	}
	if err != nil {
		return nil, err
	}
	var findings []Finding
	if len(addresses) == 0 {
		findings = append(findings, Finding{"", "cards", Problem, "no ConnectX-4 or later on the PCI bus",
			"look for it with `lspci -d 15b3:`; without a card, try `hcactl selftest --device emu`"})
	}
	findings = append(findings, s.diagnoseModules(), s.diagnoseMemlock(), s.diagnoseHugePages())
	holders := s.holders()
	for _, a := range addresses {
		findings = append(findings, s.diagnoseFunction(s.describe(a), holders)...)
	}
	return findings, nil
}

// verdict turns an error that opening would give into a finding.
func verdict(a Address, check, fine string, err error) Finding {
	if err == nil {
		return Finding{a, check, Fine, fine, ""}
	}
	finding := Finding{a, check, Problem, err.Error(), ""}
	if explained, ok := errors.AsType[SetupError](err); ok {
		finding.Detail, finding.Remedy = explained.Explain()
	}
	return finding
}

func nodeError(path string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, fs.ErrNotExist):
		return &NodeError{path}
	case errors.Is(err, fs.ErrPermission):
		return &PermissionError{path}
	}
	return &fs.PathError{Op: "open", Path: path, Err: err}
}

func (s system) checkNode(path string) error { return nodeError(path, s.mayOpen(s.path(path))) }

func (s system) diagnoseFunction(f Function, holders map[string][]Process) []Finding {
	a, node := f.Address, groupNode(f.Group)
	var findings []Finding
	passes := func(check, fine string, err error) bool {
		findings = append(findings, verdict(a, check, fine, err))
		return err == nil
	}
	confined := passes("iommu", "on", s.checkIOMMU(a))
	if confined {
		var shared error
		if held := s.heldNeighbours(a); len(held) > 0 {
			shared = &GroupError{a, f.Group, held}
		}
		passes("group", fmt.Sprintf("the kernel holds nothing else in IOMMU group %d", f.Group), shared)
	}
	if passes("driver", f.Driver, s.checkDriver(a)) && confined {
		err := s.checkNode(containerNode)
		if err == nil {
			err = s.checkNode(node)
		}
		passes("permissions", "this user may open "+node, err)
		if len(holders[node]) > 0 {
			passes("holder", "", &BusyError{a, holders[node]})
		}
	}
	link := Finding{a, "pcie link", Fine, f.Link.String(), ""}
	if f.Link.Speed < f.MaxLink.Speed || f.Link.Width < f.MaxLink.Width {
		link.Severity, link.Detail = Warning, fmt.Sprintf("runs at %s, but the card can do %s", f.Link, f.MaxLink)
		link.Remedy = "move the card to a slot that is as fast and as wide, and check the slot's bifurcation in the firmware settings"
	}
	return append(findings, link)
}

// missingModules goes by what each module adds to sysfs, even when built in.
func (s system) missingModules() (missing []string) {
	if !s.exists(driversDir, vfioDriver) {
		missing = append(missing, vfioDriver)
	}
	// With iommufd in its place, the container exists without that module.
	if !s.exists("/sys/module/vfio_iommu_type1") && !s.exists("/sys/module/iommufd/parameters/allow_unsafe_interrupts") {
		missing = append(missing, "vfio_iommu_type1")
	}
	return missing
}

func (s system) diagnoseModules() Finding {
	if missing := strings.Join(s.missingModules(), " "); missing != "" {
		return Finding{"", "modules", Problem, "not loaded: " + missing, "run `sudo modprobe -a " + missing + "`, or let `hcactl bind` do it"}
	}
	return Finding{"", "modules", Fine, "vfio-pci and its IOMMU backend are loaded", ""}
}

// Firmware took 50 MiB on a ConnectX-4 Lx, before any queue or buffer.
const leastMemlock = 64 << 20

func (s system) diagnoseMemlock() Finding {
	const capIPCLock = 1 << 14
	finding := Finding{Check: "locked memory", Severity: Fine, Detail: "unlimited"}
	capabilities, _ := strconv.ParseUint(s.field("/proc/self/status", "CapEff:")[0], 16, 64)
	// A capability held inside a user namespace does not lift the limit.
	owners := strings.Fields(s.text("/proc/self/uid_map"))
	exempt := capabilities&capIPCLock != 0 && (len(owners) == 0 || slices.Contains(owners, "4294967295"))
	limit, err := strconv.ParseUint(s.field("/proc/self/limits", "Max locked memory")[0], 10, 64)
	switch {
	case err != nil:
	case exempt:
		finding.Detail = "unlimited, through CAP_IPC_LOCK; run this again as the application's user"
	case limit < leastMemlock:
		finding.Severity, finding.Remedy = Problem, memlockRemedy
		finding.Detail = fmt.Sprintf("limited to %d KiB, and firmware alone can take 50 MiB", limit>>10)
	default:
		finding.Severity, finding.Remedy = Warning, memlockRemedy
		finding.Detail = fmt.Sprintf("limited to %d MiB, for firmware, queues and all registered memory", limit>>20)
	}
	return finding
}

func (s system) diagnoseHugePages() Finding {
	finding := Finding{Check: "huge pages", Severity: Fine}
	transparent := s.text("/sys/kernel/mm/transparent_hugepage/enabled")
	switch free := s.number("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages"); {
	case free > 0:
		finding.Detail = fmt.Sprintf("%d of 2 MiB are free", free)
	case transparent != "" && !strings.Contains(transparent, "[never]"):
		finding.Detail = "none reserved; transparent ones are on"
	default:
		finding.Severity, finding.Detail = Warning, "none, so large buffers cost more address translations"
		finding.Remedy = "run `echo 512 | sudo tee /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages`"
	}
	return finding
}
