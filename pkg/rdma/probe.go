package rdma

import (
	"context"
	"encoding/binary"
	"errors"
	"time"

	"github.com/mlx5/mlx5/pkg/mad"
)

// The protocol has no keep-alive, and the queue pair is its owner's to post to. The end
// that accepted repeats its REP, which a peer that has the connection must answer. The end
// that dialled has no such message, so it asks the peer's connection manager for its
// ClassPortInfo and takes any answer for a sign of life. Linux answers that it does not
// support that, and disconnects for a process that dies. This package dies with its process,
// and may have been restarted: so the question carries the ids, and we say if they are unknown.
const (
	probeMark     = "conn"
	probeAttempts = 12
	statusUnknown = mad.StatusInvalidValue
)

// watch ends the session if its peer is gone for as long as timeout.
func (s *session) watch(timeout time.Duration) {
	var timer *time.Timer
	s.locked(func() {
		timer = time.AfterFunc(timeout/2, func() {
			alive := s.alive(timeout / 2)
			s.locked(func() {
				if !alive {
					s.leave(ErrPeerLost)
				} else if s.life.Err() == nil {
					timer.Reset(timeout / 2)
				}
			})
		})
	})
	context.AfterFunc(s.life, func() { s.locked(func() { timer.Stop() }) })
}

// alive reports whether the peer shows within some time that it may still have the connection.
func (s *session) alive(within time.Duration) bool {
	if !s.dialled {
		confirmed := make(chan struct{})
		s.locked(func() { s.confirmed = confirmed })
		return s.repeat(s.life, s.reply, confirmed, within) == nil
	}
	probe := &mad.Message{Addr: s.peer, Class: mad.ClassConnection, Method: mad.MethodGet, Attribute: attributeClassPortInfo}
	probe.Data = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32([]byte(probeMark), s.localID), s.remoteID)
	ctx, cancel := context.WithTimeout(s.life, within)
	defer cancel()
	pause := within / probeAttempts
	client := mad.NewClient(s.agent, mad.Options{Window: 1, Timeout: pause, Attempts: 2 * probeAttempts})
	for {
		_, err := client.Do(ctx, probe)
		if status, ok := errors.AsType[mad.StatusError](err); ok || err == nil {
			return status.Status != statusUnknown
		}
		select { // the link or the neighbour may come back
		case <-time.After(pause):
		case <-ctx.Done():
			return false
		}
	}
}

// probeStatus answers a Get or a Set, with mu held.
func (m *manager) probeStatus(probe *mad.Message) mad.Status {
	if b := probe.Data; len(b) == messageSize && string(b[:4]) == probeMark {
		ids := &message{localID: binary.BigEndian.Uint32(b[4:]), remoteID: binary.BigEndian.Uint32(b[8:])}
		if m.find(ids, probe.Addr) == nil {
			return statusUnknown
		}
	}
	return mad.StatusUnsupportedAttribute
}
