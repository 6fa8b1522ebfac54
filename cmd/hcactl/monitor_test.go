package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func wantRun(t *testing.T, input, args string, status int, says ...string) (stdout string) {
	t.Helper()
	var out, errs bytes.Buffer
	got := run(t.Context(), strings.Fields(args), strings.NewReader(input), &out, &errs)
	all := strings.Join(strings.Fields(out.String()+errs.String()), " ")
	for _, part := range says {
		if got != status || !strings.Contains(all, part) || strings.Contains(all, "\x1b") {
			t.Errorf("%s: status %d, want %d and %q:\n%s%s", args, got, status, part, &out, &errs)
		}
	}
	return out.String()
}

func TestDecode(t *testing.T) {
	completion := strings.Repeat("00", 54) + "8813080012340007" + "00d2"
	const acknowledgement = "0002 0002 0007 0001 1100ffff 00001234 00000063 62000000 00000000"
	file := filepath.Join(t.TempDir(), "dump")
	if err := os.WriteFile(file, []byte(completion), 0o600); err != nil {
		t.Fatal(err)
	}
	wantRun(t, "", "decode cqe "+file, exitFine, "remote access error", "write, at index 7", "0x1234 (4660)")
	wantRun(t, completion, "decode cqe --json", exitFine, `"syndrome": 19`, `"vendor_syndrome": 136`, `"qpn": 4660`, `"wqe_counter": 7`, `"meaning": "remote`)
	wantRun(t, completion[2:], "decode cqe", exitFailed, "too short")
	wantRun(t, "synd 0x10: High temperature", "decode health --json", exitFine, `"syndrome": 16`, `"meaning": "the card is too hot"`)
	wantRun(t, "rfr 1\nassert_var[0] 0x1\ntime 86400\nrfr 1\nsynd 0x1", "decode health", exitFine, "1970-01-02", "asks for a reset")
	wantRun(t, acknowledgement, "decode packet --link IB --json", exitFine, `"opcode": 17`, `"dest_qp": 4660`, `"psn": 99`, `"icrc_ok": false`)
	wantRun(t, acknowledgement, "decode packet --link ib", exitFine, "access is denied", "WRONG")
	wantRun(t, acknowledgement, "decode packet --link fddi", exitUsage, "neither ethernet nor ib")
}

func TestInfoShowsThePort(t *testing.T) {
	wantRun(t, "", "info -d emu", exitFine, "Speed 100 Gb/s", "QSFP28, Emulated EMU-CABLE", "chip 48 °C", "Pause receive on, transmit on",
		"PFC priorities receive none", "Trust pcp", "reacts at priorities all")
	wantRun(t, "", "info -d emu --json", exitFine, `"mbps": 100000`, `"trust": "pcp"`, `"pfc_receive": []`)
	wantRun(t, "", "info -d emu:ib", exitFine, "100 Gb/s (4x EDR)", "MTU 4096", "chip 48 °C")
	for _, profile := range []string{"cx6dx", "cx4lx", "vf", "ib"} {
		if out := wantRun(t, "", "info -d emu:"+profile, exitFine, "Speed"); strings.Contains(out, "Not read") {
			t.Error(out)
		}
	}
}

func TestServeAndTop(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	progress, stderr := io.Pipe()
	status := make(chan int, 1)
	go func() {
		defer stderr.Close()
		status <- run(ctx, []string{"serve", "-d", "emu", "--listen", "127.0.0.1:0"}, nil, io.Discard, stderr)
	}()
	var address string
	for lines := bufio.NewScanner(progress); address == "" && lines.Scan(); {
		_, address, _ = strings.Cut(strings.TrimSuffix(lines.Text(), "/metrics"), "http://")
	}
	if address == "" {
		t.Fatal("status", <-status)
	}
	wantRun(t, "", "top -n 1 -i 10ms "+address, exitFine, emulatedNotice, "working", "healthy, 48 °C", "RDMA in 0.000 Gb/s")
	var report struct {
		Cards []struct {
			PerSecond map[string]float64 `json:"per_second"`
		}
	}
	out := wantRun(t, "", "top -n 1 -i 10ms --json http://"+address+"/", exitFine, "gauges")
	if err := json.Unmarshal([]byte(out), &report); err != nil || len(report.Cards) != 1 || len(report.Cards[0].PerSecond) < 50 {
		t.Errorf("%v\n%s", err, out)
	}
	wantRun(t, "", "serve -d emu --listen "+address, exitFailed, "listen tcp")
	wantRun(t, "", "serve -d emu --listen 9415", exitUsage, "HOST:PORT")
	wantRun(t, "", "top ftp://"+address, exitUsage, "not a URL")
	wantRun(t, "", "top -i 0 "+address, exitUsage, "--interval")
	if stop(); <-status != exitFine {
		t.Error("an interrupt is a failure")
	}
}

func TestTopEscapesAndLeavesGaps(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "# TYPE mlx5_link_downed_total counter\nmlx5_link_downed_total{device=\"\x1b[2J\"} 3\n")
	}))
	defer server.Close()
	wantRun(t, "", "top -n 1 -i 10ms "+server.URL, exitFine, `\x1b[2J`, "RDMA in - Gb/s", "link_downed 3, 0.0 a second")
}

func TestCompletionAndVersion(t *testing.T) {
	wantRun(t, "", "completion bash", exitFine, "__start_hcactl")
	wantRun(t, "", "__complete decode c", exitFine, "cqe")
	wantRun(t, "", "__complete info --device emu:", exitFine, "emu:cx4lx", "emu:ib")
	wantRun(t, "", "--version", exitFine, "hcactl version")
}

func TestManualListsEveryCommand(t *testing.T) {
	manual, err := os.ReadFile("../../docs/hcactl.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, newCommand := range commands {
		if name := newCommand(&app{}).Name(); !bytes.Contains(manual, []byte("| `"+name)) {
			t.Errorf("docs/hcactl.md has no row for %s", name)
		}
	}
}
