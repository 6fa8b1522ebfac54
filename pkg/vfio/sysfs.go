package vfio

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// System is a machine's PCI functions, as /sys, /proc and /dev show them.
// The zero System is this machine.
type System struct {
	// Root is the folder that holds sys, proc and dev. Empty means "/".
	Root string
}

const (
	devicesDir = "/sys/bus/pci/devices"
	vfioDriver = "vfio-pci"
	mellanox   = 0x15b3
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
	0xa2d2: "BlueField", 0xa2d3: "BlueField VF",
	0xa2d6: "BlueField-2",
	0xa2dc: "BlueField-3",
	0xa2df: "BlueField-4",
}

// isVFIO also accepts variants such as mlx5_vfio_pci, which add to vfio-pci's interface.
func isVFIO(driver string) bool {
	return driver == vfioDriver || strings.HasSuffix(driver, "_vfio_pci")
}

func (s System) path(parts ...string) string {
	return filepath.Join(s.Root, filepath.Join(parts...))
}

// text returns a small file's contents, or "" if it cannot be read: most of sysfs is optional.
func (s System) text(parts ...string) string {
	b, _ := os.ReadFile(s.path(parts...))
	return strings.TrimSpace(string(b))
}

// number returns the number in a file, or -1.
func (s System) number(parts ...string) int {
	n, err := strconv.ParseInt(s.text(parts...), 0, 0)
	if err != nil {
		return -1
	}
	return int(n)
}

// link returns the last element of a symbolic link's target, or "".
func (s System) link(parts ...string) string {
	target, err := os.Readlink(s.path(parts...))
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}

func (s System) addresses() ([]Address, error) {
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

func (s System) driver(a Address) string { return s.link(a.dir(), "driver") }

// model returns "" for anything but a function that this driver can run.
func (s System) model(a Address) string {
	if s.number(a.dir(), "vendor") != mellanox {
		return ""
	}
	return models[s.number(a.dir(), "device")]
}
