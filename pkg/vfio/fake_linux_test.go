package vfio

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

const (
	pf0 Address = "0000:3b:00.0"
	pf1 Address = "0000:3b:00.1"
	vf0 Address = "0000:3b:00.2"
	vf1 Address = "0000:3b:00.3"
)

// fake is a sysfs tree, and a kernel that answers writes to it as Linux's PCI core does.
type fake struct {
	system
	t          *testing.T
	writes     int
	failWrite  int    // the number of a write that fails, from 1
	refuses    string // a driver whose probe fails
	forbidden  string // a node that may not be opened
	network    []string
	networkErr error
	rdma       []string
	switchdev  bool
}

// newFake has a two-port card that Linux drives, and a disk.
func newFake(t *testing.T) *fake {
	t.Helper()
	f := &fake{t: t}
	f.system = system{t.TempDir(), f}
	f.put("/proc/self/limits", "Limit  Soft Limit  Hard Limit  Units\nMax locked memory  unlimited  unlimited  bytes")
	f.put("/sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never")
	f.put(containerNode, "")
	f.put(driversDir+"/mlx5_core/bind", "")
	for i, a := range []Address{pf0, pf1} {
		f.add(a, 0x15b3101d, 10+i, linuxDriver)
		for name, value := range map[string]string{
			"sriov_totalvfs": "8", "sriov_numvfs": "0", "numa_node": "1", "infiniband/mlx5_" + strconv.Itoa(i) + "/node_type": "1",
			"current_link_speed": "16.0 GT/s PCIe", "current_link_width": "16", "max_link_speed": "16.0 GT/s PCIe", "max_link_width": "16",
		} {
			f.put(a.dir()+"/"+name, value)
		}
		netdev := "ens1f" + strconv.Itoa(i)
		f.symlink(a.dir()+"/net/"+netdev+"/device", a.dir())
		f.symlink("/sys/class/net/"+netdev, a.dir()+"/net/"+netdev)
	}
	f.add("0000:5e:00.0", 0x144da808, 20, "nvme")
	f.put("/sys/class/net/lo/ifindex", "1")
	return f
}

func (f *fake) must(err error) {
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fake) put(path, text string) {
	f.must(os.MkdirAll(filepath.Dir(f.path(path)), 0o755))
	f.must(os.WriteFile(f.path(path), []byte(text+"\n"), 0o644))
}

func (f *fake) remove(path string) { f.must(os.RemoveAll(f.path(path))) }

func (f *fake) symlink(path, target string) {
	f.remove(path)
	f.must(os.MkdirAll(filepath.Dir(f.path(path)), 0o755))
	f.must(os.Symlink(f.path(target), f.path(path)))
}

func (f *fake) add(a Address, id uint32, group int, driver string) {
	f.put(a.dir()+"/vendor", fmt.Sprintf("%#04x", id>>16))
	f.put(a.dir()+"/device", fmt.Sprintf("%#04x", id&0xffff))
	f.put(a.dir()+"/driver_override", "(null)")
	groupDir := "/sys/kernel/iommu_groups/" + strconv.Itoa(group)
	f.symlink(a.dir()+"/iommu_group", groupDir)
	f.symlink(groupDir+"/devices/"+string(a), a.dir())
	f.attach(a, driver)
}

func (f *fake) attach(a Address, driver string) {
	f.symlink(a.dir()+"/driver", driversDir+"/"+driver)
	if driver == vfioDriver {
		f.put(groupNode(f.group(a)), "")
	}
}

// ready makes a function fit to open.
func (f *fake) ready(a Address) {
	f.must(f.loadModule(vfioDriver))
	f.attach(a, vfioDriver)
}

func (f *fake) hold(a Address) {
	f.put("/proc/4242/comm", "app\x1b[2J")
	f.put("/proc/4242/fd/0", "")
	f.must(os.Symlink(groupNode(f.group(a)), f.path("/proc/4242/fd/7")))
}

func (f *fake) write(path, value string) error {
	if f.writes++; f.writes == f.failWrite {
		return fs.ErrInvalid
	}
	path = strings.TrimPrefix(path, f.root)
	switch a := Address(value); filepath.Base(path) {
	case "unbind":
		f.remove(a.dir() + "/driver")
	case "drivers_probe":
		if driver := f.text(a.dir(), "driver_override"); driver != f.refuses && f.exists(driversDir, driver) {
			f.attach(a, driver)
		}
	case "sriov_numvfs":
		f.put(path, value)
		for i, vf := range []Address{vf0, vf1}[:f.number(path)] {
			f.add(vf, 0x15b3101e, 30+i, linuxDriver)
			f.symlink(vf.dir()+"/physfn", pf0.dir())
			f.symlink(pf0.dir()+"/virtfn"+strconv.Itoa(i), vf.dir())
		}
	default:
		if value == "" {
			value = "(null)"
		}
		f.put(path, value)
	}
	return nil
}

func (f *fake) loadModule(name string) error {
	f.put(driversDir+"/"+name+"/bind", "")
	f.put("/sys/module/vfio_iommu_type1/refcnt", "0")
	return nil
}

func (f *fake) mayOpen(path string) error {
	if path == f.path(f.forbidden) {
		return fs.ErrPermission
	}
	_, err := os.Stat(path)
	return err
}

func (f *fake) networkUses(string) ([]string, error)  { return f.network, f.networkErr }
func (f *fake) rdmaUsers(string) ([]string, error)    { return f.rdma, nil }
func (f *fake) inSwitchdevMode(Address) (bool, error) { return f.switchdev, nil }

func (f *fake) expect(a Address, driver, override string) {
	f.t.Helper()
	if got := f.newBinder(true).binding(a); got != (binding{a, driver, override}) {
		f.t.Errorf("got %+v, want driver %q and override %q", got, driver, override)
	}
}

// wantError checks an error's type and words.
func wantError[E error](t *testing.T, err error, words ...string) {
	t.Helper()
	if _, ok := errors.AsType[E](err); !ok {
		t.Fatalf("got %v, want a %T", err, *new(E))
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q lacks %q", err, word)
		}
	}
}
