package rdma

import (
	"context"
	"net"
	"time"

	"github.com/mlx5/mlx5/pkg/mad"
)

const (
	// A message is repeated after firstPause, and then at doubling intervals up to longestPause.
	firstPause, longestPause = 125 * time.Millisecond, time.Second
	// acceptTimeout is how long a request waits for the application to answer it.
	acceptTimeout = time.Minute
	// disconnectTimeout is how long a DREQ is repeated.
	disconnectTimeout = 10 * time.Second

	timeUnit = 4096 * time.Nanosecond
	// Codes for what we tell peers: to repeat a message after 1 s, and that an MRA is good for 69 s.
	responseTimeoutCode, serviceTimeoutCode = 18, 24
)

// state is how far a session has come. A REJ, a DREQ or giving up ends it from any state.
//
//	dialling:   requesting ─REP─> connecting ─(RTU)─┐
//	                                                ├─> established ─(DREQ)─> leaving ─DREP─> gone
//	listening:  ─REQ─> offered ─(REP)─> replied ─RTU┘
type state uint8

const (
	requesting state = iota
	connecting
	offered
	replied
	established
	leaving
	gone
)

// session is the connection managers' view of one connection. What changes is guarded by the manager's mu.
type session struct {
	*manager
	peer    mad.Addr
	tid     mad.TID
	localID uint32
	dialled bool
	life    context.Context // its cause says why the connection ended
	end     context.CancelCauseFunc

	state               state
	remoteID            uint32
	remoteGUID          uint64
	localQPN, remoteQPN uint32
	reply               *message // the REP, received or sent
	withdraw            func()   // takes a request that nobody has answered off its listener

	answered  chan struct{}      // closed by the peer's REP, or its RTU
	delayed   chan time.Duration // from the peer's first MRA
	confirmed chan struct{}      // closed by the RTU that answers a probe
	heardMRA  bool
	forgotten chan struct{} // closed in the state gone
}

// newSession is called with mu held. Ids are random, so that a peer cannot take them for those of our last run.
func (m *manager) newSession(peer mad.Addr, first state) *session {
	s := &session{manager: m, peer: peer, state: first, dialled: first == requesting, answered: make(chan struct{}), delayed: make(chan time.Duration, 1), forgotten: make(chan struct{})}
	for s.localID == 0 || m.sessions[s.localID] != nil {
		s.localID = random()
	}
	s.tid = mad.TID(s.localID)
	s.life, s.end = context.WithCancelCause(m.life)
	m.sessions[s.localID] = s
	return s
}

func (s *session) idKey() remoteKey  { return remoteKey{host: hostOf(s.peer), number: s.remoteID} }
func (s *session) qpnKey() remoteKey { return remoteKey{hostOf(s.peer), s.remoteGUID, s.remoteQPN} }

// learn takes the peer's numbers from its REQ or REP.
func (s *session) learn(in *message) {
	s.remoteID, s.remoteGUID, s.remoteQPN = in.localID, in.guid, in.qpn
	s.byID[s.idKey()], s.byQPN[s.qpnKey()] = s, s
}

func (s *session) message(kind mad.AttributeID) *message {
	return &message{kind: kind, tid: s.tid, localID: s.localID, remoteID: s.remoteID}
}

// handle acts on a message from the peer, with mu held, and returns any answer.
func (s *session) handle(in *message) *message {
	switch in.kind {
	case kindREQ:
		switch s.state {
		case offered:
			return s.delay(aboutREQ)
		case replied:
			return s.reply
		}
	case kindREP:
		return s.handleReply(in)
	case kindRTU:
		if s.confirm(); s.confirmed != nil {
			close(s.confirmed)
			s.confirmed = nil
		}
	case kindMRA:
		if !s.heardMRA && (s.state == requesting && in.about == aboutREQ || s.state == replied && in.about == aboutREP) {
			s.heardMRA = true
			s.delayed <- min(timeUnit<<in.serviceTimeout, acceptTimeout)
		}
	case kindREJ:
		if s.state == established && in.reason == UnknownID {
			s.forget(ErrPeerLost, nil)
		} else if in.about != aboutREQ || s.state == requesting || in.reason == TimedOut { // not a copy of a REQ that was accepted
			s.forget(&RejectedError{in.reason, in.data}, nil)
		}
	case kindDREQ:
		if in.qpn == s.localQPN && s.state != requesting {
			s.confirm() // the RTU may have been lost, and data delivered all the same
			s.forget(ErrDisconnected, nil)
			return in.answer(kindDREP)
		}
	case kindDREP:
		if s.state == leaving {
			s.forget(nil, nil)
		}
	}
	return nil
}

