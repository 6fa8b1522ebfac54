//go:build linux

package test

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/test/rig"
)

// TestOps is an operator's first hour, in a guest whose card Linux drives.
func TestOps(t *testing.T) {
	rig.Need(t, "ibverbs-utils", "ibverbs-providers", "rdmacm-utils")
	guest := rig.Boot(t, rig.Config{IOMMU: true, Kernel: "iommu=pt", Cards: []string{"emu"}})
	guest.Run(t, loadMLX5+"; modprobe rdma_ucm; ip link set eth0 up")
	const netdev = "/sys/bus/pci/devices/0000:01:00.0/net/eth0"

	for _, c := range []struct{ name, arrange, undo, words string }{
		{"default route", "ip address add 192.0.2.1/24 dev eth0; ip route add default via 192.0.2.254",
			"ip -4 address flush dev eth0", "carries the default route, the address 192.0.2.1/24"},
		{"route in another table", "ip route add 2001:db8::/32 dev eth0 table 7", "ip -6 route flush table 7", "carries a route to 2001:db8::/32"},
		{"vlan", "ip link add link eth0 name storage type vlan id 5", "ip link delete storage", `VLAN "storage"`},
		{"namespace", "ip netns add pod; ip link set eth0 netns pod", "ip -n pod link set eth0 netns 1; ip link set eth0 up", "another network namespace"},
		{"queue pair", "ibv_rc_pingpong -g 0 & until netstat -ltn | grep -q 18515; do sleep 0.1; done",
			"kill $(pidof ibv_rc_pingpong); while rdma resource show qp | grep -q pingpong; do sleep 0.1; done", `RDMA users: "ibv_rc_pingpong" (pid `},
		{"listener", "ip address add 192.0.2.1/24 dev eth0; until rping -s -a 192.0.2.1; do sleep 0.1; done & echo $! >listener\n" +
			"until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done",
			"kill $(cat listener) $(pidof rping); ip -4 address flush dev eth0; while rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done", `RDMA users: "rping" (pid `},
	} {
		t.Run("refuses "+c.name, func(t *testing.T) {
			guest.Run(t, c.arrange)
			rig.Contains(t, guest.Fail(t, "hcactl bind 01:00.0"), c.words, "--force")
			rig.Contains(t, guest.Run(t, "hcactl bind 01:00.0 --force --dry-run"), "Would run:", c.words)
			guest.Run(t, c.undo+"; [ -e "+netdev+" ]")
		})
	}
	t.Run("needs root", func(t *testing.T) {
		rig.Contains(t, guest.Fail(t, "modprobe vfio-pci; "+asUser+"hcactl bind eth0"), "needs root")
		guest.Run(t, "[ -e "+netdev+" ]; rmmod vfio_pci")
	})
	t.Run("guide", func(t *testing.T) {
		followGuide(t, guest)
		guest.Run(t, "ip link set eth0 up")
		guest.Until(t, "grep -qs 1 "+netdev+"/carrier")
	})
}

// followGuide types in the first block of docs/setup.md, as an ordinary user with Debian's default limits.
func followGuide(t *testing.T, guest *rig.Guest) {
	t.Helper()
	guide, err := os.ReadFile(filepath.Join(rig.Root(), "docs/setup.md"))
	succeed(t, err)
	block := regexp.MustCompile("(?s)```sh\n(.*?)```").FindStringSubmatch(string(guide))[1]
	// The guest has no sudo. A set-user-id copy of setpriv stands in.
	script := `sudo() { /run/setpriv --reuid 0 --regid 0 --clear-groups "$@"; }` + "\n" +
		strings.NewReplacer("ens1f0", "eth0", "3b:00.0", "01:00.0", "\n", "\necho \"[status $?]\"\n").Replace(block)
	output := guest.Run(t, "cp /usr/bin/setpriv /run; chmod u+s /run/setpriv; ulimit -l 8192; USER=user "+asUser+rig.Quote("dash", "-c", script))
	// Only the first doctor has something to complain of.
	statuses := strings.Join(regexp.MustCompile(`\[status \d+\]`).FindAllString(output, -1), "")
	if want := "[status 0][status 1]" + strings.Repeat("[status 0]", strings.Count(block, "\n")-2); statuses != want {
		t.Errorf("got %s, want %s", statuses, want)
	}
	rig.Contains(t, output, "ConnectX-6 Dx", "Fix: run `sudo hcactl bind 0000:01:00.0", "limited to 8192 KiB",
		"To undo: sudo hcactl unbind 0000:01:00.0", "this user may open /dev/vfio/", " 0 failed", "is bound to mlx5_core")
}
