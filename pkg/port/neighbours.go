package port

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/mlx5/mlx5/pkg/hca"
)

// resolve finds the MAC of a host on the link.
func (p *Port) resolve(_ context.Context, ip netip.Addr) (hca.MAC, error) {
	if ip == p.primary.IP || ip == p.linkLocal.IP {
		return p.mac, nil
	}
	if mac, ok := p.config.Neighbours[ip]; ok {
		return mac, nil
	}
	return hca.MAC{}, fmt.Errorf("the MAC address of %v is not known", ip)
}
