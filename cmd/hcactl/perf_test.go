package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"regexp"
	"strings"
	"testing"
)

func TestPerfOptions(t *testing.T) {
	t.Setenv("MLX5_DEVICE", "emu:vf")
	for _, c := range []struct {
		args   string
		status int
		says   string
	}{
		{"write --loopback -s 2k -n 10 -q 2 -F -c rc", exitFine, `(?s)emulated card.*BW average\[MiB/sec\].*\n 2048 +20 `},
		{"atomic --loopback -n 5 -A cmp_and_swap --report_gbits", exitFine, `Gb/sec.*\n 8 +5 `},
		{"send --loopback --latency -n 5 -I 0", exitFine, `t_typical.*\n 2 +5 `},
		{"write --loopback -n 0", exitUsage, "--iters cannot be 0"},
		{"write --loopback -s 1KiB -n 1", exitFine, `\n 1024 +1 `},
		{"write --loopback -s 2G", exitUsage, "1024M"},
		{"write --loopback -c UD", exitUsage, "only RC"},
		{"write --loopback 127.0.0.1", exitUsage, "no host"},
		{"read --loopback -I 10", exitUsage, "inline"},
		{"atomic --loopback -A swap", exitUsage, "CMP_AND_SWAP"},
	} {
		status, stdout, stderr := runTool(t, strings.Fields("perf "+c.args)...)
		if status != c.status || !regexp.MustCompile(c.says).MatchString(stdout+stderr) {
			t.Errorf("%q: status %d\n%s%s", c.args, status, stdout, stderr)
		}
	}
}

func TestPerfBetweenTwoCards(t *testing.T) {
	args := "perf read -s 3000 -n 7 -u 20 --json -d emu:vf,lan=" + t.TempDir()
	var served bytes.Buffer
	progress, stderr := io.Pipe()
	ended := make(chan int)
	go func() {
		status := run(t.Context(), strings.Fields(args+" --bind_source_ip 127.0.0.1 -p 0"), nil, &served, stderr)
		stderr.Close()
		ended <- status
	}()
	waiting, _ := bufio.NewReader(progress).ReadString('\n') // an empty line fails below
	go func() { _, _ = io.Copy(io.Discard, progress) }()
	_, port, _ := strings.Cut(waiting, "127.0.0.1:")
	status, stdout, problem := runTool(t, strings.Fields(args+" 127.0.0.1 -p "+port)...)
	if status != exitFine || <-ended != exitFine {
		t.Fatal(waiting, problem)
	}
	for _, output := range []string{stdout, served.String()} {
		var report perfReport
		if err := json.Unmarshal([]byte(output), &report); err != nil || !report.Emulated || len(report.Results) != 1 || report.Results[0].Iterations != 7 {
			t.Errorf("%v in %s", err, output)
		}
	}
}
