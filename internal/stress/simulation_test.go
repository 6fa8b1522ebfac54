package stress

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"net/netip"
	"testing"
	"testing/cryptotest"
	"time"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

var onlySeed = flag.Int("seed", -1, "the one seed for TestSimulation to run")

const (
	connections = 8
	windowSize  = 8 << 10
	slotSize    = 2500 // three packets
	poolDepth   = 24
	slots       = connections*(maxSendDepth+maxRecvDepth) + poolDepth

	maxSendDepth, maxRecvDepth = 48, 12
	ackTimeout                 = 10 * time.Millisecond
	operationsPerSeed          = 10_000
)

// tally counts what a simulation has been through.
type tally struct {
	Posted, Done, Failed, Abandoned, Messages, Atomics   int
	Resets, Closes, RefusedCommands, Flaps, Dead, Frames int
}

// simulation is two cards that move only when stepped, by a clock that moves only
// when advanced. With crypto/rand seeded too, all that happens follows from the seed.
type simulation struct {
	t       *testing.T
	random  *rand.Rand
	bytes   *rand.ChaCha8
	hosts   [2]*host
	conns   []*connection
	lastID  uint64
	history []byte // every ending, in order
	tally   *tally
}

type host struct {
	card    *emu.Card
	device  *hca.Device
	domain  *hca.Domain
	address *hca.Address
	cqs     [2]*cq.Queue
	pool    *qp.SRQ
	pooled  map[uint64]receive // the shared queue's

	local     *hca.Region
	freeSlots []int
	sides     map[uint32]*side // by queue number
	troubled  bool             // its frames or cable
	unplugged bool
}

func (h *host) Local() (qp.Address, int) {
	return qp.Address{IP: h.address.IP, MAC: h.device.MAC()}, 1024
}

func (h *host) Route(_ context.Context, peer qp.Address) (qp.Path, error) {
	return qp.Path{To: peer, SourceIndex: h.address.Index, MTU: 1024, HopLimit: 1}, nil
}

type connection struct {
	sides   [2]*side
	excused bool // something has happened in this life that may break it
	broken  bool
}

// must returns a value, unless there is an error.
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		porttest.Check(t, err)
		return value
	}
}

func (s *simulation) chance(oneIn int) bool { return s.random.IntN(oneIn) == 0 }

func (s *simulation) newHost(lan *emu.LAN, n byte) *host {
	t, ctx := s.t, s.t.Context()
	profile := []string{"cx6dx", "cx4lx", "vf", "vf"}[s.random.IntN(4)]
	h := &host{pooled: map[uint64]receive{}, sides: map[uint32]*side{}}
	h.card = newCard(t, emu.Config{Profile: profile, Seed: s.random.Uint64(), MAC: []byte{2, 0, 0, 0, 0, n}, LAN: lan, Manual: true})
	h.card.Advance(0)
	h.device = must(hca.Open(ctx, h.card.Lend(), hca.Config{}))(t)
	t.Cleanup(func() { porttest.Check(t, h.device.Close()) })
	h.card.SetCable(true)
	h.domain = must(h.device.NewDomain(ctx))(t)
	h.address = must(h.device.AddAddress(ctx, netip.AddrFrom4([4]byte{192, 0, 2, n}), 0))(t)
	for i := range h.cqs {
		h.cqs[i] = must(cq.New(ctx, h.device, cq.Config{Capacity: slots, Queues: connections + 1, EntrySize: 64 << s.random.IntN(2)}))(t)
	}
	h.pool = must(qp.NewSRQ(ctx, qp.SRQConfig{Domain: h.domain, CQ: h.cqs[1], Depth: poolDepth, Spans: 2}))(t)
	h.local = must(h.domain.Register(ctx, make([]byte, slots*slotSize), hca.Local))(t)
	for i := range slots {
		h.freeSlots = append(h.freeSlots, i)
	}
	return h
}

func simulate(t *testing.T, seed uint64, operations int, counts *tally) (history uint64) {
	t.Helper()
	cryptotest.SetGlobalRandom(t, seed)
	s := &simulation{t: t, random: rand.New(rand.NewPCG(seed, 0)), bytes: rand.NewChaCha8([32]byte{byte(seed)}), tally: counts}
	lan := emu.NewLAN()
	s.hosts = [2]*host{s.newHost(lan, 1), s.newHost(lan, 2)}
	for range connections {
		c := &connection{}
		for i, h := range s.hosts {
			window := must(h.domain.Alloc(t.Context(), windowSize, hca.RemoteRead|hca.RemoteWrite|hca.RemoteAtomic))(t)
			c.sides[i] = &side{host: h, conn: c, window: window, model: make([]byte, windowSize)}
			s.newQueuePair(c.sides[i])
		}
		c.sides[0].peer, c.sides[1].peer = c.sides[1], c.sides[0]
		s.conns = append(s.conns, c)
		s.connect(c)
	}
	for goal := counts.Posted + operations; counts.Posted < goal; {
		s.turn()
	}
	digest := fnv.New64() // of all but the end, in which queues stop side by side
	digest.Write(s.history)
	if seed%8 == 7 {
		s.kill(s.hosts[s.random.IntN(2)])
	} else {
		s.calmDown()
	}
	s.finish()
	return digest.Sum64()
}

