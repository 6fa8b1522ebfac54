package qp

import (
	"encoding/binary"
	"errors"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

// MaxInlineFrame is the longest frame that can travel inside its request: sixteen segments, as in Linux's XDP path.
const MaxInlineFrame = 16*inflight.SegmentSize - 4

// ErrOutsideRegion refuses a frame that was to be sent from where it lies.
var ErrOutsideRegion = errors.New("the frame does not lie inside the region")

const (
	opMultiPacket = operation(prm.OpcodeEnhancedMpsw)
	opNothing     = operation(prm.OpcodeNop)

	segmentsPerBlock = inflight.BlockSize / inflight.SegmentSize
	// maxPackedBlocks is the most whole blocks that a control segment can count.
	maxPackedBlocks = inflight.MaxSegments / segmentsPerBlock
	// leadSegments are the control and Ethernet segments, with which every request starts.
	leadSegments = 2
	// headerOffset is where inline headers start in struct mlx5_wqe_eth_seg of Linux's
	// include/linux/mlx5/qp.h. The two bytes before count them.
	headerOffset = 14
)

func offloadWord(checksums bool) uint64 {
	if !checksums {
		return 0
	}
	return be.Pair(0, be.Byte(0, prm.EthWQEL3Csum|prm.EthWQEL4Csum))
}

// Send posts frames in order until one is refused, and rings the doorbell. Frames of up to
// inline bytes, at most [MaxInlineFrame], are copied into the ring. The others must lie
// in region, and are the card's until Poll has counted them.
func (q *EthSend) Send(region *hca.Region, frames [][]byte, inline int) (n int, err error) {
	var from frameSource
	if tag := from.init(region, inline, q.maxFrame); !q.queue.gate.admits(tag) {
		if q.queue.gate.isShut() {
			return 0, q.queue.refusal()
		}
		return 0, region.Span(0, 1).Check(q.queue.tag)
	}
	sends := &q.queue.sends
	for n < len(frames) && err == nil {
		next := sends.Next()
		switch {
		case sends.Fills(0):
			err = ErrFull
			continue
		case q.multiPacket:
			n += q.postPacked(&from, frames[n:])
		default:
			n += q.postEach(&from, frames[n:])
		}
		if sends.Next() == next {
			err = q.refuse(frames[n])
		}
	}
	if last := sends.Doorbell.Last; last != 0 {
		q.flag(uint32(be.Swap64(last)>>40), Signalled)
		q.queue.Ring()
	}
	return n, err
}

// flag adds flags to the request at an index, of which the card has not been told.
func (q *EthSend) flag(index uint32, flags Flags) {
	q.queue.sends.Block(index)[1] |= be.Pair(be.Byte(3, uint8(flags)), 0)
}

func (q *EthSend) refuse(frame []byte) error {
	switch {
	case len(frame) < MinFrame || len(frame) > q.maxFrame:
		return &FrameError{len(frame), q.maxFrame}
	case q.queue.gate.isShut():
		return q.queue.refusal()
	}
	return ErrOutsideRegion
}

// postPacked writes one request with as many frames as fit before the ring's end, each
// a data segment or inline (Linux, mlx5e_xdp_mpwqe_add_dseg). It returns how many.
func (q *EthSend) postPacked(from *frameSource, frames [][]byte) (n int) {
	room := q.queue.sends.Contiguous(q.queue.sends.Next(), maxPackedBlocks)
	used, op := leadSegments, opMultiPacket
	for n < len(frames) {
		named := from.name(room[used:], frames[n:])
		if n, used = n+named, used+named; n == len(frames) || !from.inlines(frames[n]) {
			break
		}
		copied, segments := from.inline(room[used:], frames[n:])
		if n, used = n+copied, used+segments; copied == 0 {
			break
		}
	}
	if n == 0 {
		if !from.inlines(frames[0]) {
			return 0
		}
		op, used = opNothing, 1 // a step towards the ring's start, where the frame will fit
	}
	q.posted += uint64(n)
	room[1] = inflight.Segment{q.offloads}
	q.queue.begin(q.posted, op, uint32(used), 0, 0)
	return n
}

// postEach writes a request for each of some frames, and returns how many: at least one, unless the first is refused.
func (q *EthSend) postEach(from *frameSource, frames [][]byte) (n int) {
	switch frame := frames[0]; {
	case from.inlines(frame) || len(frame) >= MinFrame && len(frame) <= q.header:
		return q.postParts(frame, nil)
	case !from.names(frame):
		return 0
	case q.header > linkHeader:
		return q.postParts(frame[:q.header], []hca.Span{from.region.Span(int(from.offset(frame))+q.header, len(frame)-q.header)})
	}
	for _, frame := range frames {
		if !from.names(frame) || len(frame) <= q.header || q.queue.sends.Fills(0) {
			break
		}
		n++
		if id := q.posted + uint64(n); q.header == 0 {
			block := q.queue.begin(id, opSend, 3, 0, 0)
			block[2], block[3] = q.offloads, 0
			block[4], block[5] = from.segment(frame, 0)
		} else {
			block, head := q.queue.begin(id, opSend, 4, 0, 0), (*[linkHeader]byte)(frame)
			block[2], block[3] = q.offloads, be.Pair(0, be.Byte(1, linkHeader)|be.Byte(2, head[0])|be.Byte(3, head[1]))
			block[4], block[5] = binary.NativeEndian.Uint64(head[2:]), binary.NativeEndian.Uint64(head[10:])
			block[6], block[7] = from.segment(frame, linkHeader)
		}
	}
	q.posted += uint64(n)
	return n
}

// postParts is postEach for one frame made of head, which is copied, and then spans.
// With spans, head is just the header that the card needs.
func (q *EthSend) postParts(head []byte, spans []hca.Span) int {
	const most = 6 // segments, for the longest header
	var (
		raw      [most * inflight.SegmentSize]byte
		segments [most]inflight.Segment
	)
	header := copy(raw[headerOffset:][:q.header], head)
	binary.NativeEndian.PutUint64(raw[:], q.offloads)
	binary.BigEndian.PutUint16(raw[headerOffset-2:], uint16(header))
	used := segments[:(headerOffset+header+inflight.SegmentSize-1)/inflight.SegmentSize]
	for i := range used {
		used[i] = inflight.Segment{binary.NativeEndian.Uint64(raw[16*i:]), binary.NativeEndian.Uint64(raw[16*i+8:])}
	}
	if q.queue.post(&request{id: q.posted + 1, op: opSend, header: used, spans: spans, inline: head[header:], maxLength: q.maxFrame}) != nil {
		return 0
	}
	q.posted++
	return 1
}
