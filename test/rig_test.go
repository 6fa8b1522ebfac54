//go:build linux

package test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/mlx5/mlx5/test/rig"
)

// TestRig checks the rig itself: a harness that lost a failure would pass every other case.
func TestRig(t *testing.T) {
	guest, host := rig.Boot(t, rig.Config{IOMMU: true}), rig.Host(t)
	rig.Contains(t, guest.Run(t, "uname -r; ip -V; ls /sys/class/iommu; modprobe dummy"), "6.12.", "iproute2", "dmar0")
	if output, status := guest.Try(t, "echo out; echo error >&2; (exit 3); echo never"); output != "out\nerror\n" || status != 3 {
		t.Errorf("got %q and status %d", output, status)
	}

	sleeper := guest.Start(t, "echo ready; sleep 1000")
	sleeper.Await(t, "ready")
	sleeper.Signal(syscall.SIGKILL)
	if _, status := sleeper.Result(t); status != 128+9 {
		t.Errorf("status %d after SIGKILL", status)
	}

	server := guest.Start(t, "nc -l -p 7000 -e /bin/sh -c 'head -n 1 | tee seen'")
	guest.AwaitPort(t, 7000)
	port := rig.Tunnel(t, host, guest.Machine, 7000)
	rig.Contains(t, host.Run(t, fmt.Sprint("echo hello | busybox nc 127.0.0.1 ", port)), "hello")
	server.Wait(t)
	if seen, err := os.ReadFile(filepath.Join(guest.Dir, "seen")); !strings.Contains(string(seen), "hello") {
		t.Errorf("the shared folder holds %q (%v)", seen, err)
	}
}