// turn does one random thing.
func (s *simulation) turn() {
	c, h := s.conns[s.random.IntN(connections)], s.hosts[s.random.IntN(2)]
	switch d, dice := c.sides[s.random.IntN(2)], s.random.IntN(1000); {
	case c.broken && dice < 50, dice < 1:
		s.endLife(c)
		s.connect(c)
	case dice < 3:
		s.troubleNetwork(h)
	case dice < 4:
		h.card.RequestPages(int32(s.random.IntN(40) - 20))
	case dice < 350:
		for range 1 + s.random.IntN(1<<s.random.IntN(6)) {
			s.post(d)
		}
		if !s.chance(8) {
			d.qp.Ring()
		}
	case dice < 500:
		s.postReceives(d, 1+s.random.IntN(maxRecvDepth))
	case dice < 750:
		s.step(h, time.Duration(s.random.Int64N(int64(ackTimeout/16))))
	default:
		porttest.Check(s.t, s.poll(h, h.cqs[s.random.IntN(2)], 1<<s.random.IntN(9)))
	}
}

func (s *simulation) step(h *host, by time.Duration) {
	if h.card.Advance(by) {
		h.device.FlushEvents()
	}
}

func (s *simulation) troubleNetwork(h *host) {
	var faults emu.FrameFaults
	flap := !h.unplugged && s.chance(6)
	if h.troubled = flap || s.chance(2); h.troubled && !flap {
		share := func() float64 { return []float64{0, 0.002, 0.02, 0.1}[s.random.IntN(4)] }
		faults = emu.FrameFaults{Lose: share(), Duplicate: share(), Reorder: share(), Corrupt: share(), Seed: s.random.Uint64()}
	}
	if flap {
		s.tally.Flaps++
	}
	porttest.Check(s.t, h.card.SetFrameFaults(faults))
	h.unplugged = flap
	h.card.SetCable(!flap)
	for _, c := range s.conns {
		c.excused = c.excused || h.troubled
	}
}

func (s *simulation) newQueuePair(d *side) {
	h := d.host
	config := qp.Config{
		Domain: h.domain, Network: h, CQ: h.cqs[s.random.IntN(2)], RecvCQ: h.cqs[s.random.IntN(2)], AckTimeout: ackTimeout,
		SendDepth: 16 + s.random.IntN(maxSendDepth-15), RecvDepth: 1 + s.random.IntN(maxRecvDepth), RecvSpans: 1 + s.random.IntN(3),
	}
	if d.shares = s.chance(3); d.shares {
		config.SRQ, config.RecvCQ, config.RecvSpans = h.pool, nil, 2
	}
	d.qp, d.recvSpans = must(qp.NewRC(s.t.Context(), config))(s.t), config.RecvSpans
	h.sides[d.qp.Number()] = d
}

// connect starts a life, with now and then a command refused on the way.
func (s *simulation) connect(c *connection) {
	c.excused, c.broken = s.hosts[0].troubled || s.hosts[1].troubled, false
	for _, d := range c.sides {
		s.postReceives(d, s.random.IntN(4))
		refused := ""
		if s.chance(16) {
			refused = []string{"INIT2RTR_QP", "RTR2RTS_QP"}[s.random.IntN(2)]
			s.tally.RefusedCommands++
			c.excused, c.broken = true, true
		}
		d.host.card.InterceptCommands(func(c emu.Command) (fault emu.CommandFault) {
			if c.Name == refused {
				fault.Status = 0x06
			}
			return fault
		})
		if err := d.qp.Connect(s.t.Context(), d.peer.qp.Endpoint()); (refused == "") != (err == nil) || err != nil && !hca.Refused(err) {
			s.t.Fatalf("connecting with %q refused: %v", refused, err)
		}
		d.host.card.InterceptCommands(nil)
	}
}

