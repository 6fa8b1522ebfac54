package rdma

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net"
	"reflect"
	"sync/atomic"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/mad"
)

// kindOf returns the kind of message in an IPv4 frame, or 0.
func kindOf(frame []byte) mad.AttributeID {
	const transport, datagram, udSend = 14 + 20 + 8, 14 + 20 + 8 + 12 + 8, 0x64
	if len(frame) < datagram+mad.Size || frame[transport] != udSend {
		return 0
	}
	return mad.AttributeID(binary.BigEndian.Uint16(frame[datagram+16:]))
}

func TestEachMessageLostAndRepeated(t *testing.T) {
	t.Parallel()
	n := newPair(t)
	l := listen(t, n.server, offering(make([]byte, 8192)))
	for _, kind := range []mad.AttributeID{kindREQ, kindREP, kindRTU, kindDREQ, kindDREP} {
		var lost atomic.Bool
		remove := n.lan.Tap(func(frame []byte) bool {
			if kindOf(frame) == kind && !lost.Swap(true) {
				return false
			}
			if kindOf(frame) != 0 {
				n.lan.Inject(frame)
			}
			return true
		})
		client, server := connect(t, n.client, patient, l)
		exercise(t, client)
		check(t, client.Close())
		<-server.Context().Done()
		<-client.session.forgotten
		check(t, server.Close())
		if remove(); !lost.Load() {
			t.Errorf("no message %#x was lost", kind)
		}
	}
}

// script plays a dialler's connection manager by hand.
type script struct {
	t     *testing.T
	agent *mad.Agent
	from  Addr
	to    Addr
	in    chan *message
}

func newScript(t *testing.T, n *pair, l *Listener) *script {
	t.Helper()
	s := &script{t: t, to: l.Addr(), in: make(chan *message, 4096)}
	s.from.Address, _ = n.client.Local()
	var err error
	s.agent, err = n.client.Management(t.Context())
	check(t, err)
	_, err = s.agent.Handle(mad.ClassConnection, func(m *mad.Message) { s.in <- parse(m) })
	check(t, err)
	return s
}

func (s *script) request(id, qpn uint32) *message {
	return &message{kind: kindREQ, localID: id, qpn: qpn, service: tcpPortSpace | uint64(s.to.Port), mtu: 3,
		ip: newIPHeader(s.from, s.to), initiatorReads: 200, responderReads: 2}
}

func (s *script) send(m *message) {
	s.t.Helper()
	check(s.t, s.agent.Send(s.t.Context(), m.datagram(mad.Addr{GID: s.to.IP})))
}

// expect passes over other messages, such as repeats.
func (s *script) expect(kind mad.AttributeID, id uint32) *message {
	s.t.Helper()
	for timeout := time.After(porttest.Patience); ; {
		select {
		case m := <-s.in:
			if m.kind == kind && (m.remoteID == id || kind == kindSIDRREP) {
				return m
			}
		case <-timeout:
			s.t.Fatalf("no message %#x for %d", kind, id)
		}
	}
}

func (s *script) refused(req *message, want Reason) {
	s.t.Helper()
	s.send(req)
	if got := s.expect(kindREJ, req.localID).reason; got != want {
		s.t.Errorf("request %d: got %q, want %q", req.localID, got, want)
	}
}

func (s *script) establish(l *Listener, req *message) (*Conn, *message) {
	s.t.Helper()
	accepted := start(func() (*Conn, error) { return l.Accept(s.t.Context()) })
	s.send(req)
	rep := s.expect(kindREP, req.localID)
	s.send(rep.answer(kindRTU))
	conn, err := accepted()
	check(s.t, err)
	return conn, rep
}

func TestOddRequests(t *testing.T) {
	n := newPair(t)
	s := newScript(t, n, listen(t, n.server, patient))
	for i, c := range []struct {
		change func(*message)
		want   Reason
	}{
		{func(m *message) { m.service ^= 1 }, NoListener},
		{func(m *message) { m.service ^= 1 << 16 }, NoListener},
		{func(m *message) { m.transport = 1 }, BadTransport},
		{func(m *message) { m.ip.family = 5 }, Unsupported},
		{func(m *message) { m.ip.version = 1 }, Unsupported},
		{func(m *message) { m.mtu = 0 }, BadMTU},
		{func(m *message) { m.mtu = 15 }, BadMTU},
	} {
		req := s.request(uint32(i+1), 7)
		c.change(req)
		s.refused(req, c.want)
	}
	s.refused(&message{kind: kindREP, localID: 50, remoteID: 1}, UnknownID)
	s.send(&message{kind: kindDREQ, localID: 51, remoteID: 1})
	s.expect(kindDREP, 51)
	s.send(&message{kind: kindSIDRREQ, localID: 52})
	if rep := s.expect(kindSIDRREP, 0); rep.localID != 52 || rep.status != sidrUnsupported {
		t.Errorf("%+v", rep)
	}
}

func TestReadDepths(t *testing.T) {
	n := newPair(t)
	l := listen(t, n.server, patient)
	s := newScript(t, n, l)
	if conn, rep := s.establish(l, s.request(1, 7)); rep.responderReads != 16 || rep.initiatorReads != 2 || conn.Reads() != 2 {
		t.Errorf("answers %d and asks %d", rep.responderReads, rep.initiatorReads)
	}
}

