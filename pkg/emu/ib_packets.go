package emu

import (
	"cmp"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

// Cards share the Ethernet cards' cables. Each InfiniBand packet travels whole, with
// its CRCs, behind an Ethernet header whose addresses are made from its LIDs.
const (
	infiniBandType = 0x88b5 // IEEE 802's first type for local experiments

	serviceSMI      = prm.QPStQp0
	managementLane  = 15
	permissiveLID   = 0xffff
	firstMulticast  = 0xc000
	fullMember      = 0x8000
	avServiceLevel  = avPriority
	avPathBits      = 13
	avLID           = avSourcePort
	avGlobal        = 1 << 30
	cqePathBits     = 17
	cqeSourceLID    = 22
	cqeServiceShift = 24
)

func appendLIDAsMAC(b []byte, lid uint16) []byte {
	if lid == 0 || lid >= firstMulticast {
		return append(b, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff)
	}
	return be.AppendUint16(append(b, 2, 0, 'I', 'B'), lid)
}

func appendInfiniBand(b []byte, p *wire.InfiniBand) []byte {
	b = appendLIDAsMAC(appendLIDAsMAC(b, p.LRH.DLID), p.LRH.SLID)
	return p.Append(be.AppendUint16(b, infiniBandType))
}

// lidRoute is the way to an InfiniBand peer.
type lidRoute struct {
	lid             uint16
	level, pathBits uint8
	global          bool
	gid             [16]byte
	class, hops     uint8
	flow            uint32
}

func (c *Card) readLIDPath(q *queuePair, path []byte) error {
	q.loopback = prm.Ads.Fl.Bool(path)
	q.lidRoute = lidRoute{
		lid: uint16(prm.Ads.Rlid.Get(path)), level: uint8(prm.Ads.Sl.Get(path)), pathBits: uint8(prm.Ads.Mlid.Get(path)),
		global: prm.Ads.Grh.Bool(path), gid: [16]byte(prm.Ads.RgidRip.Bytes(path)),
		class: uint8(prm.Ads.Tclass.Get(path)), hops: uint8(prm.Ads.HopLimit.Get(path)), flow: prm.Ads.FlowLabel.Uint32(path),
	}
	if q.loopback {
		return nil
	}
	return cmp.Or(within(prm.Ads.Rlid, path, 1, firstMulticast-1), within(prm.Ads.SrcAddrIndex, path, 0, 0),
		within(prm.Ads.UDPSport, path, 0, 0), within(prm.Ads.Rmac4732, path, 0, 0), within(prm.Ads.Rmac310, path, 0, 0))
}

// sendByLID is the InfiniBand half of sendDatagram.
func (c *Card) sendByLID(q *queuePair, av []byte, p *wire.Transport) failure {
	flow := be.Uint32(av[avFlow:])
	route := lidRoute{
		lid: be.Uint16(av[avLID:]), level: av[avServiceLevel] & 0xf, pathBits: av[avPathBits] & 0x7f,
		global: flow&avGlobal != 0, gid: [16]byte(av[avGID:]), class: av[avTrafficClass], hops: av[avHopLimit], flow: flow & 0xfffff,
	}
	if q.service == serviceSMI {
		p.DETH = wire.DETH{}
		if p.DestQP != 0 || route.global {
			c.violate("QP0 sent to QP %#x, or with a global route header", p.DestQP)
			return failLocalOperation
		}
	}
	c.sendInfiniBand(q, &route, p)
	return 0
}

func (c *Card) partition(q *queuePair) uint16 {
	return c.ib.pkeys[inPath(prm.Ads.PkeyIndex).Get(q.context)]
}

func (c *Card) sendInfiniBand(q *queuePair, route *lidRoute, t *wire.Transport) {
	ib := c.ib
	lmc := portLMC.Get(ib.portInfo[:])
	p := wire.InfiniBand{Transport: *t, LRH: wire.LRH{
		SL: route.level, DLID: route.lid, SLID: uint16(portLID.Get(ib.portInfo[:]) | uint64(route.pathBits)&(1<<lmc-1)),
	}}
	p.PKey, p.Migrated = c.partition(q), true
	if route.global {
		p.LRH.Next = wire.NextGlobal
		p.GRH = wire.GRH{TrafficClass: route.class, FlowLabel: route.flow, HopLimit: route.hops, SGID: ib.gid(), DGID: route.gid}
	}
	switch {
	case q.loopback:
		c.frame = appendInfiniBand(c.frame[:0], &p)
		c.inbox.push(c.frame, forced)
	case q.service == serviceSMI:
		p.LRH.VL, p.PKey = managementLane, defaultPKey
		c.emit(&p)
	case c.port.up && portState.Get(ib.portInfo[:]) == portActive && len(p.Payload) <= 128<<portMTU.Get(ib.portInfo[:]):
		c.emit(&p)
	default:
		c.stats.FramesDropped++
	}
}

// emit sends a packet from the port.
func (c *Card) emit(p *wire.InfiniBand) {
	if p.LRH.DLID == permissiveLID {
		p.LRH.SLID = permissiveLID
	}
	c.frame = appendInfiniBand(c.frame[:0], p)
	if !c.mayTransmit(c.frame) {
		return
	}
	c.portCounts.vport[sent][rdmaTraffic].add(c.frame[ethernetHeader:])
	m := managementIn(p)
	switch ib := c.ib; {
	case m != nil && ib.simulator != nil && m[madClass] != classConnection:
		ib.simulator.send(p)
	case ib.owns(p.LRH.DLID):
		c.inbox.push(c.frame, looped)
	case m != nil && ib.managed && c.passStandIn(p, m):
	default:
		c.transmit(c.frame)
	}
}

func (ib *infiniBand) owns(lid uint16) bool {
	own, lmc := portLID.Get(ib.portInfo[:]), portLMC.Get(ib.portInfo[:])
	return own != 0 && uint64(lid)>>lmc == own>>lmc
}

// receiveInfiniBand reports whether a frame was a packet for this port.
func (c *Card) receiveInfiniBand(frame []byte, from origin) bool {
	var p wire.InfiniBand
	ib := c.ib
	if be.Uint16(frame[ethernetHeader-2:]) != infiniBandType || p.Decode(frame[ethernetHeader:]) != nil || p.Version != 0 {
		return false
	}
	management := p.LRH.VL == managementLane
	if from != forced && !ib.owns(p.LRH.DLID) && (!management || p.LRH.DLID != permissiveLID) {
		return false
	}
	c.portCounts.vport[received][rdmaTraffic].add(frame[ethernetHeader:])
	m, q := managementIn(&p), c.qps.items[p.DestQP]
	switch {
	case management != (p.DestQP == 0):
		return false
	case management:
		return m != nil && c.receiveSubnetManagement(&p, m)
	case from != forced && portState.Get(ib.portInfo[:]) < portArmed, p.LRH.Next == wire.NextGlobal && p.GRH.DGID != ib.gid():
		return false
	case p.DestQP == gsiNumber:
		return c.receiveGeneralManagement(&p, m)
	case q == nil || q.service == serviceGSI || q.service == serviceSMI || !mayTalk(p.PKey, c.partition(q)):
		return false
	case q.datagram():
		return c.deliverByLID(q, &p)
	case q.loopback != (from == forced) || !q.loopback && p.LRH.SLID != q.lidRoute.lid:
		return false
	}
	return c.receiveConnected(q, &p.Transport)
}

// mayTalk reports whether two P_Keys are of one partition, and not both of its limited members.
func mayTalk(a, b uint16) bool {
	return a&^fullMember != 0 && (a^b)&^fullMember == 0 && (a|b)&fullMember != 0
}

func (c *Card) receiveGeneralManagement(p *wire.InfiniBand, m *datagram) bool {
	if !slices.ContainsFunc(c.ib.pkeys[:], func(own uint16) bool { return mayTalk(own, p.PKey) }) {
		return false
	}
	if m != nil && m[madClass] == classPerformance && m.asks() && !c.config.DriverRelays {
		c.answerPerformance(m)
		c.emit(answerTo(p, m))
		return true
	}
	return c.deliverByLID(c.gsi, p)
}

func (c *Card) deliverByLID(q *queuePair, p *wire.InfiniBand) bool {
	if q == nil || q.state != stateRTR && q.state != stateRTS || p.Opcode.Headers()&wire.HasDETH == 0 {
		return false
	}
	var (
		header [wire.GRHSize]byte
		e      completion
	)
	flags := uint32(p.LRH.SL) << cqeServiceShift
	if copy(header[:], p.GRH.Contents) > 0 {
		flags |= cqeHeaderInBuffer
	}
	be.PutUint32(e[cqeRemoteQP:], flags)
	be.PutUint16(e[cqeSourceLID:], p.LRH.SLID)
	e[cqePathBits] = byte(p.LRH.DLID) & (1<<portLMC.Get(c.ib.portInfo[:]) - 1)
	if q.service == serviceSMI {
		p.DETH.QKey = q.qkey // which QP0 does not check
	}
	c.deliverDatagram(q, &p.Transport, header[:], &e)
	return true
}
