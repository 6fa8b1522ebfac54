//go:build linux

package rig

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mlx5/mlx5/pkg/emu"
)

// Config describes a guest. The zero Config has one CPU, 1 GiB and no device.
type Config struct {
	Name  string // in messages; "guest" if empty
	IOMMU bool

	// Cards are device names such as "emu:cx4lx", each served by its own [Emulator].
	// Sockets are more cards, served by the caller. See [CardAddress].
	Cards, Sockets []string
	// NICs are virtio-net devices. After "modprobe virtio_net" they are ethN, in order.
	NICs []*NIC

	CPUs, MemoryMiB int
	Kernel          string        // more kernel arguments
	QEMU            []string      // more QEMU arguments
	Limit           time.Duration // DefaultLimit if zero
}

// CardAddress returns the PCI address of a guest's nth card, from 0. Each is alone in its IOMMU group.
func CardAddress(n int) string { return fmt.Sprintf("0000:%02x:00.0", n+1) }

// Guest is a running virtual machine.
type Guest struct {
	*Machine
	console string
}

// Emulator starts "hcactl emu" for a device name and returns its socket. The test
// fails unless the emulator ends well, as it does not after a violation of its rules.
func Emulator(tb testing.TB, device string, flags ...string) (socket string) {
	tb.Helper()
	host := Host(tb)
	socket = filepath.Join(host.Dir, "card")
	p := host.Start(tb, "exec "+Quote(append([]string{Build(tb, "cmd/hcactl"), "emu", "--socket", socket, "--device", device}, flags...)...))
	tb.Cleanup(func() {
		p.Signal(syscall.SIGINT)
		p.Wait(tb)
	})
	p.awaitFile(tb, socket)
	return socket
}

// Serve is [Emulator] for a card in the test's own process. It closes the card.
func Serve(tb testing.TB, card *emu.Card) (socket string) {
	tb.Helper()
	socket = filepath.Join(TempDir(tb), "card")
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	check(tb, err)
	ctx, cancel := context.WithCancel(context.WithoutCancel(tb.Context())) // the guest must end first
	served := make(chan error)
	go func() {
		conn, err := listener.AcceptUnix()
		if err == nil {
			err = card.Serve(ctx, conn)
		}
		served <- errors.Join(err, card.Close())
	}()
	tb.Cleanup(func() {
		cancel()
		listener.Close()
		check(tb, <-served)
	})
	return socket
}

func (p *Process) awaitFile(tb testing.TB, path string) {
	tb.Helper()
	for _, err := os.Stat(path); err != nil; _, err = os.Stat(path) {
		select {
		case <-p.ended:
			tb.Fatalf("ended at once: %s", p.script)
		case <-time.After(10 * time.Millisecond):
			if time.Now().After(p.machine.deadline) {
				tb.Fatalf("out of time waiting for %s", path)
			}
		}
	}
}

// Quote joins words into a shell command that passes each one on unchanged.
func Quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		if quoted[i] = word; !plainWord.MatchString(word) {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}

var (
	plainWord = regexp.MustCompile(`^[\w./:,=+-]+$`)
	complaint = regexp.MustCompile(`WARNING: |BUG: |Oops: |Kernel panic|general protection fault`)
)

// Boot starts a guest and waits until it can run scripts, which takes a few seconds.
// A warning or an oops from its kernel fails the test.
func Boot(tb testing.TB, config Config) *Guest {
	tb.Helper()
	Need(tb, "busybox-static", "cpio", "kmod", "xz-utils", "debian-archive-keyring", "iproute2", "pciutils")
	qemu, kernel := Cached(tb, "qemu", recipe("qemu")), Cached(tb, "kernel", recipe("kernel"))
	Build(tb, "test/rig/guestagent")
	var sockets []string
	for _, device := range config.Cards {
		sockets = append(sockets, Emulator(tb, device))
	}
	config.Sockets = append(sockets, config.Sockets...)

	host, dir := Host(tb), TempDir(tb)
	host.deadline = time.Now().Add(cmp.Or(config.Limit, DefaultLimit))
	g := &Guest{&Machine{Dir: dir, name: cmp.Or(config.Name, "guest"), deadline: host.deadline}, filepath.Join(host.Dir, "console")}
	script := fmt.Sprintf("bin=%s dir=%s\n%s", Quote(binDir(tb)), Quote(dir), recipe("init"))
	check(tb, os.WriteFile(filepath.Join(dir, "init"), []byte(script), 0o644))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(host.Dir, "agent")})
	check(tb, err)
	defer listener.Close()

	process := host.Start(tb, "exec "+Quote(config.command(qemu, kernel, binDir(tb), dir)...))
	tb.Cleanup(func() { g.inspect(tb, qemu, kernel) })
	go func() {
		<-process.ended
		listener.Close()
	}()
	check(tb, listener.SetDeadline(g.deadline))
	conn, err := listener.Accept()
	if err == nil {
		check(tb, conn.SetReadDeadline(g.deadline))
		_, err = conn.Read(make([]byte, 1)) // the agent's greeting
	}
	if err != nil {
		tb.Fatalf("the %s did not boot: %v", g.name, err)
	}
	check(tb, conn.SetReadDeadline(time.Time{}))
	g.agent = rpc.NewClient(conn)
	return g
}

