package laps

import (
	"context"
	"encoding/binary"
	"maps"
	"sync"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

// Running lets the card work for the length of a set-up that needs it to, such as a connection manager's.
func (s *Stand) Running(ctx context.Context, setUp func() error) error {
	var stepping sync.WaitGroup
	defer stepping.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	stepping.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			s.card.Step()
		}
	})
	return setUp()
}

// PlayerOf returns a Player for the one queue pair whose send ring has some number of slots, or nil.
func (s *Stand) PlayerOf(slots int) *Player {
	s.mu.Lock()
	made := maps.Clone(s.made["CREATE_QP"])
	s.mu.Unlock()
	for number, in := range made {
		if qpc := prm.CreateQPIn.QPC.Bytes(in); 1<<prm.QPC.LogSQSize.Get(qpc) == slots {
			p := s.Player(prm.QPC.CQNSnd.Uint32(qpc))
			p.Queues = []*Queue{s.Queue(number)}
			return p
		}
	}
	return nil
}

// Follow plays the card after the fact, for a caller that chooses which requests to signal. It
// completes those rung since the last call, each of one slot, and returns how many were w's verb.
func (p *Player) Follow(w *Workload) (count uint64) {
	const signalled = 0x08
	q := p.Queues[0]
	for rung := binary.BigEndian.Uint32(q.Record[4*prm.SndDbr:]); uint16(q.produced) != uint16(rung); q.produced++ {
		request := q.Sends[q.produced*64%uint32(len(q.Sends)):]
		if request[3] == opcodes[w.Verb] {
			count++
		}
		if request[11]&signalled != 0 {
			p.Complete(q, prm.CQEReq, request[3], q.produced, 0)
		}
	}
	return count
}
