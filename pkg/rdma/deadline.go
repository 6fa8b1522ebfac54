package rdma

import (
	"net"
	"time"
)

// deadline keeps a flag, so that reading and writing need not look at the clock. The stream's mu guards it.
type deadline struct {
	expired bool
	at      time.Time
	timer   *time.Timer
}

// SetDeadline implements [net.Conn].
func (s *Stream) SetDeadline(t time.Time) error { return s.setOpen(t, &s.reads, &s.writes) }

// SetReadDeadline implements [net.Conn].
func (s *Stream) SetReadDeadline(t time.Time) error { return s.setOpen(t, &s.reads) }

// SetWriteDeadline implements [net.Conn].
func (s *Stream) SetWriteDeadline(t time.Time) error { return s.setOpen(t, &s.writes) }

func (s *Stream) setOpen(t time.Time, deadlines ...*deadline) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.failed("set", net.ErrClosed)
	}
	for _, d := range deadlines {
		s.set(d, t)
	}
	return nil
}

func (s *Stream) set(d *deadline, t time.Time) {
	if d.timer != nil {
		d.timer.Stop()
	}
	if d.at, d.expired = t, false; t.IsZero() {
		return
	}
	switch left := time.Until(t); {
	case left <= 0:
		d.expired = true
		s.wake()
	case d.timer != nil:
		d.timer.Reset(left)
	default:
		d.timer = time.AfterFunc(left, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.set(d, d.at) // which may have moved meanwhile
		})
	}
}
