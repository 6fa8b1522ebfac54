package emu

import (
	"encoding/binary"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

// How cards send masked atomics is not public. The emulator's own form uses two opcodes of
// the range left to manufacturers, with a payload of six big-endian 64-bit words: address,
// key<<32 | size, swap or add, compare, swap mask or field boundary, compare mask.
const (
	maskedCompareSwap wire.Opcode = 0xc0
	maskedFetchAdd    wire.Opcode = 0xc1
	maskedPayload                 = 6 * 8

	// The op_mod of a masked atomic is this plus the logarithm of its size less 2.
	extendedOpMod = 0x08

	// Values of atomic_mode.
	atomicStandard = 1
	atomicUpTo8    = 3

	atomicsRemembered = 16
)

type atomicOperation struct {
	add, masked    bool
	size           int
	value, compare uint64
	mask           uint64 // of the bits to swap, or of the top bit of each field to add
	compareMask    uint64
}

// parse reads the operands of a WQE, as UCX writes them in uct_rc_mlx5_txqp_dptr_post.
func (a *atomicOperation) parse(w wqe, b []byte) (rest []byte, ok bool) {
	a.add = w.opcode() == prm.OpcodeAtomicFa || w.opcode() == prm.OpcodeAtomicMaskedFa
	a.masked = w.opcode() == prm.OpcodeAtomicMaskedCs || w.opcode() == prm.OpcodeAtomicMaskedFa
	operands := []*uint64{&a.value, &a.compare}
	switch mod := w[wqeOpMod]; {
	case !a.masked && mod == 0:
		a.size = 8
	case !a.masked || mod&^1 != extendedOpMod:
		return nil, false
	case a.add:
		a.size, operands = 4<<(mod&1), []*uint64{&a.value, &a.mask}
	default:
		a.size, operands = 4<<(mod&1), append(operands, &a.mask, &a.compareMask)
	}
	length := max(segmentSize, len(operands)*a.size)
	if len(b) < length {
		return nil, false
	}
	for i, operand := range operands {
		*operand = getSized(be, b[i*a.size:][:a.size])
	}
	return b[length:], true
}

func getSized(order binary.ByteOrder, b []byte) uint64 {
	if len(b) == 4 {
		return uint64(order.Uint32(b))
	}
	return order.Uint64(b)
}

func putSized(order binary.ByteOrder, b []byte, v uint64) {
	if len(b) == 4 {
		order.PutUint32(b, uint32(v))
	} else {
		order.PutUint64(b, v)
	}
}

func (a *atomicOperation) encode(p *wire.Transport, target span) {
	p.Atomic = wire.AtomicETH{Address: target.address, Key: target.key, SwapAdd: a.value, Compare: a.compare}
	if p.Opcode = wire.CompareSwap; a.masked {
		p.Opcode = maskedCompareSwap
		for _, word := range [...]uint64{target.address, uint64(target.key)<<32 | uint64(a.size), a.value, a.compare, a.mask, a.compareMask} {
			p.Payload = be.AppendUint64(p.Payload, word)
		}
	}
	if a.add {
		p.Opcode++
	}
}

func decodeAtomic(p *wire.Transport) (a atomicOperation, target span, ok bool) {
	a.add = p.Opcode == wire.FetchAdd || p.Opcode == maskedFetchAdd
	if a.masked = p.Opcode >= maskedCompareSwap; !a.masked {
		a.size, a.value, a.compare, a.compareMask = 8, p.Atomic.SwapAdd, p.Atomic.Compare, ^uint64(0)
		if !a.add {
			a.mask = ^uint64(0)
		}
		return a, span{8, p.Atomic.Key, p.Atomic.Address}, true
	}
	b := p.Payload
	if len(b) != maskedPayload {
		return a, target, false
	}
	target = span{be.Uint32(b[12:]), be.Uint32(b[8:]), be.Uint64(b)}
	a.size, a.value, a.compare, a.mask, a.compareMask = int(target.length), be.Uint64(b[16:]), be.Uint64(b[24:]), be.Uint64(b[32:]), be.Uint64(b[40:])
	return a, target, a.size == 4 || a.size == 8
}

func (a *atomicOperation) apply(old uint64) uint64 {
	switch {
	case a.add: // with the top bit of each field left out, no carry can leave one
		return (old&^a.mask + a.value&^a.mask) ^ (old^a.value)&a.mask
	case (old^a.compare)&a.compareMask == 0:
		return old&^a.mask | a.value&a.mask
	}
	return old
}

func (c *Card) serveAtomic(q *queuePair, p *wire.Transport, at psn) wire.Syndrome {
	a, target, ok := decodeAtomic(p)
	mode := prm.QPC.AtomicMode.Get(q.context)
	switch {
	case !ok || target.address%uint64(a.size) != 0 || !q.hasReplyRoom():
		return wire.NAKInvalidRequest
	case !c.permits(q, target, remoteAtomic):
		return wire.NAKRemoteAccess
	case mode < atomicStandard || a.masked && mode < atomicUpTo8:
		return wire.NAKInvalidRequest
	}
	// A read and then a write, so that as on a card a processor's atomics are not kept out.
	k, memory := c.findKey(q.domain, target.key), c.payload[:a.size]
	if !c.transferThrough(k, target.address, memory, fromHost) {
		return wire.NAKRemoteAccess
	}
	old := getSized(c.hostOrder, memory)
	if putSized(c.hostOrder, memory, a.apply(old)); !c.transferThrough(k, target.address, memory, toHost) {
		return wire.NAKRemoteAccess
	}
	q.counters.count(prm.QueryQCounterOut.RxAtomicRequests)
	q.expectedPSN = at + 1
	q.messages++
	r := reply{opcode: wire.AtomicAcknowledge, psn: at, syndrome: wire.ACKWithoutCredits, original: old}
	c.queueReply(q, r)
	r.repeated = true
	q.atomics = append(q.atomics[max(0, len(q.atomics)+1-atomicsRemembered):], r)
	return wire.ACK
}

// atomicReply is big-endian, but for 8 bytes bound for memory in endianness mode 1.
func (c *Card) atomicReply(r *request, original uint64) []byte {
	var order binary.ByteOrder = be
	if r.atomic.size == 8 && r.reply == nil && prm.AtomicCaps.AtomicReq8bEndiannessMode.Bool(c.caps[capAtomic]) {
		order = c.hostOrder
	}
	b := c.payload[:r.atomic.size]
	putSized(order, b, original)
	return b
}
