package eth_test

import (
	"bytes"
	"slices"
	"testing"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
)

func TestInlineHeadersFollowTrust(t *testing.T) {
	s := stepped(t, "cx6dx")
	s.NeedLinkHeader()
	var mode uint64
	s.card.InterceptCommands(func(c emu.Command) emu.CommandFault {
		if c.Name == "CREATE_SQ" {
			mode = prm.SQC.MinWQEInlineMode.Get(prm.CreateSQIn.Ctx.Bytes(c.In))
		}
		return emu.CommandFault{}
	})
	for trust, want := range map[hca.Trust]uint64{hca.TrustPCP: prm.InlineModeL2, hca.TrustDSCP: prm.InlineModeIP} {
		pt.Check(t, s.port.Device().SetTrust(t.Context(), trust))
		sender, sent := s.sender(eth.SenderConfig{}), s.sent()
		frames := [][]byte{plain(stranger, 60), plain(stranger, 1000)}
		_, err := sender.Write(frames...)
		pt.Check(t, err)
		s.card.Step()
		if mode != want || !slices.EqualFunc(*sent, frames, bytes.Equal) {
			t.Errorf("trusting the %v: inline mode %d, want %d; sent %x", trust, mode, want, *sent)
		}
	}
}
