package vfio

import (
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func TestBindAndUnbind(t *testing.T) {
	f := newFake(t)
	planned, err := f.bind("ens1f0", BindOptions{DryRun: true})
	if err != nil || f.writes != 0 || f.exists(driversDir, vfioDriver) {
		t.Fatalf("a dry run gave %v after %d writes", err, f.writes)
	}
	done, err := f.bind(" 3B:00.0 ", BindOptions{})
	if err != nil || len(done.Steps) != 5 || !slices.Equal(done.Steps, planned.Steps) {
		t.Fatalf("planned %q, did %q, %v", planned.Steps, done.Steps, err)
	}
	f.expect(pf0, vfioDriver, vfioDriver)
	f.expect(pf1, linuxDriver, "")
	again, err := f.bind("3b:00.0", BindOptions{Owner: strconv.Itoa(os.Getuid())})
	if err != nil || len(again.Steps) != 1 || !strings.HasSuffix(again.Steps[0], " /dev/vfio/10") {
		t.Errorf("binding again did %q, %v", again.Steps, err)
	}

	f.hold(pf0)
	_, err = f.unbind("3b:00.0", false)
	wantError[*BusyError](t, err, `"app\x1b[2J" (pid 4242)`)
	f.remove("/proc/4242")
	for _, steps := range []int{4, 0} {
		if change, err := f.unbind("3b:00.0", false); err != nil || len(change.Steps) != steps {
			t.Errorf("unbinding did %q, %v", change.Steps, err)
		}
		f.expect(pf0, linuxDriver, "")
	}
}

func TestBindRefusesWhatLinuxUses(t *testing.T) {
	for words, use := range map[string]func(*fake){
		"carries the default route": func(f *fake) { f.network = []string{defaultRoute} },
		"could not be checked":      func(f *fake) { f.networkErr = fs.ErrInvalid },
		`bridge or VLAN "bond0"`:    func(f *fake) { f.put(pf0.dir()+"/net/ens1f0/upper_bond0/mtu", "1500") },
		"RDMA users: nvmet_rdma":    func(f *fake) { f.rdma = []string{"nvmet_rdma"} },
		"another network namespace": func(f *fake) { f.remove(pf0.dir() + "/net/ens1f0") },
		"switchdev mode":            func(f *fake) { f.switchdev = true },
	} {
		t.Run(words, func(t *testing.T) {
			f := newFake(t)
			use(f)
			_, err := f.bind("3b:00.0", BindOptions{})
			wantError[*InUseError](t, err, words, "--force")
			if f.writes != 0 {
				t.Errorf("%d writes before the refusal", f.writes)
			}
			if change, err := f.bind("3b:00.0", BindOptions{Force: true}); err != nil || len(change.Warnings) != 1 {
				t.Errorf("forced: %q, %v", change.Warnings, err)
			}
			f.expect(pf0, vfioDriver, vfioDriver)
		})
	}
}

func TestBindRefusesBadRequests(t *testing.T) {
	f := newFake(t)
	force := BindOptions{Force: true}
	for name, words := range map[string]string{"5e:00.0": "144d:a808", "3b:00.7": "no PCI function", "lo": "virtual", "../net/ens1f0": "no PCI function", "": ""} {
		_, err := f.bind(name, force)
		wantError[*NotFoundError](t, err, words)
	}
	_, err := f.bind("ens1f0", BindOptions{Owner: "0:no such group"})
	wantError[*OwnerError](t, err, "no such group")
	_, err = f.bind("ens1f0", BindOptions{VFs: 9})
	wantError[*VFCountError](t, err, "allows 8", "mstconfig")
	f.remove(pf0.dir() + "/iommu_group")
	_, err = f.bind("ens1f0", force)
	wantError[*IOMMUError](t, err, "intel_iommu=on")
	if f.writes != 0 {
		t.Errorf("%d writes", f.writes)
	}
}

func TestBindCreatesVFsButNeverDestroysThem(t *testing.T) {
	f := newFake(t)
	f.network = []string{defaultRoute} // the PF stays with Linux, so it may be in use
	if _, err := f.bind("ens1f0", BindOptions{VFs: 2, DryRun: true}); err != nil || f.writes != 0 {
		t.Fatalf("a dry run gave %v after %d writes", err, f.writes)
	}
	for range 2 {
		if change, err := f.bind("ens1f0", BindOptions{VFs: 2}); err != nil || !slices.Equal(change.Functions, []Address{vf0, vf1}) {
			t.Fatal(change, err)
		}
	}
	f.expect(vf1, vfioDriver, vfioDriver)
	if vf := f.describe(vf1); !vf.VF || vf.Parent != pf0 || vf.Model != "ConnectX-6 Dx" || vf.Link != (Link{16, 16}) {
		t.Errorf("got %+v", vf)
	}
	_, err := f.bind("ens1f0", BindOptions{VFs: 1, Force: true})
	wantError[*VFCountError](t, err, "destroy")
	_, err = f.bind("ens1f0", BindOptions{Force: true})
	wantError[*HasVFsError](t, err, "2 VFs")
	f.expect(pf0, linuxDriver, "")
}

func TestFailureRestoresTheOldDriver(t *testing.T) {
	for write := range 4 {
		f := newFake(t)
		if f.failWrite = write; write == 0 {
			f.refuses = vfioDriver
		}
		if _, err := f.bind("ens1f0", BindOptions{}); err == nil {
			t.Errorf("no error from write %d", write)
		}
		f.expect(pf0, linuxDriver, "")
	}

	f := newFake(t)
	f.failWrite = 7 // the second VF's probe
	if _, err := f.bind("ens1f0", BindOptions{VFs: 2}); err == nil {
		t.Error("no error")
	}
	f.expect(vf0, linuxDriver, "")
	f.expect(vf1, linuxDriver, "")

	_, err := f.bind("ens1f1", BindOptions{})
	f.must(err)
	f.refuses = linuxDriver
	if _, err := f.unbind("3b:00.1", false); err == nil {
		t.Error("no error")
	}
	f.expect(pf1, vfioDriver, vfioDriver)
}

func TestBindNamesButLeavesTheGroup(t *testing.T) {
	f := newFake(t)
	f.add("0000:3a:00.0", 0x80862030, 10, "pcieport")
	f.add("0000:3c:00.0", 0x80861521, 10, "igb")
	change, err := f.bind("ens1f0", BindOptions{})
	if text := strings.Join(change.Warnings, ""); err != nil || !strings.Contains(text, "0000:3c:00.0 (igb)") || strings.Contains(text, "3a:00") {
		t.Errorf("got %q, %v", text, err)
	}
	f.expect("0000:3c:00.0", "igb", "")
}
