package emu

import (
	"net/netip"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

// An address vector is struct mlx5_av of Linux's include/linux/mlx5/qp.h.
const (
	avQKey            = 0
	avQP              = 8
	avPriority        = 12
	avSourcePort      = 14
	avMAC             = 20
	avTrafficClass    = 26
	avHopLimit        = 27
	avFlow            = 28
	avGID             = 32
	addressVectorSize = 48

	avExtended = 1 << 31
	useOwnQKey = 1 << 31
)

// Above the source QP in a completion.
const (
	cqeHeaderInBuffer = 1 << 28
	cqeL3Shift        = 24
)

func (c *Card) sendDatagram(q *queuePair, r *request, p *wire.Transport) failure {
	av := r.wqe[segmentSize:][:addressVectorSize]
	destination, flow := be.Uint32(av[avQP:]), be.Uint32(av[avFlow:])
	if destination&avExtended == 0 {
		c.violate("the address vector of the WQE at %d of %v lacks the extended bit", r.index(), q.base())
		return failLocalOperation
	}
	p.Opcode, p.DestQP, p.AckRequest = wire.UD|p.Opcode, destination&mask24, false
	p.DETH = wire.DETH{QKey: be.Uint32(av[avQKey:]), SourceQP: q.number}
	if p.DETH.QKey&useOwnQKey != 0 {
		p.DETH.QKey = q.qkey
	}
	if q.service == serviceGSI {
		p.DETH.SourceQP = gsiNumber
	} else if source := prm.QPC.DethSqpn.Uint32(q.context); source != 0 {
		p.DETH.SourceQP = source
	}
	if c.ib != nil {
		return c.sendByLID(q, av, p)
	}
	route := wire.Route{
		DstMAC: [6]byte(av[avMAC:]), Dst: netip.AddrFrom16([16]byte(av[avGID:])).Unmap(), Priority: av[avPriority] >> 1 & 7,
		TrafficClass: av[avTrafficClass], HopLimit: av[avHopLimit], FlowLabel: flow & 0xfffff, SrcPort: be.Uint16(av[avSourcePort:]),
	}
	if c.completeRoute(&route, int(flow>>20&0xff)) != nil {
		return failLocalOperation
	}
	c.sendPacket(&route, p, false)
	return 0
}

func (c *Card) receiveDatagram(q *queuePair, p *wire.RoCE) {
	// An IPv4 header takes the last 20 of the 40 bytes, and the first are undefined.
	var header [wire.GRHSize]byte
	kind := uint32(prm.CQERoCEL3HeaderTypeIpv6)
	if p.Src.Is4() {
		kind = prm.CQERoCEL3HeaderTypeIpv4
		copy(header[20:], p.IPHeader)
	} else {
		copy(header[:], p.IPHeader)
	}
	var e completion
	be.PutUint32(e[cqeRemoteQP:], cqeHeaderInBuffer|kind<<cqeL3Shift)
	if p.Tagged {
		e[cqeHeaderType] = cqeVLANStripped
		be.PutUint16(e[cqeVLAN:], uint16(p.Priority)<<13|p.VLAN)
	}
	c.deliverDatagram(q, &p.Transport, header[:], &e)
}

// deliverDatagram fills a receive and completes e, in which the link has set its own fields.
func (c *Card) deliverDatagram(q *queuePair, p *wire.Transport, header []byte, e *completion) {
	if p.DETH.QKey != q.qkey {
		c.port.qkeyViolations++
		c.stats.FramesDropped++
		return
	}
	if !c.takeReceive(q) {
		q.counters.count(prm.QueryQCounterOut.OutOfBuffer)
		c.stats.FramesDropped++
		return
	}
	q.arrived = wire.GRHSize + uint64(len(p.Payload))
	switch {
	case q.arrived > q.receive.capacity:
		c.failReceive(q, failLocalLength)
		c.failQP(q)
	case c.fillReceive(q, 0, header) && c.fillReceive(q, wire.GRHSize, p.Payload):
		be.PutUint32(e[cqeRemoteQP:], be.Uint32(e[cqeRemoteQP:])|p.DETH.SourceQP)
		c.completeReceive(q, p, e, nil)
	default:
		c.failQP(q)
	}
}
