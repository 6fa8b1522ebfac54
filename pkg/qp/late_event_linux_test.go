package qp_test

import (
	"errors"
	"io"
	"os"
	"sync"
	"testing"

	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// slowInterrupts holds back the interrupts of all but completions while it is locked.
type slowInterrupts struct {
	*emu.Card
	sync.Mutex
	to *os.File
}

func (s *slowInterrupts) Write(p []byte) (int, error) {
	s.Lock()
	defer s.Unlock()
	return s.to.Write(p)
}

func (s *slowInterrupts) Interrupts(n int) ([]*os.File, error) {
	files, err := s.Card.Interrupts(n)
	if err != nil {
		return nil, err
	}
	from := files[0]
	relayed, to, err := os.Pipe()
	s.to = to
	go func() {
		_, _ = io.Copy(s, from) // until the card closes
		relayed.Close()
		to.Close()
	}()
	return append([]*os.File{relayed}, files[1:]...), err
}

func TestResetOutlivesALateEvent(t *testing.T) {
	ctx := t.Context()
	succeed := func(errs ...error) {
		t.Helper()
		if err := errors.Join(errs...); err != nil {
			t.Fatal(err)
		}
	}
	card, err := emu.New(emu.Config{})
	succeed(err)
	slow := &slowInterrupts{Card: card}
	p, err := port.Config{}.Attach(ctx, slow)
	succeed(err)
	defer p.Close()
	private, err := p.Alloc(ctx, 8, hca.Local)
	near, errNear := p.NewRC(ctx, qp.Config{})
	far, errFar := p.NewRC(ctx, qp.Config{})
	succeed(err, errNear, errFar)
	succeed(near.Connect(ctx, far.Endpoint()), far.Connect(ctx, near.Endpoint()))

	slow.Lock()
	defer slow.Unlock()
	succeed(near.Write(1, private.All(), private.Remote(), qp.Signalled))
	near.Ring()
	if _, err := near.CQ().Wait(ctx); err == nil {
		t.Fatal("the write was allowed")
	}
	_, err = far.Reset(ctx)
	p.Device().FlushEvents()
	succeed(err, far.Err())
}
