package stress

import (
	"bytes"
	"errors"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// link is a connection between two ports, with memory at each end.
type link struct {
	near, far     *qp.RC
	local, remote *hca.Region
}

func newLink(t *testing.T, near, far *port.Port, config qp.Config) link {
	t.Helper()
	l := link{porttest.RC(t, near, config), porttest.RC(t, far, config), porttest.Alloc(t, near, 8192, hca.Local), porttest.Alloc(t, far, 8192, hca.RemoteWrite)}
	porttest.Connect(t, l.near, l.far)
	return l
}

func (l link) write(t *testing.T, id uint64) error {
	t.Helper()
	copy(l.local.Bytes(), bytes.Repeat([]byte{byte(id)}, 8192))
	porttest.Check(t, l.near.Write(id, l.local.All(), l.remote.Remote(), qp.Signalled))
	l.near.Ring()
	done, err := porttest.Next(t, l.near.CQ())
	if err == nil && (done.ID != id || !bytes.Equal(l.local.Bytes(), l.remote.Bytes())) {
		t.Fatalf("request %d completed for write %d, or its bytes are wrong", done.ID, id)
	}
	return err
}

func (l link) reconnect(t *testing.T) {
	t.Helper()
	for _, q := range []*qp.RC{l.near, l.far} {
		_, err := q.Reset(t.Context())
		porttest.Check(t, err)
	}
	porttest.Connect(t, l.near, l.far)
}

func TestFatalFault(t *testing.T) {
	report := emu.HealthFault{Syndrome: 0x10, ExtendedSyndrome: 0xabc, ResetRequested: true}
	for name, fault := range map[string]struct {
		inject func(*emu.Card)
		shows  func(hca.Health) bool
	}{
		"health": {func(c *emu.Card) { c.SetHealth(report) }, func(h hca.Health) bool { return h.Syndrome == 0x10 && h.ExtendedSyndrome == 0xabc }},
		"gone":   {(*emu.Card).Vanish, func(h hca.Health) bool { return h.Gone }},
	} {
		t.Run(name, func(t *testing.T) {
			card := newCard(t, emu.Config{})
			p := attach(t, card)
			l := newLink(t, p, p, qp.Config{})
			const requests = 5
			for id := range uint64(requests) { // the far end has no receive for these, and these get no message
				porttest.Check(t, errors.Join(l.near.Send(id, l.local.Span(0, 1), 0), l.near.Recv(requests+id, l.local.All())))
			}
			l.near.Ring()
			l.near.RingRecv()

			var (
				waiters errgroup.Group
				errs    = make([]error, 2*requests+3)
				stalled = make(chan struct{}, 1)
			)
			card.InterceptCommands(func(c emu.Command) emu.CommandFault {
				if c.Name == "ALLOC_PD" {
					stalled <- struct{}{}
				}
				return emu.CommandFault{Stall: c.Name == "ALLOC_PD"}
			})
			waiters.Go(func() error { _, errs[0] = p.Device().NewDomain(t.Context()); return nil })
			waiters.Go(func() error { _, errs[1] = l.far.CQ().Wait(t.Context()); return nil })
			<-stalled
			card.InterceptCommands(nil)
			fault.inject(card)
			for id := range uint64(2 * requests) {
				_, errs[3+id] = porttest.Next(t, l.near.CQ())
				if failed, ok := errors.AsType[*cq.Error](errs[3+id]); !ok || failed.ID != id {
					t.Errorf("request %d ended with %v", id, errs[3+id])
				}
			}
			_, errs[2] = porttest.Next(t, l.near.CQ())
			porttest.Check(t, waiters.Wait())
			_, late := p.NewRC(t.Context(), qp.Config{})
			cause, ok := errors.AsType[*hca.HealthError](p.Device().Err())
			if !ok || !fault.shows(cause.Health) || cause.Health != p.Device().Health() {
				t.Fatalf("the device's error is %v, and its health %v", p.Device().Err(), p.Device().Health())
			}
			for i, err := range append(errs, late, l.near.Send(0, l.local.All(), 0), l.far.Err()) {
				if !errors.Is(err, cause) {
					t.Errorf("error %d is %v", i, err)
				}
			}

			porttest.Check(t, p.Close())
			card.Reappear()
			p = attach(t, card)
			porttest.Check(t, newLink(t, p, p, qp.Config{}).write(t, 1))
		})
	}
}

func TestOpeningACardThatIsGone(t *testing.T) {
	card := newCard(t, emu.Config{})
	card.Vanish()
	_, err := port.Config{}.Attach(t.Context(), card.Lend())
	if failed, ok := errors.AsType[*hca.HealthError](err); !ok || !failed.Health.Gone {
		t.Error(err)
	}
}

func TestHealthWarning(t *testing.T) {
	card := newCard(t, emu.Config{})
	p := attach(t, card)
	card.SetHealth(emu.HealthFault{Syndrome: 0x10, HeartbeatStopped: true})
	eventually(t, "the report is seen", func() bool { return p.Device().Health().Syndrome == 0x10 })
	if porttest.Long() {
		eventually(t, "the heartbeat is missed", func() bool { return p.Device().Health().Stalled })
	}
	porttest.Check(t, newLink(t, p, p, qp.Config{}).write(t, 1))
}

func TestPagesComeAndGo(t *testing.T) {
	card := newCard(t, emu.Config{})
	p := attach(t, card)
	l := newLink(t, p, p, qp.Config{})
	before := p.Device().Usage()
	agreed := func(want func(int) bool) func() bool {
		return func() bool {
			n := card.Stats().FirmwarePages
			return n == p.Device().Usage().FirmwarePages && want(n-before.FirmwarePages)
		}
	}
	card.RequestPages(3000)
	eventually(t, "firmware has more pages", agreed(func(more int) bool { return more == 3000 }))
	card.RequestPages(-3000)
	eventually(t, "they are back", agreed(func(more int) bool { return more <= 1 })) // firmware may return fewer than asked
	if pinned := p.Device().Usage().PinnedBytes; pinned > before.PinnedBytes+2<<20 {
		t.Errorf("%d bytes are pinned, up from %d", pinned, before.PinnedBytes)
	}

	refusals := len(card.Refusals())
	card.InterceptCommands(func(emu.Command) emu.CommandFault { return emu.CommandFault{Status: 0x03} })
	card.RequestPages(3000)
	eventually(t, "refused pages are freed", func() bool {
		return len(card.Refusals()) > refusals && agreed(func(more int) bool { return more <= 1 })()
	})
	card.InterceptCommands(nil)
	porttest.Check(t, l.write(t, 1))
}

// A link that flaps, or a peer that dies, costs only the connections that run out of patience.
func TestNetworkFaults(t *testing.T) {
	lan := emu.NewLAN()
	nearCard, farCard := newCard(t, emu.Config{LAN: lan}), newCard(t, emu.Config{LAN: lan})
	near, far := attach(t, nearCard), attach(t, farCard)
	hasty := newLink(t, near, far, qp.Config{AckTimeout: time.Millisecond, Retries: 1})
	patient := newLink(t, near, far, qp.Config{AckTimeout: time.Second})

	nearCard.SetCable(false)
	if up, err := near.Device().LinkUp(t.Context()); up || err != nil {
		t.Errorf("with no cable the link is up: %t, %v", up, err)
	}
	porttest.Check(t, patient.near.Write(7, patient.local.All(), patient.remote.Remote(), qp.Signalled))
	patient.near.Ring()
	if err := hasty.write(t, 1); !errors.Is(err, cq.RetriesExhausted) || !errors.Is(hasty.near.Err(), cq.RetriesExhausted) {
		t.Errorf("with no cable: %v", err)
	}
	nearCard.SetCable(true)
	porttest.Check(t, near.Device().WaitLink(t.Context()))
	porttest.Await(t, patient.near.CQ(), 7)

	hasty.reconnect(t)
	farCard.Vanish()
	if err := hasty.write(t, 2); !errors.Is(err, cq.RetriesExhausted) {
		t.Errorf("with a dead peer: %v", err)
	}
	<-far.Device().Done()
	porttest.Check(t, far.Close())
	farCard.Reappear()
	far = attach(t, farCard)
	patient.far, patient.remote = porttest.RC(t, far, qp.Config{}), porttest.Alloc(t, far, 8192, hca.RemoteWrite)
	patient.reconnect(t)
	porttest.Check(t, patient.write(t, 2))
}

// A shared queue's receive that failed stays in the ring through a reset. It must fail neither queue.
func TestResetLeavesSharedFailure(t *testing.T) {
	p := attach(t, newCard(t, emu.Config{}))
	shared := must(p.NewCQ(t.Context(), cq.Config{}))(t)
	pool := must(p.NewSRQ(t.Context(), qp.SRQConfig{CQ: shared}))(t)
	l := newLink(t, p, p, qp.Config{SRQ: pool})
	porttest.Check(t, errors.Join(pool.Recv(1, l.remote.Span(0, 100)), l.near.Send(2, l.local.Span(0, 101), 0)))
	pool.RingRecv()
	l.near.Ring()
	if _, err := porttest.Next(t, l.near.CQ()); !errors.Is(err, cq.RemoteInvalid) {
		t.Fatal(err)
	}
	l.reconnect(t)
	if _, err := porttest.Next(t, shared); !errors.Is(err, cq.LocalLength) {
		t.Fatal(err)
	}
	porttest.Check(t, errors.Join(l.far.Err(), pool.Err(), l.write(t, 3)))
}
