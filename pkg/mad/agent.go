package mad

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// Transport carries MADs to and from a port. It may lose, repeat and reorder them.
type Transport interface {
	// Send sends the datagrams, and keeps and changes none. It is called from many
	// goroutines, and must not wait for Receive to be called.
	Send(ctx context.Context, batch []Datagram) error
	// Receive waits for at least one datagram and returns how many it stored. It is
	// called from one goroutine. An error is final, and Close causes one.
	Receive(batch []Datagram) (int, error)
	// Subnet describes the port's place in its subnet now, or returns [ErrNotInfiniBand].
	Subnet() (Subnet, error)
	Close() error
}

// Subnet is what a port knows of its subnet. The LIDs are 0 until a subnet manager has come by.
type Subnet struct {
	LID       LID
	GID       netip.Addr
	ManagerAt LID
	ManagerSL uint8
}

// Stats counts what an agent has done and dropped.
type Stats struct {
	Sent, Received uint64 // MADs
	Retries        uint64 // requests and windows of segments sent again
	Timeouts       uint64 // requests given up
	Stale          uint64 // late and duplicate responses
	Mismatched     uint64 // responses with a live TID from the wrong class or sender
	Malformed      uint64
	Unhandled      uint64 // unsolicited messages of a class without a handler
	Overflowed     uint64 // unsolicited messages that found their handler's queue full
}

// Limits on what peers can make an agent hold.
const (
	// MaxMessage is the longest response that is accepted, and the longest message
	// that is sent. The node records of a full subnet take a sixth of it.
	MaxMessage = 32 << 20
	// MaxUnsolicited is the longest unsolicited message.
	MaxUnsolicited = 1 << 20

	handlerQueue      = 4096    // messages waiting for one handler
	handlerQueueBytes = 8 << 20 // and their data
	receiveBatch      = 32
)

// Agent is the one user of a transport. Its methods are safe from any goroutine.
type Agent struct {
	transport Transport
	tids      *TIDAllocator
	life      context.Context // its cause says why the agent stopped
	stop      context.CancelCauseFunc
	receiver  sync.WaitGroup
	close     func() error

	mu       sync.Mutex
	calls    map[TID]*call // awaiting a response, by the matched bits of the TID
	handlers map[Class]*handler
	inbound  map[transferKey]*assembly // unsolicited RMPP messages
	outbound map[transferKey]chan rmppHeader
	stats    Stats
	answers  []Datagram // what the receiver sends once it has dropped the lock
}

// NewAgent starts an agent, which owns t from now on. With a nil allocator, ids
// have the [Counter32] layout and a random start.
func NewAgent(t Transport, tids *TIDAllocator) *Agent {
	if tids == nil {
		tids = NewTIDAllocator(Counter32, TID(rand.Uint32()))
	}
	a := &Agent{
		transport: t,
		tids:      tids,
		calls:     map[TID]*call{},
		handlers:  map[Class]*handler{},
		inbound:   map[transferKey]*assembly{},
		outbound:  map[transferKey]chan rmppHeader{},
	}
	a.life, a.stop = context.WithCancelCause(context.Background())
	a.close = sync.OnceValue(func() error {
		a.stop(net.ErrClosed)
		defer a.receiver.Wait()
		return t.Close()
	})
	a.receiver.Go(a.receive)
	return a
}

// Close fails every request in flight, stops the handlers and closes the transport.
func (a *Agent) Close() error { return a.close() }

// Done is closed when the agent has been closed or its transport has failed.
func (a *Agent) Done() <-chan struct{} { return a.life.Done() }

// Err says why the agent stopped, or is nil while it runs.
func (a *Agent) Err() error { return context.Cause(a.life) }

// TIDs returns the agent's allocator, for protocols that run their own transactions.
func (a *Agent) TIDs() *TIDAllocator { return a.tids }

// Subnet describes the port's place in its subnet, or returns [ErrNotInfiniBand].
func (a *Agent) Subnet() (Subnet, error) { return a.transport.Subnet() }

// Stats returns the agent's counters.
func (a *Agent) Stats() Stats {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.stats
}

func (a *Agent) count(counter *uint64, n int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	*counter += uint64(n)
}

// Send sends a message that expects no response: a response, or a message of the
// connection manager. One MAD is sent once. A segmented message is repeated until
// the peer has acknowledged all of it.
func (a *Agent) Send(ctx context.Context, m *Message) error {
	batch := make([]Datagram, 1)
	segmented, err := m.encode(&batch[0])
	switch {
	case err != nil:
	case segmented:
		err = a.sendSegments(ctx, &batch[0], m.Data, defaultTimeout, defaultAttempts)
	default:
		err = a.send(ctx, batch)
	}
	if err != nil {
		return m.failed(err)
	}
	return nil
}

