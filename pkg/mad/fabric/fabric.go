// Package fabric maps an InfiniBand subnet and looks for faults in it. Nothing
// here changes the fabric or clears a counter, unless its name says so.
package fabric

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/mlx5/mlx5/pkg/mad"
)

// Fabric is what [Discover] found.
type Fabric struct {
	Origin   *Port   // where discovery began
	Nodes    []*Node // switches, adapters, then routers, each by GUID
	Links    []*Link // each cable once
	Problems []Problem
}

// Node is a switch, an adapter or a router.
type Node struct {
	mad.NodeInfo
	Description   mad.NodeDescription
	EnhancedPort0 bool
	Route         mad.Route
	// Ports is indexed by port number. Port 0 exists only on a switch, where it is
	// the switch's own address.
	Ports []Port
}

// Port is one port of a node. A switch's ports all show the switch's GUID and LID.
type Port struct {
	Node   *Node
	Number uint8
	GUID   mad.GUID
	LID    mad.LID
	LMC    uint8
	Link   *Link // nil if nothing was found at the other end
}

// Link is a cable that is up.
type Link struct {
	A, B  *Port
	Width mad.Width
	Speed mad.Speed
	State mad.PortState

	suspicion int // how many failed requests have crossed it
}

// Problem is something that could not be read. The rest of the fabric is still valid.
type Problem struct {
	Route mad.Route
	Err   error
}

func (p Problem) String() string { return p.Err.Error() }

// Peer returns the port at the other end of the cable, or nil.
func (p *Port) Peer() *Port {
	switch {
	case p.Link == nil:
		return nil
	case p.Link.A == p:
		return p.Link.B
	}
	return p.Link.A
}

// Route returns a directed route that ends at this port, or at its switch.
func (p *Port) Route() mad.Route {
	// An adapter answers for the port by which a request comes in.
	if peer := p.Peer(); peer != nil && !p.Node.isSwitch() && (p.Node.Route.Hops() > 0 || p.Number != p.Node.LocalPort) {
		return peer.Node.Route.Via(peer.Number)
	}
	return p.Node.Route
}

func (p *Port) String() string { return fmt.Sprintf("%v port %d", p.Node, p.Number) }

func (n *Node) String() string { return fmt.Sprintf("%v %v", n.Description, n.GUID) }

func (n *Node) isSwitch() bool { return n.Type == mad.NodeSwitch }

// Endpoints returns the ports that have a LID of their own: port 0 of each
// switch, and the cabled ports of the other nodes.
func (f *Fabric) Endpoints() []*Port {
	var ports []*Port
	for _, n := range f.Nodes {
		for i := range n.Ports {
			p := &n.Ports[i]
			if n.isSwitch() && i == 0 || !n.isSwitch() && (p.Link != nil || p == f.Origin) {
				ports = append(ports, p)
			}
		}
	}
	return ports
}

// Find returns the endpoint with a name: its LID in decimal, its port's or node's
// GUID, or its node's description in any letter case.
func (f *Fabric) Find(name string) (*Port, error) {
	name = strings.TrimSpace(name)
	lid, lidErr := strconv.ParseUint(name, 10, 16)
	var guid mad.GUID
	guidErr := guid.UnmarshalText([]byte(name))
	for _, matches := range []func(*Port) bool{
		func(p *Port) bool { return lidErr == nil && p.answersTo(mad.LID(lid)) },
		func(p *Port) bool { return strings.TrimSpace(string(p.Node.Description)) == name },
		func(p *Port) bool { return strings.EqualFold(strings.TrimSpace(string(p.Node.Description)), name) },
		func(p *Port) bool { return guidErr == nil && p.GUID == guid },
		func(p *Port) bool { return guidErr == nil && p.Node.GUID == guid },
	} {
		switch found := slices.DeleteFunc(f.Endpoints(), func(p *Port) bool { return !matches(p) }); len(found) {
		case 0:
		case 1:
			return found[0], nil
		default:
			return nil, fmt.Errorf("fabric: %q names %d ports, among them LID %d and LID %d; give a LID", name, len(found), found[0].LID, found[1].LID)
		}
	}
	return nil, fmt.Errorf("fabric: no port has the LID, GUID or description %q", name)
}

func (p *Port) answersTo(lid mad.LID) bool { return p.LID != 0 && lid>>p.LMC == p.LID>>p.LMC }
