package rdma

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/port"
)

const (
	// maxAnswers is how many answers may be on their way out. Each may have to wait for a neighbour.
	maxAnswers = 1024

	firstFreePort, freePorts = 32768, 28232 // as on Linux
)

// managers holds the connection manager of each open port that has needed one.
var managers = struct {
	sync.Mutex
	of map[*mad.Agent]*manager
}{of: map[*mad.Agent]*manager{}}

// manager is a port's connection manager. Its handler never waits: it changes
// states, wakes whoever waits for them, and leaves sending to other goroutines.
type manager struct {
	port    *port.Port
	agent   *mad.Agent
	guid    uint64
	life    context.Context // ends with the port
	answers *semaphore.Weighted

	mu        sync.Mutex
	listeners map[uint16]*Listener
	sessions  map[uint32]*session    // by our id
	byID      map[remoteKey]*session // by the peer's
	byQPN     map[remoteKey]*session
	ended     timeWait
	lastPort  uint32
}

// host tells senders apart. No message can touch a session with another host.
type host struct {
	ip  netip.Addr
	lid mad.LID
}

func hostOf(a mad.Addr) host {
	if a.LID != 0 {
		return host{lid: a.LID}
	}
	return host{ip: a.GID}
}

// remoteKey is a number that a peer chose.
type remoteKey struct {
	host   host
	guid   uint64
	number uint32
}

func managerOf(ctx context.Context, p *port.Port) (*manager, error) {
	agent, err := p.Management(ctx)
	if err != nil {
		return nil, err
	}
	managers.Lock()
	defer managers.Unlock()
	if m := managers.of[agent]; m != nil {
		return m, nil
	}
	life, stop := context.WithCancelCause(context.Background())
	m := &manager{
		port: p, agent: agent, guid: guidOf(p), life: life, answers: semaphore.NewWeighted(maxAnswers), lastPort: random() % freePorts,
		listeners: map[uint16]*Listener{}, sessions: map[uint32]*session{}, byID: map[remoteKey]*session{}, byQPN: map[remoteKey]*session{},
	}
	if _, err := agent.Handle(mad.ClassConnection, m.handle); err != nil {
		stop(err)
		return nil, err
	}
	managers.of[agent] = m
	go func() {
		<-agent.Done()
		if cause := agent.Err(); cause == net.ErrClosed { //nolint:errorlint // only the agent's own Close gives it bare
			stop(cause)
		} else {
			stop(cmp.Or(p.Device().Err(), cause))
		}
		managers.Lock()
		defer managers.Unlock()
		delete(managers.of, agent)
	}()
	return m, nil
}

// guidOf returns the number by which peers tell this card's queue pairs from another's.
func guidOf(p *port.Port) uint64 {
	local, _ := p.Local()
	if p.Device().InfiniBand() == nil {
		local.IP = port.LinkLocal(local.MAC)
	}
	gid := local.IP.As16()
	return binary.BigEndian.Uint64(gid[8:])
}

func random() uint32 {
	var b [4]byte
	rand.Read(b[:])
	return binary.BigEndian.Uint32(b[:])
}

// freePort returns a number that no listener has, or 0. The caller holds mu.
func (m *manager) freePort() uint16 {
	for range freePorts {
		m.lastPort = (m.lastPort + 1) % freePorts
		if number := uint16(firstFreePort + m.lastPort); m.listeners[number] == nil {
			return number
		}
	}
	return 0
}

// answer sends a message in the background, or drops it: peers repeat what goes unanswered.
func (m *manager) answer(datagram *mad.Message) {
	if m.answers.TryAcquire(1) {
		go func() {
			defer m.answers.Release(1)
			m.send(datagram)
		}()
	}
}

// send sends a message whose loss the protocol mends.
func (m *manager) send(datagram *mad.Message) {
	ctx, cancel := context.WithTimeout(m.life, longestPause)
	defer cancel()
	_ = m.agent.Send(ctx, datagram)
}

