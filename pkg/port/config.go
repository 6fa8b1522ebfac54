package port

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// Config holds a port's network settings. Those with a name in brackets can also
// follow the device's name, as in "3b:00.2,addr=192.0.2.7/24,vlan=100". The zero
// value is enough on one LAN.
type Config struct {
	// Addr (addr) is the port's address and its subnet. The port always has the IPv6
	// link-local address of its MAC too, and uses that if it has no other.
	Addr netip.Prefix
	// Gateway (gateway) leads to peers outside the subnet.
	Gateway netip.Addr
	// VLAN (vlan) tags all packets, unless it is 0.
	VLAN uint16
	// MTU (mtu) is the largest IP packet. The default is 1500.
	MTU int
	// MAC (mac) replaces the card's own address.
	MAC hca.MAC
	// DSCP (dscp) and Priority (priority) are the traffic class of connections that name none.
	DSCP, Priority uint8

	// ProbeTime (probe) is how long the port listens for another owner of Addr before it takes
	// it. The default is [DefaultProbeTime]. If negative, or "probe=0", it does not ask.
	ProbeTime time.Duration
	// Neighbours gives the MAC addresses of hosts on the link that are not to be asked for theirs.
	Neighbours map[netip.Addr]hca.MAC

	// NoEthernet (ethernet=off) makes no Ethernet queue or steering rule. The port then
	// answers no ARP or ping, and knows peers only from their endpoints and Neighbours.
	NoEthernet bool

	// Card holds the options of the card itself.
	Card hca.Config
}

// take moves the network settings out of a device name. They replace those in c.
func (c *Config) take(name vfio.Name) error {
	number := func(text string, most uint64) (uint64, error) {
		n, err := strconv.ParseUint(text, 10, 64)
		if err != nil || n > most {
			return 0, fmt.Errorf("%q is not a number from 0 to %d", text, most)
		}
		return n, nil
	}
	for key, text := range name.Settings {
		var (
			n   uint64
			err error
		)
		switch key {
		case "addr":
			if c.Addr, err = netip.ParsePrefix(text); err != nil {
				err = fmt.Errorf("%q is not an address with its prefix length, such as 192.0.2.7/24", text)
			}
		case "gateway":
			if c.Gateway, err = netip.ParseAddr(text); err != nil {
				err = fmt.Errorf("%q is not an IP address", text)
			}
		case "probe":
			if c.ProbeTime, err = time.ParseDuration(text); err != nil || c.ProbeTime < 0 {
				err = fmt.Errorf("%q is not a time such as 500ms", text)
			} else if c.ProbeTime == 0 {
				c.ProbeTime = -1
			}
		case "mac":
			err = c.MAC.UnmarshalText([]byte(text))
		case "ethernet":
			if c.NoEthernet = strings.EqualFold(text, "off"); !c.NoEthernet && !strings.EqualFold(text, "on") {
				err = fmt.Errorf("%q is neither on nor off", text)
			}
		case "vlan":
			n, err = number(text, hca.MaxVLAN)
			c.VLAN = uint16(n)
		case "mtu":
			n, err = number(text, 65535)
			c.MTU = int(n)
		case "dscp":
			n, err = number(text, 63)
			c.DSCP = uint8(n)
		case "priority":
			n, err = number(text, 7)
			c.Priority = uint8(n)
		default:
			continue
		}
		if err != nil {
			return &vfio.SettingError{Key: key, Problem: err.Error()}
		}
		delete(name.Settings, key)
	}
	return nil
}

// class marks packets as ECN-capable, so that a switch can slow us down instead of
// dropping them. Linux leaves that bit to the application.
func (c *Config) class() qp.TrafficClass {
	return qp.TrafficClass{DSCP: c.DSCP, Priority: c.Priority, ECN: qp.ECNCapable}
}

// check finds what can be found before the card is touched.
func (c *Config) check() error {
	ip := c.Addr.Addr()
	switch {
	case c.Addr.IsValid() && (ip.Is4In6() || !ip.IsGlobalUnicast() && !ip.IsLinkLocalUnicast()):
		return &vfio.SettingError{Key: "addr", Problem: fmt.Sprintf("a port cannot have the address %v", ip)}
	case c.Gateway.IsValid() && !c.Addr.IsValid():
		return &vfio.SettingError{Key: "gateway", Problem: "it needs an addr"}
	case c.Gateway.IsValid() && (c.Gateway == ip || c.Gateway.Is4() != ip.Is4() || !c.onLink(c.Gateway)):
		return &vfio.SettingError{Key: "gateway", Problem: fmt.Sprintf("%v is not another host in %v", c.Gateway, c.Addr.Masked())}
	case c.MAC != hca.MAC{} && !c.MAC.Unicast():
		return &vfio.SettingError{Key: "mac", Problem: c.MAC.String() + " is a multicast address"}
	}
	return errors.Join(c.class().Check(), hca.CheckLimit("the priority", c.Priority, 0, 7), hca.CheckLimit("the VLAN id", c.VLAN, 0, hca.MaxVLAN))
}

func (c *Config) onLink(ip netip.Addr) bool {
	return ip.Is6() && ip.IsLinkLocalUnicast() || c.Addr.Contains(ip)
}
