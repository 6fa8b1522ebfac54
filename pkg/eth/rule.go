package eth

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Broadcast is the address of all stations.
var Broadcast = hca.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}

// Rule selects the frames that have all of its fields. A field that is zero selects
// any, so the zero Rule selects all that the port accepts.
//
// Of several rules that select a frame, the one with the most fields gets it.
type Rule struct {
	// MAC is the destination. A multicast address joins that group, and another
	// station's makes the port promiscuous, for as long as the rule stands.
	MAC hca.MAC
	// Multicast selects every multicast group, and broadcasts.
	Multicast bool
	// VLAN is the id in the frame's outer tag.
	VLAN uint16
	// EtherType is that of what follows any VLAN tag.
	EtherType layers.EthernetType

	Source, Destination netip.Prefix
	Protocol            layers.IPProtocol
	// The ports select both TCP and UDP, unless Protocol names one.
	SourcePort, DestinationPort uint16
}

// RuleError says why a rule was refused.
type RuleError struct {
	Rule    Rule
	Problem string
}

func (e *RuleError) Error() string { return fmt.Sprintf("the rule %q %s", e.Rule, e.Problem) }

const (
	ipv4, ipv6 = layers.EthernetTypeIPv4, layers.EthernetTypeIPv6
	tcp, udp   = layers.IPProtocolTCP, layers.IPProtocolUDP

	leastEtherType = 0x600 // below are lengths
)

func (r Rule) hasPorts() bool { return r.SourcePort != 0 || r.DestinationPort != 0 }
func (r Rule) needsIP() bool {
	return r.Source.IsValid() || r.Destination.IsValid() || r.Protocol != 0 || r.hasPorts()
}

// Check returns a [*RuleError] if no frame could match the rule, or the card cannot apply it.
func (r Rule) Check() error {
	_, err := r.normal()
	return err
}

// normal checks the rule, and returns the one form of all those that mean the same.
func (r Rule) normal() (Rule, error) {
	given := r
	refuse := func(problem string) (Rule, error) { return r, &RuleError{given, problem} }
	for _, prefix := range []*netip.Prefix{&r.Source, &r.Destination} {
		family := ipv6
		switch {
		case *prefix == netip.Prefix{}:
			continue
		case !prefix.IsValid() || prefix.Addr().Is4In6():
			return refuse("has a prefix that is neither plain IPv4 nor IPv6")
		case prefix.Addr().Is4():
			family = ipv4
		}
		if r.EtherType != 0 && r.EtherType != family {
			return refuse("has an address that does not fit its EtherType or its other address")
		}
		if r.EtherType, *prefix = family, prefix.Masked(); prefix.Bits() == 0 {
			*prefix = netip.Prefix{}
		}
	}
	switch {
	case r.VLAN > hca.MaxVLAN:
		return refuse("has a VLAN id above 4094")
	case r.Multicast && r.MAC != hca.MAC{}:
		return refuse("has both a MAC and Multicast")
	case r.EtherType != 0 && r.EtherType < leastEtherType:
		return refuse("has an EtherType below 0x0600, which is a length")
	case r.EtherType == layers.EthernetTypeDot1Q || r.EtherType == layers.EthernetTypeQinQ:
		return refuse("has the EtherType of a VLAN tag, which the card looks past: give a VLAN id")
	case r.needsIP() && r.EtherType != 0 && r.EtherType != ipv4 && r.EtherType != ipv6:
		return refuse("has fields of IP, but another EtherType")
	case r.hasPorts() && r.Protocol != 0 && r.Protocol != tcp && r.Protocol != udp:
		return refuse("has a port, but a protocol other than TCP or UDP")
	}
	return r, nil
}

// match is one entry of a flow table: a rule, narrowed to a kind of traffic that the card can select and hash.
type match struct {
	rule Rule
	rank int // entries of a higher rank are tried first
}

// ranks is one more than the highest: a rule has up to eight fields, and narrowing adds up to two.
const ranks = 9 * 3

