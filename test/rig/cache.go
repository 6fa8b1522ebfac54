//go:build linux

package rig

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

//go:embed recipes
var recipes embed.FS

func recipe(name string) string {
	text, err := recipes.ReadFile("recipes/" + name + ".sh")
	if err != nil {
		panic(err)
	}
	return string(text)
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Root returns the top folder of the repository.
func Root() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Join(file, "../../..")
}

// cachePath names something in the cache after everything that went into it.
func cachePath(t testing.TB, name, inputs string) string {
	t.Helper()
	dir, err := os.UserCacheDir()
	check(t, err)
	dir = filepath.Join(dir, "mlx5-rig")
	check(t, os.MkdirAll(dir, 0o755))
	return filepath.Join(dir, fmt.Sprintf("%s-%.6x", name, sha256.Sum256([]byte(inputs))))
}

// lock keeps other runs of the suite away from path.
func lock(t testing.TB, path string) (unlock func()) {
	t.Helper()
	file, err := os.Create(path + ".lock")
	check(t, err)
	check(t, unix.Flock(int(file.Fd()), unix.LOCK_EX))
	return func() { file.Close() }
}

func mustRun(t testing.TB, dir string, command ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", strings.Join(command, " "), err, output)
	}
}

// Cached returns a folder that a bash script has filled, running the script in it
// only if no earlier run of the suite has. The folder is renamed when complete.
func Cached(t testing.TB, name, script string) string {
	t.Helper()
	dir := cachePath(t, name, script)
	defer lock(t, dir)()
	if _, err := os.Stat(dir); err != nil {
		partial := dir + ".partial"
		check(t, os.RemoveAll(partial))
		check(t, os.Mkdir(partial, 0o755))
		mustRun(t, partial, "bash", "-euo", "pipefail", "-c", script)
		check(t, os.Rename(partial, dir))
	}
	return dir
}

// Need makes sure that Debian packages are installed on the host. Root installs the
// missing ones; anyone else gets a failure with the command to run.
func Need(t testing.TB, packages ...string) {
	t.Helper()
	installed := func() bool {
		states, err := exec.Command("dpkg-query", append([]string{"-Wf", "${db:Status-Status}\n"}, packages...)...).Output()
		return err == nil && strings.ReplaceAll(string(states), "installed\n", "") == ""
	}
	if installed() {
		return
	}
	install := "apt-get install -qqy --no-install-recommends " + strings.Join(packages, " ")
	if os.Geteuid() != 0 {
		t.Fatalf("this case needs packages: sudo %s", install)
	}
	defer lock(t, cachePath(t, "apt", ""))()
	mustRun(t, "", "sh", "-c", "apt-get -qq update; DEBIAN_FRONTEND=noninteractive "+install+" -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3")
}

// Unpack returns a folder with the files of Debian packages, without their
// dependencies. It suits packages that would start a service if installed.
func Unpack(t testing.TB, packages ...string) string {
	t.Helper()
	return Cached(t, packages[0], `[ "$(id -u)" != 0 ] || apt-get -qq update || true
		apt-get -qq -o Acquire::Retries=3 -o "APT::Sandbox::User=$(id -un)" download `+strings.Join(packages, " ")+`
		for deb in *.deb; do dpkg -x "$deb" .; rm "$deb"; done`)
}

// binDir is first on every script's PATH. Each checkout has its own.
func binDir(t testing.TB) string {
	t.Helper()
	dir := cachePath(t, "bin", Root())
	check(t, os.MkdirAll(dir, 0o755))
	return dir
}

var built sync.Map

// build makes a program once for each run of the suite.
func build(t testing.TB, program, dir string, command func(output string) []string) string {
	t.Helper()
	output := filepath.Join(binDir(t), program)
	defer lock(t, binDir(t))()
	if _, done := built.Load(output); !done {
		mustRun(t, dir, command(output)...)
		built.Store(output, true)
	}
	return output
}

// Build compiles the Go command in a folder of the repository, such as "cmd/hcactl",
// statically. Scripts on the host and in guests can then call it by the folder's name.
func Build(t testing.TB, folder string) (path string) {
	t.Helper()
	return build(t, filepath.Base(folder), filepath.Join(Root(), folder), func(output string) []string {
		return []string{"env", "CGO_ENABLED=0", "go", "build", "-buildvcs=false", "-o", output}
	})
}

// BuildC is [Build] for one C file, such as "test/testdata/peer.c", with flags such as "-libverbs".
func BuildC(t testing.TB, file string, flags ...string) (path string) {
	t.Helper()
	Need(t, "gcc", "libc6-dev")
	return build(t, strings.TrimSuffix(filepath.Base(file), ".c"), Root(), func(output string) []string {
		return append([]string{"gcc", "-O2", "-Wall", "-Werror", "-o", output, file}, flags...)
	})
}

// TempDir is like t.TempDir, but short enough to hold unix sockets and open to a guest's users.
func TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp("/tmp", "rig") //nolint:usetesting // t.TempDir holds the test's name
	check(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	check(t, os.Chmod(dir, 0o777))
	return dir
}
