package main

import (
	"strings"
	"testing"

	"github.com/mlx5/mlx5/pkg/vfio"
)

// None of these gets as far as a device. The guest case "ops" runs the commands for real.
func TestSetupCommandsRefuseWrongUsage(t *testing.T) {
	for command, words := range map[string]string{
		"bind":                     "the usage is",
		"bind nosuch --vfs 0":      "count from 1",
		"unbind a b":               "the usage is",
		"doctor --device emu":      "needs no set-up",
		"doctor nosuch -d nosuch2": "once",
	} {
		var out strings.Builder
		if status := run(t.Context(), strings.Fields(command), nil, &out, &out); status != exitUsage || !strings.Contains(out.String(), words) {
			t.Errorf("%s: status %d, %q", command, status, &out)
		}
	}
}

func TestListEscapesOutsideText(t *testing.T) {
	var out strings.Builder
	printFunctions(&out, []vfio.Function{{
		Address: "0000:3b:00.2", Model: "ConnectX-6 Dx", VF: true, Parent: "0000:3b:00.0", Interfaces: []string{"a\x1b[2J"},
		Group: 7, NUMANode: -1, Link: vfio.Link{Speed: 2.5, Width: 8}, Holders: []vfio.Process{{PID: 9, Command: "b\tc"}},
	}})
	_, row, _ := strings.Cut(out.String(), "\n")
	const want = `0000:3b:00.2 ConnectX-6 Dx VF of 0000:3b:00.0 - a\x1b[2J 7 - 2.5 GT/s x8 "b\tc" (pid 9)`
	if got := strings.Join(strings.Fields(row), " "); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}
