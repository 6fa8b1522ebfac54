package eth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Defaults and limits of receivers.
const (
	DefaultBuffer = 2 << 20
	MaxBuffer     = 256 << 20
	MaxQueues     = 256
)

const (
	// strideSize is what Linux uses too: a smaller one needs more room for completions than it saves.
	strideSize = 256
	// The fewest buffers in a ring. One is always held back.
	leastStriding, leastPlain = 4, 128
	cacheLine                 = 64
)

// ReceiverConfig describes a [Receiver]. The zero value takes frames for the port's address, and broadcasts.
type ReceiverConfig struct {
	// Rules select the frames. Nil means the default above or, with Promiscuous, every frame.
	Rules []Rule
	// Promiscuous has the port accept frames for any address. A VF must be trusted by its PF for that.
	Promiscuous bool
	// Loopback also delivers what this port sends to its own address.
	Loopback bool

	// Buffer is the bytes of memory for each queue's frames, which is rounded up. The default is 2 MiB.
	Buffer int
	// Timestamps fills in [Info.Time], at the price of Compression.
	Timestamps bool
	// Hashes fills in [Info.Hash], at the price of Compression for frames above 256 bytes.
	Hashes bool
	// Key replaces StandardKey.
	Key *Key
	// Without lists features to leave unused.
	Without Features
}

// receivers is what queues that were made together share.
type receivers struct {
	steering
	queues      []*Receiver
	promiscuous bool
	close       func() error

	counters  *hca.Object // or nil, and then
	uncounted error       // says why
	counting  sync.Mutex
	noRoom    uint64 // its low half is the card's counter, as last read
}

// NewReceiver makes a receive queue.
func (i *Interface) NewReceiver(ctx context.Context, config ReceiverConfig) (*Receiver, error) {
	return only(i.NewReceivers(ctx, 1, config))
}

// NewReceivers makes queues among which the card spreads IP flows, by a hash of their
// addresses and TCP or UDP ports. Other frames go to the first. Each can have its own
// goroutine. They share their rules and their count of drops, and close together.
func (i *Interface) NewReceivers(ctx context.Context, queues int, config ReceiverConfig) ([]*Receiver, error) {
	return i.newReceivers(ctx, queues, config, i.rules, nil)
}

// NewControlReceiver is for package port. Its rules are tried before all others, and
// where the card can, their frames go on to other receivers too. It counts no drops.
func (i *Interface) NewControlReceiver(ctx context.Context, config ReceiverConfig) (*Receiver, error) {
	var onward *table
	if i.copies {
		onward = i.rules
	}
	return only(i.newReceivers(ctx, 1, config, i.control, onward))
}

func only(queues []*Receiver, err error) (*Receiver, error) {
	if err != nil {
		return nil, err
	}
	return queues[0], nil
}

func (i *Interface) newReceivers(ctx context.Context, count int, config ReceiverConfig, in, onward *table) ([]*Receiver, error) {
	config.Buffer = cmp.Or(config.Buffer, DefaultBuffer)
	err := errors.Join(checkRules(config.Rules),
		hca.CheckLimit("the number of receive queues", count, 1, min(MaxQueues, i.maxSpread)),
		hca.CheckLimit("the size of a receiver's buffer", config.Buffer, 1, MaxBuffer))
	if config.Timestamps && err == nil {
		err = i.clock.start(i.device)
	}
	if err != nil {
		return nil, err
	}
	if config.Rules == nil {
		if config.Rules = []Rule{{MAC: i.MAC()}, {MAC: Broadcast}}; config.Promiscuous {
			config.Rules = []Rule{{}}
		}
	}
	g := &receivers{steering: steering{
		owner: i, table: in, onward: onward, loopback: config.Loopback, key: *cmp.Or(config.Key, &StandardKey),
		entrances: map[traffic]*hca.Object{}, rules: map[Rule]*standing{},
	}}
	g.close = sync.OnceValue(g.shutDown)
	if err := g.start(ctx, count, config); err != nil {
		return nil, errors.Join(err, g.close())
	}
	return append([]*Receiver(nil), g.queues...), nil
}

// startCounting takes one of the card's sets of counters, which are few: 127 on a ConnectX-6 Dx.
// Like Linux (mlx5e_create_q_counters), it goes on without if there is none to be had.
func (g *receivers) startCounting(ctx context.Context) (err error) {
	if g.table == g.owner.control {
		g.uncounted = &hca.UnsupportedError{Feature: "counting the drops of the port's own receiver"}
		return nil
	}
	g.counters, err = g.owner.device.Create(ctx, hca.ObjectSpec{
		Kind:    "counter set",
		Create:  hca.NewCommand(prm.CmdOpAllocQCounter, 0, prm.AllocQCounterIn.ByteSize),
		Destroy: prm.CmdOpDeallocQCounter,
	})
	if hca.Refused(err) {
		g.uncounted, err = fmt.Errorf("the receiver does not count drops: %w", err), nil
	}
	return err
}

