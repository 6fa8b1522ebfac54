package dump

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"

	"github.com/mlx5/mlx5/pkg/wire"
)

// Link is the kind of network that a packet is from.
type Link int

// The kinds of Link.
const (
	Ethernet   Link = iota // RoCEv2, from the Ethernet or the IP header on
	InfiniBand             // from the local route header on
)

// Packet is the headers of a packet. What it does not have is left empty.
type Packet struct {
	Opcode       uint8  `json:"opcode"`
	Meaning      string `json:"meaning"`
	DestQP       uint32 `json:"dest_qp"`
	PSN          uint32 `json:"psn"`
	PKey         uint16 `json:"pkey"`
	AckRequest   bool   `json:"ack_request"`
	PayloadBytes int    `json:"payload_bytes"`
	ICRC         string `json:"icrc"` // in the order of the wire
	ICRCOK       bool   `json:"icrc_ok"`
	VCRCOK       *bool  `json:"vcrc_ok,omitzero"` // if the dump has one, and the ICRC is right

	Source      string `json:"source"`
	Destination string `json:"destination"`
	// Details has the other fields, such as "vlan" and "rkey". Addresses and operands are
	// text in hexadecimal, since readers of JSON round numbers of 64 bits.
	Details map[string]any `json:"details"`
}

// Packets explains each packet in the input, as bare hexadecimal or as tcpdump, Wireshark, xxd or
// hexdump -C print them. A wrong CRC is a finding, not an error.
func Packets(r io.Reader, link Link) ([]*Packet, error) {
	blocks, err := readBlocks(r)
	if err != nil {
		return nil, err
	}
	read, other, otherName := readRoCE, readInfiniBand, "InfiniBand (--link ib)"
	if link == InfiniBand {
		read, other, otherName = readInfiniBand, readRoCE, "RoCE (--link ethernet)"
	}
	var all []*Packet
	for _, b := range blocks {
		p, err := read(b.bytes)
		if err != nil || !p.ICRCOK {
			if p, err := other(b.bytes); err == nil && p.ICRCOK {
				return nil, problem(b.line, "the packet is from another kind of link: its ICRC is right for %s", otherName)
			}
		}
		if errors.Is(err, wire.ErrTruncated) {
			return nil, problem(b.line, "the dump is too short: its %d bytes end before the packet does", len(b.bytes))
		} else if err != nil {
			return nil, problem(b.line, "%v", err)
		}
		all = append(all, p)
	}
	return all, nil
}

// checkEnd refuses more bytes than a link's own trailer, which are likely to be another packet.
func checkEnd(size, most int) error {
	if size > most {
		return fmt.Errorf("at least %d bytes follow the packet: give one packet, or dumps with offsets", size-most)
	}
	return nil
}

func readRoCE(frame []byte) (*Packet, error) {
	const header, tag, checksum = 14, 4, 4
	if len(frame) < 20+8+wire.BTHSize+wire.ICRCSize {
		return nil, wire.ErrTruncated
	}
	var roce wire.RoCE
	err := roce.Decode(frame)
	if etherType, ok := map[byte][]byte{4: {0x08, 0x00}, 6: {0x86, 0xdd}}[frame[0]>>4]; ok && errors.Is(err, wire.ErrNotRoCE) {
		frame = slices.Concat(make([]byte, header-len(etherType)), etherType, frame) // tcpdump -x leaves it out
		err = roce.Decode(frame)
	}
	if errors.Is(err, wire.ErrNotRoCE) {
		return nil, fmt.Errorf("the dump is too short or is not RoCEv2: it has no Ethernet, IP and UDP headers to port %d", wire.UDPPort)
	} else if err != nil && !errors.Is(err, wire.ErrICRC) {
		return nil, err
	}
	p := describe(&roce.Transport, err)
	p.Source, p.Destination = roce.Src.String(), roce.Dst.String()
	p.Details["dscp"], p.Details["ecn"], p.Details["udp_source_port"] = roce.TrafficClass>>2, roce.TrafficClass&3, roce.SrcPort
	if roce.Tagged {
		p.Details["vlan"], p.Details["priority"] = roce.VLAN, roce.Priority
	}
	datagram := int(binary.BigEndian.Uint16(roce.IPHeader[2:]))
	if roce.Src.Is6() {
		datagram = len(roce.IPHeader) + int(binary.BigEndian.Uint16(roce.IPHeader[4:]))
	}
	return p, checkEnd(len(frame), header+tag+datagram+checksum)
}

