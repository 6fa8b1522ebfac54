package hca_test

import (
	"math"
	"sync/atomic"
	"testing"
	"time"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
)

// slowStarter is a card whose BAR first reads as all ones, and whose function then reads as disabled.
type slowStarter struct {
	*emu.Card
	reads   atomic.Int32
	enabled atomic.Bool
}

func (c *slowStarter) ReadRegister(offset int) uint32 {
	if c.reads.Add(1) < 100 {
		return math.MaxUint32
	}
	word := c.Card.ReadRegister(offset)
	if offset == prm.InitialSeg.NICInterface.Offset/32*4 && !c.enabled.Load() {
		word |= prm.InitialSegNICInterfaceDisabled << 8
	}
	return word
}

func TestSlowFirmwareIsOutwaited(t *testing.T) {
	card, err := emu.New(emu.Config{Profile: "vf"})
	pt.Check(t, err)
	slow := &slowStarter{Card: card}
	card.InterceptCommands(func(c emu.Command) emu.CommandFault {
		if c.Name != "ENABLE_HCA" {
			return emu.CommandFault{}
		}
		go func() {
			time.Sleep(400 * time.Millisecond) // longer than between two looks at the card's health
			slow.enabled.Store(true)
			card.ResumeCommands()
		}()
		return emu.CommandFault{Stall: true}
	})
	d, err := hca.Open(t.Context(), slow, hca.Config{})
	pt.Check(t, err)
	if h := d.Health(); h.Fatal() {
		t.Error(h)
	}
	pt.Check(t, d.Close())
}

func TestQueuesShareAUARWhenNoneIsLeft(t *testing.T) {
	d, card := openCard(t, emu.Config{Profile: "vf"}, hca.Config{})
	first, err := d.UAR(t.Context())
	pt.Check(t, err)
	card.InterceptCommands(func(c emu.Command) (fault emu.CommandFault) {
		if c.Name == "ALLOC_UAR" {
			fault.Status = prm.CmdStatLimErr
		}
		return fault
	})
	for range 20 {
		if page, err := d.UAR(t.Context()); page != first {
			t.Fatal("the first page was not shared: ", err)
		}
	}
}
