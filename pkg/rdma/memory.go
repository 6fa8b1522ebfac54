package rdma

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// OfferSize is how much of the private data a [Config.Offer] takes. It is the last
// part: "mem1", then the address (8 bytes), key (4) and size (8), all big-endian.
const OfferSize = 24

const offerMark = "mem1"

// Memory is what a peer offered.
type Memory struct {
	hca.Remote
	Size int64
}

func (m Memory) put(data []byte) {
	b, _ := m.AppendBinary([]byte(offerMark))
	copy(data[len(data)-OfferSize:], binary.BigEndian.AppendUint64(b, uint64(m.Size)))
}

func offerIn(data []byte) (m Memory, ok bool) {
	if len(data) < OfferSize {
		return Memory{}, false
	}
	b := data[len(data)-OfferSize:]
	m.Size = int64(binary.BigEndian.Uint64(b[16:]))
	if string(b[:4]) != offerMark || m.Size <= 0 || m.UnmarshalBinary(b[4:16]) != nil {
		return Memory{}, false
	}
	return m, true
}

// PeerMemory returns the peer's [Config.Offer], if it made one.
func (c *Conn) PeerMemory() (m Memory, ok bool) { return offerIn(c.peerData) }

// Offered returns the region of our own [Config.Offer], or nil.
func (c *Conn) Offered() *hca.Region { return c.offered }

// Get reads from an offset in the peer's memory, and sleeps until the data is there.
//
// Get and Put are for the owner of a queue pair whose completion queue has nothing
// else to deliver. For more than one request at a time, post to [Conn.QP]. If ctx ends
// first they end the connection, since nothing else takes memory back from the card.
func (c *Conn) Get(ctx context.Context, into hca.Span, offset int64) error {
	return c.transfer(ctx, "get", c.queue.Read, into, offset)
}

// Put writes to an offset in the peer's memory, and sleeps until the peer's card has the data. See [Conn.Get].
func (c *Conn) Put(ctx context.Context, from hca.Span, offset int64) error {
	return c.transfer(ctx, "put", c.queue.Write, from, offset)
}

func (c *Conn) transfer(ctx context.Context, op string, post func(uint64, hca.Span, hca.Remote, qp.Flags) error, local hca.Span, offset int64) (err error) {
	const id = 1<<64 - 1
	defer func() {
		if err != nil {
			err = failed(op, c.local, c.remote, err)
		}
	}()
	memory, ok := c.PeerMemory()
	switch {
	case !ok:
		return ErrNoOffer
	case offset < 0 || offset > memory.Size-int64(local.Len()):
		return fmt.Errorf("%d bytes at %d of %d: %w", local.Len(), offset, memory.Size, ErrOutsideOffer)
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	memory.Address += hca.RemoteAddress(offset)
	if err := post(id, local, memory.Remote, qp.Signalled); err != nil {
		return err
	}
	c.queue.Ring()
	done, err := c.queue.CQ().Wait(ctx)
	if err == nil && done.ID != id {
		err = fmt.Errorf("%v %d completed meanwhile: Get and Put need the completion queue to themselves", done.Op(), done.ID)
	}
	if err != nil {
		c.fail(err)
	}
	return err
}

// fail ends the connection, and returns once the card has finished with its requests.
func (c *Conn) fail(cause error) {
	c.session.locked(func() { c.session.leave(cause) })
	_ = c.queue.Abort(cause) // Close reports any error
}
