//go:build linux

package test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/test/rig"
)

// yielding has compilers give way to tests, which have deadlines.
const yielding = "-toolexec=nice"

// TestArch runs the driver on the other processors, and builds it for the other systems.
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
			hcactl, env := filepath.Join(t.TempDir(), "hcactl"), []string{"GOARCH=" + target.arch, "GOGC=400", "GOFLAGS=-trimpath -gcflags=all=-dwarf=false -ldflags=-w " + yielding}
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
			// Nothing is run, so optimising would only take time.
			inRoot(t, []string{"GOOS=" + system, "GOGC=400"}, "go", "build", yielding, "-gcflags=all=-N -l -dwarf=false", "./pkg/...")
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

// checkUnsupported cannot run another system's program. So it builds, for this one, the files that the other is given.
func checkUnsupported(t *testing.T, system string) {
	t.Helper()
	files := func(system string) []string {
		const format = `{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}`
		return strings.Split(inRoot(t, []string{"GOOS=" + system}, "go", "list", "-f", format, "./pkg/...", "./internal/..."), "\n")
	}
	dir, ours, theirs, replace := t.TempDir(), files("linux"), files(system), map[string]string{}
	write := func(path string, data []byte, err error) {
		if err == nil {
			err = os.WriteFile(path, data, 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, file := range ours {
		if !slices.Contains(theirs, file) {
			replace[file] = ""
		}
	}
	for _, file := range theirs {
		if !slices.Contains(ours, file) {
			source, err := os.ReadFile(file)
			replace[file] = filepath.Join(dir, strings.ReplaceAll(file, "/", "_"))
			write(replace[file], []byte(strings.Replace(string(source), "//go:build", "//", 1)), err)
		}
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replace})
	write(filepath.Join(dir, "overlay"), overlay, err)
	output := inRoot(t, nil, "go", "run", "-overlay", filepath.Join(dir, "overlay"), "test/testdata/unsupported.go")
	if strings.Count(output, "unsupported: true") != 2 {
		t.Error(output)
	}
}
