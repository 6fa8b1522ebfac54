package rdma

import (
	"errors"
	"fmt"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// A stream's only message is a write with an immediate. It appends its bytes, if it has any,
// to the peer's ring, and uses up one of the peer's receives. docs/connections.md has the rules.
const (
	finishBit    = 1 << 31 // no more bytes will follow
	messageShift = 22      // 9 bits: receives posted again since the last message
	messageMask  = 1<<9 - 1
	byteMask     = 1<<messageShift - 1 // bytes read from the ring since the last message

	// messageCredits is how many messages may be unanswered. The last credit is only for
	// giving back at least half as many, so the two ends can never both be out of them.
	messageCredits = 240
	// finishReserve is for the end of the stream, which waits for no credit: what is left, in two pieces if it wraps.
	finishReserve = 2
)

const (
	sendDepth   = 496
	signalEvery = 32
	// maxInline is what fits in two blocks of the send queue. The card then need not fetch the bytes.
	maxInline = 92
	finishID  = 1
)

// flow is the stream protocol, without the waiting. Positions count bytes from the start and wrap.
type flow struct {
	queue       *qp.RC
	completions *cq.Queue
	window      uint32 // the size of both ends' rings: a power of two

	// A byte has the same offset in our outgoing ring as in the peer's incoming one, and
	// keeps its place until the peer has read it.
	outgoing                  *hca.Region
	peer                      hca.Remote
	written, posted, peerRead uint32
	credits                   int
	messages                  uint32
	finishing, finishPosted   bool
	finishTaken               bool // by the peer's card

	incoming                 []byte
	received, read, reported uint32
	owed                     int // credits for messages
	peerFinished             bool

	sendErr error
	err     error // set once all that arrived has been taken from the card
}

// put copies as much as there is room for in one piece.
func (f *flow) put(p []byte) int {
	at := f.written & (f.window - 1)
	n := copy(f.outgoing.Bytes()[at:at+min(f.window-at, f.window-(f.written-f.peerRead))], p)
	f.written += uint32(n)
	return n
}

// take copies out as much as has arrived.
func (f *flow) take(p []byte) int {
	p = p[:min(len(p), int(f.received-f.read))]
	n := copy(p, f.incoming[f.read&(f.window-1):f.window])
	if n < len(p) {
		copy(p[n:], f.incoming)
	}
	f.read += uint32(len(p))
	return len(p)
}

// hasWork reports whether there are bytes, an end or enough credits to send.
func (f *flow) hasWork() bool {
	return f.sendErr == nil &&
		(f.written != f.posted || f.finishing != f.finishPosted || f.owed >= messageCredits/2 || f.read-f.reported >= f.window/4)
}

// post sends messages until there is no more work, and reports false if it must wait first.
// Bytes that have waited go together, so small writes fill the window like large ones.
func (f *flow) post() (done bool) {
	for done = true; done && f.hasWork(); {
		done = (f.credits > 1 || f.credits == 1 && f.owed >= messageCredits/2 || f.finishing != f.finishPosted) && f.postOne()
	}
	f.queue.Ring()
	return done || f.sendErr != nil
}

func (f *flow) postOne() bool {
	at := f.posted & (f.window - 1)
	n := min(f.written-f.posted, f.window-at)
	r := qp.Request{Op: cq.OpWriteImmediate, Remote: f.peer.Add(int(at)), Immediate: uint32(f.owed)<<messageShift | (f.read - f.reported)}
	if n <= maxInline {
		r.Inline = f.outgoing.Bytes()[at : at+n]
	} else {
		r.Spans = []hca.Span{f.outgoing.Span(int(at), int(n))}
	}
	last := f.finishing && !f.finishPosted && f.posted+n == f.written
	if last {
		r.ID, r.Immediate = finishID, r.Immediate|finishBit
	}
	if last || f.messages%signalEvery == 0 {
		r.Flags = qp.Signalled
	}
	if err := f.queue.Post(&r); err != nil {
		if !errors.Is(err, qp.ErrFull) {
			f.sendErr = f.cause(err) // polling gets there too, after what has arrived
		}
		return false
	}
	f.messages++
	f.credits--
	f.posted, f.owed, f.reported, f.finishPosted = f.posted+n, 0, f.read, f.finishPosted || last
	return true
}

// poll takes all completions, and reports whether there were any.
func (f *flow) poll() (moved bool) {
	for f.err == nil {
		done, ok, err := f.completions.Next()
		switch {
		case err != nil:
			f.err = f.cause(err)
		case !ok:
			if moved {
				f.queue.RingRecv()
			}
			return moved
		case !done.Op().IsRecv():
			f.finishTaken = f.finishTaken || done.ID == finishID
		case done.Op() != cq.OpRecvWrite:
			f.err = fmt.Errorf("%w: it sent a message that is no write", ErrProtocol)
		default:
			immediate, _ := done.Immediate()
			f.err = f.receive(done.Bytes, immediate)
			_ = f.queue.RecvList(0, nil) // a queue pair that refuses has failed, which polling reports
		}
		moved = true
	}
	if moved {
		f.sendErr = f.err
	}
	return moved
}

// receive accounts for one message, and believes nothing in it that cannot be true.
func (f *flow) receive(length, immediate uint32) error {
	messages, bytes := int(immediate>>messageShift&messageMask), immediate&byteMask
	var problem string
	switch {
	case length > f.window-(f.received-f.reported) || length > f.window-f.received&(f.window-1):
		problem = "it wrote more than there was room for"
	case length > 0 && f.peerFinished:
		problem = "it wrote after its end"
	case f.owed >= messageCredits+finishReserve:
		problem = "it sent a message without a credit"
	case f.credits+messages > messageCredits || bytes > f.posted-f.peerRead:
		problem = "it gave back more credit than we had used"
	default:
		f.owed++
		f.received, f.credits, f.peerRead = f.received+length, f.credits+messages, f.peerRead+bytes
		f.peerFinished = f.peerFinished || immediate&finishBit != 0
		return nil
	}
	return fmt.Errorf("%w: %s", ErrProtocol, problem)
}

// cause says what stopped the queue pair, in place of what became of one request.
func (f *flow) cause(err error) error {
	if first := f.queue.Err(); first != nil {
		err = first
	}
	if errors.Is(err, cq.RetriesExhausted) {
		return fmt.Errorf("%w: %w", ErrPeerLost, err)
	}
	return err
}
