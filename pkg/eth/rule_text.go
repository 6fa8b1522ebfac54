package eth

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/hca"
)

var (
	etherTypeNames = map[string]layers.EthernetType{"arp": layers.EthernetTypeARP, "ip": ipv4, "ip6": ipv6}
	protocolNames  = map[string]layers.IPProtocol{"tcp": tcp, "udp": udp, "icmp": layers.IPProtocolICMPv4, "icmp6": layers.IPProtocolICMPv6}
)

// String writes the rule as [ParseRules] reads it.
func (r Rule) String() string {
	var terms []string
	add := func(set bool, format string, args ...any) {
		if set {
			terms = append(terms, fmt.Sprintf(format, args...))
		}
	}
	add(r.MAC != hca.MAC{}, "ether dst %v", r.MAC)
	add(r.Multicast, "multicast")
	add(r.VLAN != 0, "vlan %d", r.VLAN)
	add(r.EtherType != 0, "ether proto %#04x", uint16(r.EtherType))
	add(r.Source != netip.Prefix{}, "src net %v", r.Source)
	add(r.Destination != netip.Prefix{}, "dst net %v", r.Destination)
	add(r.Protocol != 0, "proto %d", uint8(r.Protocol))
	add(r.SourcePort != 0, "src port %d", r.SourcePort)
	add(r.DestinationPort != 0, "dst port %d", r.DestinationPort)
	return strings.Join(terms, " and ")
}

// ParseRules reads the part of tcpdump's filter language that the card can apply:
//
//	arp, ip, ip6, tcp, udp, icmp, icmp6, broadcast, multicast
//	vlan ID, proto NUMBER, ether proto NUMBER, ether dst MAC
//	[src|dst] host ADDRESS, [src|dst] net PREFIX, [src|dst] port NUMBER
//
// Terms are joined by "and", which may be left out, and such groups by "or". Since tcpdump
// reads "a or b and c" from left to right, "and" is refused after "or". An empty text selects everything.
func ParseRules(text string) ([]Rule, error) {
	p := ruleParser{words: strings.Fields(strings.ToLower(text)), group: []Rule{{}}}
	for len(p.words) > 0 && p.problem == "" {
		p.term()
	}
	if p.problem == "" && p.dangling {
		p.problem = "it ends too soon"
	}
	if p.problem != "" {
		return nil, &hca.FormatError{What: "filter", Problem: p.problem}
	}
	var rules []Rule
	for _, given := range append(p.rules, p.group...) {
		rule, err := given.normal()
		if err != nil {
			return nil, err
		}
		if !slices.Contains(rules, rule) {
			rules = append(rules, rule)
		}
	}
	return rules, nil
}

type ruleParser struct {
	words        []string
	rules, group []Rule // before the latest "or", and after it
	started      bool   // a term has been read
	dangling     bool   // the latest word was "and" or "or"
	problem      string
}

func (p *ruleParser) refuse(format string, args ...any) {
	if p.problem == "" {
		p.problem = fmt.Sprintf(format, args...)
	}
}

func (p *ruleParser) next() (word string) {
	if len(p.words) == 0 {
		p.refuse("it ends too soon")
		return ""
	}
	word, p.words = p.words[0], p.words[1:]
	return word
}

func (p *ruleParser) accept(word string) bool {
	if len(p.words) == 0 || p.words[0] != word {
		return false
	}
	p.next()
	return true
}

func (p *ruleParser) number(most uint64) uint64 {
	word := p.next()
	n, err := strconv.ParseUint(word, 0, 64)
	if err != nil || n == 0 || n > most {
		p.refuse("%.40q is not a number from 1 to %d", word, most)
	}
	return n
}

func (p *ruleParser) prefix() netip.Prefix {
	word := p.next()
	if ip, err := netip.ParseAddr(word); err == nil {
		return netip.PrefixFrom(ip, ip.BitLen())
	}
	prefix, err := netip.ParsePrefix(word)
	if err != nil {
		p.refuse("%.60q is neither an IP address nor a prefix such as 192.0.2.0/24", word)
	}
	return prefix
}

