package fabric

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/mlx5/mlx5/pkg/mad"
)

// MaxNodes bounds a discovery. A subnet has LIDs for three quarters as many.
const MaxNodes = 1 << 16

// What got no answer is asked again in further rounds, by other routes where
// there are any. Discovery ends after a round that brings nothing, or several
// such rounds if the fabric has been seen to lose packets that later got through.
const lossyPatience = 4

const mellanoxOUI = 0x0002c9

// ErrInconsistent marks answers that cannot all be true.
var ErrInconsistent = errors.New("inconsistent answer")

type question uint8

const (
	askNeighbour question = iota // NodeInfo through a port
	askDescription
	askSwitch
	askPort
	askFDR10
)

// task is a question about a port or its node. Its route is worked out when it is
// sent, so that it follows a change of routes.
type task struct {
	question question
	port     *Port // nil for the local node
	// seen is what the port said of its link, for askNeighbour.
	seen linkFacts
}

type linkFacts struct {
	width mad.Width
	speed mad.Speed
	state mad.PortState
}

type failure struct {
	task
	err error
}

type discovery struct {
	Fabric
	byGUID map[mad.GUID]*Node
	bases  map[*Node]*mad.PortInfo // port 0 of each switch
	// Known nodes are finished before new ones are opened. That lets a cable be
	// crossed before its far end is asked about, and then that end need not be.
	urgent, later queue
	unanswered    []failure
	answers       int
}

type queue []task

func (q *queue) push(t task) { *q = append(*q, t) }

func (q *queue) pop() (t task, ok bool) {
	if len(*q) == 0 {
		return t, false
	}
	t, *q = (*q)[0], (*q)[1:]
	return t, true
}

// Discover walks the subnet by directed routes, so it needs no subnet manager.
// Nodes that stay silent are listed in Problems. It fails only if the local node
// cannot be read, ctx ends or the transport fails.
func Discover(ctx context.Context, c *mad.Client) (*Fabric, error) {
	if _, err := c.Agent().Subnet(); err != nil {
		return nil, err
	}
	d := &discovery{byGUID: map[mad.GUID]*Node{}, bases: map[*Node]*mad.PortInfo{}}
	d.urgent.push(task{question: askNeighbour})
	for round, fruitless, patience := 0, 0, 1; ; round++ {
		answers, retries := d.answers, c.Agent().Stats().Retries
		if err := mad.Sweep(ctx, c, d.next, d.done); err != nil {
			return nil, fmt.Errorf("fabric: discovery: %w", err)
		}
		// Requests that were given up account for some of the retries. Any more were
		// followed by an answer. A node that has answered before is not dead either.
		answeredLate := c.Agent().Stats().Retries-retries > uint64(len(d.unanswered)*(c.Options().Attempts-1)) || round > 0 && d.answers > answers
		if answeredLate || slices.ContainsFunc(d.unanswered, func(f failure) bool { return f.question != askNeighbour }) {
			patience = lossyPatience
		}
		d.unanswered = slices.DeleteFunc(d.unanswered, func(f failure) bool { return f.settled() })
		if fruitless++; d.answers > answers {
			fruitless = 0
		}
		if len(d.unanswered) == 0 || fruitless >= patience {
			return d.result()
		}
		d.reroute()
		for _, f := range d.unanswered {
			d.urgent.push(f.task)
		}
		d.unanswered = nil
	}
}

// settled reports whether the task's cable has been crossed from its other end.
func (t task) settled() bool {
	return t.port != nil && t.port.Link != nil && (t.question == askNeighbour || t.question == askPort && t.port.Node.isSwitch())
}

func (t task) route() mad.Route {
	switch {
	case t.port == nil:
		return mad.Here()
	case t.question == askNeighbour:
		return t.port.Node.Route.Via(t.port.Number)
	}
	return t.port.Route()
}

