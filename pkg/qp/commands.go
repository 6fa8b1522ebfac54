package qp

import (
	"context"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/uar"
)

// The commands here follow create_user_qp and __mlx5_ib_modify_qp in Linux's infiniband/hw/mlx5/qp.c.

const (
	portNumber = 1
	// logAckRequestFrequency is MLX5_IB_ACK_REQ_FREQ there.
	logAckRequestFrequency = 8
)

// describe sets what Linux repeats in every command.
func (q *pair) describe(qpc []byte) {
	prm.QPC.St.Set(qpc, q.service)
	prm.QPC.PmState.Set(qpc, prm.QPCPmStateMigrated)
	prm.QPC.PD.Set(qpc, uint64(q.config.Domain.Object().Number()))
	prm.QPC.CQNSnd.Set(qpc, uint64(q.config.CQ.Object().Number()))
	prm.QPC.CQNRcv.Set(qpc, uint64(q.config.RecvCQ.Object().Number()))
}

// createCommand leaves out the spare XRC domain and shared queue that Linux names
// in every queue pair. tinygrad and iPXE do too, and run on real cards.
func (q *pair) createCommand(page *uar.Page, slotSize int) []byte {
	rings := q.buffers[1:]
	if !q.queue.Borrowed {
		rings = []*hca.Buffer{q.buffers[2], q.buffers[1]} // the card sees one buffer, with the receives first
	}
	in, logPageSize := hca.AppendPages(hca.NewCommand(prm.CmdOpCreateQP, 0, prm.CreateQPIn.ByteSize), rings...)
	qpc := prm.CreateQPIn.QPC.Bytes(in)
	q.describe(qpc)
	prm.QPC.LogPageSize.Set(qpc, logPageSize)
	prm.QPC.UARPage.Set(qpc, uint64(page.Number()))
	prm.QPC.UserIndex.Set(qpc, uint64(q.queue.Index))
	prm.QPC.DbrAddr.Set(qpc, uint64(q.buffers[0].IOVA()))
	prm.QPC.LogSQSize.Set(qpc, log2(q.sends.Slots()))
	if srq := q.config.SRQ; srq != nil {
		prm.QPC.RQType.Set(qpc, prm.SRQRQ)
		prm.QPC.SrqnRMPNXrqn.Set(qpc, uint64(srq.queue.Number))
	} else {
		prm.QPC.LogRQSize.Set(qpc, log2(q.receives.Slots()))
		prm.QPC.LogRQStride.Set(qpc, log2(slotSize/16))
	}
	if q.service == prm.QPCStRC {
		// Small messages come inside their completions. Small replies to reads and atomics
		// do not, unlike with libmlx5: sources disagree on an atomic's byte order there.
		prm.QPC.CsRes.Set(qpc, prm.QPCCsResUpTo32b)
		if q.config.RecvCQ.EntrySize() == 128 {
			prm.QPC.CsRes.Set(qpc, prm.QPCCsResUpTo64b)
		}
	}
	formats := prm.CmdHCACap.SQTsFormat.Get(q.caps.General())
	if q.caps.RoCE {
		formats = prm.RoCECap.QPTsFormat.Get(q.caps.RoCEBlock())
	}
	if formats != prm.TimestampFormatCapFreeRunning {
		prm.QPC.TsFormat.Set(qpc, prm.TimestampFormatDefault)
	}
	return in
}

// transition runs one of the three commands that lead to the ready state. They have one layout.
func (q *pair) transition(ctx context.Context, opcode uint16, optional uint64, fill func(qpc, path []byte)) error {
	in := hca.NewCommand(opcode, 0, prm.Rst2initQPIn.ByteSize)
	prm.Rst2initQPIn.QPN.Set(in, uint64(q.queue.Number))
	prm.Rst2initQPIn.OptParamMask.Set(in, optional)
	qpc := prm.Rst2initQPIn.QPC.Bytes(in)
	path := prm.QPC.PrimaryAddressPath.Bytes(qpc)
	q.describe(qpc)
	prm.QPC.LogAckReqFreq.Set(qpc, logAckRequestFrequency)
	switch q.service {
	case prm.QPCStUD:
		prm.QPC.MTU.Set(qpc, prm.QPCMTU4kBytes)
		prm.QPC.LogMsgMax.Set(qpc, 12)
	case prm.QPCStQp0, prm.QPCStQp1:
		prm.QPC.MTU.Set(qpc, prm.QPCMTU256Bytes)
		prm.QPC.LogMsgMax.Set(qpc, 8)
		prm.Ads.VhcaPortNum.Set(path, portNumber)
	}
	fill(qpc, path)
	_, err := q.device.Exec(ctx, in, prm.Rst2initQPOut.ByteSize)
	return err
}

// simpleTransition takes the queue pair to the error or the reset state.
func (q *pair) simpleTransition(ctx context.Context, opcode uint16) error {
	in := hca.NewCommand(opcode, 0, prm.QP2rstIn.ByteSize)
	prm.QP2rstIn.QPN.Set(in, uint64(q.queue.Number))
	_, err := q.device.Exec(ctx, in, prm.QP2rstOut.ByteSize)
	return err
}

// rewind starts both rings again from 0, as the card does in the reset state.
func (q *pair) rewind() {
	q.sends.Rewind(q.queue.Number, 0)
	q.receives.Posted, q.receives.Done = 0, 0
	clear(q.buffers[0].Bytes())
}

// enterInit leaves the reset state for one in which receives can be posted. Linux
// allows writes already here. We give all remote rights with the path, as UCX does.
func (q *pair) enterInit(ctx context.Context) error {
	return q.transition(ctx, prm.CmdOpRst2initQP, 0, func(qpc, path []byte) {
		prm.Ads.VhcaPortNum.Set(path, portNumber)
		prm.QPC.CounterSetID.Set(qpc, uint64(q.device.CounterSet()))
		if !q.queue.Borrowed {
			prm.QPC.DbrAddr.Set(qpc, uint64(q.buffers[0].IOVA()))
		}
		if q.service != prm.QPCStRC {
			prm.QPC.QKey.Set(qpc, uint64(q.config.QKey))
		}
	})
}