// narrow gives a value to one of some fields in each rule of the group. Two fields make two rules of one.
func narrow[T comparable](p *ruleParser, value T, fields func(*Rule) []*T) {
	var (
		group []Rule
		unset T
	)
	for _, rule := range p.group {
		for i := range fields(&rule) {
			changed := rule
			if field := fields(&changed)[i]; *field == unset || *field == value {
				if *field = value; !slices.Contains(group, changed) {
					group = append(group, changed)
				}
			}
		}
	}
	if p.group = group; group == nil {
		p.refuse("no frame can have both %v and what comes before it", value)
	}
}

func (p *ruleParser) term() {
	word := p.next()
	joins := slices.Contains([]string{"and", "&&", "or", "||"}, word)
	if joins && (p.dangling || !p.started) {
		p.refuse("%q has no term before it", word)
	}
	p.dangling, p.started = joins, true
	etherType := func(r *Rule) []*layers.EthernetType { return []*layers.EthernetType{&r.EtherType} }
	protocol := func(r *Rule) []*layers.IPProtocol { return []*layers.IPProtocol{&r.Protocol} }
	mac := func(r *Rule) []*hca.MAC { return []*hca.MAC{&r.MAC} }
	switch {
	case word == "or" || word == "||":
		p.rules, p.group = append(p.rules, p.group...), []Rule{{}}
	case joins:
		if p.rules != nil {
			p.refuse(`"and" after "or" is ambiguous: write "udp port 53 or tcp port 53"`)
		}
	case etherTypeNames[word] != 0:
		narrow(p, etherTypeNames[word], etherType)
	case protocolNames[word] != 0:
		narrow(p, protocolNames[word], protocol)
	case word == "proto":
		narrow(p, layers.IPProtocol(p.number(255)), protocol)
	case word == "vlan":
		narrow(p, uint16(p.number(hca.MaxVLAN)), func(r *Rule) []*uint16 { return []*uint16{&r.VLAN} })
	case word == "multicast", word == "ether" && p.accept("multicast"):
		narrow(p, true, func(r *Rule) []*bool { return []*bool{&r.Multicast} })
	case word == "broadcast", word == "ether" && p.accept("broadcast"):
		narrow(p, Broadcast, mac)
	case word == "ether" && p.accept("proto"):
		narrow(p, layers.EthernetType(p.number(0xffff)), etherType)
	case word == "ether" && p.accept("dst"):
		var address hca.MAC
		if text := p.next(); address.UnmarshalText([]byte(text)) != nil || address == (hca.MAC{}) {
			p.refuse("%.40q is not a MAC address", text)
		}
		narrow(p, address, mac)
	default:
		p.endpoint(word)
	}
}

// endpoint reads a term about the source, the destination or either.
func (p *ruleParser) endpoint(word string) {
	from, to := 0, 2
	switch word {
	case "src":
		to = 1
	case "dst":
		from = 1
	case "host", "net", "port":
	default:
		p.refuse("the card cannot filter by %.40q; it knows arp, ip, ip6, tcp, udp, icmp, icmp6, broadcast, multicast, "+
			"vlan, proto, ether dst, ether proto, src, dst, host, net, port, and, or", word)
		return
	}
	directed := to-from == 1
	if word == "port" || directed && p.accept("port") {
		narrow(p, uint16(p.number(0xffff)), func(r *Rule) []*uint16 { return []*uint16{&r.SourcePort, &r.DestinationPort}[from:to] })
		return
	}
	if directed && !p.accept("host") {
		p.accept("net")
	}
	narrow(p, p.prefix(), func(r *Rule) []*netip.Prefix { return []*netip.Prefix{&r.Source, &r.Destination}[from:to] })
}
