package stress

import (
	"bytes"
	"errors"
	"runtime"
	"testing"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// With no receive to flush, only an event tells a queue pair that its peer has broken it.
func TestResponderLearnsWhyItFailed(t *testing.T) {
	p := attach(t, newCard(t, emu.Config{}))
	l := newLink(t, p, p, qp.Config{})
	porttest.Check(t, l.near.Write(1, l.local.All(), l.remote.Remote().Add(1), 0))
	l.near.Ring()
	eventually(t, "the far end has failed", func() bool { return l.far.Err() != nil })
	if event, ok := errors.AsType[*hca.EventError](l.far.Err()); !ok || event.Type != prm.EventTypeWQAccessError {
		t.Error(l.far.Err())
	}
}

func TestUnequalMTUs(t *testing.T) {
	lan := emu.NewLAN()
	jumbo, _ := porttest.Open(t, emu.Config{LAN: lan}, port.Config{MTU: 9000})
	plain, _ := porttest.Open(t, emu.Config{LAN: lan}, port.Config{})
	porttest.Check(t, newLink(t, jumbo, plain, qp.Config{}).write(t, 1))
	porttest.Check(t, newLink(t, plain, jumbo, qp.Config{}).write(t, 2))
}

func TestEventQueueWraps(t *testing.T) {
	card := newCard(t, emu.Config{})
	p := attach(t, card)
	before := card.Stats().FirmwarePages
	for i := range 70_000 { // twice round
		if card.RequestPages(0); i%1000 == 0 {
			p.Device().FlushEvents()
		}
	}
	card.RequestPages(7)
	eventually(t, "an event is answered", func() bool { return card.Stats().FirmwarePages == before+7 })
}

func TestReusedBuffersAreZero(t *testing.T) {
	p := attach(t, newCard(t, emu.Config{}))
	used := map[vfio.IOVA]bool{}
	eventually(t, "a buffer is used again", func() (again bool) {
		object := must(p.Device().Create(t.Context(), hca.ObjectSpec{
			Kind: "test", Buffers: []int{hca.RecordSize}, Destroy: prm.CmdOpDeallocPD,
			Prepare: func(buffers []*hca.Buffer) ([]byte, error) {
				b := buffers[0]
				if again, used[b.IOVA()] = used[b.IOVA()], true; !bytes.Equal(b.Bytes(), make([]byte, hca.RecordSize)) {
					return nil, errors.New("the buffer is not zero")
				}
				b.Bytes()[hca.RecordSize-1] = 1
				return hca.NewCommand(prm.CmdOpAllocPD, 0, prm.AllocPDIn.ByteSize), nil
			},
		}))(t)
		porttest.Check(t, object.Close())
		runtime.GC()
		return again
	})
}
