package verbs

// #include "frames.h"
import "C"

import "github.com/mlx5/mlx5/internal/laps"

// FrameWork is what is done with Ethernet frames.
type FrameWork int

// The kinds of FrameWork.
const (
	SendFrames    FrameWork = C.SEND_FRAMES
	ReceiveFrames FrameWork = C.RECEIVE_FRAMES
	ForwardFrames FrameWork = C.FORWARD_FRAMES
)

// FrameLane is one Ethernet workload in one mode.
type FrameLane struct {
	Sends    *laps.SendPlayer
	Receives *laps.ReceivePlayer
	c        *C.struct_frame_lane
}

// NewFrames makes a raw packet queue pair.
func NewFrames(work FrameWork, lengths *laps.FrameLengths, mode Mode) *FrameLane {
	c := &allocate[C.struct_frame_lane](1)[0]
	c.work, c.api, c.number = uint32(work), uint32(mode.API), 0x123
	c.options = C.struct_pretend_options{flag(mode.SingleThreaded), flag(mode.NoBlueFlame)}
	for i, length := range lengths {
		c.lengths[i] = C.uint16_t(length)
	}
	C.frames_start(c)
	entries := func(cq C.struct_frame_cq) []byte { return bytesAt((*byte)(cq.entries), 64*C.FRAME_CQ_ENTRIES) }
	q := laps.Queue{Number: uint32(c.number), UserIndex: uint32(c.user_index)}
	return &FrameLane{laps.NewSendPlayer(entries(c.sent), new(q)), &laps.ReceivePlayer{Player: &laps.Player{Completions: entries(c.received)}, Queue: q}, c}
}

// Lap moves the frames from first to end, all in C.
func (l *FrameLane) Lap(first, end uint64) uint64 {
	return uint64(C.frames_lap(l.c, C.uint64_t(first), C.uint64_t(end)))
}
