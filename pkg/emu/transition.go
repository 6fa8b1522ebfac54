package emu

import (
	"cmp"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// A transition takes its required fields from the command, and its optional ones if their
// mask bit is set. It ignores all others. The tables follow opt_mask in Linux's mlx5/qp.c.
type transition struct {
	from, to             uint64
	required, requiredRC []field
	maskRC, maskUD       uint64
	apply                func(*Card, *queuePair, []byte) error
}

func inPath(f field) field {
	f.Offset += prm.QPC.PrimaryAddressPath.Offset
	return f
}

const (
	optionRights = prm.QPOptparRre | prm.QPOptparRae | prm.QPOptparRwe
	optionsInRTS = optionRights | prm.QPOptparRNRTimeout | prm.QPOptparPmState | prm.QPOptparAltAddrPath
)

var optionalFields = map[uint64][]field{
	prm.QPOptparRre: {prm.QPC.Rre}, prm.QPOptparRwe: {prm.QPC.Rwe}, prm.QPOptparRae: {prm.QPC.Rae, prm.QPC.AtomicMode},
	prm.QPOptparPkeyIndex: {inPath(prm.Ads.PkeyIndex)}, prm.QPOptparQKey: {prm.QPC.QKey},
	prm.QPOptparRNRTimeout: {prm.QPC.MinRNRNak}, prm.QPOptparPriPort: {inPath(prm.Ads.VhcaPortNum)},
}

var transitions = map[uint16]transition{
	prm.CmdOpRst2initQP: {
		from: stateReset, to: stateInit, apply: (*Card).enterInit,
		required:   []field{inPath(prm.Ads.PkeyIndex), inPath(prm.Ads.VhcaPortNum), prm.QPC.QKey, prm.QPC.CounterSetID, prm.QPC.DethSqpn},
		requiredRC: []field{prm.QPC.Rre, prm.QPC.Rwe, prm.QPC.Rae, prm.QPC.AtomicMode},
	},
	prm.CmdOpInit2initQP: {
		from: stateInit, to: stateInit,
		maskRC: optionRights | prm.QPOptparPkeyIndex | prm.QPOptparPriPort, maskUD: prm.QPOptparPkeyIndex | prm.QPOptparQKey | prm.QPOptparPriPort,
	},
	prm.CmdOpInit2rtrQP: {
		from: stateInit, to: stateRTR, apply: (*Card).enterRTR,
		required: []field{prm.QPC.MTU, prm.QPC.LogMsgMax},
		requiredRC: []field{
			prm.QPC.RemoteQPN, prm.QPC.NextRcvPSN, prm.QPC.MinRNRNak, prm.QPC.LogRraMax,
			inPath(prm.Ads.Fl), inPath(prm.Ads.Grh), inPath(prm.Ads.Mlid), inPath(prm.Ads.Rlid), inPath(prm.Ads.SrcAddrIndex),
			inPath(prm.Ads.StatRate), inPath(prm.Ads.HopLimit), inPath(prm.Ads.Tclass), inPath(prm.Ads.FlowLabel), inPath(prm.Ads.RgidRip),
			inPath(prm.Ads.ECN), inPath(prm.Ads.DSCP), inPath(prm.Ads.UDPSport), inPath(prm.Ads.EthPrio), inPath(prm.Ads.Sl),
			inPath(prm.Ads.Rmac4732), inPath(prm.Ads.Rmac310),
		},
		maskRC: optionRights | prm.QPOptparPkeyIndex | prm.QPOptparAltAddrPath, maskUD: prm.QPOptparPkeyIndex | prm.QPOptparQKey,
	},
	prm.CmdOpRtr2rtsQP: {
		from: stateRTR, to: stateRTS, apply: (*Card).enterRTS,
		required:   []field{prm.QPC.NextSendPSN},
		requiredRC: []field{prm.QPC.RetryCount, prm.QPC.RNRRetry, prm.QPC.LogSraMax, prm.QPC.LogAckReqFreq, inPath(prm.Ads.AckTimeout)},
		maskRC:     optionsInRTS, maskUD: prm.QPOptparQKey,
	},
	prm.CmdOpRts2rtsQP: {from: stateRTS, to: stateRTS, maskRC: optionsInRTS, maskUD: prm.QPOptparQKey},
}

func init() {
	// The commands differ in name only.
	for opcode, t := range transitions {
		register(opcode, prm.Rst2initQPIn.Layout, prm.Rst2initQPOut.Layout, func(c *Card, cmd *command) error { return c.transit(cmd, &t) })
	}
	register(prm.CmdOp2errQP, prm.QP2errIn.Layout, prm.QP2errOut.Layout, func(c *Card, cmd *command) error {
		q, err := c.findQP(prm.QP2errIn.QPN.Uint32(cmd.in))
		if err == nil {
			c.latchDoorbells(&q.sq)
			c.failQP(q)
		}
		return err
	})
	register(prm.CmdOp2rstQP, prm.QP2rstIn.Layout, prm.QP2rstOut.Layout, func(c *Card, cmd *command) error {
		q, err := c.findQP(prm.QP2rstIn.QPN.Uint32(cmd.in))
		if err == nil {
			c.resetQP(q)
		}
		return err
	})
}

func copyFields(to, from []byte, fields []field) {
	for _, f := range fields {
		if f.Width > 64 {
			copy(f.Bytes(to), f.Bytes(from))
		} else {
			f.Set(to, f.Get(from))
		}
	}
}

func (c *Card) transit(cmd *command, t *transition) error {
	q, err := c.findQP(prm.Rst2initQPIn.QPN.Uint32(cmd.in))
	if err != nil {
		return err
	}
	if q.state != t.from {
		return refuse(badQPState, "%v is in state %d, not %d", q.base(), q.state, t.from)
	}
	given, mask := prm.Rst2initQPIn.QPC.Bytes(cmd.in), prm.Rst2initQPIn.OptParamMask.Get(cmd.in)
	context, allowed := slices.Clone(q.context), t.maskUD
	copyFields(context, given, t.required)
	if q.service == serviceRC {
		copyFields(context, given, t.requiredRC)
		allowed = t.maskRC
	}
	for bit, fields := range optionalFields {
		if mask&bit != 0 {
			copyFields(context, given, fields)
		}
	}
	err = cmp.Or(need(mask&^allowed == 0, "opt_param_mask bits %#x are not allowed in this step", mask&^allowed),
		within(inPath(prm.Ads.VhcaPortNum), context, 1, 1), within(inPath(prm.Ads.PkeyIndex), context, 0, c.lastPKeyIndex()))
	if err == nil && t.apply != nil {
		err = t.apply(c, q, context)
	}
	if err != nil {
		return err
	}
	q.state, q.context, q.qkey = t.to, context, prm.QPC.QKey.Uint32(context)
	switch q.service {
	case serviceGSI:
		q.qkey = gsiQKey
	case serviceUMR:
		q.domain.pd = prm.QPC.PD.Uint32(given)
	}
	q.rights = rights(prm.QPC.Rre.Get(context))*remoteRead | rights(prm.QPC.Rwe.Get(context))*remoteWrite | rights(prm.QPC.Rae.Get(context))*remoteAtomic
	return nil
}

func (c *Card) lastPKeyIndex() uint64 {
	if c.ib == nil {
		return 0 // an Ethernet port has only the default partition
	}
	return pkeyCount - 1
}

func (c *Card) enterInit(q *queuePair, context []byte) error {
	if prm.QPC.DethSqpn.Bool(context) {
		if err := c.offers(prm.CmdHCACap.SetDethSqpn); err != nil {
			return err
		}
	}
	counters, err := c.findCounters(prm.QPC.CounterSetID.Uint32(context))
	counters.hold(1)
	q.counters = counters
	return err
}

func (c *Card) enterRTR(q *queuePair, context []byte) error {
	err := cmp.Or(within(prm.QPC.MTU, context, 1, 5), within(prm.QPC.LogMsgMax, context, 1, c.capability(prm.CmdHCACap.LogMaxMsg)),
		within(prm.QPC.LogRraMax, context, 0, c.capability(prm.CmdHCACap.LogMaxRaResQP)))
	if err == nil && q.service == serviceRC {
		err = c.readPath(q, prm.QPC.PrimaryAddressPath.Bytes(context))
	}
	if err != nil {
		return err
	}
	q.mtu, q.maxMessage = 128<<prm.QPC.MTU.Get(context), 1<<prm.QPC.LogMsgMax.Get(context)
	q.remote, q.expectedPSN = prm.QPC.RemoteQPN.Uint32(context), psn(prm.QPC.NextRcvPSN.Get(context))
	return nil
}

func (c *Card) enterRTS(q *queuePair, context []byte) error {
	if err := within(prm.QPC.LogSraMax, context, 0, c.capability(prm.CmdHCACap.LogMaxRaReqQP)); err != nil {
		return err
	}
	c.latchDoorbells(&q.sq)
	first := psn(prm.QPC.NextSendPSN.Get(context))
	q.oldestPSN, q.nextPSN, q.sentPSN, q.freePSN, q.rewoundTo = first, first, first, first, -1
	q.maxReads = 1 << prm.QPC.LogSraMax.Get(context)
	q.ackTimeout = c.ackTimeout(inPath(prm.Ads.AckTimeout).Get(context))
	if !prm.QPC.NoSQ.Bool(context) {
		q.sq.state = sendRunning
	}
	return nil
}
