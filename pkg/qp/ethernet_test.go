package qp

import (
	"encoding/binary"
	"testing"

	"pgregory.net/rapid"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
)

// TestNamingFrames holds the batch loop, which is assembly on some processors, against the plain rule.
func TestNamingFrames(t *testing.T) {
	const start, size, least, longest, address, key = 40, 100, 20, 50, 0x7fff_ffff_fff0, 0x81828384
	memory := make([]byte, 256)
	from := frameSource{
		start: addressOf(memory[start:]), size: size, least: least, spread: longest - least + 1, address: address, key: be.Pair(0, be.Swap32(key)),
	}
	rapid.Check(t, func(t *rapid.T) {
		var frames [][]byte
		var want []inflight.Segment
		room := make([]inflight.Segment, rapid.IntRange(0, 9).Draw(t, "room"))
		for i := range rapid.IntRange(0, 9).Draw(t, "frames") {
			length := rapid.SampledFrom([]int{least, longest, 30, 31, 32, 33, 34, least - 1, longest + 1, 0}).Draw(t, "length")
			at := rapid.SampledFrom([]int{0, size - length, 1, 2, 3, 4, 5, -1, size - length + 1}).Draw(t, "at")
			frames = append(frames, memory[start+at:][:length])
			if len(want) == i && i < len(room) && length >= least && length <= longest && at >= 0 && at+length <= size {
				raw := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, uint64(length)<<32|key), address+uint64(at))
				want = append(want, inflight.Segment{binary.NativeEndian.Uint64(raw), binary.NativeEndian.Uint64(raw[8:])})
			}
		}
		if n := from.name(room, frames); n != len(want) {
			t.Fatalf("named %d frames, not %d", n, len(want))
		}
		for i, segment := range append(want, make([]inflight.Segment, len(room)-len(want))...) {
			if room[i] != segment {
				t.Fatalf("segment %d is %x, not %x", i, room[i], segment)
			}
		}
	})
}
