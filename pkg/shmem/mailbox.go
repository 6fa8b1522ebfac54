package shmem

import (
	"fmt"
	"math/bits"
	"structs"
	"sync/atomic"

	"github.com/mlx5/mlx5/pkg/hca"
)

// Every collective is built on one pattern: in round k, a member sends only to the one
// 2^k places after it, and hears only from the one 2^k before. So a team needs log N
// connections and mailboxes for each member, and no PE writes to another's arguments.

const (
	slots    = 4
	slotSize = 8 << 10
)

// mailbox holds the messages that come in one round. Only its sender writes to it, but for taken.
type mailbox struct {
	_       structs.HostLayout
	notices [slots]notice
	_       [takenOffset - slots*noticeSize]byte
	taken   atomic.Uint32 // messages so far; the sender reads it when it runs out of slots
	_       [slotsOffset - takenOffset - 4]byte
	slots   [slots][slotSize]byte
}

const (
	noticeSize  = 8
	takenOffset = alignment
	slotsOffset = 2 * alignment
	mailboxSize = slotsOffset + slots*slotSize
)

// notice follows a message.
type notice struct {
	tag    tag
	serial uint32 // last, since a card writes upwards
}

func roundsFor(size int) int { return bits.Len(uint(size - 1)) }

// tag sums up a collective call, so that PEs that make different ones find out.
type tag uint32

type purpose uint8

const (
	syncing purpose = iota + 1
	allocating
	freeing
	splitting
	closing
	finalizing
	broadcasting
	reducing
	collecting
	exchanging
)

func tagOf(p purpose, numbers ...int) tag {
	sum := uint64(p)
	for _, n := range numbers {
		sum = (sum ^ sum>>29 ^ uint64(n)<<8) * 0x9e3779b97f4a7c15
	}
	return tag(sum>>32)<<4 | tag(p)
}

// round is a member's two ends in one round.
type round struct {
	inbox    *mailbox
	received uint32

	to          int        // in the world
	outbox      hca.Remote // zero for the world team, whose mailboxes follow the heap
	sent, freed uint32
}

// send sends at most slotSize bytes.
func (t *Team) send(k int, tag tag, data []byte) error {
	c, r := t.context, &t.rounds[k]
	l, err := c.linkTo(r.to)
	if err != nil {
		return err
	}
	outbox := r.outbox
	if t == t.pe.world {
		outbox = l.heap.Add(t.pe.layout.mailboxes + k*mailboxSize)
	}
	for w := (waiter{c: c}); r.sent-r.freed == slots; {
		if err := c.read(l, outbox.Add(takenOffset), bytesAt(&r.freed)); err != nil {
			return err
		}
		w.turns = spins // each look is a round trip already
		if r.sent-r.freed == slots {
			if err := w.pause(); err != nil {
				return err
			}
		}
	}
	slot := int(r.sent % slots)
	if err := c.write(l, outbox.Add(slotsOffset+slot*slotSize), data, blocking); err != nil {
		return err
	}
	r.sent++
	return c.post(l, &request{verb: writeInline, inline: bytesAt(&notice{tag, r.sent}), remote: outbox.Add(slot * noticeSize)})
}

// receive waits for a message, and shows use its slot.
func (t *Team) receive(k int, tag tag, use func(slot []byte)) error {
	r := &t.rounds[k]
	slot := r.received % slots
	notice := &r.inbox.notices[slot]
	if _, err := t.context.until(blocking, func() bool { return load(&notice.serial) == r.received+1 }); err != nil {
		return err
	}
	if notice.tag != tag {
		from := t.worldRank(t.before(t.rank, 1<<k))
		return t.pe.fail(fmt.Errorf("%w: PEs %d and %d made different collective calls, or gave different sizes", ErrMismatch, from, t.pe.rank))
	}
	use(r.inbox.slots[slot][:])
	r.received++
	r.inbox.taken.Store(r.received)
	return t.context.err()
}

// pieces is a run of bytes that may wrap around the end of a buffer.
type pieces [2][]byte

// next cuts off what goes in one message.
func (p *pieces) next() []byte {
	if len(p[0]) == 0 {
		*p = pieces{p[1]}
	}
	piece := p[0][:min(slotSize, len(p[0]))]
	p[0] = p[0][len(piece):]
	return piece
}

// exchange sends out and fills in, by turns, so that a ring of members cannot all wait to send.
// Each side must be cut as its partner's is. A message goes each way even for no bytes, to carry the tag.
func (t *Team) exchange(k int, tag tag, out, in pieces) error {
	for first := true; ; first = false {
		outgoing, incoming := out.next(), in.next()
		if !first && len(outgoing) == 0 && len(incoming) == 0 {
			return nil
		}
		if first || len(outgoing) > 0 {
			if err := t.send(k, tag, outgoing); err != nil {
				return err
			}
		}
		if first || len(incoming) > 0 {
			if err := t.receive(k, tag, func(slot []byte) { copy(incoming, slot) }); err != nil {
				return err
			}
		}
	}
}
