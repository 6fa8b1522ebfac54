package qp

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/uar"
)

// pair is what all kinds of queue pair have in common. In firmware it goes
//
//	reset ──> init ──> ready to receive ──> ready to send
//	  ^         any failure ──> error             │
//	  └─────────────── Reset or Close ────────────┘
type pair struct {
	sendQueue
	atomics, maskedAtomics gate
	_                      cpu.CacheLinePad // the two directions may have different owners
	receiveQueue
	_ cpu.CacheLinePad

	queue   inflight.Queue
	member  membership
	config  Config
	service uint64 // firmware's name for the kind
	device  *hca.Device
	caps    *hca.Capabilities
	object  *hca.Object
	buffers []*hca.Buffer // the doorbell record, the send ring, and any receive ring
	ownsCQ  bool
	drained chan struct{} // the card has taken its last receive from the shared queue

	control sync.Mutex // held while firmware changes the state, and for what follows
	ready   bool       // it has left the init state
	closing bool
}

// create makes the queue pair. In the init state, it runs start.
func (q *pair) create(ctx context.Context, service uint64, config Config, start func(context.Context) error) (err error) {
	if config, err = config.withDefaults(); err != nil {
		return err
	}
	q.service, q.device, q.drained = service, config.Domain.Device(), make(chan struct{}, 1)
	q.caps = q.device.Capabilities()
	page, err := q.device.UAR(ctx)
	if err != nil {
		return err
	}
	if q.ownsCQ = config.CQ == nil; q.ownsCQ {
		if config.CQ, err = cq.New(ctx, q.device, cq.Config{Capacity: config.SendDepth + config.RecvDepth, Queues: 1}); err != nil {
			return err
		}
	}
	config.RecvCQ = cmp.Or(config.RecvCQ, config.CQ)
	q.config = config
	q.member = membership{flight: &q.queue, sends: config.CQ, receives: config.RecvCQ}
	q.queue = inflight.Queue{Sends: &q.sends, Receives: &q.receives, Domain: config.Domain, Shut: q.shut, Failed: q.failed}
	q.flight, q.tag = &q.queue, config.Domain.Tag()
	q.setUp(&q.queue, config.Domain.Tag(), config.RecvSpans, q.caps.TerminatorKey)
	q.shut()

	spec := hca.ObjectSpec{
		Kind:    "queue pair",
		Uses:    []*hca.Object{config.Domain.Object(), config.CQ.Object(), config.RecvCQ.Object()},
		Buffers: []int{hca.RecordSize, max(ceilPowerOfTwo(config.SendDepth+inflight.MaxBlocks)*inflight.BlockSize, leastRing)},
		Start: func(ctx context.Context, o *hca.Object) error {
			q.member.watch(hca.SubjectQP, o.Number(), q.handleEvent)
			q.rewind()
			if err := q.enterInit(ctx); err != nil {
				return err
			}
			if err := start(ctx); err != nil {
				return err
			}
			return q.member.open(q.openOwnReceives)
		},
		Stop:    q.stop,
		Destroy: prm.CmdOpDestroyQP,
		Stopped: func(cause error) {
			q.sends.Doorbell.Mute()
			q.member.stopped(cause)
		},
		Release: q.member.release,
	}
	ringSize, slotSize := recvGeometry(config.RecvDepth, config.RecvSpans)
	if config.SRQ != nil {
		q.queue.Receives, q.queue.Borrowed, q.queue.Lender = &config.SRQ.receives, true, &config.SRQ.queue
		spec.Uses = append(spec.Uses, config.SRQ.object)
	} else {
		spec.Buffers = append(spec.Buffers, ringSize)
	}
	spec.Prepare = func(buffers []*hca.Buffer) ([]byte, error) {
		q.adopt(buffers, page, slotSize)
		err := q.member.attach()
		return q.createCommand(page, slotSize), err
	}
	object, err := q.device.Create(ctx, spec)
	if err != nil && q.ownsCQ {
		return errors.Join(err, closeSoon(ctx, config.CQ))
	}
	q.object = object
	return err
}

// closeSoon closes a completion queue, but does not wait for that beyond ctx.
func closeSoon(ctx context.Context, c *cq.Queue) error {
	closed := make(chan error, 1)
	go func() { closed <- c.Close() }()
	select {
	case err := <-closed:
		return err
	case <-ctx.Done():
		return nil
	}
}

