package inflight

import (
	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/pkg/uar"
)

// The sizes of a send queue's slots, and of the parts of a request.
const (
	BlockSize   = 64
	SegmentSize = 16
	perBlock    = BlockSize / SegmentSize
	// MaxSegments is what the control segment's size field can count.
	MaxSegments = 63
	// MaxBlocks is the most that one request takes.
	MaxBlocks = 16
)

// Sends is a send queue. Its indexes count blocks, in 16 bits as the card's do.
//
// A completion names the first block of its request and ends all earlier ones. It
// frees only up to that block, which saves keeping sizes: the next frees the rest.
// So that the size of a request need not be checked against the room either, the
// ring has MaxBlocks more than Depth.
type Sends struct {
	Doorbell uar.Doorbell // first, which saves an instruction in each ring
	Ring
	Depth uint32 // a request may start while fewer blocks than this are in use
	Done  uint32 // the first block of the newest request that has ended
	Head  uint64 // the queue's number, in its place in the first word of a request
}

// Init adopts a ring.
func (s *Sends) Init(memory []byte, depth int) {
	s.Ring, s.Depth = newRing(memory, BlockSize), uint32(depth)
}

// Rewind empties the queue, which the card calls number, and puts the next request at an index.
func (s *Sends) Rewind(number, index uint32) {
	s.Doorbell.Cursor, s.Doorbell.Last, s.Done, s.Head = index, 0, index-1, be.Swap64(uint64(number)<<8)
	s.Block(s.Done)[0] = 0
}

// Next is the index at which the next request starts.
func (s *Sends) Next() uint32 { return s.Doorbell.Cursor }

// Fills reports whether a request of some blocks, at most Depth, would leave the
// queue full. For 0 blocks, that is whether it is full now.
func (s *Sends) Fills(blocks uint32) bool {
	return int16(s.Doorbell.Cursor+blocks-s.Done-s.Depth) > 0
}

// Room is how many blocks can be written in one run without filling the queue. It may be negative.
func (s *Sends) Room() int {
	return min(int(int16(s.Done+s.Depth-s.Next())), s.Rest(s.Next()))
}

// Wraps reports whether the next request, of some blocks, would cross the ring's end.
func (s *Sends) Wraps(blocks uint32) bool { return blocks-1 > ^s.Next()&s.mask }

// oldest is the index of the oldest request in flight, or Next.
func (s *Sends) oldest() uint32 {
	return s.Done + max(1, Blocks(uint32(be.Swap64(s.Block(s.Done)[0])&MaxSegments)))
}

// Idle reports whether no request is in flight, also after a faulty card has ended one that was not posted.
func (s *Sends) Idle() bool { return uint32(uint16(s.Next()-s.oldest()-1)) > s.mask }

// Abandon ends the oldest request, which the card will never report, and returns its id and opcode.
func (s *Sends) Abandon() (id uint64, opcode uint8) {
	s.Done = s.oldest()
	return *s.ID(s.Done), s.Opcode(s.Done)
}

// Opcode is that of the request at an index.
func (s *Sends) Opcode(index uint32) uint8 { return uint8(be.Swap64(s.Block(index)[0]) >> 32) }

// Blocks is how many a request of some segments takes.
func Blocks(segments uint32) uint32 { return (segments + perBlock - 1) / perBlock }
