package laps

import (
	"bytes"
	"context"
	"encoding/binary"
	"os"
	"sync"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/uar"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// Stand is a port on a card that is never stepped. It learns where the queues lie
// as a card does, from the commands that make them.
type Stand struct {
	*port.Port

	card *spiedCard
	mu   sync.Mutex
	made map[string]map[uint32][]byte // the input of each command that made something, by the number it got
}

// spiedCard notes where doorbell pages are mapped.
type spiedCard struct {
	*emu.Card
	windows sync.Map // offset in the BAR to *vfio.Window
}

func (c *spiedCard) MapBAR(offset, size int) (*vfio.Window, error) {
	window, err := c.Card.MapBAR(offset, size)
	c.windows.Store(offset, window)
	return window, err
}

// NewStand opens a card of the default profile.
func NewStand(ctx context.Context) (*Stand, error) {
	s := &Stand{made: map[string]map[uint32][]byte{}}
	card, err := emu.New(emu.Config{Manual: true, Trace: s.note})
	if err != nil {
		return nil, err
	}
	s.card = &spiedCard{Card: card}
	s.Port, err = port.Config{}.Attach(ctx, s.card)
	return s, err
}

func (s *Stand) note(c emu.Command) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.made[c.Name] == nil {
		s.made[c.Name] = map[uint32][]byte{}
	}
	s.made[c.Name][prm.AllocPDOut.PD.Uint32(c.Out)] = bytes.Clone(c.In)
}

// Close does not ask what the card makes of doorbells that it was never shown the work for.
func (s *Stand) Close() { _ = s.Port.Close() }

// Command returns the input of the command, such as "CREATE_QP", that made the object with a number.
func (s *Stand) Command(name string, number uint32) []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.made[name][number]
}

// Memory returns what the card can reach at an address.
func (s *Stand) Memory(address uint64, size int) []byte { return s.card.Peek(vfio.IOVA(address), size) }

// Ring returns the ring that starts at an offset in a command's list of pages. The driver's rings are contiguous.
func (s *Stand) Ring(pages []byte, logPageSize uint64, offset, size int) []byte {
	return s.Memory(binary.BigEndian.Uint64(pages[offset>>(12+logPageSize)*8:]), size)
}

// Doorbell returns the send registers of a UAR.
func (s *Stand) Doorbell(number uint64) []byte {
	offset := int(number) * uar.Size
	inPage := offset % os.Getpagesize()
	window, _ := s.card.windows.Load(offset - inPage)
	return window.(*vfio.Window).Bytes()[inPage+0x800:]
}

// Player returns one for the completion queue that has a number.
func (s *Stand) Player(cq uint32) *Player {
	in := s.Command("CREATE_CQ", cq)
	cqc := prm.CreateCQIn.CQContext.Bytes(in)
	return &Player{Completions: s.Ring(prm.CreateCQIn.PAS.Bytes(in), 0, 0, 64<<prm.CQC.LogCQSize.Get(cqc))}
}

// Queue returns the memory of the queue pair that has a number.
func (s *Stand) Queue(number uint32) *Queue {
	in := s.Command("CREATE_QP", number)
	qpc, pages := prm.CreateQPIn.QPC.Bytes(in), prm.CreateQPIn.PAS.Bytes(in)
	q := &Queue{
		Number: number, UserIndex: prm.QPC.UserIndex.Uint32(qpc),
		Record: s.Memory(prm.QPC.DbrAddr.Get(qpc), 8), Doorbell: s.Doorbell(prm.QPC.UARPage.Get(qpc)),
	}
	sendsAt := 0
	if prm.QPC.RQType.Get(qpc) == prm.SRQRQ {
		wq := s.Command("CREATE_RMP", prm.QPC.SrqnRMPNXrqn.Uint32(qpc))[(prm.CreateRMPIn.Ctx.Offset+prm.RMPC.WQ.Offset)/8:]
		q.Receives = s.Ring(prm.WQ.PAS.Bytes(wq), 0, 0, 1<<(prm.WQ.LogWQSz.Get(wq)+prm.WQ.LogWQStride.Get(wq)))
		q.Record = s.Memory(prm.WQ.DbrAddr.Get(wq), 8)
	} else {
		sendsAt = 16 << (prm.QPC.LogRQSize.Get(qpc) + prm.QPC.LogRQStride.Get(qpc))
		q.Receives = s.Ring(pages, 0, 0, sendsAt)
	}
	q.Sends = s.Ring(pages, prm.QPC.LogPageSize.Get(qpc), sendsAt, 64<<prm.QPC.LogSQSize.Get(qpc))
	return q
}
