//go:build linux

package test

import (
	"encoding/json"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mlx5/mlx5/test/rig"
)

// asUser goes before a command that the guest's ordinary user is to run.
const asUser = "setpriv --reuid 1000 --regid 1000 --clear-groups "

// TestVFIO runs our driver in a guest, through the kernel's vfio-pci and an IOMMU.
func TestVFIO(t *testing.T) {
	rig.Build(t, "examples/pingpong")
	rig.Build(t, "test/vfioprobe")
	t.Run("iommu", withIOMMU)
	t.Run("no-iommu", func(t *testing.T) {
		guest := rig.Boot(t, rig.Config{Cards: []string{"emu"}})
		refused(t, guest, "", rig.CardAddress(0), "the IOMMU is off", "intel_iommu=on")
		rig.Contains(t, guest.Fail(t, "hcactl bind --force "+rig.CardAddress(0)), "the IOMMU is off")
	})
}

func withIOMMU(t *testing.T) {
	near, far := rig.NewLAN(t), rig.NewLAN(t)
	link := near.Bridge(t, far)
	guest := rig.Boot(t, rig.Config{
		IOMMU:  true,
		Kernel: "iommu=pt",
		Cards:  []string{near.Device("cx6dx")},
		// A second card sits beside a device of the kernel's, behind a bridge that isolates neither.
		QEMU: []string{
			"-device", "ioh3420,id=shared,chassis=9,addr=0x10",
			"-device", rig.CardDevice(rig.Emulator(t, "emu:vf"), "shared"),
			"-device", "virtio-rng-pci,bus=shared,addr=0.1",
		},
	})
	card, crowded, neighbour, bridge := rig.CardAddress(0), "0000:02:00.0", "0000:02:00.1", "0000:00:10.0"
	guest.BindVFIO(t, card)
	node := "/dev/vfio/" + strings.TrimSpace(guest.Run(t, "basename $(readlink /sys/bus/pci/devices/"+card+"/iommu_group)"))

	t.Run("device", func(t *testing.T) {
		const limit = "/sys/module/vfio_iommu_type1/parameters/dma_entry_limit"
		defer guest.Run(t, "echo 65535 >"+limit)
		guest.Run(t, "echo 50 >"+limit+"; vfioprobe "+card)
	})
	t.Run("permission", func(t *testing.T) {
		refused(t, guest, asUser, card, "no permission to open "+node, "chown $USER "+node)
	})
	t.Run("busy", func(t *testing.T) {
		guest.Start(t, "exec 3<"+node+"; echo holding; exec sleep 1000").Await(t, "holding")
		refused(t, guest, "", card, `in use by "sleep" (pid `, "stop that process")
		rig.Contains(t, guest.Fail(t, "hcactl unbind "+card), `in use by "sleep"`)
		rig.Contains(t, guest.Run(t, "hcactl list"), `"sleep" (pid `)
	})
	guest.Run(t, "chown user "+node)
	t.Run("memlock", func(t *testing.T) {
		output := guest.Fail(t, "ulimit -l 8192; "+asUser+"hcactl selftest --device "+card)
		rig.Contains(t, output, "cannot pin ", "limit is 8388608 bytes", "ulimit -l", "LimitMEMLOCK", "IPC_LOCK")
		rig.Contains(t, guest.Fail(t, "ulimit -l 8192; "+asUser+"hcactl doctor "+card), "limited to 8192 KiB")
	})
	t.Run("token", func(t *testing.T) {
		rig.Contains(t, guest.Fail(t, "hcactl info --device "+card+",vf_token=0b8a4f4e-5c4c-4a0e-9d2f-0123456789ab"), "takes no VF token")
	})
	for _, huge := range []bool{false, true} {
		for i, who := range []string{"", asUser} {
			t.Run(fmt.Sprintf("%s/huge=%v", []string{"root", "user"}[i], huge), func(t *testing.T) { selftestWithPages(t, guest, who, huge) })
		}
	}
	t.Run("kill", func(t *testing.T) { killInTraffic(t, guest, far, link) })

	t.Run("group", func(t *testing.T) {
		guest.BindVFIO(t, crowded)
		rig.Contains(t, guest.Run(t, "ls /sys/bus/pci/devices/"+crowded+"/iommu_group/devices"), bridge)
		if output := refused(t, guest, "", crowded, neighbour+" (virtio-pci)", "driver/unbind"); strings.Contains(output, bridge) {
			t.Error("the error blames the bridge")
		}
		guest.Run(t, "echo "+neighbour+" >/sys/bus/pci/devices/"+neighbour+"/driver/unbind")
		rig.Contains(t, guest.Fail(t, "hcactl info"), "several functions", card, crowded)
		rig.Contains(t, guest.Run(t, "PCIDEVICE_EXAMPLE_COM_RDMA="+crowded+" hcactl info"), crowded)
	})
	t.Run("handover", func(t *testing.T) {
		const linuxHasIt = "hcactl unbind %[1]s; ip link set $(ls /sys/bus/pci/devices/%[1]s/net) up"
		guest.Run(t, fmt.Sprintf(linuxHasIt, card))
		guest.Until(t, "grep -qs 1 /sys/bus/pci/devices/"+card+"/net/*/carrier")
		refused(t, guest, "", card, "bound to mlx5_core", "hcactl bind "+card)
		guest.Run(t, "hcactl bind "+card)
		selftestInGuest(t, guest, "")
		guest.Run(t, fmt.Sprintf(linuxHasIt, card))
		guest.Until(t, "grep -qs 1 /sys/bus/pci/devices/"+card+"/net/*/carrier")
	})
}

