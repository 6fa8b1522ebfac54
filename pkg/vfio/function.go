package vfio

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

// Function is a ConnectX function as the kernel shows it. Looking does not disturb its user.
type Function struct {
	Address     Address   `json:"address"`
	Model       string    `json:"model"`
	VF          bool      `json:"vf"`
	Parent      Address   `json:"parent,omitempty"` // a VF's PF, unless that is outside this virtual machine
	VFs         int       `json:"vfs"`              // enabled
	MaxVFs      int       `json:"max_vfs"`
	Driver      string    `json:"driver"`
	Interfaces  []string  `json:"interfaces"`
	RDMADevices []string  `json:"rdma_devices"`
	Group       int       `json:"iommu_group"` // -1 without an IOMMU
	NUMANode    int       `json:"numa_node"`   // -1 if unknown
	Link        Link      `json:"pcie_link"`
	MaxLink     Link      `json:"pcie_max_link"`
	Holders     []Process `json:"holders"` // those that this user can see
}

// Link is the speed and width of a PCI Express link. Both are 0 if unknown.
type Link struct {
	Speed float64 `json:"gigatransfers"` // per second and lane
	Width int     `json:"lanes"`
}

func (l Link) String() string {
	if l == (Link{}) {
		return "unknown"
	}
	return fmt.Sprintf("%g GT/s x%d", l.Speed, l.Width)
}

// Process is a process on this machine.
type Process struct {
	PID     int    `json:"pid"`
	Command string `json:"command"`
}

func (p Process) String() string { return fmt.Sprintf("%q (pid %d)", p.Command, p.PID) }

// Functions lists the machine's ConnectX functions by address, whatever their driver.
func Functions() ([]Function, error) { return thisMachine.functions() }

func (s system) functions() ([]Function, error) {
	addresses, err := s.addresses()
	functions, holders := []Function{}, s.holders()
	for _, a := range addresses {
		if s.model(a) != "" {
			f := s.describe(a)
			f.Holders = append(f.Holders, holders[groupNode(f.Group)]...)
			functions = append(functions, f)
		}
	}
	return functions, err
}

// describe leaves out the holders, which take long to find.
func (s system) describe(a Address) Function {
	f := Function{
		Address: a, Model: s.model(a), Driver: s.driver(a), Group: s.group(a),
		Parent:      Address(s.link(a.dir(), "physfn")),
		VFs:         max(s.number(a.dir(), "sriov_numvfs"), 0),
		MaxVFs:      max(s.number(a.dir(), "sriov_totalvfs"), 0),
		Interfaces:  s.names(a.dir(), "net"),
		RDMADevices: s.names(a.dir(), "infiniband"),
		NUMANode:    s.number(a.dir(), "numa_node"),
		Holders:     []Process{},
	}
	f.Model, f.VF = strings.CutSuffix(f.Model, " VF")
	if f.Parent != "" {
		a = f.Parent // a VF has no link of its own, and recent cards share one VF id
		if model := s.model(a); model != "" {
			f.Model = model
		}
	}
	f.Link, f.MaxLink = s.pcieLink(a, "current"), s.pcieLink(a, "max")
	return f
}

func (s system) pcieLink(a Address, which string) Link {
	l := Link{Width: s.number(a.dir(), which+"_link_width")}
	if _, err := fmt.Sscanf(s.text(a.dir(), which+"_link_speed"), "%g GT/s", &l.Speed); err != nil || l.Width <= 0 {
		return Link{}
	}
	return l
}

func (s system) group(a Address) int {
	n, err := strconv.Atoi(s.link(a.dir(), "iommu_group"))
	if err != nil {
		return -1
	}
	return n
}

func groupNode(group int) string { return "/dev/vfio/" + strconv.Itoa(group) }

// holders returns who has each file under /dev/vfio open.
func (s system) holders() map[string][]Process {
	holders := map[string][]Process{}
	for _, name := range s.names("/proc") {
		pid, err := strconv.Atoi(name)
		if err != nil {
			continue
		}
		for _, fd := range s.names("/proc", name, "fd") {
			if node, _ := os.Readlink(s.path("/proc", name, "fd", fd)); strings.HasPrefix(node, "/dev/vfio/") {
				if p := (Process{pid, s.text("/proc", name, "comm")}); !slices.Contains(holders[node], p) {
					holders[node] = append(holders[node], p)
				}
			}
		}
	}
	return holders
}

// checkModel keeps this driver's register writes away from other hardware.
func (s system) checkModel(a Address) error {
	switch {
	case s.model(a) != "":
		return nil
	case !s.exists(a.dir()):
		return &NotFoundError{Name: string(a)}
	}
	return &NotFoundError{string(a), fmt.Sprintf("%04x:%04x", s.number(a.dir(), "vendor"), s.number(a.dir(), "device"))}
}

func (s system) checkIOMMU(a Address) error {
	switch {
	case s.group(a) < 0:
		return &IOMMUError{a, IOMMUOff}
	case s.text(a.dir(), "iommu_group/name") == "vfio-noiommu":
		return &IOMMUError{a, IOMMUBypassed}
	}
	return nil
}

func (s system) checkDriver(a Address) error {
	if driver := s.driver(a); !isVFIO(driver) {
		return &DriverError{a, driver}
	}
	return nil
}

// heldNeighbours returns the other members of a function's group that spoil it. The
// drivers left out are those that set driver_managed_dma in Linux.
func (s system) heldNeighbours(a Address) []Member {
	var held []Member
	for _, name := range s.names(a.dir(), "iommu_group/devices") {
		driver := s.link(a.dir(), "iommu_group/devices", name, "driver")
		if Address(name) != a && !isVFIO(driver) && !slices.Contains([]string{"", "pcieport", "pci-stub"}, driver) {
			held = append(held, Member{Address(name), driver})
		}
	}
	return held
}

// find takes a PCI address, or the name of a network interface or an RDMA device.
func (s system) find(name string) (Address, error) {
	name = trim(name)
	address, err := ParseAddress(name)
	for _, class := range []string{"/sys/class/net", "/sys/class/infiniband"} {
		if err != nil && slices.Contains(s.names(class), name) {
			if address, err = ParseAddress(s.link(class, name, "device")); err != nil {
				return "", &NotFoundError{name, "virtual or non-PCI interface"}
			}
		}
	}
	if err != nil {
		return "", &NotFoundError{Name: name}
	}
	return address, s.checkModel(address)
}
