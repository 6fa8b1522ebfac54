package main

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// runTool runs hcactl in this process.
func runTool(t *testing.T, args ...string) (status int, stdout, stderr string) {
	t.Helper()
	var out, errs bytes.Buffer
	status = run(t.Context(), args, strings.NewReader(""), &out, &errs)
	return status, out.String(), errs.String()
}

func TestSelftestReportsAndTraces(t *testing.T) {
	trace := filepath.Join(t.TempDir(), "trace")
	status, stdout, stderr := runTool(t, "selftest", "--device", "emu:vf", "--json", "--trace", trace)
	var report struct {
		OK, Emulated bool
		Checks       []struct{ Name, Status, Detail string }
	}
	if err := json.Unmarshal([]byte(stdout), &report); err != nil || status != exitFine || stderr != "" || !report.OK || !report.Emulated || len(report.Checks) < 20 {
		t.Fatalf("status %d, %v\n%s%s", status, err, stdout, stderr)
	}
	recorded, err := os.ReadFile(trace)
	if err != nil || !bytes.Contains(recorded, []byte(`"command":"INIT2RTR_QP"`)) || !bytes.Contains(recorded, []byte(`"command":"DISABLE_HCA"`)) {
		t.Errorf("the trace has %d bytes: %v", len(recorded), err)
	}
}

func TestExitStatusesAndMessages(t *testing.T) {
	t.Setenv("MLX5_DEVICE", "emu:cx4lx")
	for _, c := range []struct {
		args   string
		status int
		says   string
	}{
		{"info", exitFine, "ConnectX-4 Lx"},
		{"info", exitFine, emulatedNotice},
		{"info --json", exitFine, `"emulated": true`},
		{"info -d 3b:00", exitUsage, `"3b:00"`},
		{"info -d emu,vlan=5000", exitUsage, "vlan"},
		{"info -d emu,colour=\x1b[31m", exitUsage, "colour"},
		{"info --colour", exitUsage, "unknown flag"},
		{"info extra", exitUsage, "extra"},
		{"info 3b:00.2", exitUsage, "named with --device"},
		{"bind", exitUsage, "missing; the usage is hcactl bind ADDRESS"},
		{"decode cqe 00 11", exitUsage, "the usage is hcactl decode cqe [FILE]"},
		{"info -d emu:cx5", exitUsage, "the profiles are"},
		{"info -d emu,loss=some", exitUsage, `"loss"`},
		{"inf0", exitUsage, "unknown command"},
		{"selftst", exitUsage, "\n  selftest\nSee"},
		{"selftest -d ffff:ff:1f.7", exitFailed, "FAIL  bring-up"},
		{"selftest --trace /", exitFailed, "is a directory"},
	} {
		status, stdout, stderr := runTool(t, strings.Fields(c.args)...)
		if all := stdout + stderr; status != c.status || !strings.Contains(all, c.says) || strings.Contains(all, "\x1b") || (status == exitFine) != (stderr == "") {
			t.Errorf("%q: status %d\n%s", c.args, status, all)
		}
	}
}

func TestPrintable(t *testing.T) {
	if got, want := printable("né\x1b[2J\xff\n\u202e\"x\""), `né\x1b[2J\xff\n\u202e"x"`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
