package emu

import (
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/wire"
)

const (
	protocolTCP = byte(layers.IPProtocolTCP)
	protocolUDP = byte(layers.IPProtocolUDP)

	vlanTagSize = 4
	ipv4Header  = 20
	ipv6Header  = 40
	tcpHeader   = 20
	udpHeader   = 8
	tcpFlags    = 13
)

// headers is what the card's parser finds in a frame. Its slices point into the frame.
type headers struct {
	frame     []byte
	tag       layers.EthernetType // of the outer VLAN tag, or 0
	etherType layers.EthernetType

	version        int // of IP, or 0
	ip             []byte
	source, target []byte
	protocol       byte
	fragment       bool

	transport []byte // a whole TCP or UDP header, with what follows it
}

func isVLAN(t layers.EthernetType) bool {
	return t == layers.EthernetTypeDot1Q || t == layers.EthernetTypeQinQ
}

func isOptions(protocol byte) bool {
	return protocol == byte(layers.IPProtocolIPv6HopByHop) || protocol == byte(layers.IPProtocolIPv6Destination)
}

// parseHeaders takes a frame of at least an Ethernet header.
func parseHeaders(frame []byte) headers {
	h, rest := headers{frame: frame, etherType: layers.EthernetType(be.Uint16(frame[12:]))}, frame[ethernetHeader:]
	for tags := 0; tags < 2 && isVLAN(h.etherType) && len(rest) >= vlanTagSize; tags++ {
		if tags == 0 {
			h.tag = h.etherType
		}
		h.etherType, rest = layers.EthernetType(be.Uint16(rest[2:])), rest[vlanTagSize:]
	}
	var header, total int
	switch {
	case h.etherType == layers.EthernetTypeIPv4 && len(rest) >= ipv4Header && rest[0]>>4 == 4:
		if header, total = int(rest[0]&0xf)*4, int(be.Uint16(rest[2:])); header < ipv4Header || header > len(rest) {
			return h
		}
		h.version, h.source, h.target, h.protocol, h.fragment = 4, rest[12:16], rest[16:20], rest[9], be.Uint16(rest[6:])&0x3fff != 0
	case h.etherType == layers.EthernetTypeIPv6 && len(rest) >= ipv6Header && rest[0]>>4 == 6:
		header, total = ipv6Header, ipv6Header+int(be.Uint16(rest[4:]))
		h.version, h.source, h.target, h.protocol = 6, rest[8:24], rest[24:40], rest[6]
		// A card matches the protocol that follows extension headers (DPDK, doc/guides/nics/mlx5.rst).
		for isOptions(h.protocol) && header+2 <= len(rest) && header+8*(1+int(rest[header+1])) <= min(total, len(rest)) {
			h.protocol, header = rest[header], header+8*(1+int(rest[header+1]))
		}
		h.fragment = h.protocol == byte(layers.IPProtocolIPv6Fragment)
	default:
		return h
	}
	h.ip = rest[:min(max(total, header), len(rest))]
	if payload := h.ip[header:]; !h.fragment && (h.protocol == protocolTCP && len(payload) >= tcpHeader || h.protocol == protocolUDP && len(payload) >= udpHeader) {
		h.transport = payload
	}
	return h
}

func (h *headers) ipv4Header() []byte { return h.ip[:h.ip[0]&0xf*4] }

func (h *headers) transportChecksum() []byte {
	if h.protocol == protocolTCP {
		return h.transport[16:18]
	}
	return h.transport[6:8]
}

// transportSum includes the pseudo-header.
func (h *headers) transportSum() uint16 {
	sum := wire.Sum(wire.Sum(uint16(h.protocol), h.source), h.target)
	return wire.Sum(wire.Sum(sum, []byte{byte(len(h.transport) >> 8), byte(len(h.transport))}), h.transport)
}

// fillChecksums does what the flags of an Ethernet segment ask, whatever the fields held.
func (h *headers) fillChecksums(flags byte) {
	if flags&prm.EthWQEL3Csum != 0 && h.version == 4 {
		clear(h.ip[10:12])
		be.PutUint16(h.ip[10:], ^wire.Sum(0, h.ipv4Header()))
	}
	if flags&prm.EthWQEL4Csum != 0 && h.transport != nil {
		clear(h.transportChecksum())
		sum := ^h.transportSum()
		if sum == 0 && h.protocol == protocolUDP { // 0 would mean that there is none
			sum = 0xffff
		}
		be.PutUint16(h.transportChecksum(), sum)
	}
}

