package vfio

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// system is a machine as /sys, /proc and /dev show it. Tests make their own.
type system struct {
	root string
	kernel
}

// kernel is what a folder of plain files cannot stand in for.
type kernel interface {
	write(path, value string) error
	loadModule(name string) error
	mayOpen(path string) error
	// These describe what would break if Linux lost an interface, an RDMA device or a function.
	networkUses(netdev string) ([]string, error)
	rdmaUsers(device string) ([]string, error)
	inSwitchdevMode(Address) (bool, error)
}

var thisMachine = system{"/", runningKernel{}}

const (
	devicesDir    = "/sys/bus/pci/devices"
	driversDir    = "/sys/bus/pci/drivers"
	vfioDriver    = "vfio-pci"
	linuxDriver   = "mlx5_core"
	containerNode = "/dev/vfio/vfio"
	mellanox      = 0x15b3
)

// models lists the device ids in mlx5_core_pci_table of Linux's mlx5/core/main.c.
var models = map[int]string{
	0x1013: "ConnectX-4", 0x1014: "ConnectX-4 VF",
	0x1015: "ConnectX-4 Lx", 0x1016: "ConnectX-4 Lx VF",
	0x1017: "ConnectX-5", 0x1018: "ConnectX-5 VF",
	0x1019: "ConnectX-5 Ex", 0x101a: "ConnectX-5 Ex VF",
	0x101b: "ConnectX-6", 0x101c: "ConnectX-6 VF",
	0x101d: "ConnectX-6 Dx", 0x101e: "ConnectX VF",
	0x101f: "ConnectX-6 Lx",
	0x1021: "ConnectX-7",
	0x1023: "ConnectX-8",
	0x1025: "ConnectX-9",
	0x1027: "ConnectX-10", 0x2101: "ConnectX-10 C2C",
	0xa2d2: "BlueField", 0xa2d3: "BlueField VF",
	0xa2d6: "BlueField-2",
	0xa2dc: "BlueField-3",
	0xa2df: "BlueField-4",
}

// isVFIO also accepts variants such as mlx5_vfio_pci, which add to vfio-pci's interface.
func isVFIO(driver string) bool {
	return driver == vfioDriver || strings.HasSuffix(driver, "_vfio_pci")
}

func (s system) path(parts ...string) string {
	return filepath.Join(s.root, filepath.Join(parts...))
}

// text returns a small file's contents, or "" if it cannot be read: most of sysfs is optional.
func (s system) text(parts ...string) string {
	b, _ := os.ReadFile(s.path(parts...))
	return strings.TrimSpace(string(b))
}

// number returns the number in a file, or -1.
func (s system) number(parts ...string) int {
	n, err := strconv.ParseInt(s.text(parts...), 0, 0)
	if err != nil {
		return -1
	}
	return int(n)
}

// link returns the last element of a symbolic link's target, or "".
func (s system) link(parts ...string) string {
	target, err := os.Readlink(s.path(parts...))
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}

// names lists a folder, which may be missing.
func (s system) names(parts ...string) []string {
	entries, _ := os.ReadDir(s.path(parts...))
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = entry.Name()
	}
	return names
}

func (s system) exists(parts ...string) bool {
	_, err := os.Stat(s.path(parts...))
	return err == nil
}

// field returns the words after a label in a file of /proc, padded with empty ones.
func (s system) field(file, label string) []string {
	_, rest, _ := strings.Cut("\n"+s.text(file), "\n"+label)
	line, _, _ := strings.Cut(rest, "\n")
	return append(strings.Fields(line), "")
}

func (s system) addresses() ([]Address, error) {
	entries, err := os.ReadDir(s.path(devicesDir))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	addresses := make([]Address, len(entries))
	for i, entry := range entries {
		addresses[i] = Address(entry.Name())
	}
	return addresses, nil
}

// dir returns a function's folder in sysfs.
func (a Address) dir() string { return devicesDir + "/" + string(a) }

func (s system) driver(a Address) string { return s.link(a.dir(), "driver") }

// model returns "" for anything but a function that this driver can run.
func (s system) model(a Address) string {
	if s.number(a.dir(), "vendor") != mellanox {
		return ""
	}
	return models[s.number(a.dir(), "device")]
}
