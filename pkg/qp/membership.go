package qp

import (
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
)

// membership ties a work queue to its completion queues and to the card's events,
// from before firmware makes it until it has stopped.
type membership struct {
	flight          *inflight.Queue
	sends, receives *cq.Queue

	attached, opened bool
	stopWatching     func()
	stopCounting     func()
}

func (m *membership) attach() error {
	err := cq.Attach(m.flight, m.sends, m.receives)
	m.attached = err == nil
	return err
}

// watch fails the queue when the card reports that it has, and passes other events to other.
func (m *membership) watch(kind hca.SubjectKind, number uint32, other func(hca.Event)) {
	m.flight.Number = number
	m.stopWatching = m.flight.Domain.Device().Watch(hca.Subject{Kind: kind, Number: number}, func(event hca.Event) {
		if err := event.Err(); err != nil {
			m.flight.Fail(err, false)
		} else if other != nil {
			other(event)
		}
	})
}

// open is the last step of making the queue.
func (m *membership) open(gates func()) error {
	m.opened = true
	m.stopCounting = m.flight.Domain.Device().TrackWork(m.flight.AddLoad)
	return m.flight.Open(gates)
}

// stopped leaves what is in flight for the owner's polling to flush.
func (m *membership) stopped(cause error) {
	m.flight.Fail(cause, false)
	if m.stopWatching != nil {
		m.stopWatching()
	}
	if m.opened {
		m.stopCounting()
	}
	for _, c := range m.queues() {
		if m.opened {
			c.Retire(m.flight)
		} else if m.attached {
			c.Detach(m.flight)
		}
	}
}

// release is the last step of Close. It finishes with the buffers of the queue's own receives.
func (m *membership) release() error {
	if m.opened && !m.flight.Borrowed {
		m.receives.Settle()
	}
	return nil
}

func (m *membership) queues() []*cq.Queue {
	if m.sends == m.receives {
		return []*cq.Queue{m.sends}
	}
	return []*cq.Queue{m.sends, m.receives}
}
