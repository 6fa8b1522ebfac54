package port

import (
	"net/netip"
	"slices"
)

// Sources returns the port's IP addresses, or on InfiniBand its GIDs, each at the
// place that a qp.Path's SourceIndex names. Unused places hold the zero Addr.
func (p *Port) Sources() []netip.Addr {
	if ib := p.device.InfiniBand(); ib != nil {
		return slices.Clone(ib.GIDs)
	}
	if p.primary == nil {
		return nil
	}
	sources := make([]netip.Addr, int(max(p.primary.Index, p.linkLocal.Index))+1)
	sources[p.linkLocal.Index], sources[p.primary.Index] = p.linkLocal.IP, p.primary.IP
	return sources
}