func (m *manager) handle(datagram *mad.Message) {
	m.mu.Lock()
	defer m.mu.Unlock()
	from, in := atQP1(datagram.Addr), parse(datagram)
	var out *message
	switch {
	case datagram.Method == mad.MethodGet || datagram.Method == mad.MethodSet:
		m.answer(datagram.Response(m.probeStatus(datagram), datagram.Data))
	case in == nil:
	case datagram.ClassVersion != classVersion:
		if in.kind == kindREQ {
			out = in.refusal(BadClassVersion)
		}
	case in.kind == kindREQ:
		out = m.handleRequest(in, from)
	case in.kind == kindSIDRREQ:
		out = &message{kind: kindSIDRREP, tid: in.tid, localID: in.localID, service: in.service, status: sidrUnsupported}
	default:
		if s := m.find(in, from); s != nil {
			out = s.handle(in)
		} else if in.kind == kindDREQ {
			out = in.answer(kindDREP)
		} else if in.kind == kindREP {
			out = in.refusal(UnknownID)
		}
	}
	if out != nil {
		m.answer(out.datagram(from))
	}
}

// atQP1 addresses a peer's QP1, whichever queue pair it sent from.
func atQP1(from mad.Addr) mad.Addr {
	from.QP, from.QKey = 1, mad.GeneralQKey
	return from
}

// find returns the session that a message is about, if its sender is that session's peer.
func (m *manager) find(in *message, from mad.Addr) *session {
	if in.kind == kindREJ && in.remoteID == 0 { // a dialler gave up before it learnt our id
		return m.byID[remoteKey{host: hostOf(from), number: in.localID}]
	}
	s := m.sessions[in.remoteID]
	if s == nil || hostOf(s.peer) != hostOf(from) || s.state != requesting && s.remoteID != in.localID {
		return nil
	}
	return s
}

func (m *manager) handleRequest(req *message, from mad.Addr) *message {
	key := remoteKey{host: hostOf(from), number: req.localID}
	if s := m.byID[key]; s != nil {
		return s.handle(req)
	}
	if rej, ok := m.ended.find(key); ok {
		return cmp.Or(rej, req.refusal(Stale))
	}
	if m.endStale(req, from) {
		return req.refusal(Stale)
	}
	local, remote := m.ends(req, from)
	l := m.listeners[local.Port]
	_, mtu := m.port.Local()
	switch {
	case req.service&^0xffff != tcpPortSpace || l == nil || l.bound.IsValid() && l.bound != local.IP:
		return req.refusal(NoListener)
	case req.transport != 0:
		return req.refusal(BadTransport)
	case req.ip.version != 0 || req.ip.family != 4 && req.ip.family != 6:
		return req.refusal(Unsupported)
	case req.mtu == 0 || 128<<req.mtu > mtu:
		return req.refusal(BadMTU)
	case len(l.waiting) >= l.config.Backlog:
		return req.refusal(NoResources)
	}
	s := m.newSession(from, offered)
	s.tid = req.tid
	s.learn(req)
	l.enqueue(&Request{session: s, message: req, local: local, remote: remote})
	return nil
}

// endStale ends any connection to the queue pair that a REQ or a REP names. Its peer
// must have forgotten it, or would not be using that queue pair for a new one.
func (m *manager) endStale(in *message, from mad.Addr) bool {
	s := m.byQPN[remoteKey{hostOf(from), in.guid, in.qpn}]
	if s != nil {
		s.leave(ErrPeerLost)
	}
	return s != nil
}

// ends returns the addresses of a requested connection. On RoCE those of the packet
// count, since they are where the data will go, whatever the request says.
func (m *manager) ends(req *message, from mad.Addr) (local, remote Addr) {
	local.Address, _ = m.port.Local()
	local.Port, remote.Port = uint16(req.service), req.ip.sourcePort
	if remote.LID = uint16(from.LID); remote.LID != 0 {
		remote.IP = cmp.Or(from.GID, gidAddr(req.localGID))
	} else {
		local.IP, remote.IP = from.LocalGID, from.GID
	}
	return local, remote
}
