package vfio

import (
	"errors"
	"reflect"
	"strings"
	"testing"
)

func TestFunctions(t *testing.T) {
	f := newFake(t)
	f.ready(pf1)
	f.hold(pf1)
	got, err := f.functions()
	want := Function{
		Address: pf0, Model: "ConnectX-6 Dx", MaxVFs: 8, Driver: linuxDriver, Interfaces: []string{"ens1f0"}, RDMADevices: []string{"mlx5_0"},
		Group: 10, NUMANode: 1, Link: Link{16, 16}, MaxLink: Link{16, 16}, Holders: []Process{},
	}
	if err != nil || len(got) != 2 || !reflect.DeepEqual(got[0], want) || len(got[1].Holders) != 1 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestChoose(t *testing.T) {
	f := newFake(t)
	f.attach("0000:5e:00.0", vfioDriver)
	_, err := f.choose("", nil)
	wantError[*NoDeviceError](t, err, string(pf1), "hcactl doctor", "--device emu")
	f.ready(pf0)
	if got, err := f.choose("", nil); got != pf0 {
		t.Errorf("got %q, %v", got, err)
	}
	f.ready(pf1)
	_, err = f.choose("", nil)
	wantError[*AmbiguousError](t, err, string(pf0), string(pf1))

	pod := []string{"PCIDEVICE_EXAMPLE_COM_RDMA=0000:3b:00.1", `PCIDEVICE_EXAMPLE_COM_RDMA_INFO={"0000:3b:00.0":{"a":"b","c":"d"}}`, "PCIDEVICE_DISK=0000:5e:00.0"}
	if got, err := f.choose("", pod); got != pf1 {
		t.Errorf("in a pod: got %q, %v", got, err)
	}
	_, err = f.choose("", pod[2:])
	wantError[*NoDeviceError](t, err)
	_, err = f.choose("", append(pod, "PCIDEVICE_B=0000:3b:00.0,0000:3b:00.1"))
	wantError[*AmbiguousError](t, err)
}

func TestOpenRefusals(t *testing.T) {
	f := newFake(t)
	open := func(text string) error {
		name, err := parseName(text)
		f.must(err)
		_, err = f.open(name)
		return err
	}
	wantError[*SettingError](t, open("3b:00.0,lan=x"), "lan", "vf_token")
	wantError[*SettingError](t, open("3b:00.0,vf_token=7"), "UUID")
	wantError[*NotFoundError](t, open("5e:00.0"), "not a ConnectX")
	wantError[*DriverError](t, open("3b:00.0"), linuxDriver, "hcactl bind")
	f.ready(pf0)
	f.remove(containerNode)
	wantError[*NodeError](t, open("3b:00.0"), containerNode)
	f.put(pf0.dir()+"/iommu_group/name", "vfio-noiommu")
	wantError[*IOMMUError](t, open("3b:00.0"), "no-IOMMU")
	if _, err := Open(Name{Kind: "emu"}); !errors.Is(err, ErrNoEmulator) {
		t.Error(err)
	}
}

func TestDiagnose(t *testing.T) {
	limit := func(bytes, capabilities, owners string) func(*fake) {
		return func(f *fake) {
			f.put("/proc/self/limits", "Max locked memory  "+bytes+"  unlimited  bytes")
			f.put("/proc/self/status", "Name:\tx\nCapEff:\t"+capabilities)
			f.put("/proc/self/uid_map", owners)
		}
	}
	for _, c := range []struct {
		spoil       func(*fake)
		want, words string
	}{
		{func(*fake) {}, "", ""},
		{limit("8388608", "000001ffffffffff", "0 0 4294967295"), "", ""},
		{limit("8388608", "000001ffffffffff", "0 1000 1"), "problem locked memory", "8192 KiB"},
		{limit("8388608", "0", ""), "problem locked memory", "ulimit -l"},
		{limit("1073741824", "0", ""), "warning locked memory", "1024 MiB"},
		{func(f *fake) { f.remove(devicesDir) }, "problem cards", "--device emu"},
		{func(f *fake) { f.remove(pf0.dir() + "/iommu_group") }, "problem iommu", "intel_iommu=on"},
		{func(f *fake) { f.remove("/sys/module") }, "problem modules", "modprobe -a vfio_iommu_type1"},
		{func(f *fake) { f.attach(pf0, linuxDriver) }, "problem driver problem driver", "hcactl bind 0000:3b:00.1"},
		{func(f *fake) { f.add("0000:3c:00.0", 0x80861521, 10, "igb") }, "problem group", "0000:3c:00.0 (igb)"},
		{func(f *fake) { f.forbidden = "/dev/vfio/10" }, "problem permissions", "chown $USER /dev/vfio/10"},
		{func(f *fake) { f.hold(pf0) }, "problem holder", "pid 4242"},
		{func(f *fake) { f.remove("/sys/kernel/mm") }, "warning huge pages", "nr_hugepages"},
		{func(f *fake) { f.put(pf0.dir()+"/current_link_width", "8") }, "warning pcie link", "16 GT/s x8"},
	} {
		f := newFake(t)
		f.ready(pf0)
		c.spoil(f)
		findings, err := f.diagnose("", nil)
		var got []string
		var text string
		for _, finding := range findings {
			if finding.Severity != Fine && finding.Remedy != "" {
				got, text = append(got, string(finding.Severity), finding.Check), text+finding.Detail+finding.Remedy
			}
		}
		if err != nil || strings.Join(got, " ") != c.want || !strings.Contains(text, c.words) || f.writes != 0 {
			t.Errorf("want %q with %q, got %+v, %v", c.want, c.words, findings, err)
		}
	}
}

func FuzzKernelAnswers(f *testing.F) {
	info := hostOrder.AppendUint32(hostOrder.AppendUint32(nil, 56), 3)
	info = hostOrder.AppendUint32(hostOrder.AppendUint32(hostOrder.AppendUint64(info, 0x40201000), 24), 0)
	info = hostOrder.AppendUint32(hostOrder.AppendUint16(hostOrder.AppendUint16(info, 1), 1), 0)
	info = hostOrder.AppendUint64(hostOrder.AppendUint64(hostOrder.AppendUint32(hostOrder.AppendUint32(info, 1), 0), 5), 9)
	if size, ranges, err := parseIOMMUInfo(info); size != 4096 || !reflect.DeepEqual(ranges, []Range{{5, 9}}) {
		f.Errorf("got %d, %v, %v", size, ranges, err)
	}
	f.Add(info)
	f.Add([]byte(attributes{2, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0}.add(9, make([]byte, 16))))
	f.Fuzz(func(t *testing.T, answer []byte) {
		if size, _, err := parseIOMMUInfo(answer); err == nil && size <= 0 {
			t.Errorf("page size %d", size)
		}
		routeThrough(answer, 0)
	})
}
