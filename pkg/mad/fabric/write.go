package fabric

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/mlx5/mlx5/pkg/mad"
)

// spelling holds how ibnetdiscover writes each type of node.
var spelling = [...]struct{ letter, record, key string }{
	mad.NodeCA:     {"H", "Ca", "caguid"},
	mad.NodeSwitch: {"S", "Switch", "switchguid"},
	mad.NodeRouter: {"R", "Rt", "rtguid"},
}

func (n *Node) id() string { return fmt.Sprintf(`"%s-%016x"`, spelling[n.Type].letter, uint64(n.GUID)) }

// WriteText writes the topology in ibnetdiscover's format.
// Problems appear as comments.
func (f *Fabric) WriteText(out io.Writer) error {
	w := bufio.NewWriterSize(out, 64<<10)
	fmt.Fprintf(w, "#\n# Topology file\n#\n# Initiated from node %016x port %016x\n", uint64(f.Origin.Node.GUID), uint64(f.Origin.GUID))
	for _, p := range f.Problems {
		fmt.Fprintf(w, "# Incomplete: %v\n", p)
	}
	// A node is named once for each of its cables, so its names are made only once.
	type names struct{ id, description string }
	nameOf := make(map[*Node]names, len(f.Nodes))
	for _, n := range f.Nodes {
		nameOf[n] = names{n.id(), n.Description.String()}
	}
	for _, n := range f.Nodes {
		writeNode(w, n, nameOf[n].id, nameOf[n].description)
		for i := range n.Ports {
			if p := &n.Ports[i]; p.Link != nil {
				peer := nameOf[p.Peer().Node]
				writePort(w, p, peer.id, peer.description)
			}
		}
	}
	return w.Flush()
}

func writeNode(w io.Writer, n *Node, id, description string) {
	fmt.Fprintf(w, "\nvendid=0x%x\ndevid=0x%x\n", n.VendorID, n.DeviceID)
	if n.SystemGUID != 0 {
		fmt.Fprintf(w, "sysimgguid=0x%x\n", uint64(n.SystemGUID))
	}
	fmt.Fprintf(w, "%s=0x%x", spelling[n.Type].key, uint64(n.GUID))
	if n.isSwitch() {
		fmt.Fprintf(w, "(%x)", uint64(n.PortGUID))
	}
	fmt.Fprintf(w, "\n%s\t%d %s\t\t# %s", spelling[n.Type].record, n.NumPorts, id, description)
	if n.isSwitch() {
		kind := "base"
		if n.EnhancedPort0 {
			kind = "enhanced"
		}
		fmt.Fprintf(w, " %s port 0 lid %d lmc %d", kind, n.Ports[0].LID, n.Ports[0].LMC)
	}
	fmt.Fprintln(w)
}

// writePort does without package fmt, which took a tenth of a large discovery's time.
func writePort(w *bufio.Writer, p *Port, peerID, peerDescription string) {
	peer := p.Peer()
	line := w.AvailableBuffer()
	add := func(before string, number uint64, base int, after string) {
		line = append(strconv.AppendUint(append(line, before...), number, base), after...)
	}
	add("[", uint64(p.Number), 10, "]")
	gap := "("
	if !p.Node.isSwitch() {
		add("(", uint64(p.GUID), 16, ") ")
		gap = " ("
	}
	line = append(append(line, '\t'), peerID...)
	add("[", uint64(peer.Number), 10, "]")
	if !peer.Node.isSwitch() {
		add(gap, uint64(peer.GUID), 16, ") ")
	}
	line = append(line, "\t\t# "...)
	if !p.Node.isSwitch() {
		add("lid ", uint64(p.LID), 10, " ")
		add("lmc ", uint64(p.LMC), 10, " ")
	}
	line = append(line, peerDescription...)
	add(" lid ", uint64(peer.LID), 10, " ")
	line = append(append(line, p.Link.Width.String()...), p.Link.Speed.String()...)
	_, _ = w.Write(append(line, '\n')) // Flush reports errors
}

// Document is the JSON form of a fabric.
type Document struct {
	Nodes    []NodeEntry `json:"nodes"`
	Links    []LinkEntry `json:"links"`
	Problems []Problem   `json:"problems"`
}

// NodeEntry is a node in a [Document].
type NodeEntry struct {
	GUID        mad.GUID            `json:"guid"`
	Type        mad.NodeType        `json:"type"`
	Description mad.NodeDescription `json:"description"`
	Ports       uint8               `json:"ports"`
	VendorID    uint32              `json:"vendor_id"`
	DeviceID    uint16              `json:"device_id"`
	Route       mad.Route           `json:"route"`
}

// LinkEntry is a cable in a [Document].
type LinkEntry struct {
	A     *Port         `json:"a"`
	B     *Port         `json:"b"`
	Width mad.Width     `json:"width"`
	Speed mad.Speed     `json:"speed"`
	State mad.PortState `json:"state"`
}

// MarshalJSON names the port by its node's GUID and its number.
func (p *Port) MarshalJSON() ([]byte, error) {
	return fmt.Appendf(nil, `{"guid":"%v","port":%d,"port_guid":"%v","lid":%d}`, p.Node.GUID, p.Number, p.GUID, p.LID), nil
}

// MarshalJSON gives the route and the error's text.
func (p Problem) MarshalJSON() ([]byte, error) {
	return json.Marshal(map[string]string{"route": p.Route.String(), "error": p.String()})
}

// Document returns the fabric in a form without cycles, for package json.
func (f *Fabric) Document() Document {
	d := Document{make([]NodeEntry, len(f.Nodes)), make([]LinkEntry, len(f.Links)), append([]Problem{}, f.Problems...)}
	for i, n := range f.Nodes {
		d.Nodes[i] = NodeEntry{n.GUID, n.Type, n.Description, n.NumPorts, n.VendorID, n.DeviceID, n.Route}
	}
	for i, l := range f.Links {
		d.Links[i] = LinkEntry{l.A, l.B, l.Width, l.Speed, l.State}
	}
	return d
}

// WriteJSON writes the fabric's [Document].
func (f *Fabric) WriteJSON(w io.Writer) error { return json.NewEncoder(w).Encode(f.Document()) }

// In a Graphviz label a backslash starts an escape and an ampersand an entity.
var labelEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, `&`, `&amp;`)

// WriteGraphviz writes the topology in the DOT language.
func (f *Fabric) WriteGraphviz(out io.Writer) error {
	w := bufio.NewWriter(out)
	fmt.Fprintln(w, "graph fabric {")
	for _, n := range f.Nodes {
		shape, quoted := "ellipse", n.Description.String()
		if n.isSwitch() {
			shape = "box"
		}
		fmt.Fprintf(w, "\t%s [shape=%s, label=\"%s\\n%v\"];\n", n.id(), shape, labelEscaper.Replace(quoted[1:len(quoted)-1]), n.GUID)
	}
	for _, l := range f.Links {
		fmt.Fprintf(w, "\t%s -- %s [taillabel=%d, headlabel=%d, label=\"%v%v\"];\n", l.A.Node.id(), l.B.Node.id(), l.A.Number, l.B.Number, l.Width, l.Speed)
	}
	fmt.Fprintln(w, "}")
	return w.Flush()
}
