package hca

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

// sampleInterval is how often the 32-bit counters are looked at. They wrap
// unseen only above a billion events a second.
const sampleInterval = 4 * time.Second

// CounterKind describes one of the card's counters.
type CounterKind struct {
	Name        string // node_exporter's, where it has one, without "_total"
	Help        string
	PerPriority bool // there is one for each Ethernet priority
}

// Counter is the value of one of the card's counters.
type Counter struct {
	CounterKind
	Priority int // with PerPriority
	Value    uint64
}

// CounterError is a group of counters that the card has, and that could not be read.
type CounterError struct {
	Group string // one of [CounterGroups]
	Err   error
}

func (e *CounterError) Error() string {
	return fmt.Sprintf("reading the %s counters: %v", e.Group, e.Err)
}

// Unwrap returns Err.
func (e *CounterError) Unwrap() error { return e.Err }

// CounterKinds lists every counter that some card has.
func CounterKinds() (kinds []CounterKind) {
	for _, g := range counterGroups {
		for _, c := range g.counters {
			if kind := g.kind(c); !slices.Contains(kinds, kind) {
				kinds = append(kinds, kind)
			}
		}
	}
	return kinds
}

// CounterGroups names the groups in which counters are read.
func CounterGroups() (names []string) {
	for _, g := range counterGroups {
		names = append(names, g.name)
	}
	return names
}

// counterRegister makes the card's narrow counters wide, and lists the queues.
type counterRegister struct {
	startOnce sync.Once
	turn      chan struct{} // held from reading the queue counters until they are in wide
	wide      map[string]*wideCounter
	queues    queueRegister
}

// wideCounter follows a counter of 32 bits across its wraps.
type wideCounter uint64

func (w *wideCounter) advance(now uint32) uint64 {
	*w += wideCounter(now - uint32(*w))
	return uint64(*w)
}

// FollowCounters has the device look at its 32-bit counters every few seconds until it
// closes, so that no wrap is missed. [Device.Counters] and [Device.Queues] call it.
func (d *Device) FollowCounters() {
	r := &d.counters
	r.startOnce.Do(func() {
		r.turn, r.wide = make(chan struct{}, 1), map[string]*wideCounter{}
		go func() {
			for {
				select {
				case <-time.After(sampleInterval):
					r.queues.countCompletions()
					_, _ = d.readGroup(d.life, queueCounters) // Counters reports a lasting failure
				case <-d.Done():
					return
				}
			}
		}()
	})
}

// Counters reads every counter that the card has, at a firmware command for each
// group. It clears none. A group that cannot be read is left out and listed in unread.
func (d *Device) Counters(ctx context.Context) (counters []Counter, unread []*CounterError) {
	d.FollowCounters()
	for _, g := range counterGroups {
		read, err := d.readGroup(ctx, g)
		if err == nil {
			counters = append(counters, read...)
		} else if !errors.Is(err, errors.ErrUnsupported) {
			unread = append(unread, &CounterError{g.name, err})
		}
	}
	return counters, unread
}

func (d *Device) readGroup(ctx context.Context, g *counterGroup) (counters []Counter, err error) {
	if g.link == onEthernet && d.caps.InfiniBand || g.link == onInfiniBand && !d.caps.InfiniBand {
		return nil, nil
	}
	if g.needs != nil {
		if err := d.need(ctx, *g.needs, g.name); err != nil {
			return nil, err
		}
	}
	if g.wraps { // an older reading that came second would look like a wrap
		select {
		case d.counters.turn <- struct{}{}:
			defer func() { <-d.counters.turn }()
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
	for priority := range max(1, g.priorities) {
		reply, err := g.read(ctx, d, priority)
		if err != nil {
			return nil, err
		}
		for _, c := range g.counters {
			if c.needs == nil || c.needs.Bool(d.caps.general) {
				counters = append(counters, Counter{g.kind(c), priority, d.counters.value(g, c, reply)})
			}
		}
	}
	return counters, nil
}

func (r *counterRegister) value(g *counterGroup, c counterSpec, reply []byte) (sum uint64) {
	for _, f := range c.fields {
		sum += f.Get(reply)
	}
	if !g.wraps {
		return sum
	}
	if r.wide[c.name] == nil {
		r.wide[c.name] = new(wideCounter)
	}
	return r.wide[c.name].advance(uint32(sum))
}

func readVportCounters(ctx context.Context, d *Device, _ int) ([]byte, error) {
	return d.Exec(ctx, NewCommand(prm.CmdOpQueryVportCounter, 0, prm.QueryVportCounterIn.ByteSize), prm.QueryVportCounterOut.ByteSize)
}

func readQueueCounters(ctx context.Context, d *Device, _ int) ([]byte, error) {
	in := NewCommand(prm.CmdOpQueryQCounter, 0, prm.QueryQCounterIn.ByteSize)
	prm.QueryQCounterIn.CounterSetID.Set(in, uint64(d.CounterSet()))
	return d.Exec(ctx, in, prm.QueryQCounterOut.ByteSize)
}

func readCongestionCounters(ctx context.Context, d *Device, _ int) ([]byte, error) {
	return d.Exec(ctx, NewCommand(prm.CmdOpQueryCongStatistics, 0, prm.QueryCongStatisticsIn.ByteSize), prm.QueryCongStatisticsOut.ByteSize)
}

// portCounters reads a group of the physical port's. A card with no mask of port registers has them all
// the same (MLX5_BASIC_PPCNT_SUPPORTED in Linux's mlx5/core/en_stats.c).
func portCounters(group uint64) func(context.Context, *Device, int) ([]byte, error) {
	return func(ctx context.Context, d *Device, priority int) ([]byte, error) {
		if featurePortCounters.general.Bool(d.caps.general) {
			if err := d.need(ctx, featurePortCounters, "counting the port's traffic"); err != nil {
				return nil, err
			}
		}
		ppcnt := portRegister(prm.PpcntReg.Layout, prm.PpcntReg.LocalPort)
		prm.PpcntReg.Grp.Set(ppcnt, group)
		prm.PpcntReg.PrioTc.Set(ppcnt, uint64(priority))
		ppcnt, err := d.ReadRegister(ctx, prm.RegPpcnt, ppcnt)
		if err != nil {
			return nil, err
		}
		return prm.PpcntReg.CounterSet.Bytes(ppcnt), nil
	}
}
