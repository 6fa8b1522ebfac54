package mad

import "net/netip"

// Positions and masks are those of Linux's core/sa_query.c and ib_sa.h, and for
// node records those of rdma-core's iba_types.h.

// Mask selects the fields of a record that a query must match.
type Mask uint64

// Fields of a [NodeRecord].
const (
	NodeByLID         Mask = 1 << 0
	NodeByType        Mask = 1 << 4
	NodeByGUID        Mask = 1 << 7
	NodeByPortGUID    Mask = 1 << 8
	NodeByDescription Mask = 1 << 14
)

// Fields of a [PathRecord]. MTU, rate and lifetime include their selectors.
const (
	PathByServiceID    Mask = 3 << 0
	PathByDGID         Mask = 1 << 2
	PathBySGID         Mask = 1 << 3
	PathByDLID         Mask = 1 << 4
	PathBySLID         Mask = 1 << 5
	PathByFlowLabel    Mask = 1 << 8
	PathByHopLimit     Mask = 1 << 9
	PathByTrafficClass Mask = 1 << 10
	PathByReversible   Mask = 1 << 11
	PathByNumPaths     Mask = 1 << 12
	PathByPKey         Mask = 1 << 13
	PathByQoSClass     Mask = 1 << 14
	PathBySL           Mask = 1 << 15
	PathByMTU          Mask = 3 << 16
	PathByRate         Mask = 3 << 18
	PathByLifetime     Mask = 3 << 20
)

// Fields of a [MulticastMember]. MTU, rate and lifetime include their selectors.
const (
	MemberByMGID         Mask = 1 << 0
	MemberByPortGID      Mask = 1 << 1
	MemberByQKey         Mask = 1 << 2
	MemberByMLID         Mask = 1 << 3
	MemberByMTU          Mask = 3 << 4
	MemberByTrafficClass Mask = 1 << 6
	MemberByPKey         Mask = 1 << 7
	MemberByRate         Mask = 3 << 8
	MemberByLifetime     Mask = 3 << 10
	MemberBySL           Mask = 1 << 12
	MemberByFlowLabel    Mask = 1 << 13
	MemberByHopLimit     Mask = 1 << 14
	MemberByScope        Mask = 1 << 15
	MemberByJoinState    Mask = 1 << 16
)

// NodeRecord is what the subnet administrator knows of one addressable port.
type NodeRecord struct {
	LID         LID
	Info        NodeInfo
	Description NodeDescription
}

func (*NodeRecord) describe() descriptor { return descriptor{ClassSubnetAdmin, 0x11, 108} }

func (a *NodeRecord) fields(c codec) {
	number(c, &a.LID, 0, 16)
	a.Info.fields(c.from(4))
	a.Description.fields(c.from(44))
}

// PathRecord says how to get from one port to another.
type PathRecord struct {
	ServiceID        uint64
	DGID             netip.Addr
	SGID             netip.Addr
	DLID             LID
	SLID             LID
	RawTraffic       bool
	FlowLabel        uint32
	HopLimit         uint8
	TrafficClass     uint8
	Reversible       bool
	NumPaths         uint8 // in a query: the most paths to return for each pair of ports
	PKey             uint16
	QoSClass         uint16
	SL               uint8
	MTUSelector      Selector
	MTU              MTU
	RateSelector     Selector
	Rate             Rate
	LifetimeSelector Selector
	Lifetime         uint8 // a packet lives at most 4.096 µs << Lifetime
	Preference       uint8
}

func (*PathRecord) describe() descriptor { return descriptor{ClassSubnetAdmin, 0x35, 64} }

func (a *PathRecord) fields(c codec) {
	number(c, &a.ServiceID, 0, 64)
	c.gid(&a.DGID, 64)
	c.gid(&a.SGID, 192)
	number(c, &a.DLID, 320, 16)
	number(c, &a.SLID, 336, 16)
	c.flag(&a.RawTraffic, 352)
	number(c, &a.FlowLabel, 356, 20)
	number(c, &a.HopLimit, 376, 8)
	number(c, &a.TrafficClass, 384, 8)
	c.flag(&a.Reversible, 392)
	number(c, &a.NumPaths, 393, 7)
	number(c, &a.PKey, 400, 16)
	number(c, &a.QoSClass, 416, 12)
	number(c, &a.SL, 428, 4)
	number(c, &a.MTUSelector, 432, 2)
	number(c, &a.MTU, 434, 6)
	number(c, &a.RateSelector, 440, 2)
	number(c, &a.Rate, 442, 6)
	number(c, &a.LifetimeSelector, 448, 2)
	number(c, &a.Lifetime, 450, 6)
	number(c, &a.Preference, 456, 8)
}

// MulticastMember is a port's membership of a multicast group (MCMemberRecord).
type MulticastMember struct {
	MGID             netip.Addr
	PortGID          netip.Addr
	QKey             uint32
	MLID             LID
	MTUSelector      Selector
	MTU              MTU
	TrafficClass     uint8
	PKey             uint16
	RateSelector     Selector
	Rate             Rate
	LifetimeSelector Selector
	Lifetime         uint8
	SL               uint8
	FlowLabel        uint32
	HopLimit         uint8
	Scope            uint8
	JoinState        uint8 // 1 full member, 2 non-member, 4 send-only non-member
	ProxyJoin        bool
}

func (*MulticastMember) describe() descriptor { return descriptor{ClassSubnetAdmin, 0x38, 52} }

func (a *MulticastMember) fields(c codec) {
	c.gid(&a.MGID, 0)
	c.gid(&a.PortGID, 128)
	number(c, &a.QKey, 256, 32)
	number(c, &a.MLID, 288, 16)
	number(c, &a.MTUSelector, 304, 2)
	number(c, &a.MTU, 306, 6)
	number(c, &a.TrafficClass, 312, 8)
	number(c, &a.PKey, 320, 16)
	number(c, &a.RateSelector, 336, 2)
	number(c, &a.Rate, 338, 6)
	number(c, &a.LifetimeSelector, 344, 2)
	number(c, &a.Lifetime, 346, 6)
	number(c, &a.SL, 352, 4)
	number(c, &a.FlowLabel, 356, 20)
	number(c, &a.HopLimit, 376, 8)
	number(c, &a.Scope, 384, 4)
	number(c, &a.JoinState, 388, 4)
	c.flag(&a.ProxyJoin, 392)
}
