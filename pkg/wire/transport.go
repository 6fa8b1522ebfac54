// Package wire reads and writes the headers of InfiniBand and RoCEv2 packets.
//
// [LRH], [GRH] and [Transport] are gopacket layers; importing the package makes
// gopacket decode UDP port 4791 as RoCEv2. [RoCE] and [InfiniBand] handle a whole
// packet with its checksums, and allocate nothing.
//
// The layouts are those of the InfiniBand Architecture Specification, volume 1,
// chapters 7 to 9 and annex A17.
package wire

import (
	"encoding/binary"
	"errors"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
)

// Why a packet does not decode.
var (
	ErrTruncated = errors.New("wire: packet is shorter than its headers say")
	ErrNotRoCE   = errors.New("wire: not a RoCEv2 frame")
	ErrRaw       = errors.New("wire: raw packet with no InfiniBand transport header")
	ErrICRC      = errors.New("wire: wrong invariant CRC")
	ErrVCRC      = errors.New("wire: wrong variant CRC")
)

// Sizes in bytes.
const (
	LRHSize  = 8
	GRHSize  = 40
	BTHSize  = 12
	ICRCSize = 4
	VCRCSize = 2

	maxTransportSize = BTHSize + 28
)

// The layer types, numbered after the UDP port of RoCEv2.
var (
	LayerTypeTransport = gopacket.RegisterLayerType(UDPPort, gopacket.LayerTypeMetadata{Name: "BTH", Decoder: decoder[Transport, *Transport]{}})
	LayerTypeGRH       = gopacket.RegisterLayerType(UDPPort+1, gopacket.LayerTypeMetadata{Name: "GRH", Decoder: decoder[GRH, *GRH]{}})
	LayerTypeLRH       = gopacket.RegisterLayerType(UDPPort+2, gopacket.LayerTypeMetadata{Name: "LRH", Decoder: decoder[LRH, *LRH]{}})
)

func init() { layers.RegisterUDPPortLayerType(UDPPort, LayerTypeTransport) }

type decoder[L any, P interface {
	*L
	gopacket.Layer
	gopacket.DecodingLayer
}] struct{}

func (decoder[L, P]) Decode(data []byte, p gopacket.PacketBuilder) error {
	layer := P(new(L))
	if err := layer.DecodeFromBytes(data, p); err != nil {
		return err
	}
	p.AddLayer(layer)
	return p.NextDecoder(layer.NextLayerType())
}

func truncated(df gopacket.DecodeFeedback) error {
	df.SetTruncated()
	return ErrTruncated
}

func prepend(b gopacket.SerializeBuffer, header []byte) error {
	room, err := b.PrependBytes(len(header))
	copy(room, header)
	return err
}

var be = binary.BigEndian

const mask24 = 1<<24 - 1

func bit(on bool, value byte) byte {
	if on {
		return value
	}
	return 0
}

// BTH is the base transport header.
type BTH struct {
	Opcode     Opcode
	Solicited  bool
	Migrated   bool
	Version    uint8
	PKey       uint16
	FECN, BECN bool
	DestQP     uint32
	AckRequest bool
	PSN        uint32
}

// DETH is the datagram header.
type DETH struct{ QKey, SourceQP uint32 }

// RETH is the header of an RDMA write or read request.
type RETH struct {
	Address     uint64
	Key, Length uint32
}

// AtomicETH is the header of an atomic request.
type AtomicETH struct {
	Address          uint64
	Key              uint32
	SwapAdd, Compare uint64
}

// AETH is the acknowledgement header.
type AETH struct {
	Syndrome Syndrome
	MSN      uint32
}

// Transport is the base transport header with the extended headers that its opcode
// calls for; the others are zero. Its payload has no padding and no CRC.
type Transport struct {
	layers.BaseLayer
	BTH
	DETH       DETH
	RETH       RETH
	Atomic     AtomicETH
	AETH       AETH
	Original   uint64 // of an atomic acknowledgement
	Immediate  uint32
	Invalidate uint32 // the key that a send invalidates
	ICRC       uint32
}

// LayerType implements [gopacket.Layer].
func (*Transport) LayerType() gopacket.LayerType { return LayerTypeTransport }

// CanDecode implements [gopacket.DecodingLayer].
func (*Transport) CanDecode() gopacket.LayerClass { return LayerTypeTransport }

// NextLayerType implements [gopacket.DecodingLayer].
func (*Transport) NextLayerType() gopacket.LayerType { return gopacket.LayerTypePayload }

func (h Headers) size() int {
	size := BTHSize
	for i, n := range [...]int{8, 16, 28, 4, 8, 4, 4} {
		size += n * int(h>>i&1)
	}
	return size
}

