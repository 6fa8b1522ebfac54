package qp

import (
	"unsafe"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/pkg/hca"
)

// frameSource turns slices of a region into data segments.
type frameSource struct {
	start, size   uint   // of the region, for the host
	address       uint64 // of its start, for the card
	key           uint64 // in its place in a data segment
	least, spread uint   // the shortest frame that is named rather than copied, and how many lengths are
	region        *hca.Region
}

// init has frames of up to inline bytes copied, and the others up to longest named.
func (s *frameSource) init(region *hca.Region, inline, longest int) hca.Tag {
	lengthAndKey, address, tag := region.Span(0, 1).Segment()
	s.region, s.address, s.key = region, be.Swap64(address), lengthAndKey&be.Pair(0, ^uint32(0))
	s.start, s.size = addressOf(region.Bytes()), uint(len(region.Bytes()))
	inline = max(min(inline, MaxInlineFrame, longest), MinFrame-1)
	s.least, s.spread = uint(inline+1), uint(max(min(longest, int(s.size))-inline, 0)) // so no named frame is longer than size
	return tag
}

func addressOf(b []byte) uint { return uint(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func (s *frameSource) offset(frame []byte) uint { return addressOf(frame) - s.start }

// inlines reports whether a frame is one to copy into the ring.
func (s *frameSource) inlines(frame []byte) bool { return uint(len(frame))-MinFrame < s.least-MinFrame }

// names reports whether a frame is one to send from where it lies.
func (s *frameSource) names(frame []byte) bool {
	return uint(len(frame))-s.least < s.spread && s.offset(frame) <= s.size-uint(len(frame))
}

// segment names what follows the first skip bytes of a frame.
func (s *frameSource) segment(frame []byte, skip int) (first, second uint64) {
	return s.key | be.Pair(be.Swap32(uint32(len(frame)-skip)), 0), be.Swap64(s.address + uint64(s.offset(frame)+uint(skip)))
}

// name fills room with a data segment for each frame, up to one that is not to be named. It returns how many.
func (s *frameSource) name(room []inflight.Segment, frames [][]byte) int {
	frames = frames[:min(len(frames), len(room))]
	for i := s.namePairs(room, frames); i < len(frames); i++ {
		if !s.names(frames[i]) {
			return i
		}
		room[i][0], room[i][1] = s.segment(frames[i], 0)
	}
	return len(frames)
}

// inline copies frames into room, up to one that does not fit or is not to be copied.
// It returns how many, and the segments that they take.
func (s *frameSource) inline(room []inflight.Segment, frames [][]byte) (n, used int) {
	for _, frame := range frames {
		segments := int(uint(4+len(frame)+inflight.SegmentSize-1) / inflight.SegmentSize)
		if !s.inlines(frame) || used+segments > len(room) {
			break
		}
		to := unsafe.Pointer(&room[used])
		if len(frame) <= maxShortInline {
			putShort((*uint64)(to), frame)
		} else {
			*(*uint32)(to) = inlineHeader(len(frame))
			copy(unsafe.Slice((*byte)(unsafe.Add(to, 4)), len(frame)), frame)
		}
		n, used = n+1, used+segments
	}
	return n, used
}
