package emu

import (
	"bytes"
	"cmp"
	"strings"

	"github.com/mlx5/mlx5/internal/prm"
)

// A counterSet is a set of queue counters, kept as the reply that reports them. A nil one counts nothing.
type counterSet struct {
	object
	values []byte
}

// count adds 1. The counters have 32 bits, and wrap.
func (s *counterSet) count(f field) {
	if s != nil {
		word := s.values[f.Offset/8:]
		be.PutUint32(word, be.Uint32(word)+1)
	}
}

// hold counts the queues that use a set.
func (s *counterSet) hold(change int) {
	if s != nil {
		s.users += change
	}
}

// The counters of error completions, by failure. Entry 0 counts them all.
var (
	requesterFailures = map[failure]field{
		0: prm.QueryQCounterOut.ReqCQEError, failFlushed: prm.QueryQCounterOut.ReqCQEFlushError,
		failLocalLength: prm.QueryQCounterOut.ReqLocalLengthError, failLocalProtection: prm.QueryQCounterOut.ReqLocalProtection,
		failLocalOperation: prm.QueryQCounterOut.LocalOperationError, failBadResponse: prm.QueryQCounterOut.ReqBadResponse,
		failInvalidRequest: prm.QueryQCounterOut.ReqRemoteInvalidRequest, failRemoteAccess: prm.QueryQCounterOut.ReqRemoteAccessErrors,
		failRemoteOperation: prm.QueryQCounterOut.ReqRemoteOperationErrors, failRNRRetries: prm.QueryQCounterOut.ReqRNRRetriesExceeded,
		failRetries: prm.QueryQCounterOut.ReqTransportRetriesExceeded,
	}
	responderFailures = map[failure]field{
		0: prm.QueryQCounterOut.RespCQEError, failFlushed: prm.QueryQCounterOut.RespCQEFlushError,
		failLocalLength: prm.QueryQCounterOut.RespLocalLengthError, failReceiveKey: prm.QueryQCounterOut.RespLocalProtection,
	}
)

func (s *counterSet) countFailure(counters map[failure]field, f failure) {
	s.count(counters[0])
	if counter, ok := counters[f]; ok {
		s.count(counter)
	}
}

func init() {
	register(prm.CmdOpAllocQCounter, prm.AllocQCounterIn.Layout, prm.AllocQCounterOut.Layout, func(c *Card, cmd *command) error {
		return c.counters.create(c, cmd, prm.AllocQCounterOut.CounterSetID, &counterSet{values: prm.QueryQCounterOut.New()})
	})
	register(prm.CmdOpDeallocQCounter, prm.DeallocQCounterIn.Layout, prm.DeallocQCounterOut.Layout, func(c *Card, cmd *command) error {
		return c.counters.destroy(c, cmd, prm.DeallocQCounterIn.CounterSetID)
	})
	register(prm.CmdOpQueryQCounter, prm.QueryQCounterIn.Layout, prm.QueryQCounterOut.Layout, (*Card).queryQueueCounters)
	register(prm.CmdOpQueryVportCounter, prm.QueryVportCounterIn.Layout, prm.QueryVportCounterOut.Layout, (*Card).queryVportCounters)
}

// findCounters returns nil for set 0, which stands for none.
func (c *Card) findCounters(number uint32) (set *counterSet, err error) {
	if number != 0 {
		set, err = c.counters.get(number)
	}
	return set, err
}

func (c *Card) queryQueueCounters(cmd *command) error {
	set, err := c.counters.get(prm.QueryQCounterIn.CounterSetID.Uint32(cmd.in))
	if err != nil {
		return err
	}
	copy(cmd.out, set.values)
	if prm.QueryQCounterIn.Clear.Bool(cmd.in) {
		clear(set.values)
	}
	return nil
}

// The indexes of portCounters.
const (
	received = iota
	sent
)

const (
	unicastTraffic = iota
	multicastTraffic
	broadcastTraffic
	rdmaTraffic
	badTraffic
	trafficKinds
)

type traffic struct{ frames, bytes uint64 }

func (t *traffic) add(frame []byte) {
	t.frames++
	t.bytes += uint64(len(frame))
}

type portCounters struct {
	physical, vport      [2][trafficKinds]traffic
	linkDowns, wrongICRC uint64
}

func trafficOf(frame []byte) int {
	switch {
	case !isMulticast(frame):
		return unicastTraffic
	case bytes.HasPrefix(frame, []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}):
		return broadcastTraffic
	}
	return multicastTraffic
}

