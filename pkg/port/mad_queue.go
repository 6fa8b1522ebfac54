package port

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/qp"
)

const (
	madReceives = 512 // as in Linux
	madSends    = 64
	madSlotSize = qp.HeaderSize + mad.Size
	// madSendTimeout bounds the wait for room in a send queue. Datagrams need no
	// answer to leave it, so only a stuck link fills it for long.
	madSendTimeout = 2 * time.Second
)

// madQueue is QP0 or QP1 with its buffers. The transport's receiver owns the
// receives, and whoever holds the lock owns the sends.
type madQueue struct {
	*qp.UD
	buffers *hca.Region
	sending sync.Mutex
}

func newMADQueue(ctx context.Context, create func(context.Context, qp.Config) (*qp.UD, error), config qp.Config) (q *madQueue, err error) {
	q = new(madQueue)
	if q.buffers, err = config.Domain.Alloc(ctx, madReceives*madSlotSize+maxPayload, hca.Local); err != nil {
		return nil, err
	}
	config.SendDepth, config.RecvDepth, config.RecvSpans = madSends*(1+qp.Slots(0, mad.Size)), madReceives, 2
	if q.UD, err = create(ctx, config); err != nil {
		return nil, err
	}
	return q, q.postAll()
}

func (q *madQueue) slot(id uint64) []byte { return q.buffers.Bytes()[id*madSlotSize:][:madSlotSize] }

// post hands a slot to the card. Anyone can send us a packet longer than a MAD,
// which would fail the queue pair, so all slots share room for the excess.
func (q *madQueue) post(id uint64) error {
	return q.RecvList(id, []hca.Span{q.buffers.Span(int(id)*madSlotSize, madSlotSize), q.buffers.Span(madReceives*madSlotSize, maxPayload)})
}

func (q *madQueue) postAll() error {
	defer q.RingRecv()
	for id := range uint64(madReceives) {
		if err := q.post(id); err != nil {
			return err
		}
	}
	return nil
}

// restart makes a failed queue pair work again. Only the receiver may call it.
func (q *madQueue) restart(ctx context.Context) error {
	q.sending.Lock()
	defer q.sending.Unlock()
	if _, err := q.Reset(ctx); err != nil {
		return err
	}
	return q.postAll()
}

// send sends a MAD, or loses it if the queue pair has failed and awaits its restart.
func (q *madQueue) send(ctx context.Context, m *mad.MAD, to *qp.Destination) error {
	q.sending.Lock()
	defer q.sending.Unlock()
	for more := true; more; {
		_, more, _ = q.CQ().Next() // a failure shows in Err, and among the receives
	}
	for {
		err := q.SendInline(0, m[:], to, qp.Signalled)
		if q.Ring(); errors.Is(err, qp.ErrFull) {
			if err = q.awaitRoom(ctx); err == nil {
				continue
			}
		}
		if q.Err() != nil {
			return q.Domain().Device().Err()
		}
		return err
	}
}

func (q *madQueue) awaitRoom(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, madSendTimeout, hca.ErrLinkDown)
	defer cancel()
	_, err := q.CQ().Wait(ctx)
	return err
}

// take reads a received datagram and posts its slot again. It reports whether that was a MAD.
func (q *madQueue) take(done cq.Completion, d *mad.Datagram) (ok bool) {
	slot, infiniBand := q.slot(done.ID), q.Domain().Device().InfiniBand() != nil
	sender := q.Sender(done, slot)
	d.MAD = mad.MAD(slot[qp.HeaderSize:])
	d.Addr = mad.Addr{LID: mad.LID(sender.LID), GID: sender.IP.Unmap(), LocalGID: arrivedAt(slot, sender.IP), QP: sender.QPN}
	if infiniBand {
		d.Addr.SL = done.Source().ServiceLevel
	}
	if q.post(done.ID) == nil { // a queue pair that refuses is about to be restarted
		q.RingRecv()
	}
	return done.Bytes == madSlotSize
}
