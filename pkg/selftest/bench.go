package selftest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// bench is what one check works with. Its methods end the check at the first
// error, by a panic that runCheck recovers, so that checks read as plain steps.
type bench struct {
	ctx     context.Context
	port    *port.Port
	random  *rand.ChaCha8
	closers []io.Closer
}

type failure struct{ err error }

func runCheck(ctx context.Context, p *port.Port, c check) (detail string, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("no result within %v", patience))
	defer cancel()
	b := &bench{ctx: ctx, port: p, random: rand.NewChaCha8([32]byte{})}
	defer func() {
		switch r := recover().(type) {
		case nil:
		case failure:
			err = r.err
		default:
			panic(r)
		}
		for _, c := range slices.Backward(b.closers) {
			err = errors.Join(err, c.Close())
		}
	}()
	return c.run(b)
}

func (b *bench) must(err error) {
	if err != nil {
		panic(failure{err})
	}
}

func (b *bench) expect(ok bool, format string, args ...any) {
	if !ok {
		b.must(fmt.Errorf(format, args...))
	}
}

func (b *bench) same(what string, got, want []byte) {
	if !bytes.Equal(got, want) {
		at := 0
		for at < min(len(got), len(want)) && got[at] == want[at] {
			at++
		}
		b.expect(false, "%s: the data differs from byte %d of %d", what, at, len(want))
	}
}

// keep has c closed when the check ends, unless making it failed.
func (b *bench) keep(c io.Closer, err error) {
	b.must(err)
	b.closers = append(b.closers, c)
}

// region returns memory full of noise that no other region has.
func (b *bench) region(size int, access hca.Access) *hca.Region {
	r, err := b.port.Alloc(b.ctx, size, access)
	b.keep(r, err)
	b.scramble(r.Bytes())
	return r
}

func (b *bench) scramble(memory []byte) { _, _ = b.random.Read(memory) } // it cannot fail

func (b *bench) needRDMA(has bool, transport string) {
	caps := b.port.Device().Capabilities()
	if !caps.RoCE && !caps.InfiniBand {
		b.must(lacks("RoCEv2"))
	}
	if !has {
		b.must(lacks(transport))
	}
}

// pair returns two queue pairs connected through the card. The second has its own config.
func (b *bench) pair(config qp.Config) (near, far *qp.RC) {
	b.needRDMA(b.port.Device().Capabilities().RC, "RC")
	near, err := b.port.NewRC(b.ctx, qp.Config{})
	b.keep(near, err)
	far, err = b.port.NewRC(b.ctx, config)
	b.keep(far, err)
	b.connect(near, far)
	return near, far
}

func (b *bench) connect(near, far *qp.RC) {
	b.must(near.Connect(b.ctx, far.Endpoint()))
	b.must(far.Connect(b.ctx, near.Endpoint()))
}

// spin polls, so that only the check of interrupts depends on them.
func (b *bench) spin(c *cq.Queue) (cq.Completion, error) {
	for b.ctx.Err() == nil {
		if done, ok, err := c.Next(); ok || err != nil {
			return done, err
		}
		runtime.Gosched()
	}
	return cq.Completion{}, context.Cause(b.ctx)
}

// await takes the next completion, which must be the one described.
func (b *bench) await(c *cq.Queue, id uint64, op cq.Op) cq.Completion {
	done, err := b.spin(c)
	b.must(err)
	b.expect(done.ID == id && done.Op() == op, "%v %d completed in place of %v %d", done.Op(), done.ID, op, id)
	return done
}

// finish rings for a request that has been posted with the id 1, and awaits it.
func (b *bench) finish(q *qp.RC, op cq.Op, posted error) {
	b.must(posted)
	q.Ring()
	b.await(q.CQ(), 1, op)
}

// offer posts a receive with the id 2.
func (b *bench) offer(q *qp.RC, into ...hca.Span) {
	b.must(q.RecvList(2, into))
	q.RingRecv()
}

// received awaits what offer posted.
func (b *bench) received(q *qp.RC, op cq.Op, length int) cq.Completion {
	done := b.await(q.RecvCQ(), 2, op)
	b.expect(int(done.Bytes) == length, "%d bytes were received in place of %d", done.Bytes, length)
	return done
}
