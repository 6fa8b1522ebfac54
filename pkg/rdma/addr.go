package rdma

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

const network = "rdma"

// Addr is one end of a connection. It is a [net.Addr]. To dial one, RoCE needs its IP,
// and InfiniBand its GID or its LID. A MAC or a LID spares the look-up.
type Addr struct {
	qp.Address
	Port uint16
}

// Network returns "rdma".
func (Addr) Network() string { return network }

func (a Addr) String() string {
	host := ""
	if a.IP.IsValid() || a.LID != 0 {
		host = a.Address.String()
	}
	return net.JoinHostPort(host, strconv.Itoa(int(a.Port)))
}

// resolve reads "host:port". No host, or an unspecified address, gives an Addr with no IP.
func resolve(ctx context.Context, p *port.Port, address string) (Addr, error) {
	host, service, err := net.SplitHostPort(strings.TrimSpace(address))
	if err != nil {
		return Addr{}, err
	}
	number, err := strconv.ParseUint(service, 10, 16)
	if err != nil {
		return Addr{}, &net.AddrError{Err: "the port is not a number from 0 to 65535", Addr: address}
	}
	a := Addr{Port: uint16(number)}
	ip, err := netip.ParseAddr(host)
	if err != nil && host != "" {
		found, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
		if err != nil {
			return Addr{}, err
		}
		local, _ := p.Local()
		ip = found[max(0, slices.IndexFunc(found, func(ip netip.Addr) bool { return ip.Unmap().Is4() == local.IP.Is4() }))]
	}
	if ip = ip.Unmap().WithZone(""); !ip.IsUnspecified() {
		a.IP = ip
	}
	return a, nil
}

// failed names the operation and both ends, as package net does.
func failed(op string, local, remote net.Addr, err error) error {
	return &net.OpError{Op: op, Net: network, Source: local, Addr: remote, Err: err}
}
