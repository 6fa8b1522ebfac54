//go:build linux

package rig

import (
	"crypto/sha256"
	"embed"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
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

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// Root returns the top folder of the repository.
func Root() string { return root() }

var root = sync.OnceValue(func() string {
	dir, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/mlx5/mlx5").Output()
	if err != nil {
		panic(err)
	}
	return strings.TrimSpace(string(dir))
})

// cachePath names something in the cache after everything that went into it.
func cachePath(tb testing.TB, name, inputs string) string {
	tb.Helper()
	dir, err := os.UserCacheDir()
	check(tb, err)
	dir = filepath.Join(dir, "mlx5-rig")
	check(tb, os.MkdirAll(dir, 0o755))
	return filepath.Join(dir, fmt.Sprintf("%s-%.6x", name, sha256.Sum256([]byte(inputs))))
}

// lock keeps other runs of the suite away from path.
func lock(tb testing.TB, path string) (unlock func()) {
	tb.Helper()
	file, err := os.Create(path + ".lock")
	check(tb, err)
	check(tb, unix.Flock(int(file.Fd()), unix.LOCK_EX))
	return func() { file.Close() }
}

func mustRun(tb testing.TB, dir string, command ...string) {
	tb.Helper()
	cmd := exec.CommandContext(tb.Context(), command[0], command[1:]...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		tb.Fatalf("%s: %v\n%s", strings.Join(command, " "), err, output)
	}
}

// Cached returns a folder that a bash script has filled, running the script in it
// only if no earlier run of the suite has. The folder is renamed when complete.
func Cached(tb testing.TB, name, script string) string {
	tb.Helper()
	dir := cachePath(tb, name, script)
	defer lock(tb, dir)()
	if _, err := os.Stat(dir); err != nil {
		partial := dir + ".partial"
		check(tb, os.RemoveAll(partial))
		check(tb, os.Mkdir(partial, 0o755))
		mustRun(tb, partial, "bash", "-euo", "pipefail", "-c", script)
		check(tb, os.Rename(partial, dir))
	}
	return dir
}

// Need makes sure that Debian packages are installed on the host. Root installs the
// missing ones; anyone else gets a failure with the command to run.
func Need(tb testing.TB, packages ...string) {
	tb.Helper()
	installed := func() bool {
		states, err := exec.Command("dpkg-query", append([]string{"-Wf", "${db:Status-Status}\n"}, packages...)...).Output()
		return err == nil && strings.ReplaceAll(string(states), "installed\n", "") == ""
	}
	if installed() {
		return
	}
	install := "apt-get install -qqy --no-install-recommends " + strings.Join(packages, " ")
	if os.Geteuid() != 0 {
		tb.Fatalf("this case needs packages: sudo %s", install)
	}
	defer lock(tb, cachePath(tb, "apt", ""))()
	mustRun(tb, "", "sh", "-c", "apt-get -qq update; DEBIAN_FRONTEND=noninteractive "+install+" -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3")
}

// Unpack returns a folder with the files of Debian packages, without their
// dependencies. It suits packages that would start a service if installed.
func Unpack(tb testing.TB, packages ...string) string {
	tb.Helper()
	return Cached(tb, packages[0], `[ "$(id -u)" != 0 ] || apt-get -qq update || true
		apt-get -qq -o Acquire::Retries=3 -o "APT::Sandbox::User=$(id -un)" download `+strings.Join(packages, " ")+`
		for deb in *.deb; do dpkg -x "$deb" .; rm "$deb"; done`)
}

// binDir is last on every script's PATH. Each checkout has its own.
func binDir(tb testing.TB) string {
	tb.Helper()
	dir := cachePath(tb, "bin", Root())
	check(tb, os.MkdirAll(dir, 0o755))
	return dir
}

var built sync.Map

// build makes a program once for each run of the suite.
func build(tb testing.TB, program, dir string, command func(output string) []string) string {
	tb.Helper()
	output := filepath.Join(binDir(tb), program)
	defer lock(tb, binDir(tb))()
	if _, done := built.Load(output); !done {
		mustRun(tb, dir, command(output)...)
		built.Store(output, true)
	}
	return output
}

// Build compiles the Go command in a folder of the repository, such as "cmd/hcactl",
// statically. Scripts on the host and in guests can then call it by the folder's name.
func Build(tb testing.TB, folder string) (path string) {
	tb.Helper()
	return build(tb, filepath.Base(folder), filepath.Join(Root(), folder), func(output string) []string {
		return []string{"env", "CGO_ENABLED=0", "go", "build", "-buildvcs=false", "-o", output}
	})
}

// BuildC is [Build] for one C file, such as "test/testdata/peer.c", with flags such as "-libverbs".
func BuildC(tb testing.TB, file string, flags ...string) (path string) {
	tb.Helper()
	Need(tb, "gcc", "libc6-dev")
	return build(tb, strings.TrimSuffix(filepath.Base(file), ".c"), Root(), func(output string) []string {
		return append([]string{"gcc", "-O2", "-Wall", "-Werror", "-o", output, file}, flags...)
	})
}

// TempDir is like t.TempDir, but short enough to hold unix sockets and open to a guest's users.
func TempDir(tb testing.TB) string {
	tb.Helper()
	dir, err := os.MkdirTemp("/tmp", "rig") //nolint:usetesting // t.TempDir holds the test's name
	check(tb, err)
	tb.Cleanup(func() { os.RemoveAll(dir) })
	check(tb, os.Chmod(dir, 0o777))
	return dir
}