// command returns QEMU's command line. It starts in the folder for its console and agent socket.
func (c Config) command(qemu, kernel, bin, share string) []string {
	libraries := qemu + "/usr/lib/x86_64-linux-gnu"
	memory := cmp.Or(c.MemoryMiB, 1024)
	// no_timer_check and the watchdog settings keep a starved host from looking like a broken guest.
	arguments := "console=ttyS0 loglevel=5 panic=-1 oops=panic mitigations=off no_timer_check nowatchdog " +
		"rcupdate.rcu_cpu_stall_suppress=1 cryptomgr.notests init_on_alloc=0 intel_iommu=on iommu.strict=1 " + c.Kernel
	command := []string{
		"env", "QEMU_MODULE_DIR=" + libraries + "/qemu", libraries + "/ld-linux-x86-64.so.2", "--library-path", libraries,
		qemu + "/usr/bin/qemu-system-x86_64", "-L", qemu + "/usr/share/qemu", "-L", qemu + "/usr/share/seabios",
		"-kernel", kernel + "/vmlinuz", "-initrd", kernel + "/initramfs", "-append", arguments,
	}
	add := func(format string, values ...any) {
		command = append(command, strings.Fields(fmt.Sprintf(format, values...))...)
	}
	add("-accel tcg -cpu max -smp %d -m %dM -machine q35,memory-backend=ram", cmp.Or(c.CPUs, 1), memory)
	add("-object memory-backend-memfd,id=ram,size=%dM,share=on", memory) // cards do DMA through this file
	add("-nodefaults -nic none -display none -no-reboot -serial file:console")
	if c.IOMMU {
		add("-device intel-iommu,intremap=on,caching-mode=on") // VFIO needs the first, vfio-user the second
	}
	for n, socket := range c.Sockets {
		add("-device pcie-root-port,id=port%d,chassis=%d", n, n+1)
		add("-device %s", CardDevice(socket, fmt.Sprint("port", n)))
	}
	for n, nic := range c.NICs {
		add("-device virtio-net-pci,netdev=net%d,romfile=,mac=%s", n, nic.MAC)
		add("-netdev dgram,id=net%d,local.type=unix,local.path=%s,remote.type=unix,remote.path=%s", n, nic.guestSocket, nic.relaySocket)
	}
	add("-chardev socket,id=agent,path=agent -device virtio-serial-pci,max_ports=2 -device virtserialport,chardev=agent")
	for _, s := range [][3]string{{"share", share, "off"}, {"usr", "/usr", "on"}, {"modules", kernel + "/lib/modules", "on"}, {"bin", bin, "on"}} {
		command = append(command, "-virtfs", fmt.Sprintf("local,mount_tag=%s,path=%s,readonly=%s,security_model=none,multidevs=remap", s[0], s[1], s[2]))
	}
	return append(command, c.QEMU...)
}

// CardDevice returns the value of QEMU's -device for a card on a bus, for use in [Config.QEMU].
func CardDevice(socket, bus string) string {
	return fmt.Sprintf(`{"driver":"vfio-user-pci","bus":%q,"addr":"0.0","multifunction":true,"x-msg-timeout":60000,`+
		`"socket":{"type":"unix","path":%q}}`, bus, socket)
}

// Console returns the kernel's warnings and errors so far. Run "dmesg" for the rest.
func (g *Guest) Console() string {
	text, _ := os.ReadFile(g.console) // missing if QEMU never started
	return string(text)
}

func (g *Guest) inspect(tb testing.TB, qemu, kernel string) {
	tb.Helper()
	if found := complaint.FindString(g.Console()); found != "" {
		tb.Errorf("the %s's kernel reported %q", g.name, found)
	}
	if tb.Failed() {
		version := func(dir string) string {
			text, _ := os.ReadFile(dir + "/version")
			return strings.TrimSpace(string(text))
		}
		tb.Logf("console of the %s (Linux %s, QEMU %s):\n%s", g.name, version(kernel), version(qemu), tail(g.Console()))
	}
}

// BindVFIO hands a function in the guest to vfio-pci.
func (g *Guest) BindVFIO(tb testing.TB, address string) {
	tb.Helper()
	g.Run(tb, `modprobe -a vfio_pci vfio_iommu_type1
		cd /sys/bus/pci/devices/`+address+`
		echo vfio-pci >driver_override
		[ ! -e driver ] || echo `+address+` >driver/unbind
		echo `+address+` >/sys/bus/pci/drivers_probe`)
}
