// Package user stands for somebody else's module, which tests its RDMA code without a card.
package user

import (
	"errors"
	"testing"

	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func TestWrite(t *testing.T) {
	ctx, lan := t.Context(), emu.NewLAN()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	host := func() (*qp.RC, *hca.Region) {
		card, err := emu.New(emu.Config{LAN: lan})
		check(err)
		p, err := port.Config{}.Attach(ctx, card)
		check(err)
		t.Cleanup(func() { check(p.Close()) })
		q, err := p.NewRC(ctx, qp.Config{})
		check(err)
		region, err := p.Alloc(ctx, 5, hca.RemoteWrite)
		check(err)
		return q, region
	}
	a, from := host()
	b, to := host()
	check(errors.Join(a.Connect(ctx, b.Endpoint()), b.Connect(ctx, a.Endpoint())))

	copy(from.Bytes(), "hello")
	check(a.Write(1, from.All(), to.Remote(), qp.Signalled))
	a.Ring()
	_, err := a.CQ().Wait(ctx)
	check(err)
	if string(to.Bytes()) != "hello" {
		t.Errorf("the peer has %q", to.Bytes())
	}
}
