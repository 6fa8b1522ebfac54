package shmem

import (
	"errors"
	"io"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// link is one context's connection to one PE. Requests go one way on it, so two PEs never race to make the same one.
type link struct {
	// credit is how many requests may take a short cut: go into the ring with no flag
	// and no bookkeeping. It is 0 while a signal, a fence, a list or an observer needs the next.
	credit int
	qp     *qp.RC
	heap   hca.Remote

	connection io.Closer
	cq         *cq.Queue
	rank       int
	masked     bool // both cards have masked atomics

	unsignalled  int    // requests that may yet go without a signal, beside credit
	posted, done uint64 // ids of signalled requests: a serial number above the rank

	dirty, unfenced bool // it is on the context's list of that name
	fenceNext       bool
}

// revoke sends the next request the long way.
func (l *link) revoke() { l.unsignalled, l.credit = l.unsignalled+l.credit, 0 }

// shortCut returns the link to a PE and the place of some symmetric bytes there, if
// they are all in the heap and the link has credit. A caller that posts calls sent.
func (c *Context) shortCut(address, length uintptr, pe int) (*link, hca.Remote) {
	// The first comparison keeps the sum from overflowing.
	if offset := address - c.base; offset < c.size && offset+length <= c.size && uint(pe) < uint(len(c.links)) {
		if l := c.links[pe]; l != nil && l.credit > 0 {
			return l, l.heap.Add(int(offset))
		}
	}
	return nil, hca.Remote{}
}

func (l *link) sent() {
	l.credit--
	l.qp.Ring()
}

// offsetOf finds some bytes in the heap.
func (c *Context) offsetOf(address uintptr, length int) (offset int, inside bool) {
	at := address - c.base
	return int(at), at < c.size && uintptr(length) <= c.size-at
}

// check refuses a closed context, and memory that is not symmetric.
func (c *Context) check(address uintptr, length int) (offset int, err error) {
	if err := c.err(); err != nil {
		return 0, err
	}
	offset, inside := c.offsetOf(address, length)
	if !inside && length > 0 {
		return 0, ErrNotSymmetric
	}
	return offset, nil
}

// checkWords is check for words that a card and a processor must each reach in one access.
func (c *Context) checkWords(address uintptr, size, count int) (offset int, err error) {
	if offset, err = c.check(address, size*count); err == nil && count > 0 && offset&(size-1) != 0 {
		return 0, ErrMisaligned
	}
	return offset, err
}

// linkTo returns the link to a PE, which it makes if need be.
func (c *Context) linkTo(pe int) (*link, error) {
	if err := checkRank(pe, len(c.links)); err != nil {
		return nil, err
	}
	if c.links[pe] == nil {
		l := &link{rank: pe, posted: uint64(pe), done: uint64(pe)}
		if err := c.pe.connect(l, &c.queues); err != nil {
			return nil, err
		}
		c.links[pe] = l
	}
	return c.links[pe], nil
}

// reach checks symmetric memory, and returns the way to it on a PE.
func (c *Context) reach(address uintptr, length, pe int) (*link, hca.Remote, error) {
	offset, err := c.check(address, length)
	if err != nil {
		return nil, hca.Remote{}, err
	}
	l, err := c.linkTo(pe)
	if err != nil {
		return nil, hca.Remote{}, err
	}
	return l, l.heap.Add(offset), nil
}

type verb uint8

const (
	write verb = iota
	writeInline
	read
	atomically
)

// request is anything that goes the long way.
type request struct {
	verb   verb
	local  hca.Span
	inline []byte
	remote hca.Remote
	change change

	awaited bool // the caller will wait for it, so it must be signalled
	flushed bool // Quiet must wait for it
}

// post sends a request, once there is room. At intervals it asks for a completion and takes those that have come.
func (c *Context) post(l *link, r *request) error {
	l.revoke()
	var (
		id    uint64
		flags qp.Flags
	)
	if l.fenceNext {
		flags = qp.Fence
	}
	if l.unsignalled--; l.unsignalled < 0 || r.awaited {
		if err := c.poll(l.cq); err != nil {
			return err
		}
		id, flags, l.unsignalled = l.posted+MaxPEs, flags|qp.Signalled, min(c.queues.depth/2, longestUnsignalled)
	}
	for w := (waiter{c: c}); ; {
		err := l.try(id, r, flags)
		if err == nil {
			break
		}
		if !errors.Is(err, qp.ErrFull) {
			return c.pe.suspect(l.rank, err)
		}
		if err := w.pause(); err != nil {
			return err
		}
		if err := c.poll(l.cq); err != nil {
			return err
		}
	}
	l.qp.Ring()
	l.posted, l.fenceNext = max(l.posted, id), false
	if r.flushed && !l.unfenced {
		if c.unfenced, l.unfenced = append(c.unfenced, l), true; !l.dirty {
			c.dirty, l.dirty = append(c.dirty, l), true
		}
	}
	if l.unfenced && c.observer == nil {
		l.credit, l.unsignalled = l.unsignalled, 0
	}
	return nil
}

// longestUnsignalled bounds how many requests can take the short cut after the job has failed.
const longestUnsignalled = 64

func (l *link) try(id uint64, r *request, flags qp.Flags) error {
	switch r.verb {
	case write:
		return l.qp.Write(id, r.local, r.remote, flags)
	case writeInline:
		return l.qp.WriteInline(id, r.inline, r.remote, flags)
	case read:
		return l.qp.Read(id, r.local, r.remote, flags)
	}
	return r.change.post(l.qp, id, r.local, r.remote, flags)
}

// complete sends a request and waits for it.
func (c *Context) complete(l *link, r *request) error {
	r.awaited = true
	if err := c.post(l, r); err != nil {
		return err
	}
	return c.await(l)
}
