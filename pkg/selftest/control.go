package selftest

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// concurrentCommands fills every command slot with a reply that takes a chain of mailboxes.
func concurrentCommands(b *bench) (string, error) {
	device := b.port.Device()
	var group errgroup.Group
	replies := make([][]byte, 64)
	for i := range replies {
		group.Go(func() (err error) {
			replies[i], err = device.QueryCapabilities(b.ctx, prm.CapGeneral, true)
			return err
		})
	}
	b.must(group.Wait())
	for _, reply := range replies {
		b.same("the capabilities", reply, replies[0])
	}
	return fmt.Sprintf("%d at once", len(replies)), nil
}

// selectiveSignalling fills a queue several times over without asking for a completion.
func selectiveSignalling(b *bench) (string, error) {
	const writes = 5 * qp.DefaultSendDepth
	near, _ := b.pair(qp.Config{})
	from, to := b.region(writes+1, hca.Local), b.region(writes+1, hca.RemoteWrite)
	completions := 0
	for i := range writes {
		b.must(near.Write(uint64(i), from.Span(i, 1), to.Remote().Add(i), 0))
		if (i+1)%qp.DefaultSendDepth == 0 {
			err := near.Write(0, from.Span(0, 1), to.Remote(), 0)
			b.expect(errors.Is(err, qp.ErrFull), "a full queue answered a post with: %v", err)
			near.Ring()
			b.await(near.CQ(), uint64(i), cq.OpWrite)
			completions++
		}
	}
	b.same("the writes", to.Bytes()[:writes], from.Bytes()[:writes])
	return fmt.Sprintf("%d writes, %d doorbells, %[2]d completions", writes, completions), nil
}

// interrupts sleeps for each message, more often than the card's 2-bit count of armings can go.
func interrupts(b *bench) (string, error) {
	const rounds = 6
	near, far := b.pair(qp.Config{})
	for range rounds {
		b.offer(far)
		woken := far.CQ().Arm()
		b.finish(near, cq.OpSend, near.SendInline(1, nil, qp.Signalled|qp.Solicited))
		select {
		case <-woken:
		case <-time.After(patience / 2):
			return "", errors.New("a completion raised no interrupt")
		}
		b.expect(b.received(far, cq.OpRecv, 0).Solicited(), "a solicited message was not marked so")
	}
	return fmt.Sprintf("woken %d times", rounds), nil
}

// refused checks that the peer turns down the write that has been posted with the id 1.
func (b *bench) refused(q *qp.RC, target *hca.Region, posted error) *cq.Error {
	before := bytes.Clone(target.Bytes())
	b.must(posted)
	q.Ring()
	_, err := b.spin(q.CQ())
	failure, _ := errors.AsType[*cq.Error](err)
	b.expect(errors.Is(err, cq.RemoteAccess) && failure.ID == 1, "a write that had to be refused ended with: %v", err)
	b.same("memory behind a refused write", target.Bytes(), before)
	return failure
}

func sendInvalidate(b *bench) (string, error) {
	near, far := b.pair(qp.Config{})
	target := b.region(64, hca.RemoteWrite|hca.RemoteInvalidate)
	b.finish(near, cq.OpWrite, near.WriteInline(1, []byte("before"), target.Remote(), qp.Signalled))
	b.same("the write before", target.Bytes()[:6], []byte("before"))
	b.offer(far)
	b.finish(near, cq.OpSendInvalidate, near.Post(&qp.Request{ID: 1, Op: cq.OpSendInvalidate, Flags: qp.Signalled, Invalidate: target.Remote().Key}))
	key, _ := b.received(far, cq.OpRecvInvalidate, 0).Invalidated()
	b.expect(key == target.Remote().Key, "key %#x was reported in place of %#x", key, target.Remote().Key)
	_ = b.refused(near, target, near.WriteInline(1, []byte("after"), target.Remote(), qp.Signalled))
	return "the key works before, and not after", nil
}

func wrongKey(b *bench) (string, error) {
	near, far := b.pair(qp.Config{})
	target := b.region(64, hca.RemoteWrite)
	wrong := target.Remote()
	wrong.Key ^= 1
	failure := b.refused(near, target, near.WriteInline(1, []byte("wrong"), wrong, qp.Signalled))
	for _, q := range []*qp.RC{near, far} {
		_, err := q.Reset(b.ctx)
		b.must(err)
	}
	b.connect(near, far)
	b.finish(near, cq.OpWrite, near.WriteInline(1, []byte("right"), target.Remote(), qp.Signalled))
	b.same("the write after the reset", target.Bytes()[:5], []byte("right"))
	return fmt.Sprintf("refused with vendor syndrome %#x; works again after a reset", failure.VendorSyndrome), nil
}

func flushOnClose(b *bench) (string, error) {
	const receives = 3
	_, far := b.pair(qp.Config{})
	for range receives {
		b.offer(far)
	}
	b.must(far.Close())
	for i := range receives + 1 {
		_, _, err := far.CQ().Next()
		b.expect(errors.Is(err, hca.ErrClosed) && errors.Is(err, cq.Flushed) == (i < receives), "poll %d after closing gave: %v", i+1, err)
	}
	return fmt.Sprintf("%d receives flushed, once each", receives), nil
}

func health(b *bench) (string, error) {
	h := b.port.Device().Health()
	b.expect(!h.Fatal() && !h.Stalled && h.Syndrome == 0, "%v", h)
	return h.String(), nil
}
