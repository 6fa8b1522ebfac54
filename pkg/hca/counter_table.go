package hca

import (
	"context"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// A counterGroup is the counters that one firmware command returns. What each means, and which
// capability announces it, is from Linux's mlx5/core/en_stats.c and infiniband/hw/mlx5/{counters,mad}.c.
type counterGroup struct {
	name       string
	link       linkKind
	needs      *feature
	priorities int  // if there is a reply for each
	wraps      bool // its counters have 32 bits and start at 0
	read       func(ctx context.Context, d *Device, priority int) ([]byte, error)
	counters   []counterSpec
}

type linkKind int

const (
	onAnyLink linkKind = iota
	onEthernet
	onInfiniBand
)

// A counterSpec is a counter that is the sum of some fields.
type counterSpec struct {
	name, help string
	fields     []prm.Field
	needs      *prm.Field // a general capability
}

func (g *counterGroup) kind(c counterSpec) CounterKind {
	return CounterKind{c.name, c.help, g.priorities > 0}
}

func counter(name, help string, fields ...prm.Field) counterSpec {
	return counterSpec{name: name, help: help, fields: fields}
}

// given makes counters depend on a capability.
func given(capability prm.Field, counters ...counterSpec) []counterSpec {
	for i := range counters {
		counters[i].needs = &capability
	}
	return counters
}

// long is a counter of 64 bits that the header splits in two.
func long(high prm.Field) prm.Field {
	high.Width = 64
	return high
}

// nibble is the upper (0) or lower (1) half of a byte.
func nibble(f prm.Field, half int) prm.Field { return prm.Field{Offset: f.Offset + 4*half, Width: 4} }

func packets(traffic prm.Field) prm.Field { return within(traffic, prm.TrafficCounter.Packets) }
func octets(traffic prm.Field) prm.Field  { return within(traffic, prm.TrafficCounter.Octets) }

// These have another source on each kind of link.
const (
	helpLinkDowned   = "Times the link went down."
	helpLinkRecovery = "Times the link recovered from errors without going down."
	helpSymbolErrors = "Symbols on the link that could not be decoded."
	helpPortErrors   = "Packets that reached the physical port damaged or malformed."
	helpPortDiscards = "Packets that the physical port dropped instead of sending."
)

var counterGroups = []*counterGroup{
	vportCounters, queueCounters, congestionCounters,
	frameCounters, discardCounters, signalCounters, icrcCounters, priorityCounters, infiniBandCounters,
}

var vportCounters = &counterGroup{
	name: "vport", read: readVportCounters,
	counters: []counterSpec{
		counter("port_data_received_bytes", "Bytes of RDMA packets received, headers included.",
			octets(prm.QueryVportCounterOut.ReceivedIBUnicast), octets(prm.QueryVportCounterOut.ReceivedIBMulticast)),
		counter("port_packets_received", "RDMA packets received.",
			packets(prm.QueryVportCounterOut.ReceivedIBUnicast), packets(prm.QueryVportCounterOut.ReceivedIBMulticast)),
		counter("unicast_packets_received", "Unicast RDMA packets received.", packets(prm.QueryVportCounterOut.ReceivedIBUnicast)),
		counter("multicast_packets_received", "Multicast RDMA packets received.", packets(prm.QueryVportCounterOut.ReceivedIBMulticast)),
		counter("ethernet_received_bytes", "Bytes of Ethernet frames received, other than RDMA.",
			octets(prm.QueryVportCounterOut.ReceivedEthUnicast), octets(prm.QueryVportCounterOut.ReceivedEthMulticast),
			octets(prm.QueryVportCounterOut.ReceivedEthBroadcast)),
		counter("ethernet_packets_received", "Ethernet frames received, other than RDMA.",
			packets(prm.QueryVportCounterOut.ReceivedEthUnicast), packets(prm.QueryVportCounterOut.ReceivedEthMulticast),
			packets(prm.QueryVportCounterOut.ReceivedEthBroadcast)),
		counter("port_data_transmitted_bytes", "Bytes of RDMA packets sent, headers included.",
			octets(prm.QueryVportCounterOut.TransmittedIBUnicast), octets(prm.QueryVportCounterOut.TransmittedIBMulticast)),
		counter("port_packets_transmitted", "RDMA packets sent.",
			packets(prm.QueryVportCounterOut.TransmittedIBUnicast), packets(prm.QueryVportCounterOut.TransmittedIBMulticast)),
		counter("unicast_packets_transmitted", "Unicast RDMA packets sent.", packets(prm.QueryVportCounterOut.TransmittedIBUnicast)),
		counter("multicast_packets_transmitted", "Multicast RDMA packets sent.", packets(prm.QueryVportCounterOut.TransmittedIBMulticast)),
		counter("ethernet_transmitted_bytes", "Bytes of Ethernet frames sent, other than RDMA.",
			octets(prm.QueryVportCounterOut.TransmittedEthUnicast), octets(prm.QueryVportCounterOut.TransmittedEthMulticast),
			octets(prm.QueryVportCounterOut.TransmittedEthBroadcast)),
		counter("ethernet_packets_transmitted", "Ethernet frames sent, other than RDMA.",
			packets(prm.QueryVportCounterOut.TransmittedEthUnicast), packets(prm.QueryVportCounterOut.TransmittedEthMulticast),
			packets(prm.QueryVportCounterOut.TransmittedEthBroadcast)),
		counter("vport_errors_received", "Packets for this function that were dropped as faulty.",
			packets(prm.QueryVportCounterOut.ReceivedErrors)),
		counter("vport_errors_transmitted", "Packets from this function that were dropped as faulty.",
			packets(prm.QueryVportCounterOut.TransmitErrors)),
	},
}

var queueCounters = &counterGroup{
	name: "queue", read: readQueueCounters, wraps: true,
	counters: slices.Concat([]counterSpec{
		counter("rx_write_requests", "RDMA writes received.", prm.QueryQCounterOut.RxWriteRequests),
		counter("rx_read_requests", "RDMA reads received.", prm.QueryQCounterOut.RxReadRequests),
		counter("rx_atomic_requests", "Atomics received.", prm.QueryQCounterOut.RxAtomicRequests),
		counter("out_of_buffer_drops", "Packets dropped for want of a posted receive.", prm.QueryQCounterOut.OutOfBuffer),
	}, given(prm.CmdHCACap.OutOfSeqCnt,
		counter("out_of_sequence_packets_received", "Packets that came ahead of their turn, as after a loss.", prm.QueryQCounterOut.OutOfSequence),
	), given(prm.CmdHCACap.RetransmissionQCounters,
		counter("duplicate_requests_packets", "Requests that came a second time.", prm.QueryQCounterOut.DuplicateRequest),
		counter("rnr_nak_retry_packets_received", "Times a peer had no receive posted.", prm.QueryQCounterOut.RNRNakRetryErr),
		counter("packet_sequence_errors", "Times a peer reported a missing packet.", prm.QueryQCounterOut.PacketSeqErr),
		counter("implied_nak_seq_errors", "Times an acknowledgement showed that a response was lost.", prm.QueryQCounterOut.ImpliedNakSeqErr),
		counter("local_ack_timeout_errors", "Times an acknowledgement did not come in time.", prm.QueryQCounterOut.LocalAckTimeoutErr),
	), given(prm.CmdHCACap.EnhancedErrorQCounters,
		counter("req_cqes_errors", "Sent requests that ended in an error.", prm.QueryQCounterOut.ReqCQEError),
		counter("req_cqes_flush_errors", "Sent requests that were flushed.", prm.QueryQCounterOut.ReqCQEFlushError),
		counter("req_remote_access_errors", "Requests to which a peer denied access.", prm.QueryQCounterOut.ReqRemoteAccessErrors),
		counter("req_remote_invalid_request_errors", "Requests that a peer found invalid.", prm.QueryQCounterOut.ReqRemoteInvalidRequest),
		counter("req_transport_retries_exceeded", "Requests given up because the peer did not answer.",
			prm.QueryQCounterOut.ReqTransportRetriesExceeded),
		counter("req_rnr_retries_exceeded", "Requests given up because the peer posted no receive.", prm.QueryQCounterOut.ReqRNRRetriesExceeded),
		counter("resp_cqes_errors", "Receives that ended in an error.", prm.QueryQCounterOut.RespCQEError),
		counter("resp_cqes_flush_errors", "Receives that were flushed.", prm.QueryQCounterOut.RespCQEFlushError),
		counter("resp_local_length_errors", "Messages too long for their receive.", prm.QueryQCounterOut.RespLocalLengthError),
		counter("resp_remote_access_errors", "Requests of peers that were denied access.", prm.QueryQCounterOut.RespRemoteAccessErrors),
	), given(prm.CmdHCACap.RoCEAccl,
		counter("roce_adp_retransmits", "Adaptive retransmissions.", prm.QueryQCounterOut.RoCEAdpRetrans),
		counter("roce_adp_retransmits_timeout", "Adaptive retransmissions that timed out.", prm.QueryQCounterOut.RoCEAdpRetransTo),
		counter("roce_slow_restart_used", "Times slow restart was used.", prm.QueryQCounterOut.RoCESlowRestart),
		counter("roce_slow_restart_cnps", "Congestion notifications caused by slow restart.", prm.QueryQCounterOut.RoCESlowRestartCnps),
		counter("roce_slow_restart", "Times a connection entered slow restart.", prm.QueryQCounterOut.RoCESlowRestartTrans),
	)),
}

var congestionCounters = &counterGroup{
	name: "congestion", link: onEthernet, needs: &feature{general: prm.CmdHCACap.CcQueryAllowed}, read: readCongestionCounters,
	counters: []counterSpec{
		counter("np_ecn_marked_roce_packets_received", "RoCE packets that a switch marked as congested.",
			long(prm.QueryCongStatisticsOut.NpECNMarkedRoCEPacketsHigh)),
		counter("np_cnp_packets_sent", "Congestion notifications sent.", long(prm.QueryCongStatisticsOut.NpCnpSentHigh)),
		counter("rp_cnp_packets_handled", "Congestion notifications that slowed a sender.", long(prm.QueryCongStatisticsOut.RpCnpHandledHigh)),
		counter("rp_cnp_ignored_packets_received", "Congestion notifications ignored.", long(prm.QueryCongStatisticsOut.RpCnpIgnoredHigh)),
	},
}

var frameCounters = &counterGroup{
	name: "frame", link: onEthernet, read: portCounters(prm.Ieee8023CountersGroup),
	counters: []counterSpec{
		counter("phy_received_bytes", "Bytes received by the physical port, checksums included.",
			long(prm.Eth8023CntrsGrpDataLayout.AOctetsReceivedOkHigh)),
		counter("phy_transmitted_bytes", "Bytes sent by the physical port, checksums included.",
			long(prm.Eth8023CntrsGrpDataLayout.AOctetsTransmittedOkHigh)),
		counter("phy_packets_received", "Frames received by the physical port.", long(prm.Eth8023CntrsGrpDataLayout.AFramesReceivedOkHigh)),
		counter("phy_packets_transmitted", "Frames sent by the physical port.", long(prm.Eth8023CntrsGrpDataLayout.AFramesTransmittedOkHigh)),
		counter("pause_frames_received", "Pause frames received.", long(prm.Eth8023CntrsGrpDataLayout.APauseMACCtrlFramesReceivedHigh)),
		counter("pause_frames_transmitted", "Pause frames sent.", long(prm.Eth8023CntrsGrpDataLayout.APauseMACCtrlFramesTransmittedHigh)),
		counter("symbol_error", helpSymbolErrors, long(prm.Eth8023CntrsGrpDataLayout.ASymbolErrorDuringCarrierHigh)),
		counter("port_errors_received", helpPortErrors,
			long(prm.Eth8023CntrsGrpDataLayout.AFrameCheckSequenceErrorsHigh), long(prm.Eth8023CntrsGrpDataLayout.AAlignmentErrorsHigh),
			long(prm.Eth8023CntrsGrpDataLayout.AInRangeLengthErrorsHigh), long(prm.Eth8023CntrsGrpDataLayout.AOutOfRangeLengthFieldHigh),
			long(prm.Eth8023CntrsGrpDataLayout.AFrameTooLongErrorsHigh)),
	},
}

var discardCounters = &counterGroup{
	name: "discard", link: onEthernet, read: portCounters(prm.Rfc2863CountersGroup),
	counters: []counterSpec{
		counter("port_discards_received", "Packets that the physical port dropped for want of room.",
			long(prm.Eth2863CntrsGrpDataLayout.IfInDiscardsHigh)),
		counter("port_discards_transmitted", helpPortDiscards, long(prm.Eth2863CntrsGrpDataLayout.IfOutDiscardsHigh)),
	},
}

var signalCounters = &counterGroup{
	name: "signal", link: onEthernet, read: portCounters(prm.PhysicalLayerCountersGroup),
	counters: []counterSpec{
		counter("link_downed", helpLinkDowned, prm.PhysLayerCntrs.LinkDownEvents),
		counter("link_error_recovery", helpLinkRecovery, prm.PhysLayerCntrs.SuccessfulRecoveryEvents),
	},
}

var icrcCounters = &counterGroup{
	name: "icrc", link: onEthernet, needs: &featureICRCCounter, read: portCounters(prm.EthernetExtendedCountersGroup),
	counters: []counterSpec{
		counter("rx_icrc_encapsulated_errors", "RoCE packets with a wrong invariant CRC.",
			long(prm.EthExtendedCntrsGrpDataLayout.RxIcrcEncapsulatedHigh)),
	},
}

var priorityCounters = &counterGroup{
	name: "priority", link: onEthernet, priorities: priorityCount, read: portCounters(prm.PerPriorityCountersGroup),
	counters: []counterSpec{
		counter("priority_pause_frames_received", "Pause frames received for a priority.", long(prm.EthPerPrioGrpDataLayout.RxPauseHigh)),
		counter("priority_pause_frames_transmitted", "Pause frames sent for a priority.", long(prm.EthPerPrioGrpDataLayout.TxPauseHigh)),
		counter("priority_pause_received_microseconds", "Time for which the switch has paused a priority.",
			long(prm.EthPerPrioGrpDataLayout.RxPauseDurationHigh)),
		counter("priority_pause_transmitted_microseconds", "Time for which the port has paused a priority.",
			long(prm.EthPerPrioGrpDataLayout.TxPauseDurationHigh)),
	},
}

// InfiniBand's counters stop at their maximum instead of wrapping, until a performance manager clears them.
var infiniBandCounters = &counterGroup{
	name: "infiniband", link: onInfiniBand, read: portCounters(prm.InfinibandPortCountersGroup),
	counters: []counterSpec{
		counter("symbol_error", helpSymbolErrors, prm.IBPortCntrsGrpDataLayout.SymbolErrorCounter),
		counter("link_error_recovery", helpLinkRecovery, prm.IBPortCntrsGrpDataLayout.LinkErrorRecoveryCounter),
		counter("link_downed", helpLinkDowned, prm.IBPortCntrsGrpDataLayout.LinkDownedCounter),
		counter("port_errors_received", helpPortErrors, prm.IBPortCntrsGrpDataLayout.PortRcvErrors),
		counter("port_discards_transmitted", helpPortDiscards, prm.IBPortCntrsGrpDataLayout.PortXmitDiscards),
		counter("port_receive_remote_physical_errors", "Packets that an earlier hop marked as bad.",
			prm.IBPortCntrsGrpDataLayout.PortRcvRemotePhysicalErrors),
		counter("port_receive_switch_relay_errors", "Packets that could not be forwarded.", prm.IBPortCntrsGrpDataLayout.PortRcvSwitchRelayErrors),
		counter("port_constraint_errors_received", "Packets dropped on arrival by partition or raw filtering.",
			prm.IBPortCntrsGrpDataLayout.PortRcvConstraintErrors),
		counter("port_constraint_errors_transmitted", "Packets held back by partition or raw filtering.",
			prm.IBPortCntrsGrpDataLayout.PortXmitConstraintErrors),
		counter("local_link_integrity_errors", "Times physical errors passed their threshold.",
			nibble(prm.IBPortCntrsGrpDataLayout.LinkOverrunErrors, 0)),
		counter("excessive_buffer_overrun_errors", "Times the receive buffer overran repeatedly.",
			nibble(prm.IBPortCntrsGrpDataLayout.LinkOverrunErrors, 1)),
		counter("vl15_dropped", "Subnet management packets dropped for want of room.", prm.IBPortCntrsGrpDataLayout.Vl15Dropped),
		counter("port_transmit_wait", "Ticks in which the port had data to send and could not.", prm.IBPortCntrsGrpDataLayout.PortXmitWait),
	},
}