func TestStaleConnectionAndTimeWait(t *testing.T) {
	n := newPair(t)
	l := listen(t, n.server, patient)
	s := newScript(t, n, l)
	old, rep := s.establish(l, s.request(1, 7))

	wrong := rep.answer(kindDREQ)
	wrong.qpn = rep.qpn + 1
	s.send(wrong)
	s.refused(&message{kind: kindREP, localID: 9}, UnknownID) // so the DREQ has been handled
	check(t, context.Cause(old.Context()))

	s.send(s.request(2, 7))
	for seen := map[mad.AttributeID]bool{}; !seen[kindREJ] || !seen[kindDREQ]; {
		switch m := <-s.in; {
		case m.kind == kindDREQ && m.qpn == 7:
			s.send(m.answer(kindDREP))
			fallthrough
		case m.kind == kindREJ && m.reason == Stale:
			seen[m.kind] = true
		}
	}
	<-old.session.forgotten
	if err := old.Close(); !errors.Is(context.Cause(old.Context()), ErrPeerLost) || err != nil {
		t.Error(context.Cause(old.Context()), err)
	}
	s.refused(s.request(1, 7), Stale) // a late copy
	s.establish(l, s.request(3, 7))
}

func TestRejectionIsRepeated(t *testing.T) {
	n := newPair(t)
	l := listen(t, n.server, patient)
	s := newScript(t, n, l)
	s.send(s.request(1, 7))
	r, err := l.Next(t.Context())
	check(t, err)
	s.send(s.request(1, 7))
	s.expect(kindMRA, 1)
	check(t, r.Reject([]byte("no")))
	s.expect(kindREJ, 1)
	s.refused(s.request(1, 7), Declined)
	if _, err := r.Accept(t.Context(), patient); !errors.Is(err, ErrAnswered) {
		t.Error(err)
	}
}

func TestBacklogIsBounded(t *testing.T) {
	const backlog = 3
	n := newPair(t)
	l := listen(t, n.server, Config{Backlog: backlog})
	before := n.server.Device().Usage()
	s := newScript(t, n, l)
	for id := range uint32(200) {
		if req := s.request(id+1, id+1); id < backlog {
			s.send(req)
		} else {
			s.refused(req, NoResources)
		}
	}
	l.manager.locked(func() {
		if len(l.manager.sessions) != backlog || !reflect.DeepEqual(n.server.Device().Usage().Objects, before.Objects) {
			t.Errorf("%d sessions, and %v", len(l.manager.sessions), n.server.Device().Usage())
		}
	})
	// One that gives up makes room.
	s.send(&message{kind: kindREJ, localID: 1, about: aboutOther, reason: TimedOut})
	s.send(s.request(500, 500))
	s.send(s.request(500, 500))
	s.expect(kindMRA, 500)
	check(t, l.Close())
	if rej := s.expect(kindREJ, 500); rej.reason != NoListener {
		t.Error(rej.reason)
	}
	if _, err := l.Next(t.Context()); !errors.Is(err, net.ErrClosed) {
		t.Error(err)
	}
}

func TestTimeWaitIsBounded(t *testing.T) {
	var w timeWait
	for i := range uint32(maxTimeWait + 10) {
		w.add(remoteKey{number: i}, nil)
	}
	if _, ok := w.find(remoteKey{number: 9}); ok || len(w.answers) != maxTimeWait {
		t.Errorf("%d entries", len(w.answers))
	}
}

func TestSilentDiallerHoldsUpNoOther(t *testing.T) {
	n := newPair(t)
	l := listen(t, n.server, patient)
	s := newScript(t, n, l)
	accepted := start(func() (*Conn, error) { return l.Accept(t.Context()) })
	s.send(s.request(1, 7))
	s.expect(kindREP, 1)
	s.send(s.request(2, 8))
	s.send(s.expect(kindREP, 2).answer(kindRTU))
	if conn, err := accepted(); err != nil || conn.session.remoteID != 2 {
		t.Error(err)
	}
}

func TestOnlyThePeerEndsAConnection(t *testing.T) {
	n := newPair(t)
	l := listen(t, n.server, patient)
	client, server := connect(t, n.server, patient, l)
	s := newScript(t, n, l)
	s.send(&message{kind: kindDREQ, localID: client.session.localID, remoteID: server.session.localID, qpn: server.QP().Number()})
	s.expect(kindDREP, client.session.localID)
	check(t, context.Cause(server.Context()))
}

func FuzzMessage(f *testing.F) {
	for kind := range uint16(12) {
		f.Add(kind+0x10, bytes.Repeat([]byte{0xa5, 0x3c, 0xff}, 78))
	}
	f.Fuzz(func(t *testing.T, kind uint16, data []byte) {
		data = append(data, make([]byte, messageSize)...)[:messageSize]
		m := parse(&mad.Message{Method: mad.MethodSend, Attribute: mad.AttributeID(kind), Data: data})
		if m == nil {
			return
		}
		if again := parse(m.datagram(mad.Addr{})); !reflect.DeepEqual(m, again) {
			t.Errorf("%+v became %+v", m, again)
		}
		if memory, ok := offerIn(m.data); ok && memory.Size <= 0 {
			t.Error(memory)
		}
	})
}
