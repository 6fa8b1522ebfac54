package qp

import (
	"context"
	"fmt"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

// MinFrame is the length of an Ethernet header. The card pads short frames.
const MinFrame = 14

// FrameError refuses a frame that is empty, cut short or too long.
type FrameError struct{ Length, Max int }

func (e *FrameError) Error() string {
	switch {
	case e.Length == 0:
		return "the frame is empty"
	case e.Length < MinFrame:
		return fmt.Sprintf("the frame has %d bytes, fewer than the %d of an Ethernet header", e.Length, MinFrame)
	}
	return fmt.Sprintf("the frame has %d bytes, and the port's MTU allows %d: raise its mtu setting", e.Length, e.Max)
}

// ethRing is what the contexts of both Ethernet rings say of their memory.
type ethRing struct {
	domain          *hca.Domain
	kind            uint64
	slots, slotSize int
	ring, record    *hca.Buffer
}

// command returns one that makes the ring. Send and receive queues have their wq in the same place.
func (r ethRing) command(opcode uint16) (in, context, wq []byte) {
	in, logPageSize := hca.AppendPages(hca.NewCommand(opcode, 0, prm.CreateSQIn.ByteSize), r.ring)
	context = prm.CreateSQIn.Ctx.Bytes(in)
	wq = prm.SQC.WQ.Bytes(context)
	prm.WQ.WQType.Set(wq, r.kind)
	prm.WQ.PD.Set(wq, uint64(r.domain.Object().Number()))
	prm.WQ.DbrAddr.Set(wq, uint64(r.record.IOVA()))
	prm.WQ.LogWQStride.Set(wq, log2(r.slotSize))
	prm.WQ.LogWQSz.Set(wq, log2(r.slots))
	prm.WQ.LogWQPgSz.Set(wq, logPageSize)
	return in, context, wq
}

// timestampFormat is free-running, unless the card's capability says that it has only the other.
func timestampFormat(offered uint64) uint64 {
	if offered == prm.TimestampFormatCapRealTime {
		return prm.TimestampFormatRealTime
	}
	return prm.TimestampFormatFreeRunning
}

func readySQ(ctx context.Context, device *hca.Device, number uint32) error {
	in := hca.NewCommand(prm.CmdOpModifySQ, 0, prm.ModifySQIn.ByteSize)
	prm.ModifySQIn.SQN.Set(in, uint64(number))
	prm.ModifySQIn.SQState.Set(in, prm.SQCStateRst)
	prm.SQC.State.Set(prm.ModifySQIn.Ctx.Bytes(in), prm.SQCStateRdy)
	_, err := device.Exec(ctx, in, prm.ModifySQOut.ByteSize)
	return err
}

func readyRQ(ctx context.Context, device *hca.Device, number uint32) error {
	in := hca.NewCommand(prm.CmdOpModifyRQ, 0, prm.ModifyRQIn.ByteSize)
	prm.ModifyRQIn.RQN.Set(in, uint64(number))
	prm.ModifyRQIn.RQState.Set(in, prm.RQCStateRst)
	prm.RQC.State.Set(prm.ModifyRQIn.Ctx.Bytes(in), prm.RQCStateRdy)
	_, err := device.Exec(ctx, in, prm.ModifyRQOut.ByteSize)
	return err
}
