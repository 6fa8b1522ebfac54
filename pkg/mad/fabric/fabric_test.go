package fabric

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/mlx5/mlx5/pkg/mad"
)

// model is a subnet in memory that answers directed Gets. test/run fabric checks the
// same code against ibsim; this one can be silent, lie and be drawn at random.
type model struct {
	nodes  []*modelNode // the first is local
	random *rand.Rand
	spoil  func(n *modelNode, a mad.Attribute)
	blocks func(request *mad.Message) bool
	losses map[string]int // by question

	mu      sync.Mutex
	answers chan mad.Datagram
}

type modelNode struct {
	guid        mad.GUID
	kind        mad.NodeType
	description mad.NodeDescription
	cables      map[uint8]modelEnd
	silent      bool
}

type modelEnd struct {
	node *modelNode
	port uint8
	loss float64
}

const modelPorts = 40

func newModel(seed uint64) *model {
	m := &model{random: rand.New(rand.NewPCG(seed, 0)), answers: make(chan mad.Datagram, 4096), losses: map[string]int{}}
	m.add(mad.NodeCA)
	return m
}

func (m *model) add(kind mad.NodeType) *modelNode {
	n := &modelNode{mad.GUID(len(m.nodes) + 1), kind, mad.NodeDescription(fmt.Sprint("Node", len(m.nodes)+1)), map[uint8]modelEnd{}, false}
	m.nodes = append(m.nodes, n)
	return n
}

func join(a, b *modelNode, loss float64) *modelNode {
	aPort := uint8(len(a.cables) + 1)
	a.cables[aPort] = modelEnd{}
	bPort := uint8(len(b.cables) + 1)
	a.cables[aPort], b.cables[bPort] = modelEnd{b, bPort, loss}, modelEnd{a, aPort, loss}
	return b
}

func (m *model) Send(_ context.Context, batch []mad.Datagram) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, d := range batch {
		request, err := mad.Parse(&d)
		if err != nil || request.Method != mad.MethodGet {
			return fmt.Errorf("method %#x: %w", request.Method, err)
		}
		if a := m.answer(&request); a != nil {
			copy(request.Data, mad.Marshal(a))
			d.MAD[3] = byte(mad.MethodGetResp)
			m.answers <- d
		}
	}
	return nil
}

func (m *model) answer(request *mad.Message) (a mad.Attribute) {
	at, lost := modelEnd{node: m.nodes[0], port: 1}, false
	for i, port := range request.Addr.Route.Ports() {
		if at.node.kind != mad.NodeSwitch && (i > 0 || port != 1) {
			return nil
		}
		if at = at.node.cables[port]; at.node == nil || at.node.silent {
			return nil
		}
		lost = lost || m.random.Float64() < at.loss
	}
	// Bad luck can outlast one round of attempts but not two, so the outcome is certain.
	question := fmt.Sprint(at.node.guid, request.Attribute, request.Modifier)
	if lost && m.losses[question] < 12 || m.blocks != nil && m.blocks(request) {
		m.losses[question]++
		return nil
	}
	switch n := at.node; request.Attribute {
	case 0x10:
		a = new(n.description)
	case 0x11:
		a = &mad.NodeInfo{Type: n.kind, NumPorts: modelPorts, GUID: n.guid, PortGUID: n.guid<<8 | mad.GUID(at.port), LocalPort: at.port}
	case 0x12:
		a = new(mad.SwitchInfo)
	case 0x15:
		info := &mad.PortInfo{LID: mad.LID(n.guid), LinkWidthActive: 2, LinkSpeedActive: 1, State: mad.PortActive}
		if n.cables[uint8(request.Modifier)].node != nil {
			info.PhysicalState = mad.LinkUp
		}
		a = info
	case 0x19:
		a = (*mad.ForwardingBlock)(bytes.Repeat([]byte{2}, 64))
	}
	if m.spoil != nil {
		m.spoil(at.node, a)
	}
	return a
}

func (m *model) Receive(batch []mad.Datagram) (n int, err error) {
	var open bool
	if batch[0], open = <-m.answers; !open {
		return 0, net.ErrClosed
	}
	return 1, nil
}

func (m *model) Subnet() (mad.Subnet, error) { return mad.Subnet{}, nil }
func (m *model) Close() error                { close(m.answers); return nil }

