// Package verbs runs the workloads on Debian's unmodified libmlx5, which opens a
// pretend card whose doorbell pages are ordinary memory, and in hand-inlined C.
package verbs

/*
#cgo CFLAGS: -O3 -march=x86-64-v3 -Wall
#cgo LDFLAGS: -libverbs -lmlx5
#include <stdlib.h>
#include "lanes.h"
*/
import "C"

import (
	"unsafe"

	"github.com/mlx5/mlx5/internal/laps"
)

// API is a way of writing requests.
type API int

// The kinds of API.
const (
	Classic  API = C.CLASSIC  // ibv_post_send and ibv_poll_cq
	Extended API = C.EXTENDED // ibv_wr_* and the extended completion queue
	Direct   API = C.DIRECT   // no library: the floor
)

// Mode is how libmlx5 is used. The zero Mode is its defaults.
type Mode struct {
	API                         API
	SingleThreaded, NoBlueFlame bool
}

// Lane is one workload in one mode.
type Lane struct {
	*laps.Player
	c *C.struct_lane
}

func init() {
	copy(bytesAt(&C.payload, len(laps.Payload)), laps.Payload[:])
	for i := range laps.Choices {
		C.lengths[i], C.order[i] = C.uint16_t(laps.Lengths[i]), C.uint16_t(laps.Order[i])
	}
}

// Close removes the files of the pretend card.
func Close() { C.pretend_remove() }

func bytesAt[T any](p *T, size int) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), size) }

func allocate[T any](n int) []T {
	return unsafe.Slice((*T)(C.calloc(C.size_t(n), C.size_t(unsafe.Sizeof(*new(T))))), n)
}

func flag(b bool) C.int {
	if b {
		return 1
	}
	return 0
}

// New makes queues with the same sizes, numbers, addresses and keys as ours, so that they must end up with the same bytes.
func New(ours *laps.Lane, mode Mode) *Lane {
	w, first := ours.Workload, ours.Player.Queues[0]
	slotSize := 16
	if w.Verb == laps.SharedReceive {
		slotSize = 32
	}
	c, queues := &allocate[C.struct_lane](1)[0], allocate[C.struct_queue](len(ours.Player.Queues))
	c.shape = C.struct_shape{C.int(w.Verb), C.int(w.Batch), C.int(w.Length), flag(w.Inline), C.int(max(1, w.Spans)), C.int(len(queues))}
	c.api, c.options, c.queues = uint32(mode.API), C.struct_pretend_options{flag(mode.SingleThreaded), flag(mode.NoBlueFlame)}, &queues[0]
	c.send_blocks, c.receive_slots, c.cq_entries = C.uint32_t(len(first.Sends)/64), C.uint32_t(len(first.Receives)/slotSize), C.uint32_t(len(ours.Completions)/64)
	c.local, c.lkey = C.uint64_t(ours.Local.Address), C.uint32_t(ours.Local.Key)
	c.remote, c.rkey = C.uint64_t(ours.Remote.Address), C.uint32_t(ours.Remote.Key)
	c.peer_qpn, c.qkey = C.uint32_t(laps.Peer.QPN), C.uint32_t(laps.Peer.QKey)
	c.path.is_global, c.path.port_num, c.path.grh.dgid = 1, 1, laps.Peer.IP.As16()
	c.path.grh.hop_limit, c.path.grh.flow_label = C.uint8_t(laps.PeerPath.HopLimit), C.uint32_t(laps.PeerPath.FlowLabel)
	copy(bytesAt(&C.pretend_dmac, len(laps.Peer.MAC)), laps.Peer.MAC[:])
	for i, q := range ours.Player.Queues {
		queues[i].number = C.uint32_t(q.Number)
	}
	C.lane_start(c)

	l := &Lane{&laps.Player{Completions: bytesAt(c.completions, len(ours.Completions))}, c}
	for _, q := range queues {
		l.Queues = append(l.Queues, &laps.Queue{
			Number: uint32(q.number), UserIndex: uint32(q.user_index),
			Sends: bytesAt(q.sends, len(first.Sends)), Receives: bytesAt(q.receives, len(first.Receives)),
			Record: bytesAt(q.record, 8), Doorbell: bytesAt(q.doorbell, 512),
		})
	}
	return l
}

// Lap runs the operations from first to end, all in C.
func (l *Lane) Lap(first, end uint64) uint64 {
	return uint64(C.lane_lap(l.c, C.uint64_t(first), C.uint64_t(end)))
}
