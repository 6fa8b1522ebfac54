package main

import (
	"bufio"
	"bytes"
	"context"
	"io"
	"runtime"
	"testing"
	"time"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

func TestForward(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the emulator needs Linux")
	}
	const flows = 200
	lan, next := emu.NewLAN(), hca.MAC{2, 5: 3}
	p, _ := pt.Open(t, emu.Config{LAN: lan}, port.Config{})
	own, sent := p.Config().MAC, make(chan []byte, flows)
	defer lan.Tap(func(frame []byte) bool {
		sent <- bytes.Clone(frame)
		return true
	})()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	reader, writer := io.Pipe()
	go func() { writer.CloseWithError(run(ctx, p, 2, next, writer)) }()
	lines := bufio.NewScanner(reader)
	lines.Scan()

	frame := func(to, from hca.MAC, flow byte) []byte { // IPv4 and UDP, with flow as the source address
		return append(append(append(to[:], from[:]...), 8, 0, 0x45, 0, 0, 46, 0, 0, 0, 0, 1, 17, 0, 0, 192, 0, 2, flow), make([]byte, 30)...)
	}
	wanted := map[string]bool{}
	for flow := range byte(flows) {
		lan.Inject(frame(own, hca.MAC{2, 5: 1}, flow))
		wanted[string(frame(next, own, flow))] = true
	}
	for len(wanted) > 0 {
		select {
		case got := <-sent:
			if !wanted[string(got)] {
				t.Fatalf("sent %x", got)
			}
			delete(wanted, string(got))
		case <-time.After(pt.Patience):
			t.Fatalf("%d frames were not forwarded", len(wanted))
		}
	}
	stop()
	if lines.Scan(); lines.Text() != "frames forwarded by each queue: [100 100]; dropped: 0" || lines.Scan() || lines.Err() != nil {
		t.Error(lines.Text(), lines.Err())
	}
}
