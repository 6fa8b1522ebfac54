package main

import (
	"context"
	"errors"
	"log"
	"math/rand/v2"

	"github.com/google/gopacket"

	"github.com/mlx5/mlx5/bench/verbs"
	"github.com/mlx5/mlx5/internal/laps"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

func init() { sources = append(sources, ethernetRows) }

// Further ways in which we run an Ethernet row. The main one has the default
// features, but completions that are not compressed, as libmlx5's are not.
const (
	compressed role = "compressed_ns"
	plain      role = "plain_ns"  // with no feature: libmlx5's formats
	copied     role = "copied_ns" // Write in place of Send, or ReadPacketData in place of its zero-copy form
)

const frameBuffers, frameRoom = 64, 2048

// ethernet makes the contestants of one row.
type ethernet struct {
	ctx     context.Context
	stand   *laps.Stand
	raw     *eth.Interface
	work    verbs.FrameWork
	lengths *laps.FrameLengths
	row     *row
}

func ethernetRows(ctx context.Context, wanted func(string) bool) (rows []*row, err error) {
	e := ethernet{ctx: ctx}
	if e.stand, err = laps.NewStand(ctx); err != nil {
		return nil, err
	}
	if e.raw, err = e.stand.Ethernet(); err != nil {
		return nil, err
	}
	random := rand.New(rand.NewPCG(1, 1))
	for _, kind := range []struct {
		name  string
		work  verbs.FrameWork
		batch int
	}{
		{"Ethernet send", verbs.SendFrames, laps.FrameBatch},
		{"Ethernet receive", verbs.ReceiveFrames, laps.FrameBatch},
		{"Ethernet forward", verbs.ForwardFrames, laps.FrameBatch},
		{"gopacket write", verbs.SendFrames, 1},
		{"gopacket read", verbs.ReceiveFrames, 1},
	} {
		for _, size := range []struct {
			name          string
			least, spread int
		}{{"64 B", 64, 1}, {"1500 B", 1500, 1}, {"mixed", 64, 1437}} {
			e.work, e.lengths = kind.work, &laps.FrameLengths{}
			for i := range e.lengths {
				e.lengths[i] = uint16(size.least + random.IntN(size.spread))
			}
			e.row = &row{name: kind.name + " " + size.name, batch: kind.batch, ops: len(e.lengths)}
			add := e.addHandles
			if kind.batch > 1 {
				e.row.name, add = e.row.name+" x32", e.addBatches
			}
			e.row.headline = e.row.name == "Ethernet send 64 B x32"
			if wanted(e.row.name) {
				err, rows = errors.Join(err, add()), append(rows, e.row)
			}
		}
	}
	return rows, err
}

// add enters a contestant. Its lap must return how many frames were sent, plus the bytes received.
func (e ethernet) add(role role, name string, sends *laps.SendPlayer, receives *laps.ReceivePlayer, used eth.Features, inline uint32, lap func(first, end uint64) uint64) {
	e.row.contestants = append(e.row.contestants, &contestant{role: role, name: name, lap: lap, prepare: func(first, end uint64) (sum uint64) {
		if e.work != verbs.ReceiveFrames {
			sends.Play(e.lengths, first, end, uint64(e.row.batch), used, inline)
			sum += end - first
		}
		if e.work != verbs.SendFrames {
			receives.Play(e.lengths, first, end, role == compressed)
			sum += e.lengths.Sum(first, end)
		}
		return sum
	}})
}

func (e ethernet) addBatches() error {
	third := compressed
	if e.work == verbs.SendFrames {
		third = copied
	}
	err := errors.Join(e.addOurs(ours, 0), e.addOurs(plain, e.raw.Features()), e.addOurs(third, 0))
	peer := verbs.NewFrames(e.work, e.lengths, verbs.Mode{})
	e.add(libmlx5, "libmlx5", peer.Sends, peer.Receives, 0, 0, peer.Lap)
	for _, fast := range fastModes {
		peer = verbs.NewFrames(e.work, e.lengths, fast.mode)
		e.add(libmlx5Best, fast.name, peer.Sends, peer.Receives, 0, 0, peer.Lap)
	}
	return err
}

func (e ethernet) addOurs(role role, without eth.Features) error {
	l := &frameLane{lengths: e.lengths, frames: make([][]byte, laps.FrameBatch), copies: role == copied}
	sends, receives, err := e.stand.FramePlayers(func() (err error) {
		if l.sender, err = e.raw.NewSender(e.ctx, eth.SenderConfig{Without: without}); err != nil {
			return err
		}
		if l.region, err = e.raw.Alloc(e.ctx, frameBuffers*frameRoom); err != nil || e.work == verbs.SendFrames {
			return err
		}
		l.receiver, err = e.raw.NewReceiver(e.ctx, eth.ReceiverConfig{Rules: []eth.Rule{}, Without: without})
		return err
	})
	if err != nil {
		return err
	}
	var inline uint32
	if l.copies {
		inline = qp.MaxInlineFrame
	}
	lap := map[verbs.FrameWork]func(first, end uint64) uint64{verbs.SendFrames: l.send, verbs.ReceiveFrames: l.receive, verbs.ForwardFrames: l.forward}
	e.add(role, string(role), sends, receives, l.sender.Features(), inline, lap[e.work])
	return nil
}

type frameLane struct {
	sender   *eth.Sender
	receiver *eth.Receiver
	region   *hca.Region
	lengths  *laps.FrameLengths
	frames   [][]byte
	copies   bool
}

func moved(n int, err error) uint64 {
	if err != nil {
		log.Fatal("bench: ", err)
	}
	return uint64(n)
}

func (l *frameLane) send(first, end uint64) (sum uint64) {
	var batch [laps.FrameBatch][]byte
	memory, lengths, frames := (*[frameBuffers * frameRoom]byte)(l.region.Bytes()), l.lengths, batch[:]
	for ; first < end; first += laps.FrameBatch {
		for k := range batch {
			i := first + uint64(k)
			batch[k] = (*[frameRoom]byte)(memory[i%frameBuffers*frameRoom:])[:lengths[i%uint64(len(lengths))]]
		}
		if l.copies {
			sum += moved(l.sender.Write(frames...))
		} else {
			sum += moved(l.sender.Send(l.region, frames))
		}
	}
	return sum - uint64(l.sender.Pending())
}

func (l *frameLane) take() (sum uint64) {
	for _, frame := range l.frames[:moved(l.receiver.Receive(l.frames))] {
		sum += uint64(len(frame))
	}
	return sum
}

func (l *frameLane) receive(first, end uint64) (sum uint64) {
	for ; first < end; first += laps.FrameBatch {
		sum += l.take()
	}
	return sum
}

func (l *frameLane) forward(first, end uint64) (sum uint64) {
	for ; first < end; first += laps.FrameBatch {
		sum += l.take() + moved(l.sender.Forward(l.receiver, l.frames))
	}
	return sum - uint64(l.sender.Pending())
}

func (e ethernet) addHandles() error {
	if e.work == verbs.SendFrames {
		return e.addHandle(ours, nil)
	}
	return errors.Join(e.addHandle(ours, (*eth.Handle).ZeroCopyReadPacketData), e.addHandle(copied, (*eth.Handle).ReadPacketData))
}

// addHandle times read, or else WritePacketData.
func (e ethernet) addHandle(role role, read func(*eth.Handle) ([]byte, gopacket.CaptureInfo, error)) error {
	var h *eth.Handle
	sends, receives, err := e.stand.FramePlayers(func() (err error) {
		h, err = e.raw.Open(e.ctx, eth.ReceiverConfig{Rules: []eth.Rule{}})
		return err
	})
	frame := make([]byte, frameRoom)
	e.add(role, string(role), sends, receives, e.raw.Features(), qp.MaxInlineFrame, func(first, end uint64) (sum uint64) {
		for i := first; i < end; i++ {
			if read == nil {
				sum += moved(1, h.WritePacketData(frame[:e.lengths[i%uint64(len(e.lengths))]]))
			} else {
				data, _, err := read(h)
				sum += moved(len(data), err)
			}
		}
		return sum
	})
	return err
}