func (q *pair) adopt(buffers []*hca.Buffer, page *uar.Page, slotSize int) {
	q.buffers, q.record = buffers, mmio.Word32(buffers[0].Bytes(), 4*prm.RcvDbr)
	q.sends.Init(buffers[1].Bytes(), q.config.SendDepth)
	q.sends.Doorbell.Bind(page, mmio.Word32(buffers[0].Bytes(), 4*prm.SndDbr))
	if !q.queue.Borrowed {
		q.receives.Init(buffers[2].Bytes(), slotSize, q.config.RecvDepth, false)
	}
}

func (q *pair) shut() {
	q.gate.shut()
	q.atomics.shut()
	q.maskedAtomics.shut()
	q.shutReceives()
}

func (q *pair) openOwnReceives() {
	if !q.queue.Borrowed {
		q.openReceives()
	}
}

func (q *pair) openSends() {
	tag := q.tag
	q.gate.open(tag)
	if q.caps.Atomics {
		q.atomics.open(tag)
	}
	if q.caps.MaskedAtomics {
		q.maskedAtomics.open(tag)
	}
}

func (q *pair) handleEvent(event hca.Event) {
	if event.Type == prm.EventTypeSRQLastWQE {
		select {
		case q.drained <- struct{}{}:
		default:
		}
	}
}

// failed has the card flush the rest after a request's failure that may have left it running. It knows
// nothing of a message that polling could not copy out of its completion, and a datagram's
// failure stops only the sends (the state SQE, from which Linux's infiniband/core/mad.c recovers).
func (q *pair) failed(cause error) {
	request, ok := cause.(*cq.Error) //nolint:errorlint // polling gives it bare
	if !ok || q.service == prm.QPCStRC && !request.Op.IsRecv() {
		return
	}
	go func() {
		q.control.Lock()
		defer q.control.Unlock()
		if q.ready && !q.closing && errors.Is(q.Err(), request) { // and so not reset since
			_ = q.simpleTransition(context.Background(), prm.CmdOp2errQP) // if refused, Reset and Close still end the rest
		}
	}()
}

// change runs a change of state to its end, since firmware cannot be called off. If
// ctx ends first, the caller cannot know the state, so the queue pair fails.
func (q *pair) change(ctx context.Context, steps func(context.Context) error) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	result := make(chan error, 1)
	go func() {
		q.control.Lock()
		defer q.control.Unlock()
		switch {
		case q.closing:
			result <- hca.ErrClosed
		case ctx.Err() != nil: // the caller has given up, and may have reset the queue pair since
			result <- context.Cause(ctx)
		default:
			result <- steps(context.WithoutCancel(ctx))
		}
	}()
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		q.queue.Fail(context.Cause(ctx), false)
		return context.Cause(ctx)
	}
}

func (q *pair) stop(ctx context.Context) error {
	q.control.Lock()
	defer q.control.Unlock()
	q.closing = true
	q.queue.Fail(hca.ErrClosed, false)
	q.sends.Doorbell.Mute()
	return q.halt(ctx)
}

// halt takes the queue pair to the reset state, in which the card leaves it alone.
func (q *pair) halt(ctx context.Context) error {
	if q.queue.Borrowed && q.ready {
		// A receive that it has begun to fill is the shared queue's. Only the error state gives it back.
		if err := q.simpleTransition(ctx, prm.CmdOp2errQP); err != nil {
			return err
		}
		select {
		case <-q.drained:
		case <-q.device.Done():
		case <-time.After(time.Second): // at worst that receive is flushed with the shared queue
		}
	}
	q.ready = false
	return q.simpleTransition(ctx, prm.CmdOp2rstQP)
}

// Number is what the card, peers and completions call the queue pair.
func (q *pair) Number() uint32 { return q.queue.Number }

// CQ returns the queue on which sends, writes, reads and atomics complete.
func (q *pair) CQ() *cq.Queue { return q.config.CQ }

// RecvCQ returns the queue on which receives complete.
func (q *pair) RecvCQ() *cq.Queue { return q.config.RecvCQ }

// Domain returns the protection domain whose regions the queue pair can use.
func (q *pair) Domain() *hca.Domain { return q.config.Domain }

// Err returns nil while the queue pair works, and otherwise the first thing that stopped it.
func (q *pair) Err() error { return q.queue.Cause() }

// Close stops the queue pair. When it returns, the card has finished with the memory
// of every request, and the owner's polling flushes those that have not ended. A
// flushed request may have been carried out. Close is safe twice, and from any goroutine.
func (q *pair) Close() error {
	if q.ownsCQ {
		return q.config.CQ.Close()
	}
	return q.object.Close()
}