func discoverModel(t *testing.T, seed uint64, build func(*model), check func(*model, *mad.Client, *Fabric)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		t.Helper()
		m := newModel(seed)
		build(m)
		agent := mad.NewAgent(m, nil)
		defer agent.Close()
		c := mad.NewClient(agent, mad.Options{})
		f, err := Discover(t.Context(), c)
		if err != nil {
			t.Fatal(err)
		}
		if err := errors.Join(f.WriteText(io.Discard), f.WriteJSON(io.Discard), f.WriteGraphviz(io.Discard)); err != nil {
			t.Fatal(err)
		}
		check(m, c, f)
	})
}

// mesh has parallel cables, cables from a switch to itself and hosts with two ports.
func mesh(loss float64) func(*model) {
	return func(m *model) {
		switches := []*modelNode{join(m.nodes[0], m.add(mad.NodeSwitch), 0)}
		pick := func() *modelNode { return switches[m.random.IntN(len(switches))] }
		for range m.random.IntN(12) {
			switches = append(switches, join(pick(), m.add(mad.NodeSwitch), 0))
		}
		for range m.random.IntN(8) {
			join(pick(), pick(), loss)
			if host := join(pick(), m.add(mad.NodeCA+2*mad.NodeType(m.random.IntN(2))), loss/2); m.random.IntN(3) == 0 {
				join(pick(), host, 0)
			}
		}
		join(pick(), m.nodes[0], 0)
	}
}

func TestRandomFabricsAreFoundWhole(t *testing.T) {
	seeds := uint64(200)
	if testing.Short() {
		seeds = 20
	}
	for seed := range seeds {
		discoverModel(t, seed, mesh(0.9*float64(seed%2)), func(m *model, _ *mad.Client, f *Fabric) {
			ends := 0
			for _, n := range f.Nodes {
				want := m.nodes[n.GUID-1]
				ends += len(want.cables)
				for number, end := range want.cables {
					p := &n.Ports[number]
					if peer := p.Peer(); peer == nil || peer.Node.GUID != end.node.guid || peer.Number != end.port || p.LID != mad.LID(n.GUID) {
						t.Errorf("seed %d: %v with LID %d leads to %v", seed, p, p.LID, peer)
					}
				}
				if n.Description != want.description {
					t.Errorf("seed %d: %v", seed, n)
				}
			}
			if len(f.Nodes) != len(m.nodes) || 2*len(f.Links) != ends || len(f.Problems) != 0 {
				t.Errorf("seed %d: %d of %d nodes, %d of %d links: %v", seed, len(f.Nodes), len(m.nodes), len(f.Links), ends/2, f.Problems)
			}
		})
	}
}

func TestFaultyNodesAreReportedWithTheirRoutes(t *testing.T) {
	discoverModel(t, 0, func(m *model) {
		hub := join(m.nodes[0], m.add(mad.NodeSwitch), 0)
		join(hub, m.add(mad.NodeCA), 0).silent = true
		good := join(hub, m.add(mad.NodeCA), 0)
		join(hub, m.add(mad.NodeCA), 0).guid = good.guid
		join(hub, m.add(9), 0)
	}, func(_ *model, _ *mad.Client, f *Fabric) {
		want := map[string]error{"0,1,2": mad.ErrTimeout, "0,1,4": ErrInconsistent, "0,1,5": ErrInconsistent}
		for _, p := range f.Problems {
			if route := p.Route.String(); !errors.Is(p.Err, want[route]) || !strings.Contains(p.String(), route) {
				t.Errorf("route %s: %v", route, p)
			}
		}
		if len(f.Problems) != len(want) || len(f.Nodes) != 3 || len(f.Links) != 2 {
			t.Errorf("%v, %d links, %v", f.Nodes, len(f.Links), f.Problems)
		}
	})
}

func TestABadCableIsAvoided(t *testing.T) {
	discoverModel(t, 0, func(m *model) {
		near, far := join(m.nodes[0], m.add(mad.NodeSwitch), 0), m.add(mad.NodeSwitch)
		join(near, far, 0)
		join(join(near, m.add(mad.NodeSwitch), 0), far, 0)
		join(far, m.add(mad.NodeCA), 0)
		// The short way to the far switch works for just long enough to be chosen.
		m.blocks = func(request *mad.Message) bool {
			return strings.HasPrefix(request.Addr.Route.String(), "0,1,2") && request.Attribute != 0x11
		}
	}, func(_ *model, _ *mad.Client, f *Fabric) {
		if len(f.Nodes) != 5 || len(f.Links) != 5 || len(f.Problems) != 0 {
			t.Errorf("%v, %d links, %v", f.Nodes, len(f.Links), f.Problems)
		}
	})
}

