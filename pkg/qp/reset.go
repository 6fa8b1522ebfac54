package qp

import (
	"context"
	"errors"

	"github.com/mlx5/mlx5/pkg/hca"
)

var errResetting = errors.New("it is being reset")

// reset takes the queue pair back to the init state. Only the owner may touch the
// rings, so that part runs in the caller, between the two changes of state.
func (q *pair) reset(ctx context.Context) (abandoned []uint64, err error) {
	if err := context.Cause(ctx); err != nil {
		return nil, err
	}
	q.queue.Fail(errResetting, true)
	if err := q.change(ctx, q.halt); err != nil {
		q.queue.Fail(err, false)
		return nil, err
	}
	q.device.FlushEvents() // a late report of the old failure would fail the new connection
	for _, c := range q.member.queues() {
		c.Forget(&q.queue)
	}
	for !q.sends.Idle() {
		id, _ := q.sends.Abandon()
		abandoned = append(abandoned, id)
	}
	for !q.receives.Idle() {
		abandoned = append(abandoned, q.receives.Abandon())
	}
	q.rewind()

	if err := q.change(ctx, q.enterInit); err != nil {
		q.queue.Fail(err, false)
		return abandoned, err
	}
	q.control.Lock()
	defer q.control.Unlock()
	if q.closing {
		return abandoned, hca.ErrClosed
	}
	select {
	case <-q.drained:
	default:
	}
	q.queue.Forgive()
	if err := q.device.Err(); err != nil {
		q.queue.Fail(err, false)
	}
	return abandoned, q.queue.Open(q.openOwnReceives)
}
