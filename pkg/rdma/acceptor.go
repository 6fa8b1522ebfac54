package rdma

import (
	"context"
	"errors"
	"io"
)

// maxHandshakes is how many connections a listener makes ahead of Accept.
const maxHandshakes = 64

// acceptor answers a listener's requests side by side.
type acceptor[C io.Closer] struct {
	listener *Listener
	ready    chan C
	failures chan error
}

func newAcceptor[C io.Closer](l *Listener, answer func(context.Context, *Request) (C, error)) *acceptor[C] {
	a := &acceptor[C]{l, make(chan C), make(chan error, 1)}
	slots := make(chan struct{}, maxHandshakes)
	serve := func() {
		for {
			slots <- struct{}{}
			r, err := l.Next(l.life)
			if err != nil {
				return
			}
			l.workers.Go(func() {
				a.deliver(answer(l.life, r))
				<-slots
			})
		}
	}
	l.manager.locked(func() { // so that Close either waits for it or comes first
		if l.life.Err() == nil {
			l.workers.Go(serve)
		}
	})
	return a
}

func (a *acceptor[C]) deliver(conn C, err error) {
	if err == nil {
		select {
		case a.ready <- conn:
		case <-a.listener.life.Done():
			_ = conn.Close() // a failure to close fails the device, which reports it
		}
	} else if _, ours := errors.AsType[setupError](err); ours && a.listener.life.Err() == nil {
		select {
		case a.failures <- err:
		default:
		}
	}
}

func (a *acceptor[C]) accept(ctx context.Context) (conn C, err error) {
	l := a.listener
	select {
	case conn = <-a.ready:
		return conn, nil
	case err = <-a.failures:
		return conn, err
	case <-l.life.Done():
		err = context.Cause(l.life)
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	return conn, failed("accept", nil, l.addr, err)
}

// setupError is a failure to make our own end of a connection.
type setupError struct{ error }

func (e setupError) Unwrap() error { return e.error }

// Temporary keeps servers such as net/http's accepting, as they do when out of descriptors.
func (setupError) Temporary() bool { return true }
