package hca

import (
	"context"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
)

const maxSlots = 32 // the bits of the doorbell

// commandQueue runs as many commands at once as firmware has slots.
type commandQueue struct {
	device    *Device
	timeout   time.Duration
	ring      *Buffer
	slots     []*slot
	free      chan *slot
	pageSlot  chan *slot // the last slot, kept for MANAGE_PAGES, on which other commands may wait
	mailboxes mailboxPool
	tracer    tracer
	timer     commandTimer
	tokens    atomic.Uint32

	// A command holds one of these for reading from the moment it is admitted until
	// firmware has answered: admitted if it is a caller's, and memory in any case.
	admitted, memory sync.RWMutex
	isShut           atomic.Bool
}

type slot struct {
	index int
	entry []byte
	event chan struct{}
}

func newCommandQueue(d *Device, timeout time.Duration, trace io.Writer) (*commandQueue, error) {
	count, stride := 1<<d.register(prm.InitialSeg.LogCmdqSize), 1<<d.register(prm.InitialSeg.LogCmdqStride)
	if count < 2 || count > maxSlots || stride < prm.CmdQueueEntry.ByteSize || count*stride > pageSize {
		return nil, &UnsupportedError{Feature: fmt.Sprintf("a command queue of %d slots of %d bytes", count, stride)}
	}
	ring, err := d.buffers.get(pageSize)
	if err != nil {
		return nil, err
	}
	q := &commandQueue{
		device: d, timeout: timeout, ring: ring, free: make(chan *slot, count), pageSlot: make(chan *slot, 1),
		mailboxes: mailboxPool{buffers: d.buffers}, tracer: tracer{to: trace},
	}
	for i := range count {
		q.slots = append(q.slots, &slot{i, ring.Bytes()[i*stride:][:prm.CmdQueueEntry.ByteSize], make(chan struct{}, 1)})
		q.home(i == count-1) <- q.slots[i]
	}
	d.function.WriteRegister(prm.InitialSeg.CmdqPhyAddr6332.Offset/8, uint32(ring.IOVA()>>32))
	d.function.WriteRegister(prm.InitialSeg.CmdqPhyAddr3112.Offset/8, uint32(ring.IOVA()))
	return q, nil
}

func (q *commandQueue) home(forPages bool) chan *slot {
	if forPages {
		return q.pageSlot
	}
	return q.free
}

// notify wakes the commands in the slots that an event names.
func (q *commandQueue) notify(slots uint32) {
	for _, s := range q.slots {
		if slots>>s.index&1 != 0 {
			wake(s.event)
		}
	}
}