func (s *session) handleReply(rep *message) *message {
	switch s.state {
	case requesting:
		s.endStale(rep, s.peer)
		s.learn(rep)
		s.state, s.reply = connecting, rep
		close(s.answered)
	case connecting:
		return s.delay(aboutREP)
	case established, leaving:
		return s.message(kindRTU)
	}
	return nil
}

func (s *session) delay(about uint8) *message {
	mra := s.message(kindMRA)
	mra.about, mra.serviceTimeout = about, serviceTimeoutCode
	return mra
}

func (s *session) confirm() {
	if s.state == replied {
		s.state = established
		close(s.answered)
	}
}

// forget ends the session, with mu held. rej is what a late copy of its REQ is to get.
func (s *session) forget(cause error, rej *message) {
	if s.state == gone {
		return
	}
	s.end(cause)
	if s.withdraw != nil {
		s.withdraw()
	}
	delete(s.sessions, s.localID)
	if s.byID[s.idKey()] == s {
		delete(s.byID, s.idKey())
		s.ended.add(s.idKey(), rej)
	}
	s.releaseQPN()
	s.state = gone
	close(s.forgotten)
}

func (s *session) releaseQPN() {
	if s.byQPN[s.qpnKey()] == s {
		delete(s.byQPN, s.qpnKey())
	}
}

// refusal ends a session that is not established, with mu held, and returns the REJ that tells the peer.
func (s *session) refusal(cause error, reason Reason, data []byte) *mad.Message {
	rej := s.message(kindREJ)
	rej.reason, rej.data = reason, data
	switch s.state {
	case offered:
		rej.about = aboutREQ
	case connecting:
		rej.about = aboutREP
	default:
		rej.about = aboutOther
	}
	if reason == TimedOut { // Linux finds the connection by this
		rej.guid, rej.infoLength = s.guid, 8
	}
	s.forget(cause, rej)
	return rej.datagram(s.peer)
}

// leave ends the session in any state, with mu held, and tells the peer in the background.
func (s *session) leave(cause error) {
	switch s.state {
	case requesting, replied:
		s.answer(s.refusal(cause, TimedOut, nil))
	case offered, connecting:
		s.answer(s.refusal(cause, NoResources, nil))
	case established:
		s.state = leaving
		s.end(cause)
		s.releaseQPN()
		dreq := s.message(kindDREQ)
		dreq.tid, dreq.qpn = s.tid^1<<31, s.remoteQPN
		go func() {
			_ = s.repeat(s.manager.life, dreq, s.forgotten, disconnectTimeout) // a peer that never answers is gone anyway
			s.locked(func() { s.forget(net.ErrClosed, nil) })
		}()
	}
}

func (m *manager) locked(f func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	f()
}

// repeat sends a message until done is closed, the peer has been silent for too long, or ctx ends.
func (s *session) repeat(ctx context.Context, out *message, done <-chan struct{}, patience time.Duration) error {
	datagram := out.datagram(s.peer)
	giveUp, again := time.NewTimer(patience), time.NewTimer(0)
	defer giveUp.Stop()
	defer again.Stop()
	var err error
	for pause := firstPause; err == nil; {
		select {
		case <-done:
			return nil
		case <-again.C:
			s.send(datagram)
			again.Reset(pause)
			pause = min(2*pause, longestPause)
		case more := <-s.delayed:
			giveUp.Reset(max(more, patience))
		case <-giveUp.C:
			err = ErrNoAnswer
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	}
	select {
	case <-done:
		return nil
	default:
		return err
	}
}

// during returns a context that ends with ctx or with the session.
func (s *session) during(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(s.life, func() { cancel(context.Cause(s.life)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}
