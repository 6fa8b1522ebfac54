package laps

import (
	"encoding/binary"
	"maps"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/qp"
)

// FrameBatch is how many frames the Ethernet workloads move at a time.
const FrameBatch = 32

// FrameLengths is the length of each frame of a lap.
type FrameLengths [1024]uint16

func (l *FrameLengths) at(i uint64) uint32 { return uint32(l[i%uint64(len(l))]) }

// Sum is the bytes in the frames from first to end.
func (l *FrameLengths) Sum(first, end uint64) (sum uint64) {
	for i := first; i < end; i++ {
		sum += uint64(l.at(i))
	}
	return sum
}

// FramePlayers runs create, which makes at most one Ethernet queue of each direction, and returns their players.
func (s *Stand) FramePlayers(create func() error) (sends *SendPlayer, receives *ReceivePlayer, err error) {
	snapshot := func(name string) map[uint32][]byte {
		s.mu.Lock()
		defer s.mu.Unlock()
		return maps.Clone(s.made[name])
	}
	oldSQs, oldRQs := snapshot("CREATE_SQ"), snapshot("CREATE_RQ")
	if err := create(); err != nil {
		return nil, nil, err
	}
	for number, in := range snapshot("CREATE_SQ") {
		if sqc := prm.CreateSQIn.Ctx.Bytes(in); oldSQs[number] == nil {
			sends = &SendPlayer{
				Player: s.Player(prm.SQC.CQN.Uint32(sqc)), queue: &Queue{Number: number, UserIndex: prm.SQC.UserIndex.Uint32(sqc)},
				blocks: 1 << prm.WQ.LogWQSz.Get(prm.SQC.WQ.Bytes(sqc)),
			}
		}
	}
	for number, in := range snapshot("CREATE_RQ") {
		if rqc := prm.CreateRQIn.Ctx.Bytes(in); oldRQs[number] == nil {
			receives = &ReceivePlayer{Player: s.Player(prm.RQC.CQN.Uint32(rqc))}
			if wq := prm.RQC.WQ.Bytes(rqc); prm.WQ.WQType.Get(wq) == prm.WQTypeCyclicStridingRQ {
				receives.strideSize = 64 << prm.WQ.LogWQEStrideSize.Get(wq)
			}
		}
	}
	return sends, receives, nil
}

// SendPlayer completes an Ethernet send queue's batches.
type SendPlayer struct {
	*Player
	queue  *Queue
	blocks uint32 // in the ring
}

// NewSendPlayer returns one for a queue that has a request of one block for each frame.
func NewSendPlayer(completions []byte, q *Queue) *SendPlayer {
	return &SendPlayer{Player: &Player{Completions: completions}, queue: q}
}

// Play completes the last request of each batch, which it finds by laying the frames
// out as the sender will. Those of up to inline bytes lie inside their requests.
func (p *SendPlayer) Play(lengths *FrameLengths, first, end, batch uint64, used eth.Features, inline uint32) {
	segments := func(i uint64) uint32 {
		if lengths.at(i) > inline {
			return 1
		}
		return (4 + lengths.at(i) + 15) / 16
	}
	for i := first; i < end; {
		var last uint32
		for stop := i + batch; i < stop; {
			size := uint32(2)
			if last = p.queue.produced; used&eth.MultiPacket == 0 {
				size, i = size+segments(i), i+1
			} else {
				for room := 4 * min(15, p.blocks-last%p.blocks); i < stop && size+segments(i) <= room; i++ {
					size += segments(i)
				}
			}
			p.queue.produced += (size + 3) / 4
		}
		p.Complete(p.queue, prm.CQEReq, prm.OpcodeSend, last, 0)
	}
}

// ReceivePlayer delivers frames to an Ethernet receive queue.
type ReceivePlayer struct {
	*Player
	Queue      Queue
	strideSize uint32 // 0 unless the queue is striding
}

// Play writes the completions of the frames from first to end, with compressed in runs of 64.
func (p *ReceivePlayer) Play(lengths *FrameLengths, first, end uint64, compressed bool) {
	var counts []uint32
	for i := first; i < end; i++ {
		count, strides := lengths.at(i), uint32(1)
		if p.strideSize != 0 {
			strides = (count + p.strideSize - 1) / p.strideSize
			if left := qp.StridesPerBuffer - p.Queue.produced%qp.StridesPerBuffer; strides > left {
				counts, p.Queue.produced = append(counts, 1<<31|left<<16), p.Queue.produced+left
			}
			count |= strides << 16
		}
		counts, p.Queue.produced = append(counts, count), p.Queue.produced+strides
	}
	for len(counts) > 0 {
		run := counts[:min(len(counts), 64)]
		if !compressed || len(run) < 2 {
			p.Complete(&p.Queue, prm.CQERespSend, 0, p.written, counts[0])
			counts = counts[1:]
			continue
		}
		title, entries := p.written, uint32(len(p.Completions)/64)
		p.Complete(&p.Queue, prm.CQERespSend, 0, 0, uint32(len(run)))[63] |= 0x0c
		for k, count := range run {
			binary.BigEndian.PutUint32(p.Completions[(title+max(uint32(k)&^7, 1))%entries*64+uint32(k)%8*8+4:], count)
		}
		p.written, counts = title+uint32(len(run)), counts[len(run):]
	}
}
