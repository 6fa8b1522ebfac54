package hca

import (
	"slices"
	"sync"

	"github.com/mlx5/mlx5/internal/prm"
)

const (
	mailboxData  = 512
	mailboxAlign = 1024
)

// mailbox carries part of a command or reply.
type mailbox struct {
	bytes   []byte
	address uint64
}

// chain carries all of a message but its header.
type chain []mailbox

func mailboxesFor(messageSize int) int {
	return (messageSize - headerSize + mailboxData - 1) / mailboxData
}

func (c chain) address() uint64 {
	if len(c) == 0 {
		return 0
	}
	return c[0].address
}

// write links the chain and fills it with data, then zeros. A reply's chain needs the links too.
func (c chain) write(data []byte, token uint8) {
	for i, box := range c {
		clear(box.bytes)
		data = data[copy(prm.CmdIfBox.MailboxData.Bytes(box.bytes), data):]
		next := c[i+1:].address()
		prm.CmdIfBox.NextPointer6332.Set(box.bytes, next>>32)
		prm.CmdIfBox.NextPointer3110.Set(box.bytes, uint64(uint32(next)>>10))
		prm.CmdIfBox.BlockNumber.Set(box.bytes, uint64(i))
		prm.CmdIfBox.Token.Set(box.bytes, uint64(token))
	}
}

func (c chain) read(data []byte) {
	for _, box := range c {
		data = data[copy(data, prm.CmdIfBox.MailboxData.Bytes(box.bytes)):]
	}
}

// mailboxPool grows to the most that commands have needed at once.
type mailboxPool struct {
	buffers *bufferPool

	mu   sync.Mutex
	free chain
	held []*Buffer
}

func (p *mailboxPool) get(n int) (chain, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.free) < n {
		b, err := p.buffers.get(pageSize)
		if err != nil {
			return nil, err
		}
		p.held = append(p.held, b)
		for at := 0; at < pageSize; at += mailboxAlign {
			p.free = append(p.free, mailbox{b.Bytes()[at:][:prm.CmdIfBox.ByteSize], uint64(b.IOVA()) + uint64(at)})
		}
	}
	keep := len(p.free) - n
	taken := slices.Clone(p.free[keep:])
	p.free = p.free[:keep]
	return taken, nil
}

func (p *mailboxPool) put(c chain) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.free = append(p.free, c...)
}

func (p *mailboxPool) release() {
	for _, b := range p.held {
		b.free()
	}
	p.free, p.held = nil, nil
}
