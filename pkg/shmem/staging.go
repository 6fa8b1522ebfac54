package shmem

import (
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

const (
	stagingSize = 256 << 10
	// stagingPiece is small enough for the card to move one piece while the next is copied.
	stagingPiece = 32 << 10
)

// staging is registered memory through which a context's data passes to and from ordinary
// Go memory. It is handed out from the front, and all of it is free again after a Quiet.
type staging struct {
	buffer     *hca.Region // nil until first needed
	used       int
	deliveries []delivery
}

// delivery is the copy that ends a get or a fetch.
type delivery struct {
	to     []byte
	from   int
	atomic *qp.RC // knows the byte order, if this is an atomic's old value
}

// stage returns the offset of some free bytes, at most stagingSize.
func (c *Context) stage(length int) (offset int, err error) {
	switch {
	case c.buffer == nil:
		if c.buffer, err = c.pe.domain.Alloc(c.pe.alive, stagingSize, hca.Local); err != nil {
			return 0, c.pe.suspect(c.pe.rank, err)
		}
	case length > stagingSize-c.used:
		if err := c.quiet(); err != nil {
			return 0, err
		}
	}
	offset = c.used
	c.used += (length + 7) &^ 7
	return offset, nil
}

// deliver hands out what has arrived, once nothing is in flight.
func (c *Context) deliver() error {
	for _, d := range c.deliveries {
		if d.atomic == nil {
			copy(d.to, c.buffer.Bytes()[d.from:])
		} else {
			putWord(d.to, c.oldValue(d.atomic, d.from, len(d.to)))
		}
	}
	clear(c.deliveries)
	c.deliveries, c.used = c.deliveries[:0], 0
	return c.err() // a Close from another goroutine turns the buffer to zeros
}

func (s *staging) oldValue(q *qp.RC, offset, size int) uint64 {
	if size == 4 {
		return uint64(q.Old32(s.buffer.Bytes()[offset:]))
	}
	return q.Old64(s.buffer.Bytes()[offset:])
}

func (s *staging) closeBuffer() error {
	if s.buffer == nil {
		return nil
	}
	return s.buffer.Close()
}
