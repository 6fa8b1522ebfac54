package stress

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/mad/fabric"
	"github.com/mlx5/mlx5/pkg/perf"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/rdma"
	"github.com/mlx5/mlx5/pkg/shmem"
)

// waiter is a program that only the card's failure ends. It calls ready before its last step.
type waiter func(ctx context.Context, p *port.Port, ready func()) error

// A fatal fault ends whatever waits or works, in every layer, with the device's own error.
func TestFatalFaultEndsEveryLayer(t *testing.T) {
	for faultName, fault := range map[string]struct {
		timeout time.Duration
		inject  func(*emu.Card, *port.Port)
		is      func(error) bool
	}{
		"health": {0, func(c *emu.Card, _ *port.Port) { c.SetHealth(emu.HealthFault{Syndrome: 0x10, ResetRequested: true}) }, isHealthError},
		"gone":   {0, func(c *emu.Card, _ *port.Port) { c.Vanish() }, isHealthError},
		"stall": {500 * time.Millisecond, func(c *emu.Card, p *port.Port) {
			c.InterceptCommands(func(emu.Command) emu.CommandFault { return emu.CommandFault{Stall: true} })
			_, _ = p.Device().Exec(t.Context(), hca.NewCommand(prm.CmdOpNop, 0, 16), 16) // its error becomes the device's
		}, func(err error) bool { return errors.Is(err, hca.ErrTimeout) }},
		"kept": {0, func(c *emu.Card, p *port.Port) {
			c.InterceptCommands(func(command emu.Command) (fault emu.CommandFault) {
				if command.Name == "DEALLOC_PD" {
					fault.Status = 1
				}
				return fault
			})
			if domain, err := p.Device().NewDomain(t.Context()); err == nil {
				_ = domain.Close() // its error becomes the device's
			}
		}, func(err error) bool { return errors.As(err, new(*hca.CommandError)) && !hca.Refused(err) }},
	} {
		for cardName, kind := range map[string]struct {
			config  emu.Config
			waiters map[string]waiter
		}{
			"Ethernet":   {emu.Config{}, ethernetWaiters},
			"InfiniBand": {emu.Config{Profile: "ib"}, infiniBandWaiters},
			"no manager": {emu.Config{Profile: "ib", InfiniBand: emu.InfiniBand{AwaitManager: true}}, unmanagedWaiters},
		} {
			t.Run(faultName+"/"+cardName, func(t *testing.T) {
				t.Parallel()
				card := newCard(t, kind.config)
				p := attachWithTimeout(t, card, fault.timeout)
				ctx, cancel := context.WithTimeout(t.Context(), porttest.Patience)
				defer cancel()
				var starting, running sync.WaitGroup
				for name, wait := range kind.waiters {
					starting.Add(1)
					running.Go(func() {
						ready := sync.OnceFunc(starting.Done)
						defer ready()
						if err := wait(ctx, p, ready); !fault.is(err) || !errors.Is(err, p.Device().Err()) || ctx.Err() != nil {
							t.Errorf("%s ended with: %v", name, err)
						}
					})
				}
				starting.Wait()
				time.Sleep(10 * time.Millisecond) // most are then asleep, and the rest must fare no differently
				fault.inject(card, p)
				running.Wait()

				porttest.Check(t, p.Close())
				card.InterceptCommands(nil)
				card.Reappear()
				if p = attach(t, card); !kind.config.AwaitManager {
					porttest.Check(t, shmem.Config{Port: p, Goroutines: 2, HeapSize: 4096, Timeout: porttest.Patience}.Run(ctx, func(*shmem.PE) error { return nil }))
				}
			})
		}
	}
}

func isHealthError(err error) bool { return errors.As(err, new(*hca.HealthError)) }

// attachWithTimeout tries longer timeouts if a busy machine misses a short one. A later miss is only the fault come early.
func attachWithTimeout(t *testing.T, card *emu.Card, timeout time.Duration) *port.Port {
	t.Helper()
	for ; ; timeout *= 4 {
		p, err := port.Config{Card: hca.Config{CommandTimeout: timeout}}.Attach(t.Context(), card.Lend())
		if !errors.Is(err, hca.ErrTimeout) || timeout == 0 || timeout > porttest.Patience {
			porttest.Check(t, err)
			return p
		}
	}
}

