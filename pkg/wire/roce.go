package wire

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

// UDPPort is the destination port of RoCEv2.
const UDPPort = 4791

const (
	ipv4Size    = 20
	maxIPv4Size = 60
	udpSize     = 8
	udp         = uint8(layers.IPProtocolUDP)
)

// Route is what the Ethernet, IP and UDP headers of a RoCEv2 frame say.
type Route struct {
	SrcMAC, DstMAC [6]byte
	Tagged         bool   // whether there is a VLAN tag
	VLAN           uint16 // with Tagged
	Priority       uint8  // with Tagged
	Src, Dst       netip.Addr
	TrafficClass   uint8  // DSCP<<2 | ECN
	HopLimit       uint8  // the TTL of IPv4
	FlowLabel      uint32 // IPv6 only
	ID             uint16 // IPv4 only
	SrcPort        uint16
}

// RoCE is a whole RoCEv2 frame, without the Ethernet checksum.
type RoCE struct {
	Route
	IPHeader []byte // set by Decode
	Transport
}

// Decode reads a frame and checks its ICRC. After [ErrICRC] the fields are filled
// in all the same. The slices in p point into frame.
func (p *RoCE) Decode(frame []byte) error {
	datagram, err := p.decodeRoute(frame)
	if err != nil {
		return err
	}
	if err := p.DecodeFromBytes(datagram[len(p.IPHeader)+udpSize:], gopacket.NilDecodeFeedback); err != nil {
		return err
	}
	if p.ICRC != roceICRC(datagram[:len(datagram)-ICRCSize], len(p.IPHeader)) {
		return ErrICRC
	}
	return nil
}

// decodeRoute returns the IP datagram, without any Ethernet padding.
func (p *RoCE) decodeRoute(frame []byte) ([]byte, error) {
	if len(frame) < 18+ipv4Size {
		return nil, ErrNotRoCE
	}
	p.Route = Route{DstMAC: [6]byte(frame), SrcMAC: [6]byte(frame[6:])}
	kind, ip := layers.EthernetType(be.Uint16(frame[12:])), frame[14:]
	if kind == layers.EthernetTypeDot1Q {
		p.Tagged, p.Priority, p.VLAN = true, ip[0]>>5, be.Uint16(ip)&0xfff
		kind, ip = layers.EthernetType(be.Uint16(ip[2:])), ip[4:]
	}
	var header, total int
	const fragmentBits = 0x3fff
	switch {
	case kind == layers.EthernetTypeIPv4 && ip[0]>>4 == 4 && ip[9] == udp && be.Uint16(ip[6:])&fragmentBits == 0:
		header, total = int(ip[0]&0xf)*4, int(be.Uint16(ip[2:]))
		p.TrafficClass, p.ID, p.HopLimit = ip[1], be.Uint16(ip[4:]), ip[8]
		p.Src, p.Dst = netip.AddrFrom4([4]byte(ip[12:])), netip.AddrFrom4([4]byte(ip[16:]))
	case kind == layers.EthernetTypeIPv6 && ip[0]>>4 == 6 && ip[6] == udp && len(ip) >= GRHSize:
		header, total = GRHSize, GRHSize+int(be.Uint16(ip[4:]))
		p.TrafficClass, p.FlowLabel, p.HopLimit = uint8(be.Uint32(ip)>>20), be.Uint32(ip)&0xfffff, ip[7]
		p.Src, p.Dst = netip.AddrFrom16([16]byte(ip[8:])), netip.AddrFrom16([16]byte(ip[24:]))
	}
	if header < ipv4Size || len(ip) < header+udpSize || be.Uint16(ip[header+2:]) != UDPPort {
		return nil, ErrNotRoCE
	}
	if total > len(ip) || total < header+udpSize {
		return nil, ErrTruncated
	}
	p.IPHeader, p.SrcPort = ip[:header], be.Uint16(ip[header:])
	return ip[:total], nil
}

// Append appends the frame with p.Payload, working out its lengths and checksums.
// It uses IPv4 if both addresses are IPv4 ones. Like a card, it leaves the UDP checksum 0.
func (p *RoCE) Append(b []byte) []byte {
	b = append(append(b, p.DstMAC[:]...), p.SrcMAC[:]...)
	if p.Tagged {
		b = be.AppendUint16(be.AppendUint16(b, uint16(layers.EthernetTypeDot1Q)), uint16(p.Priority)<<13|p.VLAN&0xfff)
	}
	start, length := len(b)+2, uint16(udpSize+p.size())
	if p.Src.Is4() && p.Dst.Is4() {
		b = p.appendIPv4(be.AppendUint16(b, uint16(layers.EthernetTypeIPv4)), length)
	} else {
		ip := GRH{
			TrafficClass: p.TrafficClass, FlowLabel: p.FlowLabel, Length: length,
			Next: udp, HopLimit: p.HopLimit, SGID: p.Src.As16(), DGID: p.Dst.As16(),
		}
		b = ip.appendHeader(be.AppendUint16(b, uint16(layers.EthernetTypeIPv6)))
	}
	header := len(b) - start
	b = be.AppendUint64(b, uint64(p.SrcPort)<<48|UDPPort<<32|uint64(length)<<16)
	b = p.appendBody(b)
	return binary.LittleEndian.AppendUint32(b, roceICRC(b[start:], header))
}

func (r *Route) appendIPv4(b []byte, payload uint16) []byte {
	const dontFragment = 0x40
	src, dst := r.Src.As4(), r.Dst.As4()
	b = be.AppendUint16(be.AppendUint16(append(b, 0x45, r.TrafficClass), ipv4Size+payload), r.ID)
	b = append(append(append(b, dontFragment, 0, r.HopLimit, udp, 0, 0), src[:]...), dst[:]...)
	header := b[len(b)-ipv4Size:]
	be.PutUint16(header[10:], ^Sum(0, header))
	return b
}

// Sum adds b to the ones'-complement sum of IP, TCP and UDP. Only the last piece may have an odd length.
func Sum(sum uint16, b []byte) uint16 {
	total := uint64(sum)
	for ; len(b) >= 4; b = b[4:] {
		total += uint64(be.Uint32(b))
	}
	for i, v := range b {
		total += uint64(v) << (24 - 8*i)
	}
	for total > 0xffff {
		total = total>>16 + total&0xffff
	}
	return uint16(total)
}

// SealRoCE writes the right ICRC into a RoCEv2 frame. The UDP checksum covers the ICRC, so leave it 0.
func SealRoCE(frame []byte) error {
	var p RoCE
	if err := p.Decode(frame); !errors.Is(err, ErrICRC) {
		return err
	}
	datagram, err := p.decodeRoute(frame)
	end := len(datagram) - ICRCSize
	binary.LittleEndian.PutUint32(datagram[end:], roceICRC(datagram[:end], len(p.IPHeader)))
	return err
}

func roceICRC(datagram []byte, header int) uint32 {
	var room [LRHSize + maxIPv4Size + udpSize + BTHSize]byte
	masked := room[:LRHSize+header+udpSize+BTHSize]
	be.PutUint64(masked, ^uint64(0)) // stands for the local route header
	ip := masked[LRHSize:]
	copy(ip, datagram)
	if ip[0]>>4 == 4 {
		ip[1], ip[8], ip[10], ip[11] = 0xff, 0xff, 0xff, 0xff // type of service, TTL, checksum
	} else {
		maskGlobal(ip)
	}
	be.PutUint16(ip[header+6:], 0xffff) // UDP checksum
	return invariantCRC(masked, datagram[len(ip):])
}
