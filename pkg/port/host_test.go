package port_test

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

var subnets = []struct{ first, second, absent, distant string }{
	{"192.0.2.1/24", "192.0.2.2/24", "192.0.2.3", "198.51.100.1"},
	{"2001:db8::1/64", "2001:db8::2/64", "2001:db8::3", "2001:db8:1::1"},
}

func addressed(prefix string) port.Config {
	return port.Config{Addr: netip.MustParsePrefix(prefix), ProbeTime: -1}
}

func TestResolve(t *testing.T) {
	for i, subnet := range subnets {
		card := emu.Config{LAN: emu.NewLAN(), Profile: []string{"cx4lx", "vf"}[i]}
		near, far := addressed(subnet.first), addressed(subnet.second)
		near.VLAN, far.VLAN, near.Gateway = 100, 100, far.Addr.Addr()
		a, _ := pt.Open(t, card, near)
		b, _ := pt.Open(t, card, far)
		for _, ip := range []netip.Addr{far.Addr.Addr(), port.LinkLocal(b.Config().MAC), netip.MustParseAddr(subnet.distant)} {
			if path, err := a.Route(t.Context(), qp.Address{IP: ip}); err != nil || path.To.MAC != b.Config().MAC {
				t.Errorf("%v is at %v, %v", ip, path.To.MAC, err)
			}
		}
	}
}

func TestNoAnswer(t *testing.T) {
	for _, subnet := range subnets {
		lan := emu.NewLAN()
		p, _ := pt.Open(t, emu.Config{LAN: lan}, addressed(subnet.first))
		other := addressed(subnet.absent + "/16")
		other.VLAN = 7 // so it must not answer
		pt.Open(t, emu.Config{LAN: lan}, other)
		_, err := p.Route(t.Context(), qp.Address{IP: other.Addr.Addr(), MAC: hca.MAC{2}}) // waits for the link
		pt.Check(t, err)

		var frames atomic.Int32
		defer lan.Tap(func([]byte) bool { return frames.Add(1) > 0 })()
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		defer cancel()
		var callers sync.WaitGroup
		for range 50 {
			callers.Go(func() {
				_, err := p.Route(ctx, qp.Address{IP: other.Addr.Addr()})
				if route, ok := errors.AsType[*port.RouteError](err); !ok || !errors.Is(err, port.ErrNoAnswer) ||
					route.From.IP != p.Config().Addr.Addr() || !strings.Contains(err.Error(), subnet.absent) {
					t.Error(err)
				}
			})
		}
		if callers.Wait(); frames.Load() > 52 {
			t.Errorf("%d frames for one host", frames.Load())
		}
	}
}

func TestAddressInUse(t *testing.T) {
	for _, subnet := range subnets {
		lan, config := emu.NewLAN(), addressed(subnet.first)
		owner, _ := pt.Open(t, emu.Config{LAN: lan}, config)
		card, err := emu.New(emu.Config{LAN: lan})
		pt.Check(t, err)
		config.ProbeTime = pt.Patience
		late, err := config.Attach(t.Context(), card)
		if err == nil { // the link was slow to come up
			_, err = late.Route(t.Context(), qp.Address{IP: netip.MustParseAddr(subnet.absent)})
			pt.Check(t, late.Close())
		}
		if conflict, ok := errors.AsType[*port.ConflictError](err); !ok || conflict.MAC != owner.Config().MAC {
			t.Errorf("taking %v again: %v", config.Addr, err)
		}
		pt.Check(t, owner.Conflict())

		intruder, _ := pt.Open(t, emu.Config{LAN: lan}, addressed(subnet.first))
		for deadline := time.Now().Add(pt.Patience); owner.Conflict() == nil || intruder.Conflict() == nil; time.Sleep(time.Millisecond) {
			if time.Now().After(deadline) {
				t.Fatalf("the owner has seen %v, and the intruder %v", owner.Conflict(), intruder.Conflict())
			}
		}
	}
}

func TestSteppedCardOpensWithAnAddress(t *testing.T) {
	_, card := pt.Open(t, emu.Config{Manual: true}, port.Config{Addr: netip.MustParsePrefix(subnets[0].first)})
	if card.Stats().FramesSent != 0 {
		t.Error("the card moved by itself")
	}
}

func TestApplicationSeesWhatThePortAnswers(t *testing.T) {
	lan := emu.NewLAN()
	a, _ := pt.Open(t, emu.Config{LAN: lan}, port.Config{})
	b, _ := pt.Open(t, emu.Config{LAN: lan}, port.Config{})
	raw, err := b.Ethernet()
	pt.Check(t, err)
	h, err := raw.Open(t.Context(), eth.ReceiverConfig{Promiscuous: true})
	pt.Check(t, err)
	defer time.AfterFunc(pt.Patience, func() { _ = h.Close() }).Stop()
	_, err = a.Route(t.Context(), qp.Address{IP: port.LinkLocal(raw.MAC())})
	pt.Check(t, err)
	packet, err := gopacket.NewPacketSource(h, h.LinkType()).NextPacket()
	if err != nil || packet.Layer(layers.LayerTypeICMPv6NeighborSolicitation) == nil {
		t.Error(packet, err)
	}
}
