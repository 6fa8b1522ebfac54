package rdma

import (
	"net/netip"
	"testing"

	"github.com/mlx5/mlx5/pkg/port"
)

// The server has no way back to the client's global address.
func TestLinkLocalIsDialledFromLinkLocal(t *testing.T) {
	n := newPair(t, port.Config{Addr: netip.MustParsePrefix("2001:db8::1/64")})
	l := listen(t, n.server, patient)
	to := netip.AddrPortFrom(port.LinkLocal(n.server.Config().MAC), l.Addr().Port)
	client, server := connectTo(t, n.client, patient, l, to.String())
	if want := port.LinkLocal(n.client.Config().MAC); client.LocalAddr().IP != want || server.RemoteAddr().IP != want {
		t.Errorf("dialled from %v, seen as %v", client.LocalAddr(), server.RemoteAddr())
	}
	check(t, client.Close())
	check(t, server.Close())
}
