package inflight

import "unsafe"

// Contiguous returns the segments of some blocks from an index on, or of fewer if the ring ends first.
func (s *Sends) Contiguous(index, blocks uint32) []Segment {
	const perBlock = BlockSize / SegmentSize
	return (*[MaxBlocks * perBlock]Segment)(unsafe.Pointer(s.Block(index)))[:min(blocks, s.mask+1-index&s.mask)*perBlock]
}
