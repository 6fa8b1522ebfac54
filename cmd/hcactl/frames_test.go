package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
)

// firstWrite closes its channel when it is first written to.
type firstWrite struct {
	bytes.Buffer
	written chan struct{}
}

func (w *firstWrite) Write(p []byte) (int, error) {
	if w.Len() == 0 {
		close(w.written)
	}
	return w.Buffer.Write(p)
}

// captureWhile returns the file that capture writes while generate runs on the same LAN.
func captureWhile(t *testing.T, captureArgs, generateArgs string, stdin io.Reader) []byte {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), pt.Patience)
	defer cancel()
	var file, report, problem bytes.Buffer
	device, progress, status := "emu,probe=0,lan="+t.TempDir(), &firstWrite{written: make(chan struct{})}, make(chan int)
	go func() {
		status <- run(ctx, append([]string{"capture", "-w", "-", "-d", device + ",addr=192.0.2.1/24"}, strings.Fields(captureArgs)...), nil, &file, progress)
	}()
	<-progress.written
	sent := run(ctx, append([]string{"generate", "--json", "-d", device + ",addr=192.0.2.2/24"}, strings.Fields(generateArgs)...), stdin, &report, &problem)
	if <-status != exitFine || sent != exitFine || !json.Valid(report.Bytes()) || !strings.Contains(progress.String(), "; 0 dropped") {
		t.Fatalf("capture: %s\ngenerate: %s%s", progress, &report, &problem)
	}
	return file.Bytes()
}

func TestCaptureAndGenerate(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the emulator needs Linux")
	}
	file := captureWhile(t, "-c 30 udp dst port 7", "--to 192.0.2.1:7 --size 300 --flows 3 --rate 1k --count 30", nil)
	frames, err := parseCapture(file)
	if pt.Check(t, err); len(frames) != 30 {
		t.Fatalf("%d frames", len(frames))
	}
	for i, frame := range frames {
		udp, _ := gopacket.NewPacket(frame, layers.LinkTypeEthernet, gopacket.Default).TransportLayer().(*layers.UDP)
		if len(frame) != 300 || udp == nil || int(udp.SrcPort) != firstSourcePort+i%3 {
			t.Fatalf("frame %d is %x", i, frame)
		}
	}
	again, err := parseCapture(captureWhile(t, "-c 60 udp", "--read - --count 60", bytes.NewReader(file)))
	if err != nil || !slices.EqualFunc(again, append(frames, frames...), bytes.Equal) {
		t.Errorf("replaying gave %d frames, %v", len(again), err)
	}
}

func TestCaptureWithoutCounters(t *testing.T) {
	p, card := pt.Open(t, emu.Config{}, port.Config{})
	card.InterceptCommands(func(c emu.Command) emu.CommandFault {
		if c.Name == "ALLOC_Q_COUNTER" {
			return emu.CommandFault{Status: 8}
		}
		return emu.CommandFault{}
	})
	var file, report bytes.Buffer
	o := capture{app: &app{stdout: &file, stderr: &report}, path: "-", duration: time.Millisecond, buffer: 1}
	if err := o.run(t.Context(), p, nil); err != nil || !strings.Contains(report.String(), "0 bytes; drops were not counted") {
		t.Errorf("%v: %s", err, &report)
	}
}

// captureFiles returns a pcap and a pcapng file of frames of zeros.
func captureFiles(tb testing.TB, link layers.LinkType, captured, length int) (classic, ng []byte) {
	tb.Helper()
	var first, second bytes.Buffer
	old := pcapgo.NewWriter(&first)
	pt.Check(tb, old.WriteFileHeader(65535, link))
	w, err := pcapgo.NewNgWriter(&second, link)
	pt.Check(tb, err)
	for range 2 {
		info := gopacket.CaptureInfo{Timestamp: time.Unix(1, 0), CaptureLength: captured, Length: length}
		pt.Check(tb, old.WritePacket(info, make([]byte, captured)))
		pt.Check(tb, w.WritePacket(info, make([]byte, captured)))
	}
	pt.Check(tb, w.Flush())
	return first.Bytes(), second.Bytes()
}

func TestBadCaptureFiles(t *testing.T) {
	refused := func(want string, files ...[]byte) {
		t.Helper()
		for _, file := range files {
			var problem bytes.Buffer
			status := run(t.Context(), strings.Fields("generate -d emu -r - -c 1"), bytes.NewReader(file), io.Discard, &problem)
			if status != exitFailed || !strings.Contains(problem.String(), want) {
				t.Errorf("status %d and %q in place of %q", status, &problem, want)
			}
		}
	}
	both := func(classic, ng []byte) [][]byte { return [][]byte{classic, ng} }
	refused("neither a pcap nor", nil, []byte("some text\n"))
	refused("not Ethernet", both(captureFiles(t, layers.LinkTypeLinuxSLL, 60, 60))...)
	refused("only 60 of its 100 bytes", both(captureFiles(t, layers.LinkTypeEthernet, 60, 100))...)
	if runtime.GOOS == "linux" {
		refused("raise its mtu", both(captureFiles(t, layers.LinkTypeEthernet, 2000, 2000))[0])
	}
	classic, ng := captureFiles(t, layers.LinkTypeEthernet, 60, 60)
	refused("no frames", classic[:24])
	for cut := 1; cut < 76; cut++ {
		refused("cut short", classic[:len(classic)-cut], ng[:len(ng)-cut])
	}
}

func TestFrameCommandsUsage(t *testing.T) {
	for _, line := range []string{
		"generate -d emu --count 1", "generate -d emu --to-mac 02:00:00:00:00:01", "generate -d emu --to ::1 --count 1 --forever",
		"generate -d emu --to nowhere -c 1", "generate -d emu --to ::1 -c 1 --rate fast", "generate -d emu --read x --size 64 -c 1",
		"capture -d emu", "capture -d emu -w - not tcp", "capture -d emu -w - --buffer 0",
	} {
		if status := run(t.Context(), strings.Fields(line), nil, io.Discard, io.Discard); status != exitUsage {
			t.Errorf("%s: status %d", line, status)
		}
	}
}

func FuzzParseCapture(f *testing.F) {
	classic, ng := captureFiles(f, layers.LinkTypeEthernet, 60, 60)
	f.Add(classic)
	f.Add(ng)
	f.Fuzz(func(t *testing.T, file []byte) {
		if frames, _ := parseCapture(file); len(slices.Concat(frames...)) > len(file) {
			t.Errorf("%d frames hold more than the file", len(frames))
		}
	})
}
