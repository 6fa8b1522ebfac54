package qp

import (
	"golang.org/x/sys/cpu"

	"github.com/mlx5/mlx5/internal/inflight"
)

// namePairs does the work of name for as many whole pairs of frames as it can, and returns
// how many frames. There must be room for all. It takes a third of the instructions that Go does.
func (s *frameSource) namePairs(room []inflight.Segment, frames [][]byte) int {
	if !cpu.X86.HasAVX2 || len(frames) < 2 {
		return 0
	}
	return namePairsAVX2(s, &room[0], &frames[0], len(frames)&^1)
}

//go:noescape
func namePairsAVX2(s *frameSource, room *inflight.Segment, frames *[]byte, count int) int
