package emu

import (
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// A send WQE starts with struct mlx5_wqe_ctrl_seg of Linux's include/linux/mlx5/qp.h.
const (
	wqeOpMod     = 0
	wqeIndex     = 1
	wqeOpcode    = 3
	wqeQueue     = 4
	wqeSize      = 7
	wqeFlags     = 11
	wqeImmediate = 12

	wqeSolicited = 1 << 1
	wqeSignalled = 1 << 3
	wqeFence     = 7 << 5 // any kind

	segmentSize   = 16
	basicBlock    = 64
	inlineSegment = 1 << 31
)

type sendState int

const (
	sendStopped sendState = iota
	sendRunning
	sendFlushing
)

// sendQueue is the ring of a QP or of an Ethernet SQ.
type sendQueue struct {
	task
	ring
	owner     *object
	start     uint64 // in the ring's memory
	logSize   uint64
	record    record
	uar       *uar
	cq        *completionQueue
	userIndex uint32

	state           sendState
	posted, fetched uint16 // in basic blocks
}

// wqe is a send WQE, copied out of its ring.
type wqe []byte

func (w wqe) index() uint16     { return be.Uint16(w[wqeIndex:]) }
func (w wqe) opcode() byte      { return w[wqeOpcode] }
func (w wqe) has(f byte) bool   { return w[wqeFlags]&f != 0 }
func (w wqe) immediate() uint32 { return be.Uint32(w[wqeImmediate:]) }
func (w wqe) size() int         { return int(w[wqeSize]&0x3f) * segmentSize }
func (w wqe) blocks() uint16    { return uint16(w.size()+basicBlock-1) / basicBlock }

// readSpan reads a data segment, in which a count of 0 means 2 GiB.
func readSpan(segment []byte) span {
	return span{(be.Uint32(segment)-1)&(1<<31-1) + 1, be.Uint32(segment[4:]), be.Uint64(segment[8:])}
}

// A piece is one data segment of a send: a span, or bytes in the WQE.
type piece struct {
	span
	inline []byte
}

// readPieces reads the segments that end a WQE.
func readPieces(b []byte) (pieces []piece, total uint64, ok bool) {
	for len(b) > 0 {
		p, size := piece{span: readSpan(b)}, segmentSize
		if word := be.Uint32(b); word&inlineSegment != 0 {
			length := int(word & 0x3ff)
			if size = (4 + length + segmentSize - 1) &^ (segmentSize - 1); size > len(b) || word&^inlineSegment > 0x3ff {
				return nil, 0, false
			}
			p = piece{span{length: uint32(length)}, b[4:][:length]}
		}
		pieces, total, b = append(pieces, p), total+uint64(p.length), b[size:]
	}
	return pieces, total, true
}

// gather fills b from pieces, starting offset bytes in.
func (c *Card) gather(d domain, pieces []piece, offset uint64, b []byte) bool {
	return c.transferPieces(d, pieces, offset, b, localRead)
}

// scatter is the reverse of gather.
func (c *Card) scatter(d domain, pieces []piece, offset uint64, b []byte) bool {
	return c.transferPieces(d, pieces, offset, b, localWrite)
}

func (c *Card) transferPieces(d domain, pieces []piece, offset uint64, b []byte, wanted rights) bool {
	for _, p := range pieces {
		if offset >= uint64(p.length) {
			offset -= uint64(p.length)
			continue
		}
		n := min(uint64(len(b)), uint64(p.length)-offset)
		if p.inline != nil {
			copy(b, p.inline[offset:])
		} else if !c.transfer(d, p.key, p.address+offset, b[:n], wanted) {
			return false
		}
		b, offset = b[n:], 0
	}
	return len(b) == 0
}

func (c *Card) attachSender(sq *sendQueue) {
	c.senders[sq.owner.number] = sq
	sq.uar.senders.add(sq)
}

func (c *Card) detachSender(sq *sendQueue) {
	sq.dead = true
	delete(c.senders, sq.owner.number)
	sq.uar.senders.remove(sq)
}

// latchDoorbells takes in the stores that came before a command that changes a queue's state.
func (c *Card) latchDoorbells(sq *sendQueue) {
	for _, v := range sq.uar.views {
		c.pollSendDoorbells(sq.uar, v)
	}
}

// noticeSends takes the producer count from the doorbell record.
func (c *Card) noticeSends(sq *sendQueue) {
	if sq.state == sendStopped {
		return
	}
	word, ok := c.glance(&sq.record)
	if !ok || uint16(word) == sq.posted {
		return
	}
	c.countDMA(4, fromHost)
	if ahead := uint16(word) - sq.fetched; ahead > 1<<sq.logSize {
		c.violate("the doorbell record of %v is %d blocks ahead, in a ring of %d", sq.owner, ahead, 1<<sq.logSize)
		sq.state = sendStopped
		return
	}
	sq.posted = uint16(word)
	c.schedule(&sq.task)
}

func (sq *sendQueue) block(index uint16) uint64 {
	return sq.at(sq.start + uint64(index)&(1<<sq.logSize-1)*basicBlock)
}

// checkDoorbell holds a doorbell against the record and the ring. If it is known to be
// the latest, it must be that of the last WQE.
func (c *Card) checkDoorbell(sq *sendQueue, doorbell [8]byte, latest bool) {
	word, _ := c.glance(&sq.record)
	w := wqe(doorbell[:])
	beyond := uint16(word) - w.index() - w.blocks()
	if int16(beyond) < 0 && w.index()-sq.fetched < 1<<sq.logSize || latest && beyond != 0 && uint16(word) != sq.fetched {
		c.violate("%v was rung for the WQE at %d, of %d blocks, while its record held %d", sq.owner, w.index(), w.blocks(), uint16(word))
		return
	}
	if w.index()-sq.fetched >= uint16(word)-sq.fetched {
		return // read already, for an earlier doorbell
	}
	var inRing [8]byte
	move(inRing[:], c.reach(sq.block(w.index()), fromHost, sq.what))
	if inRing != doorbell {
		c.violate("the doorbell of %v is %x, and its WQE starts with %x", sq.owner, doorbell, inRing)
	}
}

// fetch reads the next WQE into room. A malformed one is a violation, and comes back
// as a single block that is not ok.
func (c *Card) fetch(sq *sendQueue, room []byte) (w wqe, ok bool) {
	index := sq.fetched
	w = slices.Grow(room[:0], basicBlock)[:basicBlock]
	ok = c.dma(sq.block(index), w, fromHost, sq.what)
	switch queue := be.Uint32(w[wqeQueue:]) >> 8; {
	case !ok:
	case w.index() != index || queue != sq.owner.number:
		c.violate("the WQE at %d of %v has index %d and queue number %#x", index, sq.owner, w.index(), queue)
		ok = false
	case w.size() == 0 || w[wqeSize] > 0x3f || w.blocks() > sq.posted-index:
		c.violate("the WQE at %d of %v has %d segments, and the record covers %d blocks", index, sq.owner, w[wqeSize], sq.posted-index)
		ok = false
	}
	if !ok {
		sq.fetched++
		be.PutUint16(w[wqeIndex:], index)
		return w, false
	}
	blocks := w.blocks()
	sq.fetched += blocks
	w = slices.Grow(w, int(blocks-1)*basicBlock)
	for i := uint16(1); i < blocks; {
		// Blocks that follow one another in memory come in one read.
		first, from := sq.block(index+i), len(w)
		for ; i < blocks && sq.block(index+i) == first+uint64(len(w)-from); i++ {
			w = w[:len(w)+basicBlock]
		}
		ok = c.dma(first, w[from:], fromHost, sq.what) && ok
	}
	return w[:w.size()], ok
}

// completeSend reports on a WQE. A length is defined only for reads and atomics.
func (c *Card) completeSend(sq *sendQueue, w wqe, f failure, length uint32, scattered []byte) {
	var e completion
	opcode := byte(prm.CQEReq)
	if f != 0 {
		opcode = prm.CQEReqErr
		e.setFailure(f)
	} else {
		be.PutUint64(e[:], c.random.Uint64())
		be.PutUint32(e[cqeImmediate:], c.random.Uint32())
		be.PutUint32(e[cqeByteCount:], length)
	}
	e[cqeQueue] = w.opcode()
	e.name(opcode, sq.owner.number, sq.userIndex, w.index())
	c.complete(sq.cq, &e, scattered)
}

// flushSends ends every WQE that the record covers.
func (c *Card) flushSends(sq *sendQueue) (flushed bool) {
	for c.noticeSends(sq); sq.state == sendFlushing && sq.fetched != sq.posted; flushed = true {
		w, _ := c.fetch(sq, nil)
		c.completeSend(sq, w, failFlushed, 0, nil)
	}
	return flushed
}

// A flusher is a queue in the error state. Receives come with no doorbell, so it is polled.
type flusher struct{ flush func() bool }

func (c *Card) startFlushing(f *flusher) {
	c.flushing = append(c.flushing, f)
	f.flush()
}

func (c *Card) flushFailed() (active bool) {
	for _, f := range c.flushing {
		active = f.flush() || active
	}
	return active
}
