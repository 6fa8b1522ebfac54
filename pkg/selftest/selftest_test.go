package selftest_test

import (
	"context"
	"fmt"
	"log"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/selftest"
	"github.com/mlx5/mlx5/pkg/vfio"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func Example() {
	open := func(ctx context.Context) (*port.Port, error) { return port.Open(ctx, "emu") }
	report, err := selftest.Run(context.Background(), open, nil)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("ok:", report.OK, "emulated:", report.Emulated)
	// Output: ok: true emulated: true
}

func TestEveryProfilePasses(t *testing.T) {
	for _, name := range []string{"emu:cx4lx,addr=192.0.2.1/24,mtu=9000", "emu:vf,addr=2001:db8::1/64,vlan=5", "emu:vf,ethernet=off"} {
		report, err := selftest.Run(t.Context(), func(ctx context.Context) (*port.Port, error) { return port.Open(ctx, name) }, nil)
		if last := report.Checks[len(report.Checks)-1]; err != nil || !report.OK || last.Name != "nothing leaked" || last.Status != selftest.Pass {
			t.Errorf("%s: %v\n%+v", name, err, report)
		}
	}
}

// misplacing is a card whose IOMMU sends the application's memory somewhere else.
type misplacing struct{ *emu.Card }

func (c *misplacing) MapDMA(iova vfio.IOVA, memory []byte, access vfio.Access) error {
	if len(memory) == 5000 { // one of the sizes that the selftest registers
		memory = make([]byte, len(memory)+c.Info().PageSize*2)
		for start := 0; ; start++ {
			if c.Card.MapDMA(iova, memory[start:][:5000], access) == nil {
				return nil
			}
		}
	}
	return c.Card.MapDMA(iova, memory, access)
}

func TestWrongDataFails(t *testing.T) {
	card, err := emu.New(emu.Config{Profile: "vf"})
	if err != nil {
		t.Fatal(err)
	}
	report, err := selftest.Run(t.Context(), func(ctx context.Context) (*port.Port, error) {
		return port.Config{}.Attach(ctx, &misplacing{card})
	}, nil)
	failed := slices.DeleteFunc(report.Checks, func(c selftest.Check) bool { return c.Status != selftest.Fail })
	if report.OK || err == nil || len(failed) != 1 || failed[0].Name != "own memory" || !strings.Contains(failed[0].Detail, "the data differs") {
		t.Errorf("%v\n%+v", err, failed)
	}
}

func TestARunThatIsCutShortFails(t *testing.T) {
	for _, how := range []string{"cancelled", "card gone"} {
		card, err := emu.New(emu.Config{Profile: "vf"})
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithCancel(t.Context())
		var p *port.Port
		report, err := selftest.Run(ctx, func(ctx context.Context) (_ *port.Port, err error) {
			p, err = port.Config{}.Attach(ctx, card)
			return p, err
		}, func(c selftest.Check) {
			if c.Name == "link" && how == "card gone" {
				card.Vanish()
				<-p.Device().Done()
			} else if c.Name == "commands" {
				cancel()
			}
		})
		if cancel(); report.OK || err == nil || !strings.Contains(err.Error(), "not run") {
			t.Errorf("%s: %v\n%+v", how, err, report)
		}
	}
}
