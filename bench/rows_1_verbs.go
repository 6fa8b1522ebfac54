package main

import (
	"bytes"
	"context"
	"fmt"

	"github.com/mlx5/mlx5/bench/verbs"
	"github.com/mlx5/mlx5/internal/laps"
)

func init() { sources = append(sources, verbRows) }

// fastModes are the candidates for libmlx5's fastest. All go without locks.
var fastModes = []struct {
	name string
	mode verbs.Mode
}{
	{"classic", verbs.Mode{API: verbs.Classic, SingleThreaded: true, NoBlueFlame: true}},
	{"classic, BlueFlame", verbs.Mode{API: verbs.Classic, SingleThreaded: true}},
	{"extended", verbs.Mode{API: verbs.Extended, SingleThreaded: true, NoBlueFlame: true}},
	{"extended, BlueFlame", verbs.Mode{API: verbs.Extended, SingleThreaded: true}},
}

func verbRows(ctx context.Context, wanted func(string) bool) (rows []*row, err error) {
	stand, err := laps.NewStand(ctx)
	if err != nil {
		return nil, err
	}
	for _, w := range laps.Workloads {
		if wanted(w.Name) {
			lane, err := stand.NewLane(ctx, &w)
			if err != nil {
				return nil, err
			}
			rows = append(rows, verbRow(lane))
		}
	}
	return rows, nil
}

func verbRow(lane *laps.Lane) *row {
	w := lane.Workload
	r := &row{name: w.Name, batch: w.Batch, ops: w.Ops(), headline: w.HasPeer()}
	var players []*laps.Player
	add := func(role role, name string, player *laps.Player, lap func(first, end uint64) uint64) {
		prepare := func(first, end uint64) uint64 { return player.Play(w, first, end) }
		r.contestants, players = append(r.contestants, &contestant{role: role, name: name, prepare: prepare, lap: lap}), append(players, player)
	}
	add(ours, "ours", lane.Player, lane.Lap)
	if !w.HasPeer() {
		return r
	}
	var defaults verbs.Mode
	if w.Verb == laps.MaskedAdd32 { // which only the extended API can post
		defaults.API = verbs.Extended
	}
	peer := verbs.New(lane, defaults)
	add(libmlx5, "libmlx5", peer.Player, peer.Lap)
	for _, fast := range fastModes {
		if fast.mode.API >= defaults.API {
			peer = verbs.New(lane, fast.mode)
			add(libmlx5Best, fast.name, peer.Player, peer.Lap)
		}
	}
	peer = verbs.New(lane, defaults)
	add(throughCgo, "cgo", peer.Player, peer.LapThroughCgo)
	peer = verbs.New(lane, verbs.Mode{API: verbs.Direct})
	add(floor, "floor", peer.Player, peer.Lap)
	if !*counting { // it would take minutes under Callgrind
		r.check = func() error { return sameBytes(r, w, players) }
	}
	return r
}

// sameBytes takes everyone round their rings several times, comparing them on the way. It
// clears the send rings before each stretch, since libmlx5 leaves some bytes as it finds them.
func sameBytes(r *row, w *laps.Workload, players []*laps.Player) error {
	for range 40 {
		for i, c := range r.contestants {
			for _, q := range players[i].Queues {
				clear(q.Sends)
			}
			if _, err := c.run(32, nanoseconds); err != nil {
				return err
			}
			last := int(laps.Order[(c.done-1)%laps.Choices]) % len(players[i].Queues)
			for k, q := range players[i].Queues {
				if part := difference(players[0].Queues[k], q, w, k == last); part != "" {
					return fmt.Errorf("after %d operations, our %s differs from that of %s", c.done, part, c.name)
				}
			}
		}
	}
	return nil
}

func difference(ours, theirs *laps.Queue, w *laps.Workload, rangLast bool) string {
	switch bell := ours.Doorbell[:8]; {
	case !bytes.Equal(ours.Sends, theirs.Sends):
		return "send ring"
	case !bytes.Equal(ours.Receives, theirs.Receives):
		return "receive ring"
	case !bytes.Equal(ours.Record, theirs.Record):
		return "doorbell record"
	case rangLast && w.Verb < laps.Receive && !bytes.Equal(bell, theirs.Doorbell[:8]) && !bytes.Equal(bell, theirs.Doorbell[256:][:8]):
		return "doorbell" // libmlx5 alternates between two registers
	}
	return ""
}