// endLife resets or closes both queue pairs, while the other connections carry on.
func (s *simulation) endLife(c *connection) {
	c.excused = true
	var closed []*side
	first := s.random.IntN(2)
	for _, d := range []*side{c.sides[first], c.sides[1-first]} {
		if s.chance(3) {
			s.tally.Closes++
			porttest.Check(s.t, d.qp.Close())
			closed = append(closed, d)
		} else {
			s.tally.Resets++
			s.abandon(d, must(d.qp.Reset(s.t.Context()))(s.t))
		}
		for range 2 { // and so no frame of this life is left on the way
			s.step(d.host, 0)
			s.step(d.peer.host, 0)
		}
	}
	// Otherwise the rings are left as they are, where a completion of this life would show in the next.
	for _, d := range c.sides {
		if d.shares || len(closed) > 0 {
			s.drain(d.host)
		}
	}
	s.review(c)
	for _, d := range closed {
		delete(d.host.sides, d.qp.Number())
		s.newQueuePair(d)
	}
}

// calmDown mends the network. Every request of a sound connection must then end.
func (s *simulation) calmDown() {
	for _, h := range s.hosts {
		porttest.Check(s.t, h.card.SetFrameFaults(emu.FrameFaults{}))
		h.card.SetCable(true)
	}
	for round, waiting := 0, true; waiting; round++ {
		waiting = false
		for _, c := range s.conns {
			for _, d := range c.sides {
				s.postReceives(d, poolDepth)
				d.qp.Ring()
				if !c.broken && d.awaitsCompletion() {
					if waiting = true; round > 5000 {
						s.t.Fatalf("request %+v never ends", d.open[0])
					}
				}
			}
		}
		for _, h := range s.hosts {
			s.step(h, ackTimeout/16)
			s.drain(h)
		}
	}
}

// kill makes a card fail. Polling alone must then end all that it has in flight.
func (s *simulation) kill(h *host) {
	s.tally.Dead++
	if s.chance(2) {
		h.card.Vanish()
	} else {
		h.card.SetHealth(emu.HealthFault{Syndrome: 1, ResetRequested: true})
	}
	<-h.device.Done()
	for _, c := range s.conns {
		c.excused = true
	}
	for _, q := range h.cqs {
		for s.poll(h, q, 1<<20) == nil {
			time.Sleep(time.Millisecond) // the queues hear of it just after Done
		}
	}
	for _, d := range h.sides {
		if len(d.open)+len(d.receives)+len(h.pooled) > 0 {
			s.t.Fatalf("a failed card has left %d requests and %d receives", len(d.open), len(d.receives)+len(h.pooled))
		}
	}
}

func (s *simulation) finish() {
	for _, c := range s.conns {
		c.excused = true
	}
	for _, h := range s.hosts {
		for _, q := range h.cqs {
			porttest.Check(s.t, q.Close())
		}
	}
	for _, h := range s.hosts {
		for _, q := range h.cqs {
			if err := s.poll(h, q, 1<<20); err == nil || !errors.Is(err, hca.ErrClosed) && !errors.Is(err, h.device.Err()) {
				s.t.Fatalf("a closed queue returns %v", err)
			}
		}
		if len(h.pooled) > 0 || len(h.freeSlots) != slots {
			s.t.Fatalf("%d requests never ended, %d of them of the shared queue", slots-len(h.freeSlots), len(h.pooled))
		}
		s.tally.Frames += int(h.card.Stats().FramesSent)
	}
	for _, c := range s.conns {
		s.review(c)
	}
}

func TestSimulation(t *testing.T) {
	var total tally
	first, count := porttest.Sized(7, 4, 0), porttest.Sized(1, 8, 1000)
	if *onlySeed >= 0 {
		first, count = *onlySeed, 1
	}
	for seed := first; seed < first+count; seed++ {
		if !t.Run(fmt.Sprint(seed), func(t *testing.T) { simulate(t, uint64(seed), operationsPerSeed, &total) }) {
			t.Fatalf("run it again with: go test ./internal/stress -run 'TestSimulation$' -seed %d", seed)
		}
	}
	t.Logf("%d seeds: %+v", count, total)
	if count > 1 && min(total.Done-total.Posted/2, total.Failed, total.Abandoned, total.Messages, total.Atomics, total.Closes, total.Flaps, total.Dead) <= 0 {
		t.Error("the simulation has missed some kind of event, or most requests have failed")
	}
}

func TestSimulationRepeats(t *testing.T) {
	for seed := range porttest.Sized[uint64](0, 1, 20) {
		var histories [2]uint64
		for i := range histories {
			t.Run(fmt.Sprint(seed), func(t *testing.T) { histories[i] = simulate(t, seed, operationsPerSeed, &tally{}) })
		}
		if histories[0] != histories[1] {
			t.Errorf("seed %d has had two histories", seed)
		}
	}
}
