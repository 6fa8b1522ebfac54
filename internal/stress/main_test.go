package stress

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// newCard returns a card to lend out, which ends with the test.
func newCard(t *testing.T, config emu.Config) *emu.Card {
	t.Helper()
	card, err := emu.New(config)
	porttest.Check(t, err)
	t.Cleanup(func() {
		if err := card.Close(); err != nil {
			t.Error(err)
		}
	})
	return card
}

// attach opens a card on loan. Closing the port, if the test has not, must find no violation or leak.
func attach(t *testing.T, card *emu.Card) *port.Port {
	t.Helper()
	p, err := port.Config{}.Attach(t.Context(), card.Lend())
	porttest.Check(t, err)
	t.Cleanup(func() {
		if err := p.Close(); err != nil {
			t.Error(err)
		}
	})
	return p
}