func (g *receivers) start(ctx context.Context, count int, config ReceiverConfig) error {
	if err := g.startCounting(ctx); err != nil {
		return err
	}
	objects := make([]*hca.Object, count)
	for n := range objects {
		r, err := g.newQueue(ctx, config)
		if err != nil {
			return err
		}
		g.queues, objects[n] = append(g.queues, r), r.ring.Object()
	}
	if g.first = objects[0]; count > 1 || config.Hashes {
		if err := g.spreadOver(ctx, objects); err != nil {
			return err
		}
	}
	if g.promiscuous = config.Promiscuous; g.promiscuous {
		if err := g.owner.filter.add(ctx, interest{everything: true}); err != nil {
			return err
		}
	}
	for _, rule := range config.Rules {
		if err := g.AddRule(ctx, rule); err != nil {
			return err
		}
	}
	return nil
}

func (g *receivers) newQueue(ctx context.Context, config ReceiverConfig) (_ *Receiver, err error) {
	i := g.owner
	r := &Receiver{receivers: g, features: i.features &^ config.Without &^ MultiPacket, hashes: config.Hashes}
	if config.Timestamps {
		r.features, r.clock = r.features&^Compression, &i.clock
	}
	ring := qp.EthRecvConfig{Domain: i.domain, Counters: g.counters, Striding: r.features&Striding != 0, StrideSize: strideSize}
	strides := max(ceilPowerOfTwo((config.Buffer+strideSize-1)/strideSize), leastStriding*qp.StridesPerBuffer)
	if !ring.Striding {
		ring.StrideSize = pages.RoundUp(i.MaxFrame(), cacheLine)
		strides = max(ceilPowerOfTwo(max(config.Buffer/ceilPowerOfTwo(ring.StrideSize), 1)), leastPlain)
		strides = min(strides, i.device.Capabilities().MaxQueueDepth)
	}
	if r.features&Compression != 0 {
		if ring.Compression = cq.KeepHash; ring.Striding && i.strideIndexes && !config.Hashes {
			ring.Compression = cq.KeepStride
		}
	}
	// The memory is the Go heap's, so a frame keeps its bytes for as long as anyone holds it after Close.
	if r.region, err = i.Register(ctx, pages.Heap(strides*ring.StrideSize)); err != nil {
		return nil, err
	}
	ring.Region = r.region
	if r.ring, err = qp.NewEthRecv(ctx, ring); err != nil {
		return nil, errors.Join(err, r.region.Close())
	}
	return r, nil
}

// Close closes the receiver, and any that were made with it. A call that waits on
// one returns [hca.ErrClosed]. Frames that the caller holds stay as they are, for
// ever. Close is safe twice, and from any goroutine.
func (g *receivers) Close() error { return g.close() }

func (g *receivers) shutDown() error {
	err := g.removeAll()
	if g.promiscuous {
		err = errors.Join(err, g.owner.filter.remove(interest{everything: true}))
	}
	for _, r := range g.queues {
		err = errors.Join(err, r.ring.Close(), r.region.Close())
	}
	if g.counters != nil {
		err = errors.Join(err, g.counters.Close())
	}
	return err
}

// Drops counts frames that a rule selected and the application did not get.
type Drops struct {
	NoRoom  uint64 `json:"no_room"` // the buffer was full
	Damaged uint64 `json:"damaged"` // the card reported an error, such as a frame too long
}

// Drops asks the card, with a firmware command. It is safe from any goroutine.
// The card counts in 32 bits, so ask at least once in every 2^32 drops.
// If firmware had no counters left for the receiver, the error is its refusal.
func (g *receivers) Drops(ctx context.Context) (drops Drops, err error) {
	if g.counters == nil {
		return Drops{}, cmp.Or(g.queues[0].ring.Err(), g.uncounted)
	}
	g.counting.Lock()
	defer g.counting.Unlock()
	in := hca.NewCommand(prm.CmdOpQueryQCounter, 0, prm.QueryQCounterIn.ByteSize)
	prm.QueryQCounterIn.CounterSetID.Set(in, uint64(uint8(g.counters.Number())))
	out, err := g.owner.device.Exec(ctx, in, prm.QueryQCounterOut.ByteSize)
	if err = cmp.Or(g.queues[0].ring.Err(), err); err != nil { // once closed, the number may be another's
		return Drops{}, err
	}
	g.noRoom += uint64(prm.QueryQCounterOut.OutOfBuffer.Uint32(out) - uint32(g.noRoom))
	drops.NoRoom = g.noRoom
	for _, r := range g.queues {
		drops.Damaged += r.ring.Damaged()
	}
	return drops, nil
}
