package wire

import (
	"encoding/binary"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

// What may follow a local route header.
const (
	NextLocal  = 2 // a base transport header
	NextGlobal = 3 // a global route header
)

// nextTransport is a global route header's code for a base transport header.
const nextTransport = 0x1b

// LRH is the local route header, which starts every packet on an InfiniBand link.
type LRH struct {
	layers.BaseLayer
	VL, Version, SL uint8
	Next            uint8
	DLID, SLID      uint16
	Words           uint16 // 4-byte words from this header through the ICRC
}

// LayerType implements [gopacket.Layer].
func (*LRH) LayerType() gopacket.LayerType { return LayerTypeLRH }

// CanDecode implements [gopacket.DecodingLayer].
func (*LRH) CanDecode() gopacket.LayerClass { return LayerTypeLRH }

// NextLayerType implements [gopacket.DecodingLayer].
func (l *LRH) NextLayerType() gopacket.LayerType {
	switch l.Next {
	case NextLocal:
		return LayerTypeTransport
	case NextGlobal:
		return LayerTypeGRH
	}
	return gopacket.LayerTypePayload
}

// DecodeFromBytes implements [gopacket.DecodingLayer]. The payload ends before the VCRC.
func (l *LRH) DecodeFromBytes(b []byte, df gopacket.DecodeFeedback) error {
	if len(b) < LRHSize {
		return truncated(df)
	}
	words := be.Uint16(b[4:]) & 0x7ff
	end := int(words) * 4
	if end < LRHSize || end > len(b) {
		return truncated(df)
	}
	*l = LRH{
		BaseLayer: layers.BaseLayer{Contents: b[:LRHSize], Payload: b[LRHSize:end]},
		VL:        b[0] >> 4, Version: b[0] & 0xf, SL: b[1] >> 4, Next: b[1] & 3,
		DLID: be.Uint16(b[2:]), Words: words, SLID: be.Uint16(b[6:]),
	}
	return nil
}

func (l *LRH) appendHeader(b []byte) []byte {
	b = append(b, l.VL<<4|l.Version&0xf, l.SL<<4|l.Next&3)
	return be.AppendUint16(be.AppendUint16(be.AppendUint16(b, l.DLID), l.Words&0x7ff), l.SLID)
}

// SerializeTo implements [gopacket.SerializableLayer]. It adds no VCRC.
func (l *LRH) SerializeTo(b gopacket.SerializeBuffer, options gopacket.SerializeOptions) error {
	if options.FixLengths {
		l.Words = uint16((LRHSize + len(b.Bytes())) / 4)
	}
	var room [LRHSize]byte
	return prepend(b, l.appendHeader(room[:0]))
}

// GRH is the global route header. It has the layout of an IPv6 header.
type GRH struct {
	layers.BaseLayer
	TrafficClass   uint8
	FlowLabel      uint32
	Length         uint16 // bytes after this header, through the ICRC
	Next, HopLimit uint8
	SGID, DGID     [16]byte
}

// LayerType implements [gopacket.Layer].
func (*GRH) LayerType() gopacket.LayerType { return LayerTypeGRH }

// CanDecode implements [gopacket.DecodingLayer].
func (*GRH) CanDecode() gopacket.LayerClass { return LayerTypeGRH }

// NextLayerType implements [gopacket.DecodingLayer].
func (g *GRH) NextLayerType() gopacket.LayerType {
	if g.Next == nextTransport {
		return LayerTypeTransport
	}
	return gopacket.LayerTypePayload
}

// DecodeFromBytes implements [gopacket.DecodingLayer].
func (g *GRH) DecodeFromBytes(b []byte, df gopacket.DecodeFeedback) error {
	if len(b) < GRHSize || len(b) < GRHSize+int(be.Uint16(b[4:])) {
		return truncated(df)
	}
	word, length := be.Uint32(b), be.Uint16(b[4:])
	*g = GRH{
		BaseLayer:    layers.BaseLayer{Contents: b[:GRHSize], Payload: b[GRHSize:][:length]},
		TrafficClass: uint8(word >> 20), FlowLabel: word & 0xfffff, Length: length, Next: b[6], HopLimit: b[7],
		SGID: [16]byte(b[8:]), DGID: [16]byte(b[24:]),
	}
	return nil
}

func (g *GRH) appendHeader(b []byte) []byte {
	b = be.AppendUint32(b, 6<<28|uint32(g.TrafficClass)<<20|g.FlowLabel&0xfffff)
	b = append(be.AppendUint16(b, g.Length), g.Next, g.HopLimit)
	return append(append(b, g.SGID[:]...), g.DGID[:]...)
}

// SerializeTo implements [gopacket.SerializableLayer].
func (g *GRH) SerializeTo(b gopacket.SerializeBuffer, options gopacket.SerializeOptions) error {
	if options.FixLengths {
		g.Length = uint16(len(b.Bytes()))
	}
	var room [GRHSize]byte
	return prepend(b, g.appendHeader(room[:0]))
}

// InfiniBand is a whole packet, from the local route header through the VCRC.
type InfiniBand struct {
	LRH LRH
	GRH GRH // present if LRH.Next is NextGlobal
	Transport
}

// Decode reads a packet and checks both CRCs. After [ErrICRC] or [ErrVCRC] the
// fields are filled in all the same. The slices in p point into packet.
func (p *InfiniBand) Decode(packet []byte) error {
	if err := p.LRH.DecodeFromBytes(packet, gopacket.NilDecodeFeedback); err != nil {
		return err
	}
	rest := p.LRH.Payload
	end := LRHSize + len(rest)
	p.GRH = GRH{}
	switch p.LRH.Next {
	case NextLocal:
	case NextGlobal:
		if err := p.GRH.DecodeFromBytes(rest, gopacket.NilDecodeFeedback); err != nil {
			return err
		}
		rest = rest[GRHSize:]
	default:
		return ErrRaw
	}
	switch err := p.DecodeFromBytes(rest, gopacket.NilDecodeFeedback); {
	case err != nil:
		return err
	case len(packet) < end+VCRCSize:
		return ErrTruncated
	case p.ICRC != infiniBandICRC(packet[:end-ICRCSize]):
		return ErrICRC
	case binary.LittleEndian.Uint16(packet[end:]) != variantCRC(packet[:end]):
		return ErrVCRC
	}
	return nil
}

// Append appends the packet with p.Payload, working out its lengths and CRCs.
// It has a global route header if LRH.Next is NextGlobal.
func (p *InfiniBand) Append(b []byte) []byte {
	start, size := len(b), p.size()
	local, global := p.LRH, p.GRH
	if local.Next == NextGlobal {
		local.Words = uint16((LRHSize + GRHSize + size) / 4)
		global.Length, global.Next = uint16(size), nextTransport
		b = global.appendHeader(local.appendHeader(b))
	} else {
		local.Words, local.Next = uint16((LRHSize+size)/4), NextLocal
		b = local.appendHeader(b)
	}
	b = p.appendBody(b)
	b = binary.LittleEndian.AppendUint32(b, infiniBandICRC(b[start:]))
	return binary.LittleEndian.AppendUint16(b, variantCRC(b[start:]))
}

func infiniBandICRC(packet []byte) uint32 {
	var room [LRHSize + GRHSize + BTHSize]byte
	masked := room[:LRHSize+BTHSize]
	copy(room[:], packet)
	masked[0] |= 0xf0
	if packet[1]&3 == NextGlobal { // routers replace the whole local header
		masked = room[:]
		be.PutUint64(masked, ^uint64(0))
		maskGlobal(masked[LRHSize:])
	}
	return invariantCRC(masked, packet[len(masked):])
}