// wake leaves one token in a channel that has room for one.
func wake(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// shut refuses callers' commands from now on, and waits for those under way.
func (q *commandQueue) shut() {
	q.isShut.Store(true)
	q.admitted.Lock()
	defer q.admitted.Unlock()
}

// release gives up the queue's memory. The device's life must have ended.
func (q *commandQueue) release() {
	q.memory.Lock()
	defer q.memory.Unlock()
	q.mailboxes.release()
	q.ring.free()
}

// run carries out one command. The slot and its mailboxes are firmware's until it
// answers, so a goroutine sees the command through even if the caller gives up.
func (q *commandQueue) run(ctx context.Context, in []byte, replySize int, refusable bool) ([]byte, error) {
	failure := &CommandError{Opcode: uint16(prm.CmdIn.Opcode.Get(in)), Modifier: uint16(prm.CmdIn.OpMod.Get(in))}
	unanswered := func(cause error) error {
		return &CommandError{Opcode: failure.Opcode, Modifier: failure.Modifier, Err: cause}
	}
	if ctx.Err() != nil {
		return nil, unanswered(context.Cause(ctx))
	}
	home := q.home(failure.Opcode == prm.CmdOpManagePages)
	var s *slot
	select {
	case s = <-home:
	case <-q.device.Done():
		return nil, unanswered(q.device.Err())
	case <-ctx.Done():
		return nil, unanswered(context.Cause(ctx))
	}

	var (
		out  []byte
		err  error
		done = make(chan struct{})
	)
	in = append([]byte(nil), in...) // the caller may reuse its own once it gives up
	go func() {
		defer close(done)
		defer func() { home <- s }()
		if refusable {
			q.admitted.RLock()
			defer q.admitted.RUnlock()
			if q.isShut.Load() {
				err = unanswered(ErrClosed)
				return
			}
		}
		started := time.Now()
		out, err = q.exchange(s, in, replySize, failure)
		q.timer.record(time.Since(started), err)
		q.tracer.record(in, out, started, err)
	}()
	select {
	case <-done:
		if err != nil {
			return nil, err
		}
		return out, nil
	case <-ctx.Done():
		return nil, unanswered(context.Cause(ctx))
	}
}

// exchange posts a command and waits for the answer. If there is an error, it is failure, filled in.
func (q *commandQueue) exchange(s *slot, in []byte, replySize int, failure *CommandError) ([]byte, error) {
	q.memory.RLock()
	defer q.memory.RUnlock()
	if failure.Err = q.device.Err(); failure.Err != nil {
		return nil, failure
	}
	boxes, err := q.mailboxes.get(mailboxesFor(len(in)) + mailboxesFor(replySize))
	if failure.Err = err; err != nil {
		return nil, failure
	}
	defer q.mailboxes.put(boxes)
	input, output := boxes[:mailboxesFor(len(in))], boxes[mailboxesFor(len(in)):]

	token := uint8(q.tokens.Add(1)%255 + 1)
	input.write(in[headerSize:], token)
	output.write(nil, token)
	encodeEntry(s.entry, in, input.address(), replySize, output.address(), token)
	q.ringFor(s)

	if !q.await(s) {
		q.device.failIfUnhealthy() // which says more than a timeout does
		q.device.fail(&CommandError{
			Opcode: failure.Opcode, Modifier: failure.Modifier, Err: fmt.Errorf("%w (%v)", ErrTimeout, q.timeout),
		})
		if cause, ok := q.device.Err().(*CommandError); ok && cause.Opcode == failure.Opcode { //nolint:errorlint // only to avoid naming the command twice
			return nil, cause
		}
		failure.Err = q.device.Err()
		return nil, failure
	}
	out := make([]byte, replySize)
	output.read(out[copy(out, prm.CmdQueueEntry.CommandOutputInlineData.Bytes(s.entry)):])
	return out, decodeVerdict(s.entry, out, failure)
}

func (q *commandQueue) ringFor(s *slot) {
	d := q.device
	d.failing.RLock()
	defer d.failing.RUnlock()
	if d.Err() == nil {
		d.function.WriteRegister(prm.InitialSeg.CommandDoorbellVector.Offset/8, 1<<s.index)
	}
}

// await reports whether firmware answered. The owner bit decides. An event only
// makes us look sooner, so commands work before there are events and if one is lost.
func (q *commandQueue) await(s *slot) bool {
	deadline := time.Now().Add(q.timeout)
	status := mmio.Word32(s.entry, prm.CmdQueueEntry.Ownership.Offset/32*4)
	for pause := 100 * time.Microsecond; be.Swap32(mmio.Load32(status))&1 != 0; pause = min(2*pause, 20*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		select {
		case <-s.event:
		case <-time.After(pause):
		case <-q.device.Done():
			return false
		}
	}
	return true
}

// encodeEntry fills a queue entry and hands it to firmware. Like Linux, it signs the entry and not the mailboxes.
func encodeEntry(entry, in []byte, input uint64, replySize int, output uint64, token uint8) {
	e := prm.CmdQueueEntry.New()
	prm.CmdQueueEntry.Type.Set(e, prm.CmdQueueEntryTypePcieCmdIfTransport)
	prm.CmdQueueEntry.InputLength.Set(e, uint64(len(in)))
	prm.CmdQueueEntry.InputMailboxPointer6332.Set(e, input>>32)
	prm.CmdQueueEntry.InputMailboxPointer319.Set(e, uint64(uint32(input)>>9))
	copy(prm.CmdQueueEntry.CommandInputInlineData.Bytes(e), in)
	prm.CmdQueueEntry.OutputMailboxPointer6332.Set(e, output>>32)
	prm.CmdQueueEntry.OutputMailboxPointer319.Set(e, uint64(uint32(output)>>9))
	prm.CmdQueueEntry.OutputLength.Set(e, uint64(replySize))
	prm.CmdQueueEntry.Token.Set(e, uint64(token))
	prm.CmdQueueEntry.Ownership.Set(e, 1)
	signature := byte(0xff)
	for _, b := range e {
		signature ^= b
	}
	prm.CmdQueueEntry.Signature.Set(e, uint64(signature))
	copy(entry, e)
}

// decodeVerdict returns nil, or failure filled in. Real cards leave a reply's signature invalid.
func decodeVerdict(entry, out []byte, failure *CommandError) error {
	if failure.Delivery = uint8(prm.CmdQueueEntry.Status.Get(entry)); failure.Delivery != 0 {
		return failure
	}
	if failure.Status = Status(prm.CmdOut.Status.Get(out)); failure.Status != 0 {
		failure.Syndrome = prm.CmdOut.Syndrome.Uint32(out)
		return failure
	}
	return nil
}
