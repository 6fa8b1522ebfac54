package emu

import (
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

type requestKind int

const (
	localRequest requestKind = iota // sends no packet
	sendRequest
	writeRequest
	readRequest
	atomicRequest
	datagramRequest
)

// A request is a send WQE of a QP, from its fetching to its completion.
type request struct {
	wqe
	kind    requestKind
	failure failure // reported once all before it are done

	pieces []piece
	length uint64
	remote span
	atomic atomicOperation
	reply  []byte // bound for the completion instead of memory

	first, end psn
	ran        bool // a local request, which a retry passes over
}

func (r *request) awaitsReply() bool { return r.kind == readRequest || r.kind == atomicRequest }

var requestKinds = map[byte]requestKind{
	prm.OpcodeNop: localRequest, prm.OpcodeUMR: localRequest,
	prm.OpcodeSend: sendRequest, prm.OpcodeSendImm: sendRequest, prm.OpcodeSendInval: sendRequest,
	prm.OpcodeRDMAWrite: writeRequest, prm.OpcodeRDMAWriteImm: writeRequest, prm.OpcodeRDMARead: readRequest,
	prm.OpcodeAtomicCs: atomicRequest, prm.OpcodeAtomicFa: atomicRequest,
	prm.OpcodeAtomicMaskedCs: atomicRequest, prm.OpcodeAtomicMaskedFa: atomicRequest,
}

// parse reads the segments after the control segment: Linux's include/linux/mlx5/qp.h.
func (c *Card) parse(q *queuePair, r *request) failure {
	kind, known := requestKinds[r.opcode()]
	rest := r.wqe[segmentSize:]
	switch {
	case !known:
		return failLocalOperation
	case kind == localRequest:
		return 0
	case q.datagram() && kind == sendRequest && r.opcode() != prm.OpcodeSendInval && len(rest) >= addressVectorSize:
		kind, rest = datagramRequest, rest[addressVectorSize:]
	case q.service != serviceRC, kind != sendRequest && len(rest) < segmentSize:
		return failLocalOperation
	case kind != sendRequest:
		r.remote, rest = span{key: be.Uint32(rest[8:]), address: be.Uint64(rest)}, rest[segmentSize:]
	}
	ok := true
	if kind == atomicRequest {
		rest, ok = r.atomic.parse(r.wqe, rest)
	} else if r.wqe[wqeOpMod] != 0 {
		ok = false
	}
	if ok {
		r.pieces, r.length, ok = readPieces(rest)
	}
	switch {
	case !ok:
		return failLocalOperation
	case r.length > q.maxMessage, kind == datagramRequest && r.length > uint64(q.mtu), kind == atomicRequest && r.length != uint64(r.atomic.size):
		return failLocalLength
	}
	r.kind, r.remote.length = kind, uint32(r.length)
	return 0
}

// checkKeys finds a bad local key before any of a request is sent.
func (c *Card) checkKeys(q *queuePair, r *request) failure {
	wanted := localRead
	if r.awaitsReply() {
		wanted = localWrite
	}
	for _, p := range r.pieces {
		switch {
		case p.inline != nil && r.awaitsReply():
			return failLocalOperation
		case p.inline == nil && c.authorize(q.domain, p.span, wanted) == nil:
			return failLocalProtection
		}
	}
	return 0
}

// packetOpcode names the first, middle, last or only packet of a send or write.
func (r *request) packetOpcode(first, last bool) wire.Opcode {
	opcode := wire.SendFirst
	if r.kind == writeRequest {
		opcode = wire.WriteFirst
	}
	switch {
	case first && !last:
		return opcode
	case !last:
		return opcode + wire.SendMiddle
	case r.opcode() == prm.OpcodeSendInval && first:
		return wire.SendOnlyInvalidate
	case r.opcode() == prm.OpcodeSendInval:
		return wire.SendLastInvalidate
	case first:
		opcode += wire.SendOnly
	default:
		opcode += wire.SendLast
	}
	if r.opcode() == prm.OpcodeSendImm || r.opcode() == prm.OpcodeRDMAWriteImm {
		opcode++
	}
	return opcode
}

// packetsFor counts the packets of a message, which is at least one.
func packetsFor(length uint64, mtu uint32) psn {
	return psn(max(1, (length+uint64(mtu)-1)/uint64(mtu)))
}