// then makes a waiter of one step that sets something up, and another that is repeated until it fails.
func then[T any](setUp func(context.Context, *port.Port) (T, error), step func(context.Context, T) error) waiter {
	return func(ctx context.Context, p *port.Port, ready func()) error {
		made, err := setUp(ctx, p)
		if err != nil {
			return err
		}
		if c, ok := any(made).(io.Closer); ok && c != io.Closer(p) {
			defer c.Close()
			defer context.AfterFunc(ctx, func() { _ = c.Close() })() // for calls that take no context
		}
		for ready(); err == nil && ctx.Err() == nil; time.Sleep(time.Millisecond) {
			err = step(ctx, made)
		}
		return err
	}
}

func errorOf[T any](_ T, err error) error { return err }

// unless hides the error with which a call gives up by itself, which on a busy machine may come first.
func unless(givenUp, err error) error {
	if errors.Is(err, givenUp) {
		return nil
	}
	return err
}

func thePort(_ context.Context, p *port.Port) (*port.Port, error) { return p, nil }

func onEthernet[T any](setUp func(context.Context, *eth.Interface) (T, error)) func(context.Context, *port.Port) (T, error) {
	return func(ctx context.Context, p *port.Port) (made T, err error) {
		raw, err := p.Ethernet()
		if err != nil {
			return made, err
		}
		return setUp(ctx, raw)
	}
}

// deaf describes a receiver that gets no frames.
var deaf = eth.ReceiverConfig{Rules: []eth.Rule{}, Buffer: 1}

func openHandle(ctx context.Context, i *eth.Interface) (*eth.Handle, error) {
	return i.Open(ctx, deaf)
}

func patientClient(ctx context.Context, p *port.Port) (*mad.Client, error) {
	agent, err := p.Management(ctx)
	return mad.NewClient(agent, mad.Options{Timeout: time.Hour}), err
}

// unaccepted returns a stream whose far end never reads or writes.
func unaccepted(ctx context.Context, p *port.Port) (net.Conn, error) {
	config := rdma.StreamConfig{Buffer: rdma.MinBuffer, Timeout: time.Hour, PeerTimeout: -1}
	l, err := config.Listen(ctx, p, ":0")
	if err != nil {
		return nil, err
	}
	return config.Dial(ctx, p, l.Addr().String())
}

// job has one PE call stuck, while the other only waits for the job to end.
func job(stuck func(*shmem.PE, *uint64) error) waiter {
	return func(ctx context.Context, p *port.Port, ready func()) error {
		return shmem.Config{Port: p, Goroutines: 2, HeapSize: 4096, Timeout: time.Hour}.Run(ctx, func(pe *shmem.PE) error {
			word, err := shmem.New[uint64](pe)
			if err == nil && pe.Rank() == 1 {
				<-pe.Done()
				return pe.Err()
			}
			for ready(); err == nil; time.Sleep(time.Millisecond) {
				err = stuck(pe, word)
			}
			return err
		})
	}
}

var (
	nobody   = netip.MustParseAddr("fe80::1")
	anyFrame = append(eth.Broadcast[:], make([]byte, 500)...)
)