// refused checks that opening and doctor both fail, and in the same words.
func refused(t *testing.T, guest *rig.Guest, who, address string, words ...string) (output string) {
	t.Helper()
	for _, command := range []string{"doctor", "selftest"} {
		output = guest.Fail(t, who+"hcactl "+command+" --device "+address)
		rig.Contains(t, output, words...)
	}
	return output
}

func selftestInGuest(t *testing.T, guest *rig.Guest, who string) {
	t.Helper()
	var report struct {
		OK     bool
		Checks []struct{ Name, Status string }
	}
	output := guest.Run(t, who+"hcactl selftest --json --device "+rig.CardAddress(0))
	succeed(t, json.Unmarshal([]byte(output[max(strings.Index(output, "{"), 0):]), &report))
	for _, check := range report.Checks {
		if check.Status != "pass" {
			t.Errorf("%s: %s", check.Name, check.Status)
		}
	}
	if !report.OK || len(report.Checks) == 0 {
		t.Error("the selftest did not pass")
	}
}

// selftestWithPages offers huge pages on demand, so that the kernel counts each use.
func selftestWithPages(t *testing.T, guest *rig.Guest, who string, huge bool) {
	t.Helper()
	const counters = "grep -E 'htlb_buddy_alloc_success|thp_fault_alloc' /proc/vmstat"
	before := guest.Run(t, fmt.Sprintf("echo never >/sys/kernel/mm/transparent_hugepage/enabled; echo %d >/proc/sys/vm/nr_overcommit_hugepages; %s",
		map[bool]int{true: 200}[huge], counters))
	selftestInGuest(t, guest, who)
	if used := guest.Run(t, counters) != before; used != huge {
		t.Errorf("huge pages used: %v", used)
	}
}

func killInTraffic(t *testing.T, guest *rig.Guest, lan *rig.LAN, link *rig.Link) {
	t.Helper()
	const endless = "exec pingpong -n 1000000000 -s 65536 -device %s,mac=02:00:00:00:00:0%d -peer-mac 02:00:00:00:00:0%d %s127.0.0.1:%d"
	host := rig.Host(t)
	tcpPort, frames := host.FreePort(t), link.Frames()
	server := host.Start(t, fmt.Sprintf(endless, lan.Device("cx6dx"), 1, 2, "-listen ", tcpPort))
	host.AwaitPort(t, tcpPort)
	victim := guest.Start(t, fmt.Sprintf(endless, rig.CardAddress(0), 2, 1, "", rig.Tunnel(t, guest.Machine, host, tcpPort)))
	for deadline := time.Now().Add(peerLimit); link.Frames() < frames+500; time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) || victim.Output() != "" {
			t.Fatal("no traffic")
		}
	}
	victim.Signal(syscall.SIGKILL)
	if _, status := victim.Result(t); status != 128+int(syscall.SIGKILL) {
		t.Fatalf("the traffic had ended, with status %d", status)
	}
	server.Signal(syscall.SIGKILL)
	selftestInGuest(t, guest, "")
}
