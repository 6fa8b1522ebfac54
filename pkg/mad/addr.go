package mad

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// LID is a port's address within its subnet, given by the subnet manager.
type LID uint16

// Special LIDs. Unicast LIDs run from 1 to MaxUnicastLID.
const (
	MaxUnicastLID LID = 0xbfff
	PermissiveLID LID = 0xffff // whoever is at the other end of the cable
)

// GUID is the permanent identity of a node or a port.
type GUID uint64

func (g GUID) String() string { return fmt.Sprintf("0x%016x", uint64(g)) }

// MarshalText gives the hexadecimal form, since a JSON number cannot hold 64 bits.
func (g GUID) MarshalText() ([]byte, error) { return []byte(g.String()), nil }

// UnmarshalText reads hexadecimal digits, with or without 0x and colons.
func (g *GUID) UnmarshalText(text []byte) error {
	digits := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(string(text))), "0x")
	v, err := strconv.ParseUint(strings.ReplaceAll(digits, ":", ""), 16, 64)
	if err != nil {
		return fmt.Errorf("mad: %q is not a GUID such as 0x0002c90300a1b2c3", text)
	}
	*g = GUID(v)
	return nil
}

// GID returns the global address of the port with this GUID in a subnet.
func (g GUID) GID(prefix uint64) netip.Addr {
	var b [16]byte
	binary.BigEndian.PutUint64(b[:], prefix)
	binary.BigEndian.PutUint64(b[8:], uint64(g))
	return netip.AddrFrom16(b)
}

// MaxHops is the length of the longest directed route.
const MaxHops = 63

// Route is a directed route: the port by which to leave each node on the way. It
// works before any LID has been assigned. The zero Route is no route at all.
type Route struct {
	path string // the MAD's InitialPath, whose first byte is unused
}

// Here is the route to the local node.
func Here() Route { return Route{"\x00"} }

// ParseRoute reads a route as infiniband-diags writes it: "0,1,17" leaves the
// local node by port 1 and the next node by port 17.
func ParseRoute(text string) (Route, error) {
	var path []byte
	for hop := range strings.SplitSeq(text, ",") {
		port, err := strconv.ParseUint(strings.TrimSpace(hop), 10, 8)
		if err != nil || (port == 0) != (len(path) == 0) || len(path) > MaxHops {
			return Route{}, fmt.Errorf("mad: %q is not a directed route: want 0 and then up to %d port numbers, as in 0,1,17", text, MaxHops)
		}
		path = append(path, byte(port))
	}
	return Route{string(path)}, nil
}

// Via returns the route that goes on through a port of the node that r reaches.
func (r Route) Via(port uint8) Route {
	if !r.IsValid() {
		r = Here()
	}
	return Route{r.path + string([]byte{port})}
}

// IsValid reports whether r is a route.
func (r Route) IsValid() bool { return r.path != "" }

// Hops returns the number of cables that r crosses.
func (r Route) Hops() int { return max(len(r.path)-1, 0) }

// Ports returns the port by which r leaves each node.
func (r Route) Ports() []uint8 { return []byte(r.path[len(r.path)-r.Hops():]) }

func (r Route) String() string {
	ports := make([]string, len(r.path))
	for i := range ports {
		ports[i] = strconv.Itoa(int(r.path[i]))
	}
	return strings.Join(ports, ",")
}

// MarshalText gives the form that [ParseRoute] reads.
func (r Route) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// GeneralQKey is the well-known Q_Key of QP1.
const GeneralQKey = 0x80010000

// Addr is the other end of a datagram. Set Route, LID or, on RoCE, GID. The
// address of a received message is complete, so a reply can be sent to it as it is.
type Addr struct {
	Route Route // for subnet management only
	LID   LID
	SL    uint8 // service level

	// GID is the peer's IP address on RoCE. On InfiniBand it is set along with
	// LID when the packet carries a global route header.
	GID netip.Addr
	// LocalGID is our end: where a message arrived, or where to send from. When it
	// is not set the transport chooses.
	LocalGID netip.Addr
	// MAC is the next hop towards a RoCE peer. When it is zero the transport
	// resolves GID. A received message has it if the card reported it.
	MAC [6]byte

	QP   uint32 // 0 means the class's own: QP0 for subnet management, else QP1
	QKey uint32 // 0 means GeneralQKey
}

func (a Addr) String() string {
	switch {
	case a.Route.IsValid():
		return "route " + a.Route.String()
	case a.LID == 0 && a.GID.IsValid():
		return a.GID.String()
	}
	return fmt.Sprint("LID ", a.LID)
}

// peer is the part of an address that tells senders apart.
type peer struct {
	route Route
	lid   LID
	gid   netip.Addr
}

func (a *Addr) peer() peer {
	switch {
	case a.Route.IsValid():
		return peer{route: a.Route}
	case a.LID != 0:
		return peer{lid: a.LID}
	}
	return peer{gid: a.GID.Unmap().WithZone("")}
}