var ethernetWaiters = map[string]waiter{
	"cq.Wait": then(func(ctx context.Context, p *port.Port) (*cq.Queue, error) { return p.NewCQ(ctx, cq.Config{}) },
		func(ctx context.Context, c *cq.Queue) error { return errorOf(c.Wait(ctx)) }),
	"port.Route": then(thePort, func(ctx context.Context, p *port.Port) error {
		return unless(port.ErrNoAnswer, errorOf(p.Route(ctx, qp.Address{IP: nobody})))
	}),

	"eth.Receiver.Wait": then(onEthernet(func(ctx context.Context, i *eth.Interface) (*eth.Receiver, error) {
		return i.NewReceiver(ctx, deaf)
	}), func(ctx context.Context, r *eth.Receiver) error { return errorOf(r.Wait(ctx, make([][]byte, 1))) }),
	"eth.Sender.Flush": then(onEthernet(func(ctx context.Context, i *eth.Interface) (*eth.Sender, error) {
		return i.NewSender(ctx, eth.SenderConfig{Depth: 16})
	}), func(ctx context.Context, s *eth.Sender) error {
		return errors.Join(errorOf(s.Write(anyFrame)), s.Flush(ctx))
	}),
	"eth.Handle read":  then(onEthernet(openHandle), func(_ context.Context, h *eth.Handle) error { _, _, err := h.ReadPacketData(); return err }),
	"eth.Handle write": then(onEthernet(openHandle), func(_ context.Context, h *eth.Handle) error { return h.WritePacketData(anyFrame) }),

	"mad.Client to nobody": then(patientClient, func(ctx context.Context, c *mad.Client) error {
		return unless(port.ErrNoAnswer, errorOf(c.Do(ctx, &mad.Message{Addr: mad.Addr{GID: nobody}, Class: mad.ClassPerformance, Method: mad.MethodGet})))
	}),
	"mad.Client ignored": func(ctx context.Context, p *port.Port, ready func()) error {
		const class = 0x0b // a vendor's
		c, err := patientClient(ctx, p)
		if err == nil {
			_, err = c.Agent().Handle(class, func(*mad.Message) { ready() })
		}
		if err != nil {
			return err
		}
		self, _ := p.Local()
		return errorOf(c.Do(ctx, &mad.Message{Addr: mad.Addr{GID: self.IP}, Class: class, Method: mad.MethodGet}))
	},

	"rdma.Accept": then(func(ctx context.Context, p *port.Port) (*rdma.Listener, error) { return rdma.Listen(ctx, p, ":0") },
		func(ctx context.Context, l *rdma.Listener) error { return errorOf(l.Accept(ctx)) }),
	"rdma.Dial to nobody": then(thePort, func(ctx context.Context, p *port.Port) error {
		return unless(port.ErrNoAnswer, errorOf(rdma.Dial(ctx, p, "[fe80::1]:1")))
	}),
	"rdma.Dial ignored": func(ctx context.Context, p *port.Port, ready func()) error {
		l, err := rdma.Listen(ctx, p, ":0")
		if err != nil {
			return err
		}
		defer l.Close()
		ready()
		return errorOf(rdma.Config{Timeout: time.Hour}.DialAddr(ctx, p, l.Addr()))
	},
	"rdma.Stream.Read":  then(unaccepted, func(_ context.Context, c net.Conn) error { return errorOf(c.Read(make([]byte, 1))) }),
	"rdma.Stream.Write": then(unaccepted, func(_ context.Context, c net.Conn) error { return errorOf(c.Write(make([]byte, 1<<16))) }),

	"shmem.Wait":     job(func(pe *shmem.PE, word *uint64) error { return errorOf(shmem.Wait(pe.Context(), word, shmem.Equal, 1)) }),
	"shmem.Barrier":  job(func(pe *shmem.PE, _ *uint64) error { return pe.World().Barrier() }),
	"shmem.GetValue": job(func(pe *shmem.PE, word *uint64) error { return errorOf(shmem.GetValue(pe.Context(), word, 1)) }),

	"perf.Loopback": func(ctx context.Context, p *port.Port, ready func()) error {
		config := perf.Config{Size: 8, Iterations: 5, Forever: true, Sleep: true, Report: func(perf.Result) { ready(); time.Sleep(time.Millisecond) }}
		return errorOf(perf.Loopback(ctx, p, config))
	},
	"perf.Serve": then(thePort, func(ctx context.Context, p *port.Port) error {
		ours, silent := net.Pipe()
		defer silent.Close()
		return errorOf(perf.Serve(ctx, p, ours, perf.Config{}))
	}),

	"the counters of a scrape": then(thePort, func(ctx context.Context, p *port.Port) error {
		if _, unread := p.Device().Counters(ctx); len(unread) > 0 {
			return unread[0]
		}
		return nil
	}),
}

var infiniBandWaiters = map[string]waiter{
	"port.Route": then(thePort, func(ctx context.Context, p *port.Port) error {
		self, _ := p.Local()
		return unless(mad.ErrTimeout, errorOf(p.Route(ctx, qp.Address{IP: self.IP})))
	}),
	"fabric.Discover": then(patientClient, func(ctx context.Context, c *mad.Client) error { return errorOf(fabric.Discover(ctx, c)) }),
}

var unmanagedWaiters = map[string]waiter{
	"port.NewRC": then(thePort, func(ctx context.Context, p *port.Port) error {
		return unless(hca.ErrNotActive, errorOf(p.NewRC(ctx, qp.Config{})))
	}),
}
