package cq

import (
	"encoding/binary"
	"fmt"
	"structs"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

const entrySize = 64

// entry is struct mlx5_cqe64, and for failures mlx5_err_cqe, in Linux's
// include/linux/mlx5/device.h. Its words are big-endian.
type entry struct {
	_         structs.HostLayout
	_         [22]byte // a small message fills the first 32 bytes instead
	_         uint16   // the sender's LID
	_         uint32   // flags, and the sender's queue number
	_         uint32
	userIndex uint32 // in the low 24 bits
	immediate uint32 // or the key that was invalidated
	_         uint32
	length    uint32
	_         uint32
	syndromes [4]uint8 // hardware's, its type, the vendor's, and the standard one
	queue     uint32   // a sent request's opcode, and the queue's number
	tail      uint32   // the request's index (16 bits), a signature, and the bits below
}

// The last byte of an entry has its kind in the top four bits, then these.
const (
	formatBits   = 0x0c
	inFirst32    = 0x04 // the message is in the entry's first 32 bytes
	inFirstHalf  = 0x08 // the message is in the first half of an entry of 128
	solicitedBit = 0x02
	ownerBit     = 0x01
	kindBits     = 0xf0
)

func (e *entry) kind() uint8     { return uint8(be.Swap32(e.tail)) >> 4 }
func (e *entry) counter() uint32 { return be.Swap32(e.tail) >> 16 }

// Op is what a request asked for, or what a receive was filled by.
type Op uint8

// The kinds of Op.
const (
	OpSend              Op = prm.OpcodeSend
	OpSendImmediate     Op = prm.OpcodeSendImm
	OpSendInvalidate    Op = prm.OpcodeSendInval
	OpWrite             Op = prm.OpcodeRDMAWrite
	OpWriteImmediate    Op = prm.OpcodeRDMAWriteImm
	OpRead              Op = prm.OpcodeRDMARead
	OpCompareSwap       Op = prm.OpcodeAtomicCs
	OpFetchAdd          Op = prm.OpcodeAtomicFa
	OpMaskedCompareSwap Op = prm.OpcodeAtomicMaskedCs
	OpMaskedFetchAdd    Op = prm.OpcodeAtomicMaskedFa

	OpRecv           Op = received | prm.CQERespSend
	OpRecvImmediate  Op = received | prm.CQERespSendImm
	OpRecvInvalidate Op = received | prm.CQERespSendInv
	// OpRecvWrite is a peer's write with an immediate, which uses up a receive but not its buffer.
	OpRecvWrite Op = received | prm.CQERespWrImm

	received = 0x80
)

// IsRecv reports whether o ends a receive.
func (o Op) IsRecv() bool { return o&received != 0 }

var opNames = map[Op]string{
	OpSend: "send", OpSendImmediate: "send with immediate", OpSendInvalidate: "send with invalidate",
	OpWrite: "write", OpWriteImmediate: "write with immediate", OpRead: "read",
	OpCompareSwap: "compare-swap", OpFetchAdd: "fetch-add",
	OpMaskedCompareSwap: "masked compare-swap", OpMaskedFetchAdd: "masked fetch-add",
	OpRecv: "receive", OpRecvImmediate: "receive with immediate", OpRecvInvalidate: "receive with invalidate",
	OpRecvWrite:   "receive of a write with immediate",
	prm.OpcodeNop: "no-op", prm.OpcodeUMR: "key change", prm.OpcodeLso: "segmented send", prm.OpcodeEnhancedMpsw: "multi-packet send",
}

func (o Op) String() string {
	if name, ok := opNames[o]; ok {
		return name
	}
	return fmt.Sprintf("operation %#x", uint8(o))
}

// Completion is a request that has succeeded. That of a send, write, read or atomic
// also ends every request posted before it on the same queue.
type Completion struct {
	// ID is what the request was posted with.
	ID uint64
	// Bytes is the length of a received message, and 0 for other requests.
	Bytes uint32

	// Kept in the card's order, and in few enough fields to live in registers,
	// so that what a caller does not ask for costs it nothing.
	immediate uint32
	words     struct{ source, queueAndTail uint64 }
}

func (e *entry) completion(id uint64, length uint32) (c Completion) {
	c.ID, c.Bytes, c.immediate = id, length, e.immediate
	c.words.source, c.words.queueAndTail = e.word(20), e.word(56)
	return c
}

// complete is completion for a receive whose result is wanted in memory.
func (e *entry) complete(c *Completion, id uint64) {
	c.ID, c.Bytes, c.immediate = id, be.Swap32(e.length), e.immediate
	c.words.source, c.words.queueAndTail = e.word(20), e.word(56)
}

func (e *entry) word(offset int) uint64 { return binary.NativeEndian.Uint64(e.bytes()[offset:]) }

func (c Completion) lastByte() uint8 { return uint8(be.Swap64(c.words.queueAndTail)) }
func (c Completion) queue() uint32   { return be.Swap32(be.First(c.words.queueAndTail)) }

// Op says what has completed.
func (c Completion) Op() Op {
	if kind := c.lastByte() >> 4; kind != prm.CQEReq {
		return Op(received | kind)
	}
	return Op(c.queue() >> 24)
}

// Queue is the number of the queue pair that the request ran on.
func (c Completion) Queue() uint32 { return c.queue() & 0xffffff }

// Immediate returns the number that the peer sent along, if it sent one.
func (c Completion) Immediate() (value uint32, ok bool) {
	if op := c.Op(); op != OpRecvImmediate && op != OpRecvWrite {
		return 0, false
	}
	return be.Swap32(c.immediate), true
}

// Invalidated returns the key that the peer's send revoked, if it revoked one.
func (c Completion) Invalidated() (key hca.RemoteKey, ok bool) {
	if c.Op() != OpRecvInvalidate {
		return 0, false
	}
	return hca.RemoteKey(be.Swap32(c.immediate)), true
}

// Solicited reports whether the sender of a received message marked it so.
func (c Completion) Solicited() bool {
	return c.Op().IsRecv() && c.lastByte()&solicitedBit != 0
}

// Source describes the sender of a datagram.
type Source struct {
	Queue uint32 // the sender's queue pair
	IPv4  bool   // on Ethernet: the routing header holds an IPv4 header

	// On InfiniBand.
	LID          uint16
	ServiceLevel uint8
	Global       bool // the routing header is there
}

// Source says who sent a received datagram (Linux, handle_responder in infiniband/hw/mlx5/cq.c).
func (c Completion) Source() Source {
	word := be.Swap64(c.words.source) // a checksum, then these
	return Source{
		Queue: uint32(word & 0xffffff), IPv4: word>>24&3 == prm.CQERoCEL3HeaderTypeIpv4,
		LID: uint16(word >> 32), ServiceLevel: uint8(word >> 24 & 0xf), Global: word>>28&3 != 0,
	}
}