// DecodeFromBytes reads from the base header through the ICRC. It cannot check the
// ICRC, which also covers the headers before it: [RoCE] and [InfiniBand] do.
func (t *Transport) DecodeFromBytes(b []byte, df gopacket.DecodeFeedback) error {
	if len(b) < BTHSize {
		return truncated(df)
	}
	has := Opcode(b[0]).Headers()
	size, end := has.size(), len(b)-ICRCSize-int(b[1]>>4&3)
	if end < size {
		return truncated(df)
	}
	*t = Transport{
		BaseLayer: layers.BaseLayer{Contents: b[:size], Payload: b[size:end]},
		BTH: BTH{
			Opcode: Opcode(b[0]), Solicited: b[1]&0x80 != 0, Migrated: b[1]&0x40 != 0, Version: b[1] & 0xf,
			PKey: be.Uint16(b[2:]), FECN: b[4]&0x80 != 0, BECN: b[4]&0x40 != 0, DestQP: be.Uint32(b[4:]) & mask24,
			AckRequest: b[8]&0x80 != 0, PSN: be.Uint32(b[8:]) & mask24,
		},
		ICRC: binary.LittleEndian.Uint32(b[len(b)-ICRCSize:]),
	}
	b = b[BTHSize:]
	if has&HasDETH != 0 {
		t.DETH, b = DETH{be.Uint32(b), be.Uint32(b[4:]) & mask24}, b[8:]
	}
	if has&HasRETH != 0 {
		t.RETH, b = RETH{be.Uint64(b), be.Uint32(b[8:]), be.Uint32(b[12:])}, b[16:]
	}
	if has&HasAETH != 0 {
		t.AETH, b = AETH{Syndrome(b[0]), be.Uint32(b) & mask24}, b[4:]
	}
	switch {
	case has&HasAtomicETH != 0:
		t.Atomic = AtomicETH{be.Uint64(b), be.Uint32(b[8:]), be.Uint64(b[12:]), be.Uint64(b[20:])}
	case has&HasAtomicAck != 0:
		t.Original = be.Uint64(b)
	case has&HasImmediate != 0:
		t.Immediate = be.Uint32(b)
	case has&HasInvalidate != 0:
		t.Invalidate = be.Uint32(b)
	}
	return nil
}

func padding(payload int) int { return -payload & 3 }

func (t *Transport) appendHeaders(b []byte, payload int) []byte {
	b = append(b, byte(t.Opcode), bit(t.Solicited, 0x80)|bit(t.Migrated, 0x40)|byte(padding(payload))<<4|t.Version&0xf)
	b = be.AppendUint16(b, t.PKey)
	b = be.AppendUint32(b, uint32(bit(t.FECN, 0x80)|bit(t.BECN, 0x40))<<24|t.DestQP&mask24)
	b = be.AppendUint32(b, uint32(bit(t.AckRequest, 0x80))<<24|t.PSN&mask24)
	has := t.Opcode.Headers()
	if has&HasDETH != 0 {
		b = be.AppendUint32(be.AppendUint32(b, t.DETH.QKey), t.DETH.SourceQP&mask24)
	}
	if has&HasRETH != 0 {
		b = be.AppendUint32(be.AppendUint32(be.AppendUint64(b, t.RETH.Address), t.RETH.Key), t.RETH.Length)
	}
	if has&HasAETH != 0 {
		b = be.AppendUint32(b, uint32(t.AETH.Syndrome)<<24|t.AETH.MSN&mask24)
	}
	switch {
	case has&HasAtomicETH != 0:
		b = be.AppendUint32(be.AppendUint64(b, t.Atomic.Address), t.Atomic.Key)
		b = be.AppendUint64(be.AppendUint64(b, t.Atomic.SwapAdd), t.Atomic.Compare)
	case has&HasAtomicAck != 0:
		b = be.AppendUint64(b, t.Original)
	case has&HasImmediate != 0:
		b = be.AppendUint32(b, t.Immediate)
	case has&HasInvalidate != 0:
		b = be.AppendUint32(b, t.Invalidate)
	}
	return b
}

// size counts the bytes from the base header through the ICRC.
func (t *Transport) size() int {
	return t.Opcode.Headers().size() + len(t.Payload) + padding(len(t.Payload)) + ICRCSize
}

// appendBody appends the headers, the payload and its padding.
func (t *Transport) appendBody(b []byte) []byte {
	var zeros [3]byte
	b = append(t.appendHeaders(b, len(t.Payload)), t.Payload...)
	return append(b, zeros[:padding(len(t.Payload))]...)
}

// SerializeTo wraps what b holds in the headers, padding and t.ICRC as it stands.
// [SealRoCE] puts the right ICRC into the finished frame.
func (t *Transport) SerializeTo(b gopacket.SerializeBuffer, _ gopacket.SerializeOptions) error {
	payload := len(b.Bytes())
	tail, err := b.AppendBytes(padding(payload) + ICRCSize)
	if err != nil {
		return err
	}
	clear(tail)
	binary.LittleEndian.PutUint32(tail[padding(payload):], t.ICRC)
	var room [maxTransportSize]byte
	return prepend(b, t.appendHeaders(room[:0], payload))
}
