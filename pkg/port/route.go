package port

import (
	"cmp"
	"context"
	"fmt"
	"math/bits"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

const (
	hopLimit = 64
	// roceOverhead is what Linux takes off the IP MTU to find RoCE's: the longest IP,
	// UDP and transport headers, and the ICRC (iboe_get_mtu in include/rdma/ib_addr.h).
	roceOverhead = 96
	maxPayload   = 4096
)

// ethernet is the port's place on an Ethernet network.
type ethernet struct {
	mac                hca.MAC
	payload            int          // the most in one RoCE packet
	linkLocal, primary *hca.Address // the same, if no other is set; nil without RoCE
	linkSeen           atomic.Bool

	raw     *eth.Interface // nil if the function has none
	host    *host
	workers sync.WaitGroup // the host's, which end with the card
}

func (p *Port) startEthernet(ctx context.Context) error {
	c := &p.config
	if c.MAC != (hca.MAC{}) {
		if err := p.device.SetMAC(ctx, c.MAC); err != nil {
			return err
		}
	}
	if c.MTU != 0 {
		if err := p.device.SetMTU(ctx, c.MTU); err != nil {
			return err
		}
	}
	c.MAC, c.MTU = p.device.MAC(), p.device.MTU()
	p.mac, p.payload = c.MAC, min(1<<(bits.Len(uint(c.MTU-roceOverhead))-1), maxPayload)
	if p.device.Capabilities().RoCE {
		if err := p.addAddresses(ctx); err != nil {
			return err
		}
	}
	return p.startHost(ctx)
}

func (p *Port) addAddresses(ctx context.Context) (err error) {
	c := &p.config
	if p.linkLocal, err = p.device.AddAddress(ctx, LinkLocal(p.mac), c.VLAN); err != nil {
		return err
	}
	if p.primary = p.linkLocal; c.Addr.IsValid() && c.Addr.Addr() != p.linkLocal.IP {
		p.primary, err = p.device.AddAddress(ctx, c.Addr.Addr(), c.VLAN)
	}
	return err
}

// LinkLocal returns the IPv6 link-local address of a MAC (RFC 4291, appendix A).
func LinkLocal(m hca.MAC) netip.Addr {
	return netip.AddrFrom16([16]byte{0xfe, 0x80, 8: m[0] ^ 2, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]})
}

// Local returns the address at which peers reach the port, and the most payload in one of its packets.
func (p *Port) Local() (address qp.Address, mtu int) {
	if ib := p.device.InfiniBand(); ib != nil {
		return qp.Address{IP: ib.GIDs[0], LID: ib.LID}, ib.MTU
	}
	address.MAC = p.mac
	if p.primary != nil {
		address.IP = p.primary.IP
	}
	return address, p.payload
}

// RouteError says why a peer cannot be reached.
type RouteError struct {
	From, To qp.Address
	Problem  string
	// Err is the cause, if the settings are not: [ErrNoAnswer], [hca.ErrLinkDown] or a [*ConflictError], for instance.
	Err error
}

// Unwrap returns Err.
func (e *RouteError) Unwrap() error { return e.Err }

func (e *RouteError) Error() string {
	return fmt.Sprintf("no route from %v to %v: %s", e.From, e.To, e.Problem)
}

// Route finds the way to a peer. The first call waits for the link, for up to [hca.LinkTimeout].
func (p *Port) Route(ctx context.Context, peer qp.Address) (qp.Path, error) {
	if p.device.InfiniBand() != nil {
		return p.routeInfiniBand(ctx, peer)
	}
	if p.primary == nil {
		return qp.Path{}, &hca.UnsupportedError{Feature: "RoCE on this function"}
	}
	peer.IP = peer.IP.Unmap().WithZone("")
	refuse := func(problem string) (qp.Path, error) {
		local, _ := p.Local()
		return qp.Path{}, &RouteError{From: local, To: peer, Problem: problem}
	}
	source, nextHop := p.primary, peer.IP
	switch {
	case !peer.IP.IsGlobalUnicast() && !peer.IP.IsLinkLocalUnicast():
		return refuse("the peer has no unicast IP address")
	case peer.IP.Is4() != source.IP.Is4() && (peer.IP.Is4() || peer.MAC.Unicast()):
		// A peer that gave us its endpoint has been given our primary address, and expects that.
		return refuse("one is IPv4 and the other IPv6: give both ports an addr of the same kind, or neither")
	case peer.IP.Is4() != source.IP.Is4() && !peer.IP.IsLinkLocalUnicast():
		return refuse("the port has no IPv6 addr")
	case peer.IP.Is4() != source.IP.Is4():
		source = p.linkLocal
	case p.config.onLink(peer.IP):
	case p.config.Gateway.IsValid():
		nextHop, peer.MAC = p.config.Gateway, hca.MAC{}
	default:
		return refuse("the peer is outside the port's subnet, and there is no gateway")
	}

	if peer.IP != source.IP { // a card can talk to itself without a cable
		if err := p.awaitNetwork(ctx); err != nil {
			return qp.Path{}, p.unreachable(peer, err)
		}
	}
	if !peer.MAC.Unicast() {
		var err error
		if peer.MAC, err = p.host.resolve(ctx, source.IP, nextHop); err != nil {
			return qp.Path{}, p.unreachable(peer, err)
		}
	}
	return qp.Path{To: peer, SourceIndex: source.Index, MTU: p.payload, HopLimit: hopLimit, Class: p.config.class()}, nil
}

// unreachable blames the card if that has failed or been closed, since then nobody can answer.
func (p *Port) unreachable(peer qp.Address, cause error) error {
	local, _ := p.Local()
	cause = cmp.Or(p.device.Err(), cause)
	return &RouteError{local, peer, cause.Error(), cause}
}

// awaitNetwork returns once the port has a link, and the right to its address.
func (p *Port) awaitNetwork(ctx context.Context) error {
	if p.linkSeen.Load() {
		return nil
	}
	if err := p.device.WaitLink(ctx); err != nil {
		return err
	}
	err := p.host.claim.await(ctx)
	p.linkSeen.Store(err == nil)
	return err
}
