package qp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Network is what a queue pair needs to know of the network that its card is on. A port.Port is one.
type Network interface {
	// Local returns the port's address, and the most payload that one of its packets can carry.
	Local() (address Address, mtu int)
	// Route finds the way to a peer.
	Route(ctx context.Context, peer Address) (Path, error)
}

// TrafficClass is how a RoCE network treats a connection's packets. Lossless networks
// give RDMA one class, often DSCP 26 and priority 3, and drop it freely in any other.
type TrafficClass struct {
	DSCP     uint8 // 0 to 63
	ECN      ECN
	Priority uint8 // 0 to 7, in the VLAN tag; on InfiniBand the service level, 0 to 15
}

// ECN is the congestion field of a packet's IP header (RFC 3168).
type ECN uint8

// The values of ECN that a sender uses.
const (
	NoECN      ECN = 0
	ECNCapable ECN = 2 // switches may mark the packet, and the cards then slow down
)

// Check returns a [*hca.LimitError] for a field that is out of range.
func (c TrafficClass) Check() error {
	return errors.Join(hca.CheckLimit("DSCP", c.DSCP, 0, 63), hca.CheckLimit("ECN", c.ECN, 0, 3), hca.CheckLimit("Priority", c.Priority, 0, 15))
}

func (c TrafficClass) octet() uint8 { return c.DSCP<<2 | uint8(c.ECN) }

// Path is the way from this port to a peer.
type Path struct {
	// To is the peer, with on Ethernet the MAC of the next hop. On InfiniBand, packets
	// carry a routing header only if it has an IP, which is then the GID.
	To          Address
	SourceIndex uint8 // of our address, in the card's table
	SourceBits  uint8 // on InfiniBand, the low bits of our LID
	MTU         int   // bytes of payload in a packet: 256, 512, 1024, 2048 or 4096
	HopLimit    uint8
	FlowLabel   uint32 // 20 bits; on RoCE it also picks the UDP source port
	Class       TrafficClass
}

const minMTU, maxMTU = 256, 4096

func checkMTU(mtu int) error {
	if mtu < minMTU || mtu > maxMTU || mtu&(mtu-1) != 0 {
		return &hca.FormatError{What: "MTU", Problem: fmt.Sprintf("%d is not 256, 512, 1024, 2048 or 4096", mtu)}
	}
	return nil
}

func (p Path) check() error {
	return errors.Join(checkMTU(p.MTU), p.Class.Check(),
		hca.CheckLimit("FlowLabel", p.FlowLabel, 0, 1<<20-1), hca.CheckLimit("SourceBits", p.SourceBits, 0, 1<<7-1))
}

func (q *pair) endpoint() Endpoint {
	address, mtu := q.config.Network.Local()
	return Endpoint{Address: address, QPN: q.Number(), MTU: mtu}
}

func (q *pair) route(ctx context.Context, peer Endpoint) (Path, error) {
	if err := peer.check(); err != nil {
		return Path{}, err
	}
	path, err := q.config.Network.Route(ctx, peer.Address)
	if q.config.Class != nil {
		path.Class = *q.config.Class
	}
	return path, err
}

// sourcePort folds a flow label into RoCEv2's range of UDP source ports, as
// rdma_flow_label_to_udp_sport does in Linux's include/rdma/ib_verbs.h.
func sourcePort(flowLabel uint32) uint16 { return uint16(flowLabel&0x3fff^flowLabel>>14) | 0xc000 }

// encode fills a queue pair's address path, as mlx5_set_path does in Linux's infiniband/hw/mlx5/qp.c.
func (p Path) encode(ads []byte, infiniBand bool, localQPN, remoteQPN uint32) {
	prm.Ads.VhcaPortNum.Set(ads, portNumber)
	if p.To.IP.IsValid() {
		gid := p.To.IP.As16()
		copy(prm.Ads.RgidRip.Bytes(ads), gid[:])
		prm.Ads.SrcAddrIndex.Set(ads, uint64(p.SourceIndex))
		prm.Ads.HopLimit.Set(ads, uint64(p.HopLimit))
		prm.Ads.Tclass.Set(ads, uint64(p.Class.octet()))
		prm.Ads.FlowLabel.Set(ads, uint64(p.FlowLabel))
	}
	if infiniBand {
		prm.Ads.Rlid.Set(ads, uint64(p.To.LID))
		prm.Ads.Mlid.Set(ads, uint64(p.SourceBits))
		prm.Ads.Grh.SetBool(ads, p.To.IP.IsValid())
		prm.Ads.Sl.Set(ads, uint64(p.Class.Priority))
		return
	}
	label := p.FlowLabel
	if label == 0 { // spread connections over the network's paths, the same way at both ends (rdma_calc_flow_label)
		product := uint64(localQPN) * uint64(remoteQPN)
		product ^= product >> 20
		label = uint32(product^product>>40) & (1<<20 - 1)
	}
	copy(ads[prm.Ads.Rmac4732.Offset/8:], p.To.MAC[:])
	prm.Ads.UDPSport.Set(ads, uint64(sourcePort(label)))
	prm.Ads.EthPrio.Set(ads, uint64(p.Class.Priority&7))
	prm.Ads.DSCP.Set(ads, uint64(p.Class.DSCP))
	prm.Ads.ECN.Set(ads, uint64(p.Class.ECN)) // Linux leaves it to the card's congestion control
}

// addressVector returns struct mlx5_av of Linux's include/linux/mlx5/qp.h, filled as libmlx5 fills it.
func (p Path) addressVector(infiniBand bool, qpn, qkey uint32) (av [48]byte) {
	const extended, global = 1 << 31, 1 << 30
	binary.BigEndian.PutUint32(av[0:], qkey)
	binary.BigEndian.PutUint32(av[8:], extended|qpn)
	route := uint32(p.SourceIndex)<<20 | p.FlowLabel
	if infiniBand {
		av[12], av[13] = p.Class.Priority, p.SourceBits
		binary.BigEndian.PutUint16(av[14:], p.To.LID)
		route |= global
	} else {
		av[12] = p.Class.Priority & 7 << 1
		binary.BigEndian.PutUint16(av[14:], sourcePort(p.FlowLabel))
		copy(av[20:], p.To.MAC[:])
	}
	if p.To.IP.IsValid() {
		av[26], av[27] = p.Class.octet(), p.HopLimit
		binary.BigEndian.PutUint32(av[28:], route)
		*(*[16]byte)(av[32:]) = p.To.IP.As16()
	}
	return av
}
