package port_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/mad/fabric"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func awaitInfiniBand(t *testing.T, p *port.Port, what string, ok func(*hca.InfiniBandPort) bool) {
	t.Helper()
	for deadline := time.Now().Add(porttest.Patience); !ok(p.Device().InfiniBand()); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("waiting for %s: %+v", what, p.Device().InfiniBand())
		}
	}
}

func sendOne(t *testing.T, from, to *port.Port, address func(*qp.Address)) {
	t.Helper()
	a, b := porttest.RC(t, from, qp.Config{}), porttest.RC(t, to, qp.Config{})
	peer := b.Endpoint()
	address(&peer.Address)
	porttest.Check(t, errors.Join(a.Connect(t.Context(), peer), b.Connect(t.Context(), a.Endpoint())))
	inbox := porttest.Alloc(t, to, 5, hca.Local)
	porttest.Check(t, errors.Join(b.Recv(1, inbox.All()), a.SendInline(2, []byte("hello"), 0)))
	b.RingRecv()
	a.Ring()
	if porttest.Await(t, b.CQ(), 1); string(inbox.Bytes()) != "hello" {
		t.Errorf("got %q", inbox.Bytes())
	}
}

// One port plays subnet manager for itself and for the other.
func TestASubnetManagerSetsThePortUp(t *testing.T) {
	for _, relays := range []bool{false, true} {
		t.Run(fmt.Sprint("driver relays ", relays), func(t *testing.T) {
			setUpSubnet(t, relays)
		})
	}
}

func setUpSubnet(t *testing.T, relays bool) {
	t.Helper()
	lan, ports := emu.NewLAN(), make([]*port.Port, 2)
	for i := range ports {
		card, err := emu.New(emu.Config{Profile: "ib", LAN: lan, InfiniBand: emu.InfiniBand{AwaitManager: true, DriverRelays: relays}})
		porttest.Check(t, err)
		ports[i], err = port.Config{}.Attach(t.Context(), card)
		porttest.Check(t, err)
		t.Cleanup(func() { porttest.Check(t, ports[i].Close()) })
		awaitInfiniBand(t, ports[i], "the link", func(ib *hca.InfiniBandPort) bool { return ib.State == uint8(mad.PortInit) })
	}
	soon, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := ports[1].NewRC(soon, qp.Config{}); !errors.Is(err, hca.ErrNotActive) {
		t.Errorf("without a manager: %v", err)
	}

	const key, prefix = 0x5ec2e7, 0xfec0 << 48
	agent := patientClient(t, ports[0]).Agent()
	manager := mad.NewClient(agent, mad.Options{Attempts: 200, MKey: key})
	for i, route := range []mad.Route{mad.Here(), mad.Here().Via(1)} {
		at := mad.Addr{Route: route}
		var info mad.PortInfo
		porttest.Check(t, manager.Get(t.Context(), at, 1, &info))
		info.LID, info.SMLID, info.GIDPrefix, info.MKey, info.MKeyProtect = mad.LID(10+i), 10, prefix, key, 2
		for _, info.State = range []mad.PortState{mad.PortArmed, mad.PortActive} {
			// A repeat of a Set whose answer was slow is refused, since the state has moved on.
			if err := manager.Set(t.Context(), at, 1, new(info)); err != nil {
				t.Log(err)
			}
		}
		awaitInfiniBand(t, ports[i], "the LID", func(ib *hca.InfiniBandPort) bool {
			return ib.Active() && ib.LID == uint16(10+i) && ib.ManagerLID == 10 && netip.MustParsePrefix("fec0::/64").Contains(ib.GIDs[0])
		})
		porttest.Check(t, manager.Set(t.Context(), at, 0, &mad.PKeyBlock{0xffff, 0, 0x8001}))
		awaitInfiniBand(t, ports[i], "the P_Keys", func(ib *hca.InfiniBandPort) bool { return slices.Equal(ib.PKeys, []uint16{0xffff, 0, 0x8001}) })
	}

	checkKeyIsNeeded(t, manager)
	sendOne(t, ports[0], ports[1], func(a *qp.Address) { a.IP = netip.Addr{} })
	counters := mad.ExtendedCounters{PortSelect: 1}
	if err := manager.Get(t.Context(), mad.Addr{LID: 11}, 0, &counters); err != nil || counters.RcvPackets == 0 {
		t.Errorf("%+v: %v", counters, err)
	}
}

func checkKeyIsNeeded(t *testing.T, manager *mad.Client) {
	t.Helper()
	keyless := mad.NewClient(manager.Agent(), mad.Options{Attempts: 1, Timeout: 50 * time.Millisecond})
	for _, at := range []mad.Addr{{Route: mad.Here()}, {Route: mad.Here().Via(1)}, {LID: 11}} {
		if err := keyless.Set(t.Context(), at, 1, &mad.PortInfo{LID: 99, NeighborMTU: 5}); !errors.Is(err, mad.ErrTimeout) {
			t.Errorf("a Set without the M_Key at %v: %v", at, err)
		}
		var info mad.PortInfo
		if err := manager.Get(t.Context(), at, 1, &info); err != nil || info.LID == 99 || info.MKeyViolations == 0 {
			t.Errorf("%v has LID %d after %d violations: %v", at, info.LID, info.MKeyViolations, err)
		}
	}
}

func TestRouteKeepsTheAdministratorsAnswer(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{Profile: "ib"}, port.Config{})
	if _, err := p.Route(t.Context(), qp.Address{IP: netip.MustParseAddr("fe80::1")}); !errors.Is(err, mad.ErrNoRecords) {
		t.Error(err)
	}
}

func TestPortsWithoutASubnetManager(t *testing.T) {
	for name, card := range map[string]emu.Config{"in process": {LAN: emu.NewLAN()}, "in a folder": {Dir: t.TempDir()}} {
		t.Run(name, func(t *testing.T) {
			card.Profile = "ib"
			ports := make([]*port.Port, 3)
			for i := range ports {
				card.DriverRelays = i == 1
				ports[i], _ = porttest.Open(t, card, port.Config{})
			}
			sendOne(t, ports[0], ports[1], func(*qp.Address) {})
			sendOne(t, ports[2], ports[1], func(a *qp.Address) { a.LID = 0 }) // by path record
			for _, nobody := range []qp.Address{{}, {IP: netip.MustParseAddr("fe80::1")}, {IP: netip.MustParseAddr("192.0.2.1")}, {LID: 0xc000}} {
				_, err := ports[0].Route(t.Context(), nobody)
				if _, ok := errors.AsType[*port.RouteError](err); !ok {
					t.Errorf("to %v: %v", nobody, err)
				}
			}

			c := patientClient(t, ports[0])
			f, err := fabric.Discover(t.Context(), c)
			if err != nil || len(f.Nodes) != 4 || len(f.Links) != 3 || len(f.Problems) != 0 {
				t.Fatalf("%+v: %v", f, err)
			}
			readings, err := fabric.ReadCounters(t.Context(), c, f.Cabled())
			porttest.Check(t, err)
			for _, r := range readings {
				if len(r.Faults()) > 0 {
					t.Errorf("%v: %v", r.Port, r.Faults())
				}
			}
			paths, err := fabric.Paths(t.Context(), c, f.Origin, f.Endpoints())
			porttest.Check(t, err)
			for _, p := range paths {
				if _, err := fabric.Trace(t.Context(), c, f.Origin, p.To); err != nil || p.Err != nil || p.Record.DGID != p.To.GUID.GID(0xfe80<<48) {
					t.Errorf("to %v: %+v, %v", p.To, p, err)
				}
			}
		})
	}
}
