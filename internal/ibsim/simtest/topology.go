package simtest

import (
	"fmt"
	"slices"
	"strings"
)

// Topology is a fabric to simulate.
type Topology struct {
	nodes []*Node
}

// Node is a switch or a host of a [Topology].
type Node struct {
	Name   string
	Switch bool
	cables []string // by port number less one
}

func (t *Topology) add(name string, isSwitch bool, ports int) *Node {
	n := &Node{name, isSwitch, make([]string, ports)}
	t.nodes = append(t.nodes, n)
	return n
}

// Host adds an adapter.
func (t *Topology) Host(name string, ports int) *Node { return t.add(name, false, ports) }

// Switch adds a switch.
func (t *Topology) Switch(name string, ports int) *Node { return t.add(name, true, ports) }

// Cable joins two ports, numbered from 1. Options are ibsim's, such as "w=1 s=2".
func Cable(a *Node, aPort int, b *Node, bPort int, options ...string) {
	a.cables[aPort-1] = fmt.Sprintf("%q[%d] %s", b.Name, bPort, strings.Join(options, " "))
	b.cables[bPort-1] = fmt.Sprintf("%q[%d] %s", a.Name, aPort, strings.Join(options, " "))
}

// String gives the network file.
func (t *Topology) String() string {
	var b strings.Builder
	for _, n := range t.nodes {
		kind := "Hca"
		if n.Switch {
			kind = "Switch"
		}
		fmt.Fprintf(&b, "%s %d %q\n", kind, len(n.cables), n.Name)
		for i, cable := range n.cables {
			if cable != "" {
				fmt.Fprintf(&b, "[%d] %s\n", i+1, strings.TrimSpace(cable))
			}
		}
		b.WriteString("\n")
	}
	return b.String()
}

// sizes returns the flags that give ibsim room for t.
func (t *Topology) sizes() []string {
	switches, ports := 1, 256
	for _, n := range t.nodes {
		ports += len(n.cables) + 1
		if n.Switch {
			switches++
		}
	}
	return strings.Fields(fmt.Sprint("-N ", len(t.nodes)+1, " -S ", switches, " -P ", ports))
}

// FatTree returns a folded Clos fabric of switches with radix ports, and hosts h0,
// h1 and so on. With no pods it has two levels and radix²/2 hosts; otherwise three,
// and pods·radix²/4.
func FatTree(radix, pods int) *Topology {
	t, half, hosts := new(Topology), radix/2, 0
	level := func(name string, count int) (switches []*Node) {
		for i := range count {
			switches = append(switches, t.Switch(fmt.Sprint(name, i), radix))
		}
		return switches
	}
	pod := func(name string, leaves int) []*Node {
		spines := level(name+"spine", half)
		for l, leaf := range level(name+"leaf", leaves) {
			for i, spine := range spines {
				Cable(leaf, 1+i, t.Host(fmt.Sprint("h", hosts), 1), 1)
				Cable(leaf, 1+half+i, spine, 1+l)
				hosts++
			}
		}
		return spines
	}
	if pods == 0 {
		pod("", radix)
		return t
	}
	cores := level("core", half*half)
	for p := range pods {
		for s, spine := range pod(fmt.Sprint("p", p), half) {
			for i := range half {
				Cable(spine, 1+half+i, cores[s*half+i], 1+p)
			}
		}
	}
	return t
}

// Records returns the nodes of a text in ibnetdiscover's format, each with its
// ports, in an order that does not depend on how they were found.
func Records(text string) []string {
	return slices.Sorted(slices.Values(strings.Split(strings.TrimSpace(text), "\n\n")[1:]))
}
