package rdma

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/mlx5/mlx5/pkg/port"
)

// Listener takes requests for connections. Use either [Listener.Accept], or
// [Listener.Next] to look at each request first. Its methods are safe from any goroutine.
type Listener struct {
	manager *manager
	config  Config
	addr    Addr
	bound   netip.Addr // the zero Addr for all of the port's
	life    context.Context
	stop    context.CancelCauseFunc

	waiting []*Request    // guarded by the manager's mu
	arrived chan struct{} // holds a token whenever waiting may not be empty

	acceptor func() *acceptor[*Conn]
	workers  sync.WaitGroup
}

// Listen listens at ":port" or "address:port" with the zero [Config].
func Listen(ctx context.Context, p *port.Port, address string) (*Listener, error) {
	return Config{}.Listen(ctx, p, address)
}

// Listen listens at ":port", which means all of p's addresses, or at "address:port".
// Port 0 picks a free one. [Listener.Accept] makes its connections as c says.
func (c Config) Listen(ctx context.Context, p *port.Port, address string) (*Listener, error) {
	at, err := resolve(ctx, p, address)
	if err != nil {
		return nil, failed("listen", nil, nil, err)
	}
	l := &Listener{bound: at.IP, arrived: make(chan struct{}, 1)}
	if err := l.open(ctx, p, c, at); err != nil {
		return nil, failed("listen", nil, at, err)
	}
	return l, nil
}

func (l *Listener) open(ctx context.Context, p *port.Port, config Config, at Addr) (err error) {
	if l.config, err = config.withDefaults(MaxAcceptData); err != nil {
		return err
	}
	if l.manager, err = managerOf(ctx, p); err != nil {
		return err
	}
	l.addr.Address, _ = p.Local()
	if at.IP.IsValid() {
		if !slices.Contains(p.Sources(), at.IP) {
			return &net.AddrError{Err: "the port's address is " + l.addr.Address.String(), Addr: at.IP.String()}
		}
		l.addr.IP = at.IP
	}
	l.acceptor = sync.OnceValue(func() *acceptor[*Conn] {
		return newAcceptor(l, func(ctx context.Context, r *Request) (*Conn, error) { return r.Accept(ctx, l.config) })
	})

	m := l.manager
	m.mu.Lock()
	defer m.mu.Unlock()
	if l.addr.Port = at.Port; at.Port == 0 {
		l.addr.Port = m.freePort()
	}
	if l.addr.Port == 0 || m.listeners[l.addr.Port] != nil {
		return ErrAddressInUse
	}
	l.life, l.stop = context.WithCancelCause(m.life)
	m.listeners[l.addr.Port] = l
	return nil
}

// Addr returns where peers can dial the listener.
func (l *Listener) Addr() Addr { return l.addr }

// enqueue is called with the manager's mu held.
func (l *Listener) enqueue(r *Request) {
	s := r.session
	l.waiting = append(l.waiting, r)
	l.signal()
	r.expiry = time.AfterFunc(acceptTimeout, func() {
		s.locked(func() {
			if s.state == offered {
				s.answer(s.refusal(context.DeadlineExceeded, TimedOut, nil))
			}
		})
	})
	s.withdraw = func() {
		r.expiry.Stop()
		l.waiting = slices.DeleteFunc(l.waiting, func(w *Request) bool { return w == r })
	}
}

func (l *Listener) signal() {
	select {
	case l.arrived <- struct{}{}:
	default:
	}
}

// Next waits for a request. The caller must accept or reject it, within a minute of its arrival.
func (l *Listener) Next(ctx context.Context) (*Request, error) {
	for {
		select {
		case <-l.arrived:
			if r := l.take(); r != nil {
				return r, nil
			}
		case <-l.life.Done():
			return nil, failed("accept", nil, l.addr, context.Cause(l.life))
		case <-ctx.Done():
			return nil, failed("accept", nil, l.addr, context.Cause(ctx))
		}
	}
}

func (l *Listener) take() (r *Request) {
	l.manager.locked(func() {
		if len(l.waiting) > 0 {
			r, l.waiting[0], l.waiting = l.waiting[0], nil, l.waiting[1:]
		}
		if len(l.waiting) > 0 {
			l.signal()
		}
	})
	return r
}

// Accept waits for a connection. From the first call on, up to 64 requests at a time are
// accepted in the background, so a slow peer holds up no other, and one that gives up
// is passed over. After an error of our own, such as a lack of memory, it can be called again.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) { return l.acceptor().accept(ctx) }

// Close refuses the requests that wait, and closes the connections that Accept has not yet returned.
func (l *Listener) Close() error {
	m := l.manager
	m.locked(func() {
		l.stop(net.ErrClosed)
		if m.listeners[l.addr.Port] == l {
			delete(m.listeners, l.addr.Port)
		}
		waiting := l.waiting
		l.waiting = nil
		for _, r := range waiting {
			m.answer(r.session.refusal(net.ErrClosed, NoListener, nil))
		}
	})
	l.workers.Wait()
	return nil
}