func (r Rule) fields() (n int) {
	for _, set := range []bool{
		r.MAC != hca.MAC{} || r.Multicast, r.VLAN != 0, r.EtherType != 0,
		r.Source.IsValid(), r.Destination.IsValid(), r.Protocol != 0, r.SourcePort != 0, r.DestinationPort != 0,
	} {
		if set {
			n++
		}
	}
	return n
}

// matches returns the entries that carry out a normal rule. The card looks at IP only
// under an EtherType, and at ports only under a protocol. It also hashes only one kind of
// traffic for each entry, so with hashed every kind gets its own (Linux, mlx5/core/lib/fs_ttc.c).
func (r Rule) matches(hashed bool) (entries []match) {
	families := choices(r.EtherType, r.needsIP(), hashed, ipv4, ipv6)
	for _, family := range families {
		isIP := family == ipv4 || family == ipv6
		for _, protocol := range choices(r.Protocol, r.hasPorts(), hashed && isIP, tcp, udp) {
			narrow := r
			narrow.EtherType, narrow.Protocol = family, protocol
			entries = append(entries, match{narrow, 2*r.fields() + narrow.fields()})
		}
	}
	return entries
}

// choices returns the values that a field is to be narrowed to. Zero stands for all others.
func choices[T ~uint8 | ~uint16](given T, needed, wanted bool, first, second T) []T {
	switch {
	case given != 0 || !needed && !wanted:
		return []T{given}
	case needed:
		return []T{first, second}
	}
	return []T{first, second, 0}
}

// encode returns the entry's mask and value, as struct mlx5_ifc_fte_match_set_lyr_2_4_bits.
func (m match) encode() (mask, value []byte) {
	r := m.rule
	mask, value = prm.FteMatchSetLyr24.New(), prm.FteMatchSetLyr24.New()
	set := func(field prm.Field, v uint64) {
		if v != 0 {
			field.Set(mask, 1<<field.Width-1)
			field.Set(value, v)
		}
	}
	if at := prm.FteMatchSetLyr24.Dmac4716.Offset / 8; r.Multicast {
		mask[at], value[at] = 1, 1
	} else if r.MAC != (hca.MAC{}) {
		copy(mask[at:], Broadcast[:])
		copy(value[at:], r.MAC[:])
	}
	set(prm.FteMatchSetLyr24.CvlanTag, uint64(min(r.VLAN, 1)))
	set(prm.FteMatchSetLyr24.FirstVid, uint64(r.VLAN))
	set(prm.FteMatchSetLyr24.Ethertype, uint64(r.EtherType))
	set(prm.FteMatchSetLyr24.IPProtocol, uint64(r.Protocol))
	if r.Protocol == tcp {
		set(prm.FteMatchSetLyr24.TCPSport, uint64(r.SourcePort))
		set(prm.FteMatchSetLyr24.TCPDport, uint64(r.DestinationPort))
	} else {
		set(prm.FteMatchSetLyr24.UDPSport, uint64(r.SourcePort))
		set(prm.FteMatchSetLyr24.UDPDport, uint64(r.DestinationPort))
	}
	setPrefix(prm.FteMatchSetLyr24.SrcIpv4SrcIpv6, mask, value, r.Source)
	setPrefix(prm.FteMatchSetLyr24.DstIpv4DstIpv6, mask, value, r.Destination)
	return mask, value
}

// setPrefix fills a field of 16 bytes, at whose end an IPv4 address lies.
func setPrefix(field prm.Field, mask, value []byte, prefix netip.Prefix) {
	if !prefix.IsValid() {
		return
	}
	start := field.Offset + field.Width - prefix.Addr().BitLen()
	copy(value[start/8:], prefix.Addr().AsSlice())
	for bit := start; bit < start+prefix.Bits(); bit++ {
		mask[bit/8] |= 0x80 >> (bit % 8)
	}
}

func checkRules(rules []Rule) (err error) {
	for _, rule := range rules {
		err = errors.Join(err, rule.Check())
	}
	return err
}
