package emu

import (
	"cmp"
	"errors"
	"net/netip"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

const (
	defaultPKey = 0xffff
)

// An address is an entry of the GID table.
type address struct {
	entry  []byte
	usable bool // RoCEv2; Linux also fills in entries for version 1
	ip     netip.Addr
	mac    [6]byte
	tagged bool
	vlan   uint16
}

func init() {
	register(prm.CmdOpSetRoCEAddress, prm.SetRoCEAddressIn.Layout, prm.SetRoCEAddressOut.Layout, (*Card).setAddress)
	register(prm.CmdOpQueryRoCEAddress, prm.QueryRoCEAddressIn.Layout, prm.QueryRoCEAddressOut.Layout, func(c *Card, cmd *command) error {
		copy(prm.QueryRoCEAddressOut.RoCEAddress.Bytes(cmd.out), c.address(prm.QueryRoCEAddressIn.RoCEAddressIndex.Int(cmd.in)).entry)
		return within(prm.QueryRoCEAddressIn.RoCEAddressIndex, cmd.in, 0, c.roceCap(prm.RoCECap.RoCEAddressTableSize)-1)
	})
}

func (c *Card) roceCap(f field) uint64 { return f.Get(c.caps[capRoCE]) }

// macAt reads a MAC address that the header splits in two, given its first part.
func macAt(high field, b []byte) [6]byte { return [6]byte(b[high.Offset/8:]) }

func (c *Card) setAddress(cmd *command) error {
	entry, index := prm.SetRoCEAddressIn.RoCEAddress.Bytes(cmd.in), prm.SetRoCEAddressIn.RoCEAddressIndex.Int(cmd.in)
	a := address{
		entry: entry, ip: netip.AddrFrom16([16]byte(prm.RoCEAddrLayout.SourceL3Address.Bytes(entry))).Unmap(),
		mac:    macAt(prm.RoCEAddrLayout.SourceMAC4732, entry),
		tagged: prm.RoCEAddrLayout.VLANValid.Bool(entry), vlan: uint16(prm.RoCEAddrLayout.VLANID.Get(entry)),
	}
	version := prm.RoCEAddrLayout.RoCEVersion.Get(entry)
	a.usable = version == prm.RoCEVersion2 && !a.ip.IsUnspecified()
	err := cmp.Or(within(prm.SetRoCEAddressIn.RoCEAddressIndex, cmd.in, 0, c.roceCap(prm.RoCECap.RoCEAddressTableSize)-1),
		within(prm.SetRoCEAddressIn.VhcaPortNum, cmd.in, 0, c.capability(prm.CmdHCACap.NumVhcaPorts)),
		need(c.roceCap(prm.RoCECap.RoCEVersion)>>version&1 != 0, "the card does not offer roce_version %d", version),
		need(!a.usable || a.ip.Is4() == (prm.RoCEAddrLayout.RoCEL3Type.Get(entry) == prm.RoCEL3TypeIpv4), "roce_l3_type does not suit %v", a.ip))
	if err != nil {
		return err
	}
	if missing := index + 1 - len(c.port.addresses); missing > 0 {
		c.port.addresses = append(c.port.addresses, make([]address, missing)...)
	}
	c.port.addresses[index] = a
	return nil
}

func (c *Card) address(index int) *address {
	if index < len(c.port.addresses) {
		return &c.port.addresses[index]
	}
	return &address{}
}

// completeRoute fills in the source of a route, and checks what the driver gave of it.
func (c *Card) completeRoute(route *wire.Route, index int) error {
	a := c.address(index)
	route.SrcMAC, route.Src, route.Tagged, route.VLAN = a.mac, a.ip, a.tagged, a.vlan
	switch {
	case !c.port.roce:
		return refuse(badParameter, "roce_en is off")
	case !a.usable:
		return refuse(badParameter, "entry %d of the address table holds no RoCEv2 address", index)
	case a.ip.Is4() != route.Dst.Is4():
		return refuse(badParameter, "%v cannot reach %v", a.ip, route.Dst)
	case uint64(route.SrcPort) < c.roceCap(prm.RoCECap.RRoCEMinSrcUDPPort):
		return refuse(badParameter, "UDP source port %d is out of range", route.SrcPort)
	}
	return nil
}

func (c *Card) readPath(q *queuePair, path []byte) error {
	if c.ib != nil {
		return c.readLIDPath(q, path)
	}
	// Linux's and rdma-core's own queues set nothing else in such a path.
	if q.loopback = prm.Ads.Fl.Bool(path); q.loopback {
		offered := prm.RoCECap.FlRCQPWhenRoCEDisabled
		if c.port.roce {
			offered = prm.RoCECap.FlRCQPWhenRoCEEnabled
		}
		return need(c.roceCap(offered) != 0, "the card does not offer %s", offered.Name)
	}
	q.routeIndex = prm.Ads.SrcAddrIndex.Int(path)
	q.route = wire.Route{
		DstMAC: macAt(prm.Ads.Rmac4732, path), Dst: netip.AddrFrom16([16]byte(prm.Ads.RgidRip.Bytes(path))).Unmap(),
		Priority: uint8(prm.Ads.EthPrio.Get(path)), TrafficClass: uint8(prm.Ads.DSCP.Get(path)<<2 | prm.Ads.ECN.Get(path)),
		HopLimit: uint8(prm.Ads.HopLimit.Get(path)), FlowLabel: prm.Ads.FlowLabel.Uint32(path), SrcPort: uint16(prm.Ads.UDPSport.Get(path)),
	}
	return cmp.Or(within(prm.Ads.Rlid, path, 0, 0), within(prm.Ads.Mlid, path, 0, 0), within(prm.Ads.Grh, path, 0, 0),
		c.completeRoute(&q.route, q.routeIndex))
}

// sendToPeer sends a packet of a connection.
func (c *Card) sendToPeer(q *queuePair, p *wire.Transport) {
	p.DestQP = q.remote
	switch {
	case c.ib != nil:
		c.sendInfiniBand(q, &q.lidRoute, p)
	case q.loopback:
		c.sendPacket(&wire.Route{}, p, true)
	case c.port.roce && c.address(q.routeIndex).ip == q.route.Src:
		c.sendPacket(&q.route, p, false)
	}
}

func (c *Card) sendPacket(route *wire.Route, p *wire.Transport, forcedLoopback bool) {
	packet := wire.RoCE{Route: *route, Transport: *p}
	packet.PKey, packet.Migrated = defaultPKey, true
	c.frame = packet.Append(c.frame[:0])
	switch {
	case forcedLoopback:
		c.inbox.push(c.frame, forced)
	case c.mayTransmit(c.frame):
		c.portCounts.vport[sent][rdmaTraffic].add(c.frame)
		if c.ownsMAC(route.DstMAC) {
			c.inbox.push(c.frame, looped)
		} else {
			c.transmit(c.frame)
		}
	}
}

// receiveRoCE reports whether a frame was for the card's RDMA half.
func (c *Card) receiveRoCE(frame []byte, from origin) bool {
	var p wire.RoCE
	err := p.Decode(frame)
	if errors.Is(err, wire.ErrNotRoCE) || from != forced && !c.isRoCEDestination(&p.Route) {
		return false
	}
	if errors.Is(err, wire.ErrICRC) {
		c.portCounts.wrongICRC++
	}
	c.portCounts.vport[received][rdmaTraffic].add(frame)
	q := c.qps.items[p.DestQP]
	if p.DestQP == gsiNumber {
		q = c.gsi
	}
	switch opcode := p.Opcode; {
	case err != nil || q == nil || q.state != stateRTR && q.state != stateRTS || p.Version != 0 || p.PKey|0x8000 != defaultPKey:
		c.stats.FramesDropped++
	case opcode == wire.CongestionNotification:
	case q.datagram() && opcode.Headers()&wire.HasDETH != 0:
		c.receiveDatagram(q, &p)
	case q.loopback != (from == forced), !q.loopback && (p.Src != q.route.Dst || p.Dst != q.route.Src), !c.receiveConnected(q, &p.Transport):
		c.stats.FramesDropped++
	}
	return true
}

// receiveConnected reports whether a packet from q's peer is one that q can take.
func (c *Card) receiveConnected(q *queuePair, p *wire.Transport) bool {
	c.midMessage = !p.Opcode.Last()
	switch opcode := p.Opcode; {
	case q.state != stateRTR && q.state != stateRTS, q.service != serviceRC, opcode.Service() != wire.RC && kindOf(opcode) != atomicRequest:
		return false
	case wire.ReadResponseFirst <= opcode && opcode <= wire.AtomicAcknowledge:
		c.handleResponse(q, p)
	default:
		c.handleRequest(q, p)
	}
	return true
}

func (c *Card) isRoCEDestination(route *wire.Route) bool {
	if !c.port.roce || !c.ownsMAC(route.DstMAC) {
		return false
	}
	for i := range c.port.addresses {
		// A tag with VLAN 0 only carries a priority.
		if a := &c.port.addresses[i]; a.usable && a.ip == route.Dst && a.mac == route.DstMAC && (a.tagged && a.vlan == route.VLAN || !a.tagged && route.VLAN == 0) {
			return true
		}
	}
	return false
}
