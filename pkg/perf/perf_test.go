package perf_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/perf"
	"github.com/mlx5/mlx5/pkg/port"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type hosts struct {
	client, server *port.Port
	clientCard     *emu.Card
	serverCard     *emu.Card
}

func twoHosts(t *testing.T) (h hosts) {
	t.Helper()
	lan, macs := emu.NewLAN(), []hca.MAC{{2, 5: 1}, {2, 5: 2}}
	known := map[netip.Addr]hca.MAC{port.LinkLocal(macs[0]): macs[0], port.LinkLocal(macs[1]): macs[1]}
	h.client, h.clientCard = porttest.Open(t, emu.Config{LAN: lan}, port.Config{MAC: macs[0], Neighbours: known})
	h.server, h.serverCard = porttest.Open(t, emu.Config{LAN: lan, Profile: "cx4lx"}, port.Config{MAC: macs[1], Neighbours: known, MTU: 9000})
	return h
}

type outcome struct {
	results []perf.Result
	err     error
}

func (h hosts) run(clientCtx, serverCtx context.Context, clientConfig, serverConfig perf.Config) (client, server outcome) {
	near, far := net.Pipe()
	served := make(chan struct{})
	go func() {
		defer close(served)
		server.results, server.err = perf.Serve(serverCtx, h.server, far, serverConfig)
	}()
	client.results, client.err = perf.Run(clientCtx, h.client, near, clientConfig)
	<-served
	return client, server
}

// A result must count requests that really crossed the wire.
func TestBandwidth(t *testing.T) {
	h := twoHosts(t)
	for op := perf.Write; op <= perf.CompareSwap; op++ {
		for name, config := range map[string]perf.Config{
			"plain":         {},
			"lists":         {PostList: 7, SendDepth: 20, QueuePairs: 3, RecvDepth: 100},
			"bidirectional": {Bidirectional: true, Sleep: true, Moderation: 3},
			"shallow":       {SendDepth: 1, Reads: 1, MTU: 256, Gigabits: true},
		} {
			t.Run(fmt.Sprint(op, "/", name), func(t *testing.T) {
				config.Op, config.Iterations, config.Size, config.AckTimeout = op, 150, 8, time.Minute
				if op <= perf.Send {
					config.Size = 700
				}
				if name == "lists" && (op == perf.Write || op == perf.Send) {
					config.Inline = 700
				}
				h.checkBandwidth(t, config)
			})
		}
	}
}

func (h hosts) checkBandwidth(t *testing.T, config perf.Config) {
	t.Helper()
	before := h.clientCard.Stats()
	client, server := h.run(t.Context(), t.Context(), config, config)
	porttest.Check(t, errors.Join(client.err, server.err))
	want := uint64(150 * max(1, config.QueuePairs))
	for _, results := range [][]perf.Result{client.results, server.results} {
		if len(results) != 1 || results[0].Size != config.Size || results[0].Iterations != want {
			t.Fatalf("got %+v", results)
		}
		b := results[0].Bandwidth
		if ratio := b.Average / client.results[0].Bandwidth.MessageRate / float64(config.Size); !(ratio > 0.999 && ratio < 1.001) || b.Peak < b.Average*0.999 {
			t.Errorf("the figures disagree: %+v and %+v", b, client.results[0].Bandwidth)
		}
	}
	after := h.clientCard.Stats()
	if after.FramesSent-before.FramesSent < want || after.Objects["QP"] > before.Objects["QP"] {
		t.Errorf("from %+v to %+v", before, after)
	}
}

func TestLatency(t *testing.T) {
	h := twoHosts(t)
	for _, config := range []perf.Config{
		{Op: perf.Write, Iterations: 260}, // more than the count in a message's last byte can hold
		{Op: perf.Write, Iterations: 5, Size: 2001},
		{Op: perf.Send, Iterations: 20, RecvDepth: 2},
		{Op: perf.Send, Iterations: 20, Sleep: true, Inline: -1},
		{Op: perf.Read, Iterations: 20},
		{Op: perf.FetchAdd, Iterations: 20},
	} {
		config.Latency, config.AckTimeout = true, time.Minute
		before := h.serverCard.Stats().DMAWrites
		client, server := h.run(t.Context(), t.Context(), config, config)
		porttest.Check(t, errors.Join(client.err, server.err))
		r := client.results[0]
		if l := r.Latency; r.Iterations != uint64(config.Iterations) || l.Min <= 0 || l.Min > l.Median || l.Median > l.Max || len(server.results) > 0 {
			t.Errorf("%+v gave %+v with %+v", config, r, l)
		}
		if writes := h.serverCard.Stats().DMAWrites - before; config.Op != perf.Read && writes < r.Iterations {
			t.Errorf("%v: only %d writes reached the server", config.Op, writes)
		}
	}
}