func (d *discovery) next(request *mad.Message) (task, bool) {
	for {
		t, ok := d.urgent.pop()
		if !ok {
			if t, ok = d.later.pop(); !ok {
				return t, false
			}
		}
		if t.settled() {
			continue
		}
		var modifier uint32
		if t.question == askPort || t.question == askFDR10 {
			modifier = uint32(t.port.Number)
		}
		*request = mad.Request(mad.Addr{Route: t.route()}, mad.MethodGet, modifier, kinds[t.question])
		return t, true
	}
}

// kinds only name each question's attribute; nothing is decoded into them.
var kinds = [...]mad.Attribute{
	askNeighbour:   new(mad.NodeInfo),
	askDescription: new(mad.NodeDescription),
	askSwitch:      new(mad.SwitchInfo),
	askPort:        new(mad.PortInfo),
	askFDR10:       new(mad.MellanoxPortInfo),
}

func (d *discovery) done(t task, response *mad.Message, err error) {
	if errors.Is(err, mad.ErrTimeout) && t.question != askFDR10 {
		d.unanswered = append(d.unanswered, failure{t, err})
		return
	}
	d.answers++
	if err == nil {
		err = d.learn(t, response)
	}
	if err != nil && t.question != askFDR10 { // which older chips refuse
		d.Problems = append(d.Problems, Problem{t.route(), err})
	}
}

func (d *discovery) learn(t task, m *mad.Message) (err error) {
	switch t.question {
	case askNeighbour:
		var info mad.NodeInfo
		if err = m.Decode(&info); err == nil {
			err = d.meet(t, &info)
		}
	case askDescription:
		err = m.Decode(&t.port.Node.Description)
	case askSwitch:
		var info mad.SwitchInfo
		err = m.Decode(&info)
		t.port.Node.EnhancedPort0 = info.EnhancedPort0
	case askPort:
		var info mad.PortInfo
		if err = m.Decode(&info); err == nil {
			d.readPort(t.port, &info)
		}
	case askFDR10:
		var info mad.MellanoxPortInfo
		if err = m.Decode(&info); info.LinkSpeedActive&1 != 0 {
			t.port.Link.Speed = mad.FDR10
		}
	}
	return err
}

// meet records the node at the end of t's route, and the cable that led there.
func (d *discovery) meet(t task, info *mad.NodeInfo) error {
	inconsistent := func(format string, a ...any) error {
		return fmt.Errorf("NodeInfo of route %v: %w: %s", t.route(), ErrInconsistent, fmt.Sprintf(format, a...))
	}
	isSwitch := info.Type == mad.NodeSwitch
	if info.Type < mad.NodeCA || info.Type > mad.NodeRouter || info.LocalPort > info.NumPorts || info.LocalPort == 0 && (t.port != nil || !isSwitch) {
		return inconsistent("port %d of a node of type %v with %d ports", info.LocalPort, info.Type, info.NumPorts)
	}
	n, known := d.byGUID[info.GUID]
	if !known {
		if len(d.Nodes) == MaxNodes {
			return inconsistent("the fabric has more than %d nodes", MaxNodes)
		}
		n = d.addNode(info, t.route())
	}
	if n.Type != info.Type || n.NumPorts != info.NumPorts {
		return inconsistent("GUID %v is also at route %v", info.GUID, n.Route)
	}
	p := &n.Ports[info.LocalPort]
	switch {
	case t.port == nil:
		d.Origin = p
	case p.Peer() == t.port:
		return nil // both ends were asked at once
	case p.Link != nil || t.port.Link != nil || p == t.port:
		return inconsistent("GUID %v is also at route %v", info.GUID, n.Route)
	default:
		link := &Link{A: t.port, B: p, Width: t.seen.width, Speed: t.seen.speed, State: t.seen.state}
		t.port.Link, p.Link = link, link
		d.Links = append(d.Links, link)
		if link.Speed == mad.QDR && t.port.Node.VendorID == mellanoxOUI {
			d.urgent.push(task{question: askFDR10, port: t.port})
		}
	}
	if !known {
		d.urgent.push(task{question: askDescription, port: p})
	}
	switch {
	case !isSwitch:
		p.GUID = info.PortGUID
		d.urgent.push(task{question: askPort, port: p})
	case !known:
		d.urgent.push(task{question: askSwitch, port: p})
		d.urgent.push(task{question: askPort, port: &n.Ports[0]})
	}
	return nil
}

