package rdma

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

const (
	// linger is how long Close waits for the peer's card to take the last bytes.
	linger = 10 * time.Second
	// writePiece is how much of a long write is copied before the card starts on it.
	writePiece = 64 << 10
)

// ErrWriteClosed is returned for writing to a [Stream] after CloseWrite.
var ErrWriteClosed = errors.New("the stream is closed for writing")

// Stream is a [net.Conn] over a queue pair. Its methods are safe from any goroutine.
//
// Reading and writing copy through two rings of fixed size. Unless they must wait,
// they make no system call, and they allocate nothing.
type Stream struct {
	conn  *Conn
	close func() error

	mu sync.Mutex
	flow
	closed             bool
	writing            bool // a Write is waiting part of the way through
	reads, writes, end deadline

	// Whoever must wait sleeps on the completion queue, or if another does, until that one wakes.
	sleeping bool
	kick     chan struct{}
	woken    sync.Cond

	flushing bool
	flusher  func() // flush, bound once so that starting it allocates nothing
}

// Read implements [net.Conn]. It returns [io.EOF] once the peer has closed for writing
// and all it wrote has been read. A connection that ends in any other way gives an error.
func (s *Stream) Read(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.advance(); ; s.sleep() {
		switch {
		case s.closed:
			return 0, s.failed("read", net.ErrClosed)
		case s.reads.expired:
			return 0, s.failed("read", os.ErrDeadlineExceeded)
		case s.received != s.read || len(p) == 0:
			n := s.take(p)
			s.send()
			return n, nil
		case s.peerFinished:
			return 0, io.EOF
		case s.err != nil:
			return 0, s.failed("read", s.err)
		}
	}
}

// Write implements [net.Conn]. It returns once p has been copied, and waits while the
// peer has a whole buffer unread. The bytes of two calls are never mixed.
func (s *Stream) Write(p []byte) (n int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.advance()
	ours := false
	for {
		if err = s.writeError(); err != nil {
			err = s.failed("write", err)
			break
		}
		if n == len(p) {
			break
		}
		if ours || !s.writing {
			if copied := s.put(p[n:min(len(p), n+writePiece)]); copied > 0 {
				n += copied
				s.send()
				continue
			}
			s.writing, ours = true, true
		}
		s.sleep()
	}
	if ours {
		s.writing = false
		s.wake()
	}
	return n, err
}

func (s *Stream) writeError() error {
	switch {
	case s.closed:
		return net.ErrClosed
	case s.finishing:
		return ErrWriteClosed
	case s.writes.expired:
		return os.ErrDeadlineExceeded
	}
	return s.sendErr
}

// CloseWrite ends our direction: the peer reads what was written, and then [io.EOF].
func (s *Stream) CloseWrite() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return s.failed("close", net.ErrClosed)
	}
	s.finish()
	return s.undelivered()
}

func (s *Stream) finish() {
	s.finishing = true
	s.advance()
	s.send()
	s.wake()
}

// undelivered returns an error if written bytes may have been lost, unless the peer chose to leave.
func (s *Stream) undelivered() error {
	if s.sendErr == nil || s.finishTaken || s.peerRead == s.written || errors.Is(s.sendErr, ErrDisconnected) {
		return nil
	}
	return s.failed("close", s.sendErr)
}

// Close implements [net.Conn]. It waits until the peer's card has all that was written, which
// needs nothing of the peer's program, or for 10 s. So a process may exit straight afterwards.
func (s *Stream) Close() error { return s.close() }

func (s *Stream) shutDown() error {
	s.mu.Lock()
	s.closed = true
	s.set(&s.end, time.Now().Add(linger))
	for s.finish(); !s.finishTaken && s.sendErr == nil; s.sleep() {
		if s.end.expired {
			s.sendErr = os.ErrDeadlineExceeded
			break
		}
	}
	err := s.undelivered()
	for _, d := range []*deadline{&s.reads, &s.writes, &s.end} {
		s.set(d, time.Time{})
	}
	s.mu.Unlock()
	return errors.Join(err, s.conn.Close())
}

// advance takes the card's completions, and sends what they allow. It reports whether there were any.
func (s *Stream) advance() bool {
	if !s.poll() {
		return false
	}
	s.send()
	s.wake()
	return true
}

// send posts what it can, and leaves the rest to a goroutine, since the program may not call again.
// For the same reason it tells the peer at once when nothing more can be sent.
func (s *Stream) send() {
	if s.hasWork() && !s.post() && !s.flushing {
		s.flushing = true
		go s.flusher()
	}
	if cause := s.sendErr; cause != nil {
		session := s.conn.session
		session.locked(func() { session.leave(cause) })
	}
}

func (s *Stream) flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.hasWork() {
		s.sleep()
	}
	s.flushing = false
}

// sleep gives up the lock until something may have changed.
func (s *Stream) sleep() {
	if s.sleeping {
		s.woken.Wait()
		return
	}
	interrupt := s.completions.Arm()
	if s.advance() {
		return
	}
	s.sleeping = true
	s.mu.Unlock()
	select {
	case <-interrupt:
	case <-s.kick:
	}
	s.mu.Lock()
	s.sleeping = false
	s.woken.Broadcast()
	s.advance()
}

func (s *Stream) wake() {
	if s.sleeping {
		select {
		case s.kick <- struct{}{}:
		default:
		}
	}
}

func (s *Stream) failed(op string, err error) error {
	return failed(op, s.conn.local, s.conn.remote, err)
}

// LocalAddr implements [net.Conn] with an [Addr].
func (s *Stream) LocalAddr() net.Addr { return s.conn.local }

// RemoteAddr implements [net.Conn] with an [Addr].
func (s *Stream) RemoteAddr() net.Addr { return s.conn.remote }

// Context ends when the connection does: see [Conn.Context]. There may still be bytes to read.
func (s *Stream) Context() context.Context { return s.conn.Context() }
