package port

import (
	"bytes"
	"context"
	"net/netip"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// startInfiniBand opens QP0 at once, since the port may not go active until we relay the subnet manager's requests.
func (p *Port) startInfiniBand(ctx context.Context) error {
	c := &p.config
	for key, set := range map[string]bool{"addr": c.Addr.IsValid(), "vlan": c.VLAN != 0, "mtu": c.MTU != 0, "mac": c.MAC != hca.MAC{}} {
		if set {
			return &vfio.SettingError{Key: key, Problem: "it is for Ethernet, and this port is InfiniBand, which its subnet manager sets up"}
		}
	}
	_, err := p.Management(ctx)
	return err
}

// awaitLID returns once an InfiniBand port is active, so that an endpoint made afterwards has its LID.
func (p *Port) awaitLID(ctx context.Context) error {
	if ib := p.device.InfiniBand(); ib != nil && !ib.Active() {
		return p.device.WaitLink(ctx)
	}
	return nil
}

// routeInfiniBand takes a peer's LID at its word, as the verbs tools do. For a peer
// known only by its GID, it asks the subnet administrator.
func (p *Port) routeInfiniBand(ctx context.Context, peer qp.Address) (qp.Path, error) {
	if err := p.awaitLID(ctx); err != nil {
		return qp.Path{}, err
	}
	ib := p.device.InfiniBand()
	refuse := func(problem string) (qp.Path, error) {
		local, _ := p.Local()
		return qp.Path{}, &RouteError{From: local, To: peer, Problem: problem}
	}
	path := qp.Path{To: qp.Address{LID: peer.LID}, MTU: ib.MTU, HopLimit: hopLimit, Class: qp.TrafficClass{Priority: p.config.Priority}}
	hasGID := peer.IP.Is6() && !peer.IP.Is4In6()
	switch {
	case peer.MAC != hca.MAC{} || peer.IP.IsValid() && !hasGID:
		return refuse("the peer is on Ethernet, and this port is InfiniBand")
	case peer.LID > uint16(mad.MaxUnicastLID) || peer.LID == 0 && !hasGID:
		return refuse("the peer has no unicast LID, and no GID to find one by")
	case ib.NeedsGRH && !hasGID:
		return refuse("this function can reach peers only by their GID")
	}
	remote := hasGID && !sameSubnet(peer.IP, ib.GIDs[0])
	if ib.NeedsGRH || remote {
		path.To.IP = peer.IP.WithZone("")
	}
	if peer.LID != 0 && !remote {
		return path, nil
	}
	agent, err := p.Management(ctx)
	if err != nil {
		return qp.Path{}, err
	}
	record, err := mad.NewClient(agent, mad.Options{Window: 1}).Path(ctx, peer.IP)
	if ctx.Err() != nil {
		return qp.Path{}, context.Cause(ctx)
	} else if err != nil {
		return qp.Path{}, p.unreachable(peer, err)
	}
	path.To.LID, path.MTU, path.FlowLabel = uint16(record.DLID), min(ib.MTU, record.MTU.Bytes()), record.FlowLabel
	path.Class = qp.TrafficClass{Priority: record.SL, DSCP: record.TrafficClass >> 2, ECN: qp.ECN(record.TrafficClass & 3)}
	return path, nil
}

func sameSubnet(a, b netip.Addr) bool { return bytes.Equal(prefixOf(a), prefixOf(b)) }

func prefixOf(gid netip.Addr) []byte {
	b := gid.As16()
	return b[:8]
}

// administratorGID is where every subnet has its administrator (IB_SA_WELL_KNOWN_GUID in Linux's ib_verbs.h).
func administratorGID(member netip.Addr) netip.Addr {
	gid := [16]byte{8: 0x02, 15: 0x02}
	copy(gid[:], prefixOf(member))
	return netip.AddrFrom16(gid)
}