func TestRoutesEndAtTheirLongest(t *testing.T) {
	discoverModel(t, 0, func(m *model) {
		for i := range mad.MaxHops + 5 {
			join(m.nodes[i], m.add(mad.NodeSwitch), 0)
		}
	}, func(_ *model, _ *mad.Client, f *Fabric) {
		if len(f.Nodes) != mad.MaxHops+1 || len(f.Problems) != 1 {
			t.Errorf("%d nodes, %v", len(f.Nodes), f.Problems)
		}
	})
}

func TestFindAndTrace(t *testing.T) {
	discoverModel(t, 0, func(m *model) { // each switch sends everything out of port 2
		first := join(m.nodes[0], m.add(mad.NodeSwitch), 0)
		second := join(first, m.add(mad.NodeSwitch), 0)
		join(second, m.add(mad.NodeCA), 0).description = "twin"
		join(second, m.add(mad.NodeCA), 0).description = "twin"
	}, func(_ *model, c *mad.Client, f *Fabric) {
		for name, want := range map[string]mad.LID{"4\r\n": 4, "NODE2": 2, "0x0501": 5, "0X3": 3, "twin": 0, "nobody": 0, "0": 0} {
			if p, err := f.Find(name); (err != nil) != (want == 0) || err == nil && p.LID != want {
				t.Errorf("%q: %v, %v", name, p, err)
			}
		}
		for name, want := range map[string]error{"4": nil, "5": ErrNoRoute} {
			to, _ := f.Find(name)
			if hops, err := Trace(context.Background(), c, f.Origin, to); !errors.Is(err, want) || len(hops) != 3 {
				t.Errorf("to %s: %v, %v", name, hops, err)
			}
		}
	})
}

func TestDescriptionsStayText(t *testing.T) {
	const hostile = "a\"];\n\x1b[2J\u009b\u202e&lt;\\N\\"
	discoverModel(t, 0, func(m *model) { join(m.nodes[0], m.add(mad.NodeCA), 0).description = hostile }, func(_ *model, _ *mad.Client, f *Fabric) {
		var text, dot, document bytes.Buffer
		_, _, _ = f.WriteText(&text), f.WriteGraphviz(&dot), f.WriteJSON(&document)
		for out, lines := range map[*bytes.Buffer]int{&text: 16, &dot: 5, &document: 1} {
			if s := out.String(); strings.Count(s, "\n") != lines || strings.ContainsFunc(s, func(r rune) bool { return !strconv.IsPrint(r) && r != '\n' && r != '\t' }) {
				t.Errorf("%q", s)
			}
		}
		if want := `label="a\\\"];\\n\\x1b[2J\\u009b\\u202e&amp;lt;\\\\N\\\\\n0x`; !strings.Contains(dot.String(), want) {
			t.Errorf("%s", &dot)
		}
		var parsed struct {
			Nodes []struct{ Description string }
		}
		if err := json.Unmarshal(document.Bytes(), &parsed); err != nil || parsed.Nodes[1].Description != hostile {
			t.Errorf("%s: %v", &document, err)
		}
	})
}

// FuzzDiscover lets nodes lie: each byte of the input spoils one answer.
func FuzzDiscover(f *testing.F) {
	f.Add(uint64(3), []byte{0, 0, 0, 0, 1, 0, 0x45, 0, 0, 0x82, 0xc3, 0, 0, 0, 0, 0x41, 0x81, 0xff})
	f.Fuzz(func(t *testing.T, seed uint64, lies []byte) {
		discoverModel(t, seed, func(m *model) {
			mesh(0.5)(m)
			m.spoil = func(n *modelNode, a mad.Attribute) {
				if info, ok := a.(*mad.NodeInfo); ok && len(lies) > 0 && n != m.nodes[0] {
					if v := lies[0] & 63; v != 0 {
						guid := uint8(info.GUID)
						*[]*uint8{&guid, &info.LocalPort, &info.NumPorts, (*uint8)(&info.Type)}[lies[0]>>6] = v - 1
						info.GUID = mad.GUID(guid)
					}
					lies = lies[1:]
				}
			}
		}, func(_ *model, _ *mad.Client, f *Fabric) {
			for _, l := range f.Links {
				if l.A.Peer() != l.B || l.B.Peer() != l.A || !slices.Contains(f.Nodes, l.B.Node) {
					t.Errorf("%v and %v", l.A, l.B)
				}
			}
		})
	})
}