func (c *Card) queryVportCounters(cmd *command) error {
	in, out := &c.portCounts.vport[received], &c.portCounts.vport[sent]
	for f, t := range map[field]traffic{
		prm.QueryVportCounterOut.ReceivedErrors: in[badTraffic], prm.QueryVportCounterOut.TransmitErrors: out[badTraffic],
		prm.QueryVportCounterOut.ReceivedIBUnicast: in[rdmaTraffic], prm.QueryVportCounterOut.TransmittedIBUnicast: out[rdmaTraffic],
		prm.QueryVportCounterOut.ReceivedEthUnicast: in[unicastTraffic], prm.QueryVportCounterOut.TransmittedEthUnicast: out[unicastTraffic],
		prm.QueryVportCounterOut.ReceivedEthMulticast: in[multicastTraffic], prm.QueryVportCounterOut.TransmittedEthMulticast: out[multicastTraffic],
		prm.QueryVportCounterOut.ReceivedEthBroadcast: in[broadcastTraffic], prm.QueryVportCounterOut.TransmittedEthBroadcast: out[broadcastTraffic],
	} {
		prm.TrafficCounter.Packets.Set(f.Bytes(cmd.out), t.frames)
		prm.TrafficCounter.Octets.Set(f.Bytes(cmd.out), t.bytes)
	}
	if prm.QueryVportCounterIn.Clear.Bool(cmd.in) {
		clear(c.portCounts.vport[:])
	}
	return within(prm.QueryVportCounterIn.VportNumber, cmd.in, 0, 0)
}

// onWire sums the good frames of one direction, with their checksums.
func onWire(kinds *[trafficKinds]traffic) (sum traffic) {
	for _, t := range kinds[:rdmaTraffic] {
		sum.frames, sum.bytes = sum.frames+t.frames, sum.bytes+t.bytes+checksumLen*t.frames
	}
	return sum
}

// portCounterGroup returns the counters of a PPCNT group. One of 64 bits goes by the field of its high half.
func (c *Card) portCounterGroup(group uint64) (map[field]uint64, bool) {
	in, out := &c.portCounts.physical[received], &c.portCounts.physical[sent]
	rx, tx := onWire(in), onWire(out)
	switch group {
	case prm.Ieee8023CountersGroup:
		return map[field]uint64{
			prm.Eth8023CntrsGrpDataLayout.AFramesReceivedOkHigh:          rx.frames,
			prm.Eth8023CntrsGrpDataLayout.AFramesTransmittedOkHigh:       tx.frames,
			prm.Eth8023CntrsGrpDataLayout.AOctetsReceivedOkHigh:          rx.bytes,
			prm.Eth8023CntrsGrpDataLayout.AOctetsTransmittedOkHigh:       tx.bytes,
			prm.Eth8023CntrsGrpDataLayout.AMulticastFramesReceivedOkHigh: in[multicastTraffic].frames,
			prm.Eth8023CntrsGrpDataLayout.AMulticastFramesXmittedOkHigh:  out[multicastTraffic].frames,
			prm.Eth8023CntrsGrpDataLayout.ABroadcastFramesReceivedOkHigh: in[broadcastTraffic].frames,
			prm.Eth8023CntrsGrpDataLayout.ABroadcastFramesXmittedOkHigh:  out[broadcastTraffic].frames,
			prm.Eth8023CntrsGrpDataLayout.AFrameTooLongErrorsHigh:        in[badTraffic].frames,
		}, true
	case prm.Rfc2863CountersGroup:
		return map[field]uint64{
			prm.Eth2863CntrsGrpDataLayout.IfInOctetsHigh: rx.bytes, prm.Eth2863CntrsGrpDataLayout.IfInUcastPktsHigh: in[unicastTraffic].frames,
			prm.Eth2863CntrsGrpDataLayout.IfOutOctetsHigh: tx.bytes, prm.Eth2863CntrsGrpDataLayout.IfOutUcastPktsHigh: out[unicastTraffic].frames,
			prm.Eth2863CntrsGrpDataLayout.IfInDiscardsHigh: c.inbox.overflows(),
		}, true
	case prm.Rfc2819CountersGroup:
		return map[field]uint64{
			prm.Eth2819CntrsGrpDataLayout.EtherStatsOctetsHigh: rx.bytes, prm.Eth2819CntrsGrpDataLayout.EtherStatsPktsHigh: rx.frames,
			prm.Eth2819CntrsGrpDataLayout.EtherStatsOversizePktsHigh: in[badTraffic].frames,
		}, true
	case prm.InfinibandPortCountersGroup:
		return map[field]uint64{prm.IBPortCntrsGrpDataLayout.LinkDownedCounter: min(c.portCounts.linkDowns, 0xff)}, c.ib != nil
	case prm.PhysicalLayerCountersGroup:
		return map[field]uint64{prm.PhysLayerCntrs.LinkDownEvents: uint64(uint32(c.portCounts.linkDowns))}, true
	case prm.EthernetExtendedCountersGroup:
		return map[field]uint64{prm.EthExtendedCntrsGrpDataLayout.RxIcrcEncapsulatedHigh: c.portCounts.wrongICRC}, true
	case prm.Rfc3635CountersGroup, prm.PerPriorityCountersGroup, prm.PerTrafficClassCountersGroup:
		return nil, true // nothing that they count is modelled
	}
	return nil, false
}

func (c *Card) readPortCounters(data []byte) error {
	counters, known := c.portCounterGroup(prm.PpcntReg.Grp.Get(data))
	set := prm.PpcntReg.CounterSet.Bytes(data)
	clear(set)
	for f, value := range counters {
		if strings.HasSuffix(f.Name, "_high") {
			f.Width = 64
		}
		f.Set(set, value)
	}
	return cmp.Or(within(prm.PpcntReg.LocalPort, data, 1, 1), need(known, "counter group %#x is not offered", prm.PpcntReg.Grp.Get(data)))
}
