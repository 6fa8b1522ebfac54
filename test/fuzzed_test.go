//go:build linux

package test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/test/rig"
)

// TestFuzzed checks that each parser of outside bytes has a fuzz target. test/fuzz runs them.
func TestFuzzed(t *testing.T) {
	for _, parser := range []struct{ reads, folder, target string }{
		{"RoCE and InfiniBand frames", "pkg/wire", "FuzzDecode"},
		{"frames that reach the emulator", "pkg/emu", "FuzzFrames"},
		{"MADs and RMPP", "pkg/mad", "FuzzAgent"},
		{"a fabric's answers", "pkg/mad/fabric", "FuzzDiscover"},
		{"the connection manager's messages", "pkg/rdma", "FuzzMessage"},
		{"PMI", "internal/pmi", "FuzzParse"},
		{"vfio-user", "internal/vfiouser", "FuzzServe"},
		{"error completions", "pkg/cq", "FuzzDecodeError"},
		{"a ring of completions", "internal/stress", "FuzzCompletions"},
		{"pasted dumps", "pkg/dump", "FuzzParsers"},
		{"endpoints", "pkg/qp", "FuzzEndpoint"},
		{"perftest's exchange", "pkg/perf", "FuzzExchange"},
	} {
		files, _ := filepath.Glob(filepath.Join(rig.Root(), parser.folder, "*_test.go")) // fails only for a bad pattern
		found := false
		for _, file := range files {
			source, err := os.ReadFile(file)
			found = found || err == nil && strings.Contains(string(source), "\nfunc "+parser.target+"(f *testing.F)")
		}
		if !found {
			t.Errorf("%s has no %s for %s", parser.folder, parser.target, parser.reads)
		}
	}
}
