package laps

import (
	"encoding/binary"

	"github.com/mlx5/mlx5/internal/prm"
)

// Queue is a queue pair's memory, as its card sees it.
type Queue struct {
	Number, UserIndex uint32
	Sends, Receives   []byte // the rings; Receives is the shared queue's, if there is one
	Record            []byte // 8 bytes; likewise
	Doorbell          []byte // the register's 8 bytes, and 256 further on its twin

	produced uint32
}

// Player plays the card for any implementation: it writes completions ahead of their requests.
type Player struct {
	Completions []byte
	Queues      []*Queue

	written uint32
}

// ReceivedBytes is the length of every message that the Player delivers.
const ReceivedBytes = 64

// Play writes the completions of the operations from first to end, and returns what their lap must.
func (p *Player) Play(w *Workload, first, end uint64) (sum uint64) {
	for i := first; i < end && w.Verb != EmptyPoll; i++ {
		q := p.Queues[int(Order[i%Choices])%max(1, w.Queues)]
		counter := q.produced
		switch q.produced += w.slots(i); {
		case w.Verb == SharedReceive: // its list of slots goes round in order, as long as they are used in order
			counter %= uint32(len(q.Receives) / 32)
			fallthrough
		case w.Verb == Receive:
			p.Complete(q, prm.CQERespSend, 0, counter, ReceivedBytes)
			sum += i + ReceivedBytes
		case (i-first+1)%uint64(w.Batch) == 0:
			p.Complete(q, prm.CQEReq, opcodes[w.Verb], counter, 0)
			sum += i
		}
	}
	return sum
}

var opcodes = map[Verb]uint8{
	Write: prm.OpcodeRDMAWrite, Read: prm.OpcodeRDMARead, Send: prm.OpcodeSend, Datagram: prm.OpcodeSend,
	FetchAdd: prm.OpcodeAtomicFa, CompareSwap: prm.OpcodeAtomicCs, MaskedAdd32: prm.OpcodeAtomicMaskedFa,
}

// slots is how many of its ring's operation i takes.
func (w *Workload) slots(i uint64) uint32 {
	switch {
	case w.Verb == Send && w.Length == 0:
		return (16 + 4 + uint32(Lengths[i%Choices]) + 63) / 64
	case w.Verb == Send || w.Verb == Datagram || w.Spans == 3:
		return 2
	}
	return 1
}

// Complete appends one entry, laid out as struct mlx5_cqe64 in Linux's include/linux/mlx5/device.h, and returns it.
func (p *Player) Complete(q *Queue, kind, opcode uint8, counter, length uint32) []byte {
	entries := uint32(len(p.Completions) / 64)
	e := p.Completions[p.written%entries*64:][:64]
	binary.BigEndian.PutUint32(e[32:], q.UserIndex)
	binary.BigEndian.PutUint32(e[44:], length)
	binary.BigEndian.PutUint32(e[56:], uint32(opcode)<<24|q.Number)
	binary.BigEndian.PutUint32(e[60:], counter<<16|uint32(kind)<<4|p.written/entries&1)
	p.written++
	return e
}
