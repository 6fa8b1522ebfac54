//go:build linux

package test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/test/rig"
)

// crossFlags spare the builds some work, and have compilers give way to tests, which have deadlines.
const crossFlags = "GOFLAGS=-trimpath -gcflags=all=-dwarf=false -ldflags=-w -toolexec=nice"

// TestArch runs the driver on the other processors, and checks it for the other systems.
func TestArch(t *testing.T) {
	rig.Need(t, "qemu-user-static")
	// The kernel cannot start another processor's program, and a peer of ours also shows that the two can talk.
	peer := filepath.Join(t.TempDir(), "peer")
	inRoot(t, nil, "go", "test", "-c", "-o", peer, "./pkg/qp")
	for _, target := range []struct{ arch, emulator string }{
		{"arm64", "qemu-aarch64-static"},
		{"ppc64le", "qemu-ppc64le-static -p 65536"}, // with pages of 64 KiB
		{"ppc64", "qemu-ppc64-static"},
		{"386", "env"}, // Go's 386 programs crash under Debian 12's emulator
	} {
		t.Run(target.arch, func(t *testing.T) {
			hcactl, env := filepath.Join(t.TempDir(), "hcactl"), []string{"GOARCH=" + target.arch, "GOGC=400", crossFlags}
			inRoot(t, env, "go", "build", "-o", hcactl, "./cmd/hcactl")
			t.Run("instructions", func(t *testing.T) { checkInstructions(t, target.arch, hcactl) })
			t.Run("selftest", func(t *testing.T) {
				rig.Contains(t, inRoot(t, nil, append(strings.Fields(target.emulator), hcactl, "selftest", "--device", "emu")...), " 0 failed")
			})
			t.Run("tests", func(t *testing.T) {
				inRoot(t, append(env, "MLX5_TEST_PEER_PROGRAM="+peer), "go", "test", "-p=3", "-short", "-vet=off", "-count=1", "-exec", target.emulator, "./...")
			})
		})
	}
	t.Run("amd64", func(t *testing.T) {
		checkInstructions(t, "amd64", rig.Build(t, "cmd/hcactl"))
	})
	for _, system := range []string{"darwin", "windows"} {
		t.Run(system, func(t *testing.T) {
			checkTypes(t, system)
			checkUnsupported(t, system)
		})
	}
}

// inRoot runs a command that must succeed in the driver's module, and returns its output.
func inRoot(t *testing.T, env []string, command ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir, cmd.Env = rig.Root(), slices.Concat(os.Environ(), env, []string{"CGO_ENABLED=0"})
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(command, " "), err, output)
	}
	return string(output)
}