// In a completion's header type: MLX5_CQE_L3_HDR_TYPE in rdma-core's mlx5dv.h, and DPDK's mlx5_prm.h.
const (
	cqeVLANStripped = 1 << 0
	cqeIPv6         = 1 << 2
	cqeIPv4         = 2 << 2
	cqeL4Shift      = 4
	cqeFragment     = 1 << 7
)

// describe reports the headers and their checksums in a completion.
func (h *headers) describe(e *completion) {
	e[cqeChecks] = prm.CQEL2Ok
	if h.version == 0 {
		return
	}
	be.PutUint16(e[cqeChecksum:], wire.Sum(0, h.ip))
	if e[cqeHeaderType] = cqeIPv6; h.version == 4 {
		e[cqeHeaderType] = cqeIPv4
	}
	if h.version == 6 || wire.Sum(0, h.ipv4Header()) == 0xffff {
		e[cqeChecks] |= prm.CQEL3Ok
	}
	if h.fragment {
		e[cqeHeaderType] |= cqeFragment
	}
	if h.transport == nil {
		return
	}
	e[cqeHeaderType] |= h.transportType() << cqeL4Shift
	if h.transportSum() == 0xffff || h.version == 4 && h.protocol == protocolUDP && isZero(h.transportChecksum()) {
		e[cqeChecks] |= prm.CQEL4Ok
	}
}

func (h *headers) tcpHeaderSize() int { return int(h.transport[12]>>4) * 4 }

func (h *headers) transportType() byte {
	const ack = 0x10
	switch {
	case h.protocol == protocolUDP:
		return prm.CQEL4HdrTypeUDP
	case h.transport[tcpFlags]&ack == 0:
		return prm.CQEL4HdrTypeTCPNoAck
	case len(h.transport) <= h.tcpHeaderSize():
		return prm.CQEL4HdrTypeTCPAckNoData
	}
	return prm.CQEL4HdrTypeTCPAckAndData
}

// A matchKey is the outer headers as flow tables see them: fte_match_set_lyr_2_4.
type matchKey [64]byte

func (h *headers) matchKey() (key matchKey) {
	k := key[:]
	put := func(f field, b []byte) { copy(k[f.Offset/8:], b) }
	put(prm.FteMatchSetLyr24.Dmac4716, h.frame[:6])
	put(prm.FteMatchSetLyr24.Smac4716, h.frame[6:12])
	prm.FteMatchSetLyr24.Ethertype.Set(k, uint64(h.etherType))
	if h.tag != 0 {
		put(prm.FteMatchSetLyr24.FirstPrio, h.frame[14:16])
		prm.FteMatchSetLyr24.CvlanTag.SetBool(k, h.tag == layers.EthernetTypeDot1Q)
		prm.FteMatchSetLyr24.SvlanTag.SetBool(k, h.tag == layers.EthernetTypeQinQ)
	}
	if h.version == 0 {
		return key
	}
	class, hops := h.ip[1], h.ip[8]
	if h.version == 6 {
		class, hops = byte(be.Uint16(h.ip)>>4), h.ip[7]
	}
	put(prm.FteMatchSetLyr24.IPProtocol, []byte{h.protocol, class})
	prm.FteMatchSetLyr24.TtlHoplimit.Set(k, uint64(hops))
	prm.FteMatchSetLyr24.IPVersion.Set(k, uint64(h.version))
	prm.FteMatchSetLyr24.Frag.SetBool(k, h.fragment)
	copy(prm.FteMatchSetLyr24.SrcIpv4SrcIpv6.Bytes(k)[16-len(h.source):], h.source)
	copy(prm.FteMatchSetLyr24.DstIpv4DstIpv6.Bytes(k)[16-len(h.target):], h.target)
	switch {
	case h.transport == nil:
	case h.protocol == protocolTCP:
		put(prm.FteMatchSetLyr24.TCPSport, h.transport[:4])
		prm.FteMatchSetLyr24.TCPFlags.Set(k, uint64(be.Uint16(h.transport[12:])&0x1ff))
	default:
		put(prm.FteMatchSetLyr24.UDPSport, h.transport[:4])
	}
	return key
}
