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

func (s *frameSource) init(region *hca.Region) hca.Tag {
	lengthAndKey, address, tag := region.Span(0, 1).Segment()
	s.region, s.address, s.key = region, be.Swap64(address), lengthAndKey&be.Pair(0, ^uint32(0))
	s.start, s.size = addressOf(region.Bytes()), uint(len(region.Bytes()))
	return tag
}

func addressOf(b []byte) uint { return uint(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

func (s *frameSource) offset(frame []byte) uint { return addressOf(frame) - s.start }

// inlines reports whether a frame is one to copy into the ring.
func (s *frameSource) inlines(frame []byte) bool { return uint(len(frame))-MinFrame < s.least-MinFrame }

// segment names what follows the first skip bytes of a frame, if that is something, and the frame is one to name.
func (s *frameSource) segment(frame []byte, skip int) (data inflight.Segment, ok bool) {
	offset, length := s.offset(frame), uint(len(frame))
	if length-s.least >= s.spread || offset > s.size || offset+length > s.size || len(frame) <= skip {
		return data, false
	}
	return inflight.Segment{s.key | be.Pair(be.Swap32(uint32(len(frame)-skip)), 0), be.Swap64(s.address + uint64(offset) + uint64(skip))}, true
}

// name fills room with a data segment for each frame, up to one that is not to be named. It returns how many.
func (s *frameSource) name(room []inflight.Segment, frames [][]byte) int {
	start, size, address, key, least, spread := s.start, s.size, s.address, s.key, s.least, s.spread
	frames = frames[:min(len(frames), len(room))]
	room = room[:len(frames)]
	for i, frame := range frames {
		offset, length := addressOf(frame)-start, uint(len(frame))
		if length-least >= spread || offset > size || offset+length > size {
			return i
		}
		room[i][0], room[i][1] = key|be.Pair(be.Swap32(uint32(length)), 0), be.Swap64(address+uint64(offset))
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
