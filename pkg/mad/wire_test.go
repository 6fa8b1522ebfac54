package mad

import (
	"context"
	"math/rand/v2"
	"net"
	"sync"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// end is one end of a cable in memory.
type end struct {
	lid    LID
	peer   *end
	inbox  chan Datagram
	closed chan struct{}

	mu sync.Mutex
	// fault turns a datagram that is sent into those that arrive.
	fault func(Datagram) []Datagram
}

func cable() (a, b *end) {
	newEnd := func(lid LID) *end {
		return &end{lid: lid, inbox: make(chan Datagram, 8192), closed: make(chan struct{})}
	}
	a, b = newEnd(1), newEnd(2)
	a.peer, b.peer = b, a
	return a, b
}

func (e *end) Send(_ context.Context, batch []Datagram) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, d := range batch {
		d.Addr = Addr{LID: e.lid, QP: d.Addr.QP}
		arriving := []Datagram{d}
		if e.fault != nil {
			arriving = e.fault(d)
		}
		for _, d := range arriving {
			select {
			case e.peer.inbox <- d:
			default:
			}
		}
	}
	return nil
}

func (e *end) Receive(batch []Datagram) (int, error) {
	select {
	case batch[0] = <-e.inbox:
		return 1, nil
	case <-e.closed:
		return 0, net.ErrClosed
	}
}

func (e *end) Subnet() (Subnet, error) { return Subnet{LID: e.lid, ManagerAt: e.peer.lid}, nil }
func (e *end) Close() error            { close(e.closed); return nil }

// unreliable loses, repeats and holds back a share of the datagrams.
func unreliable(seed uint64, percent int) func(Datagram) []Datagram {
	random := rand.New(rand.NewPCG(seed, 0))
	var held []Datagram
	return func(d Datagram) (out []Datagram) {
		switch roll := random.IntN(100); {
		case roll < percent:
			return nil
		case roll < 2*percent:
			return []Datagram{d, d}
		case roll < 3*percent:
			held = append(held, d)
			return nil
		}
		out, held = append([]Datagram{d}, held...), nil
		return out
	}
}

// pair is a client and a server on one cable.
type pair struct {
	*Client
	server       *Agent
	near, remote *end
}

func newPair(t *testing.T, o Options) *pair {
	t.Helper()
	p := new(pair)
	p.near, p.remote = cable()
	p.Client, p.server = NewClient(NewAgent(p.near, nil), o), NewAgent(p.remote, nil)
	t.Cleanup(func() {
		p.agent.Close()
		p.server.Close()
		if calls, tids := len(p.agent.calls), p.agent.tids.inFlight.Load(); calls != 0 || tids != 0 || len(p.idle) != cap(p.idle) {
			t.Errorf("left behind: %d calls, %d TIDs, %d places in the window", calls, tids, cap(p.idle)-len(p.idle))
		}
	})
	return p
}

// serve has the server answer a class. A nil answer is silence.
func (p *pair) serve(t *testing.T, class Class, answer func(*Message) *Message) {
	t.Helper()
	_, err := p.server.Handle(class, func(m *Message) {
		if r := answer(m); r != nil {
			go func() { _ = p.server.Send(context.Background(), r) }()
		}
	})
	if err != nil {
		t.Fatal(err)
	}
}

func echo(m *Message) *Message {
	r := m.Response(0, m.Data)
	r.Segmented = m.Segmented
	return r
}

func question(class Class) *Message {
	return &Message{Addr: Addr{LID: 2}, Class: class, Method: MethodGet, Attribute: 0x12}
}