func (a *Agent) send(ctx context.Context, batch []Datagram) error {
	if err := a.Err(); err != nil || len(batch) == 0 {
		return err
	}
	a.count(&a.stats.Sent, len(batch))
	return a.transport.Send(ctx, batch)
}

type handler struct {
	queue chan *Message
	bytes int // of data in the queue; guarded by the agent's lock
}

// Handle has serve called with each unsolicited message of a class, one at a time
// and in order of arrival, on a goroutine of its own. serve may keep the message
// and use the agent. While 4,096 messages or 8 MiB wait for it, more are dropped.
//
// stop ends the registration. It does not wait for a call of serve under way, so
// serve may call it.
func (a *Agent) Handle(class Class, serve func(*Message)) (stop func(), err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := a.Err(); err != nil {
		return nil, err
	}
	if a.handlers[class] != nil {
		return nil, fmt.Errorf("mad: class %#02x: %w", uint8(class), ErrClassTaken)
	}
	h := &handler{queue: make(chan *Message, handlerQueue)}
	a.handlers[class] = h
	ctx, cancel := context.WithCancel(a.life)
	go func() {
		for ctx.Err() == nil {
			select {
			case m := <-h.queue:
				a.mu.Lock()
				h.bytes -= len(m.Data)
				a.mu.Unlock()
				serve(m)
			case <-ctx.Done():
			}
		}
	}()
	return sync.OnceFunc(func() {
		cancel()
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.handlers, class)
	}), nil
}

func (a *Agent) receive() {
	batch := make([]Datagram, receiveBatch)
	for {
		n, err := a.transport.Receive(batch)
		if err != nil {
			a.stop(err)
			return
		}
		a.mu.Lock()
		a.stats.Received += uint64(n)
		for i := range batch[:n] {
			a.dispatch(&batch[i])
		}
		a.mu.Unlock()
		if len(a.answers) > 0 {
			// Peers repeat what goes unanswered, and one that cannot be reached must
			// not hold up the others for long.
			ctx, cancel := context.WithTimeout(a.life, defaultTimeout)
			_ = a.send(ctx, a.answers)
			cancel()
			a.answers = a.answers[:0]
		}
	}
}

func (a *Agent) dispatch(d *Datagram) {
	switch b := &d.MAD; {
	case d.check() != nil:
		a.stats.Malformed++
	case b.isRMPP() && b.rmpp().kind != rmppData:
		a.transferControl(d)
	case b.Method().IsResponse():
		a.response(d)
	default:
		a.unsolicited(d)
	}
}

// callFor returns the request that d answers, or counts why there is none.
func (a *Agent) callFor(d *Datagram) *call {
	c := a.calls[a.tids.layout.matched(d.MAD.tid())]
	switch {
	case c == nil:
		a.stats.Stale++
	case c.sent.MAD.Class() != d.MAD.Class() || c.sent.Addr.peer() != d.Addr.peer():
		a.stats.Mismatched++
	default:
		return c
	}
	return nil
}

func (a *Agent) response(d *Datagram) {
	c := a.callFor(d)
	switch {
	case d.MAD.isRMPP():
		a.responseSegment(c, d)
	case c != nil:
		c.received = *d
		c.reply.decode(&c.received)
		a.finish(c, nil)
	}
}

// finish hands a call back to the goroutine that made it.
func (a *Agent) finish(c *call, err error) {
	delete(a.calls, a.tids.layout.matched(c.request.TID))
	c.answered, c.err = true, err
	c.finished <- c
}

func (a *Agent) unsolicited(d *Datagram) {
	h := a.handlers[d.MAD.Class()]
	if h != nil && d.MAD.isRMPP() {
		a.unsolicitedSegment(h, d)
		return
	}
	m := new(Message)
	m.decode(d)
	m.Data = slices.Clone(m.Data)
	if h != nil {
		a.enqueue(h, m)
		return
	}
	a.stats.Unhandled++
	// Saying so spares the sender its retries. Subnet management stays silent, since
	// an answer must pass the M_Key check, which is firmware's.
	if (m.Method == MethodGet || m.Method == MethodSet) && !m.Class.IsSubnetManagement() {
		var refusal Datagram
		if _, err := m.Response(StatusUnsupportedAttribute, m.Data).encode(&refusal); err == nil {
			a.answers = append(a.answers, refusal)
		}
	}
}

func (h *handler) hasRoom(bytes int) bool {
	return len(h.queue) < cap(h.queue) && h.bytes+bytes <= handlerQueueBytes
}

func (a *Agent) enqueue(h *handler, m *Message) {
	if !h.hasRoom(len(m.Data)) {
		a.stats.Overflowed++
		return
	}
	h.bytes += len(m.Data)
	h.queue <- m
}