func TestAllSizesAndDuration(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{}, port.Config{MTU: 9000})
	for _, config := range []perf.Config{{Op: perf.Send, Bidirectional: true}, {Latency: true}} {
		if testing.Short() {
			break
		}
		config.AllSizes, config.Iterations, config.AckTimeout = true, 1, time.Minute
		results, err := perf.Loopback(t.Context(), p, config)
		if porttest.Check(t, err); len(results) != 23 || results[0].Size != 2 || results[22].Size != 8<<20 {
			t.Errorf("got %+v", results)
		}
	}
	for _, latency := range []bool{false, true} {
		start := time.Now()
		results, err := perf.Loopback(t.Context(), p, perf.Config{Size: 64, Latency: latency, Duration: 50 * time.Millisecond})
		if porttest.Check(t, err); time.Since(start) < 50*time.Millisecond || results[0].Iterations == 0 {
			t.Errorf("got %+v after %v", results, time.Since(start))
		}
	}
}

func TestEndsThatDisagree(t *testing.T) {
	h := twoHosts(t)
	for _, other := range []perf.Config{{Op: perf.Read}, {Size: 1}, {QueuePairs: 2}, {Latency: true}, {AllSizes: true}, {Bidirectional: true}} {
		client, server := h.run(t.Context(), t.Context(), perf.Config{}, other)
		for _, err := range []error{client.err, server.err} {
			if _, ok := errors.AsType[*perf.MismatchError](err); !ok {
				t.Errorf("against %+v: %v", other, err)
			}
		}
	}
}

// Whichever end is interrupted, the other must notice, even while it spins.
func TestAnEndLeaves(t *testing.T) {
	h := twoHosts(t)
	for _, config := range []perf.Config{{Size: 64}, {Op: perf.Send, Size: 64, Sleep: true}, {Latency: true}} {
		for _, clientLeaves := range []bool{true, false} {
			config.Duration, config.AckTimeout = time.Hour, time.Minute
			short, cancel := context.WithCancel(t.Context())
			go func(before uint64) {
				for h.clientCard.Stats().FramesSent < before+10 {
					time.Sleep(time.Millisecond)
				}
				cancel()
			}(h.clientCard.Stats().FramesSent)
			var left, stayed outcome
			if clientLeaves {
				left, stayed = h.run(short, t.Context(), config, config)
			} else {
				stayed, left = h.run(t.Context(), short, config, config)
			}
			if !errors.Is(left.err, context.Canceled) || !errors.Is(stayed.err, perf.ErrPeerLeft) {
				t.Errorf("%+v: the end that left got %v, and the other %v", config, left.err, stayed.err)
			}
		}
	}
}

func TestInfiniBand(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{Profile: "ib"}, port.Config{})
	for _, global := range []bool{false, true} {
		results, err := perf.Loopback(t.Context(), p, perf.Config{Size: 5000, Iterations: 10, Global: global})
		if porttest.Check(t, err); results[0].Iterations != 10 {
			t.Errorf("got %+v", results)
		}
	}
}

func TestCheck(t *testing.T) {
	for _, bad := range []perf.Config{
		{Op: 9}, {Size: -1}, {Size: hca.MaxMessage + 1}, {Size: 4, AllSizes: true}, {Op: perf.FetchAdd, Size: 4},
		{Iterations: 1, Duration: 1}, {Duration: -1}, {Op: perf.Read, Inline: 1}, {Inline: 1000}, {PostList: 129}, {MTU: 1500},
		{Latency: true, Sleep: true}, {Latency: true, QueuePairs: 2}, {Latency: true, Iterations: perf.MaxSamples + 1}, {Forever: true, AllSizes: true},
	} {
		if bad.Check() == nil {
			t.Errorf("%+v was accepted", bad)
		}
	}
}