func readInfiniBand(packet []byte) (*Packet, error) {
	var ib wire.InfiniBand
	err := ib.Decode(slices.Concat(packet, make([]byte, wire.VCRCSize))) // some captures lack the VCRC
	end := 4 * int(ib.LRH.Words)
	switch {
	case errors.Is(err, wire.ErrRaw):
		return nil, errors.New("the dump does not start with a local route header that leads to a transport header")
	case err != nil && !errors.Is(err, wire.ErrICRC) && !errors.Is(err, wire.ErrVCRC):
		return nil, err
	case len(packet) < end:
		return nil, wire.ErrTruncated
	}
	p := describe(&ib.Transport, err)
	if p.ICRCOK && len(packet) >= end+wire.VCRCSize {
		p.VCRCOK = new(err == nil)
	}
	p.Source, p.Destination = fmt.Sprint("LID ", ib.LRH.SLID), fmt.Sprint("LID ", ib.LRH.DLID)
	p.Details["vl"], p.Details["sl"] = ib.LRH.VL, ib.LRH.SL
	if ib.LRH.Next == wire.NextGlobal {
		p.Details["source_gid"], p.Details["destination_gid"] = netip.AddrFrom16(ib.GRH.SGID), netip.AddrFrom16(ib.GRH.DGID)
	}
	return p, checkEnd(len(packet), end+wire.VCRCSize)
}

var acknowledgements = map[wire.Syndrome]string{
	wire.RNRNAK:             ": the receiver is not ready",
	wire.NAKSequence:        ": a packet is missing",
	wire.NAKInvalidRequest:  ": the request is invalid",
	wire.NAKRemoteAccess:    ": access is denied",
	wire.NAKRemoteOperation: ": the operation failed",
}

func describe(t *wire.Transport, crc error) *Packet {
	details := map[string]any{}
	p := &Packet{
		Opcode: uint8(t.Opcode), Meaning: t.Opcode.String(), DestQP: t.DestQP, PSN: t.PSN, PKey: t.PKey, AckRequest: t.AckRequest,
		PayloadBytes: len(t.Payload), Details: details,
		ICRC: fmt.Sprintf("%x", binary.LittleEndian.AppendUint32(nil, t.ICRC)), ICRCOK: !errors.Is(crc, wire.ErrICRC),
	}
	hex := func(n any) string { return fmt.Sprintf("%#x", n) }
	has := t.Opcode.Headers()
	if has&wire.HasDETH != 0 {
		details["qkey"], details["source_qp"] = hex(t.DETH.QKey), t.DETH.SourceQP
	}
	if has&wire.HasRETH != 0 {
		details["address"], details["rkey"], details["length"] = hex(t.RETH.Address), hex(t.RETH.Key), t.RETH.Length
	}
	if has&wire.HasAETH != 0 {
		details["ack_syndrome"], details["msn"] = hex(uint8(t.AETH.Syndrome)), t.AETH.MSN
		p.Meaning += acknowledgements[t.AETH.Syndrome.Kind()]
	}
	switch {
	case has&wire.HasAtomicETH != 0:
		details["address"], details["rkey"] = hex(t.Atomic.Address), hex(t.Atomic.Key)
		details["swap_or_add"], details["compare"] = hex(t.Atomic.SwapAdd), hex(t.Atomic.Compare)
	case has&wire.HasAtomicAck != 0:
		details["original"] = hex(t.Original)
	case has&wire.HasImmediate != 0:
		details["immediate"] = hex(t.Immediate)
	case has&wire.HasInvalidate != 0:
		details["invalidate"] = hex(t.Invalidate)
	}
	return p
}
