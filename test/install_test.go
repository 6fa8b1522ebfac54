//go:build linux

package test

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/test/rig"
)

// TestInstall gets hcactl and the library as a user does, from a repository of the working tree's files.
func TestInstall(t *testing.T) {
	const module = "github.com/mlx5/mlx5"
	host := rig.Host(t)
	// Git is told that the module's address is this folder. The module cache is the case's own, so that
	// its made-up version reaches no other build. It fills from the usual one before it asks the network.
	host.Run(t, "cd "+rig.Quote(rig.Root())+"; GOWORK=off go mod download")
	settings := strings.Split(host.Run(t, "go env GOMODCACHE GOPROXY"), "\n")
	environment := rig.Quote("export", "GOWORK=off", "CGO_ENABLED=0", "GOFLAGS=-modcacherw -trimpath", "GOPRIVATE="+module, "GOSUMDB=off",
		"GOBIN="+host.Dir+"/bin", "GOMODCACHE="+host.Dir+"/modules", "GOPROXY=file://"+settings[0]+"/cache/download,"+settings[1],
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+host.Dir+"/origin.insteadOf", "GIT_CONFIG_VALUE_0=https://"+module,
		"GIT_ALLOW_PROTOCOL=file") + "\n"
	run := func(t *testing.T, script string) string {
		t.Helper()
		return rig.Host(t).Run(t, environment+"cd "+host.Dir+"\n"+script) // each build has a time limit of its own
	}
	run(t, fmt.Sprintf(`mkdir origin; (cd %s; git ls-files -zco --exclude-standard | tar -c --null --ignore-failed-read -T -) | tar -xC origin
		cd origin; git init -q; git add -A; git -c user.name=test -c user.email=test@example.com commit -qm test; git tag v0.9.9`, rig.Quote(rig.Root())))
	works := func(t *testing.T, hcactl string) {
		t.Helper()
		rig.Contains(t, run(t, "cd /; "+hcactl+" --version"), "hcactl version v0.9.9\n")
		rig.Contains(t, run(t, "cd /; env -i "+hcactl+" selftest --device emu"), " 0 failed")
	}

	t.Run("go", func(t *testing.T) {
		run(t, "go install "+module+"/cmd/hcactl@latest")
		works(t, host.Dir+"/bin/hcactl")
	})

	t.Run("archive", func(t *testing.T) {
		run(t, "origin/scripts/release dist amd64; cd dist; sha256sum -c SHA256SUMS; tar -xf hcactl-v0.9.9-linux-amd64.tar.gz")
		folder := filepath.Join(host.Dir, "dist/hcactl-v0.9.9-linux-amd64")
		works(t, folder+"/hcactl")
		binary, err := elf.Open(folder + "/hcactl")
		if err != nil {
			t.Fatal(err)
		}
		defer binary.Close()
		if binary.Section(".interp") != nil || binary.Section(".dynamic") != nil {
			t.Error("the binary is not static")
		}
		run(t, "cd "+folder+"; ls LICENSE deploy/alerts.yml docs/hcactl.md licenses/github.com/spf13/cobra/*; bash -n completions/hcactl.bash")
		run(t, "origin/scripts/release again amd64; cmp again/SHA256SUMS dist/SHA256SUMS")
	})

	t.Run("library", func(t *testing.T) {
		if err := os.CopyFS(filepath.Join(host.Dir, "user"), os.DirFS("testdata/user")); err != nil {
			t.Fatal(err)
		}
		output := run(t, "cd user; go mod init example.com/user; go get "+module+"@v0.9.9; go get -t .; go test -v")
		rig.Contains(t, output, "--- PASS: TestWrite")
	})
}
