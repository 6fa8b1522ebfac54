package stress

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"syscall"
	"testing"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// The emulator pins nothing, so only the pages that are touched cost memory.
func TestRegionSizes(t *testing.T) {
	p := attach(t, newCard(t, emu.Config{}))
	for _, size := range []int64{1, 1<<31 - 1, 1 << 31, 1<<31 + 1, 1<<32 - 1, 1 << 32, 1<<32 + 1} {
		if size > math.MaxInt {
			continue // no slice is so long
		}
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			whole, err := p.Alloc(t.Context(), int(size), hca.RemoteRead|hca.RemoteWrite)
			if limit, ok := errors.AsType[*hca.LimitError](err); ok && size > hca.MaxRegion && limit.Value == size {
				return
			} else if errors.Is(err, syscall.ENOMEM) {
				t.Skip(err)
			}
			porttest.Check(t, err)
			defer whole.Close()
			checkRegion(t, p, whole, int(size))
			if size > 1 { // one byte fewer, not aligned to anything
				part, err := p.Register(t.Context(), whole.Bytes()[1:], hca.RemoteRead|hca.RemoteWrite)
				porttest.Check(t, err)
				defer part.Close()
				checkRegion(t, p, part, int(size)-1)
			}
		})
	}
}

func checkRegion(t *testing.T, p *port.Port, r *hca.Region, size int) {
	t.Helper()
	q, _ := porttest.Pair(t, p, qp.Config{})
	small := porttest.Alloc(t, p, 16, hca.RemoteRead|hca.RemoteWrite)
	if len(r.Bytes()) != size {
		t.Fatalf("the region has %d bytes", len(r.Bytes()))
	}
	run := func(posted error) {
		t.Helper()
		porttest.Check(t, posted)
		q.Ring()
		porttest.Await(t, q.CQ(), 0)
	}
	length := min(size, 16)
	for i, edge := range []int64{0, 1 << 30, 1 << 31, 1 << 32, int64(size)} {
		at := int(max(0, min(edge-8, int64(size-length))))
		here, near := r.Bytes()[at:][:length], small.Bytes()[:length]
		for way, move := range []func() error{ // with the region as each end of a read and of a write
			func() error { return q.Write(0, small.Span(0, length), r.Remote().Add(at), qp.Signalled) },
			func() error { return q.Read(0, r.Span(at, length), small.Remote(), qp.Signalled) },
			func() error { return q.Read(0, small.Span(0, length), r.Remote().Add(at), qp.Signalled) },
			func() error { return q.Write(0, r.Span(at, length), small.Remote(), qp.Signalled) },
		} {
			from, to := near, here
			if way >= 2 {
				from, to = here, near
			}
			want := fmt.Appendf(nil, "%c at %11d", 'a'+4*i+way, at)[:length]
			copy(from, want)
			clear(to)
			if run(move()); !bytes.Equal(to, want) {
				t.Errorf("way %d at %d moved %q, not %q", way, at, to, want)
			}
		}
	}

	if err := q.Write(0, r.All(), r.Remote(), 0); size > hca.MaxMessage && !errors.Is(err, hca.ErrTooLong) {
		t.Errorf("writing all of it: %v", err)
	}
	if err := q.Write(0, r.Span(size, 1), small.Remote(), 0); !errors.Is(err, hca.ErrOutOfRange) {
		t.Errorf("writing from past the end: %v", err)
	}
	porttest.Check(t, q.Write(1, small.Span(0, 1), r.Remote().Add(size), qp.Signalled))
	q.Ring()
	if _, err := porttest.Next(t, q.CQ()); !errors.Is(err, cq.RemoteAccess) {
		t.Errorf("writing past the end: %v", err)
	}
}