func (d *discovery) addNode(info *mad.NodeInfo, route mad.Route) *Node {
	n := &Node{NodeInfo: *info, Route: route, Ports: make([]Port, int(info.NumPorts)+1)}
	for i := range n.Ports {
		n.Ports[i] = Port{Node: n, Number: uint8(i)}
		if n.isSwitch() {
			n.Ports[i].GUID = info.PortGUID
		}
	}
	d.byGUID[n.GUID] = n
	d.Nodes = append(d.Nodes, n)
	return n
}

func (d *discovery) readPort(p *Port, info *mad.PortInfo) {
	n, base := p.Node, info
	switch {
	case !n.isSwitch():
		p.LID, p.LMC = info.LID, info.LMC
		if p != d.Origin {
			return // no route leads through an adapter
		}
	case p.Number == 0:
		d.bases[n] = new(*info)
		for i := range n.Ports {
			n.Ports[i].LID, n.Ports[i].LMC = info.LID, info.LMC
			if i > 0 {
				d.later.push(task{question: askPort, port: &n.Ports[i]})
			}
		}
		return
	default:
		base = d.bases[n]
	}
	if info.PhysicalState == mad.LinkUp {
		d.urgent.push(task{askNeighbour, p, linkFacts{info.LinkWidthActive, info.Speed(base), info.State}})
	}
}

func (d *discovery) result() (*Fabric, error) {
	for _, f := range d.unanswered {
		err := f.err
		if f.question == askNeighbour && f.port != nil {
			err = fmt.Errorf("%w; the link from %v is up", err, f.port)
		}
		d.Problems = append(d.Problems, Problem{f.route(), err})
	}
	if d.Origin == nil {
		return nil, fmt.Errorf("fabric: the local node: %w", d.Problems[0].Err)
	}
	order := [...]int{mad.NodeSwitch: 0, mad.NodeCA: 1, mad.NodeRouter: 2}
	compareNodes := func(a, b *Node) int { return cmp.Or(order[a.Type]-order[b.Type], cmp.Compare(a.GUID, b.GUID)) }
	comparePorts := func(a, b *Port) int { return cmp.Or(compareNodes(a.Node, b.Node), cmp.Compare(a.Number, b.Number)) }
	slices.SortFunc(d.Nodes, compareNodes)
	d.Links = d.Links[:0]
	for _, n := range d.Nodes {
		for i := range n.Ports {
			if p := &n.Ports[i]; p.Link != nil && comparePorts(p, p.Peer()) < 0 {
				p.Link.A, p.Link.B = p, p.Peer()
				d.Links = append(d.Links, p.Link)
			}
		}
	}
	return new(d.Fabric), nil
}

// reroute blames the cables that unanswered requests crossed, and gives each
// switch the route with the least blame.
func (d *discovery) reroute() {
	if d.Origin == nil {
		return
	}
	origin := d.Origin.Node
	for _, f := range d.unanswered {
		at := origin
		for _, number := range f.route().Ports() {
			p := &at.Ports[number]
			if p.Link == nil {
				break
			}
			p.Link.suspicion++
			at = p.Peer().Node
		}
	}
	cost := map[*Node]int{origin: 0}
	for open := []*Node{origin}; len(open) > 0; open = open[1:] {
		n := open[0]
		for i := range n.Ports {
			p := &n.Ports[i]
			if p.Link == nil || !n.isSwitch() && p != d.Origin || n.Route.Hops() >= mad.MaxHops {
				continue
			}
			// Any detour is better than a suspect cable.
			next, through := p.Peer().Node, cost[n]+1+mad.MaxHops*p.Link.suspicion
			if best, reached := cost[next]; next.isSwitch() && (!reached || through < best) {
				cost[next], next.Route = through, n.Route.Via(p.Number)
				open = append(open, next)
			}
		}
	}
}
