//go:build linux

package test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/internal/ibsim/simtest"
	"github.com/mlx5/mlx5/test/rig"
)

// TestFabric holds hcactl fabric, on an emulated card cabled to ibsim, against OpenSM and infiniband-diags.
func TestFabric(t *testing.T) {
	rig.Need(t, append(strings.Fields(simtest.Packages), "libibmad-dev", "graphviz")...)
	t.Run("fields", checkLibibmadTable)
	for name, c := range map[string]struct {
		topology *simtest.Topology
		opensm   []string
	}{
		"two-levels":   {simtest.FatTree(8, 0), nil},
		"three-levels": {simtest.FatTree(6, 4), nil},
		"irregular":    {irregularFabric(), []string{"--lmc", "1"}},
		"back-to-back": {backToBack(), nil},
	} {
		t.Run(name, func(t *testing.T) {
			s := startSubnet(t, c.topology, c.opensm...)
			s.compareTopology(t)
			s.comparePaths(t)
			s.compareCounters(t)
		})
	}
	t.Run("queries", func(t *testing.T) { startSubnet(t, simtest.FatTree(4, 0)).compareQueries(t) })
	t.Run("faults", checkFaultyFabric)
}

// checkLibibmadTable keeps honest the table against which pkg/mad tests its layouts.
func checkLibibmadTable(t *testing.T) {
	host := rig.Host(t)
	host.Run(t, `sed -n '/^enum MAD_FIELDS/,/^};/p' /usr/include/infiniband/mad.h | grep -oP '^\s*\KIB_\w+_F\b' |
		grep -v '_FIRST_F\|_LAST_F' | sed 's/.*/FIELD(&)/' >names.h`)
	program := rig.BuildC(t, "test/testdata/libibmad_fields.c", "-I"+host.Dir, "-libmad")
	host.Run(t, rig.Quote(program)+" | diff - "+rig.Quote(filepath.Join(rig.Root(), "pkg/mad/testdata/libibmad-fields.txt")))
}

// irregularFabric is a ring with doubled cables, mixed widths and speeds, a switch
// cabled to itself, and hosts with two ports, ours among them.
func irregularFabric() *simtest.Topology {
	t := new(simtest.Topology)
	var ring []*simtest.Node
	for i := range 5 {
		ring = append(ring, t.Switch(fmt.Sprint("ring ", i), 12))
	}
	for i, options := range []string{"w=1 s=1", "w=2 s=2", "w=4 s=4", "w=2 s=4 e=1", "w=2 s=4 e=2"} {
		simtest.Cable(ring[i], 1, ring[(i+1)%5], 2, options)
		simtest.Cable(ring[i], 3, ring[(i+1)%5], 4)
		host := t.Host(fmt.Sprint("h", i), 2)
		simtest.Cable(host, 1, ring[i], 9, options)
		if i%2 == 1 {
			simtest.Cable(host, 2, ring[(i+2)%5], 10)
		}
	}
	simtest.Cable(ring[2], 6, ring[2], 7)
	return t
}

func backToBack() *simtest.Topology {
	t := new(simtest.Topology)
	simtest.Cable(t.Host("h0", 1), 1, t.Host("h1", 1), 1)
	return t
}

// subnet is a simulated fabric, with OpenSM on h0. We and the stock tools are on h1.
type subnet struct {
	*simtest.Simulator
	hcactl string
}

func startSubnet(t *testing.T, topology *simtest.Topology, opensm ...string) *subnet {
	t.Helper()
	sim, err := simtest.Start(t.Context(), topology)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = sim.Close() })
	if err := sim.StartOpenSM(t.Context(), "h0", opensm...); err != nil {
		t.Fatal(err)
	}
	return &subnet{sim, rig.Build(t, "cmd/hcactl")}
}

func outputOf(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.Output()
	if failure, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%w: %s", err, failure.Stderr)
	}
	if err != nil {
		t.Fatalf("%v: %v", cmd.Args, err)
	}
	return string(out)
}

func words(args ...any) []string { return strings.Fields(fmt.Sprintln(args...)) }

func (s *subnet) stock(t *testing.T, args ...any) string {
	t.Helper()
	return outputOf(t, s.Tool(t.Context(), "h1", words(args...)...))
}

func (s *subnet) command(t *testing.T, args ...any) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), s.hcactl, words(append([]any{"fabric --wait 1m -d emu:ib,ibsim=" + s.Name}, args...)...)...)
	cmd.Env = s.Environment("h1")
	return cmd
}

// ours runs hcactl fabric, with patience for a busy machine.
func (s *subnet) ours(t *testing.T, args ...any) string {
	t.Helper()
	return outputOf(t, s.command(t, append(args, "--attempts", 100)...))
}

func decodeJSON[T any](t *testing.T, text string) (value T) {
	t.Helper()
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&value); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return value
}

func (s *subnet) console(t *testing.T, format string, args ...any) {
	t.Helper()
	if err := s.Console(t.Context(), fmt.Sprintf(format, args...)); err != nil {
		t.Fatal(err)
	}
}

type fabricPort struct {
	GUID      string
	Port, LID int
}

type fabricDocument struct {
	Nodes    []struct{ GUID, Type, Description string }
	Links    []struct{ A, B fabricPort }
	Problems []struct{ Route, Error string }
}

func sameRecords(t *testing.T, ours, stock string) {
	t.Helper()
	if !slices.Equal(simtest.Records(ours), simtest.Records(stock)) {
		t.Fatalf("we found:\n%s\nand ibnetdiscover:\n%s", ours, stock)
	}
}

func (s *subnet) compareTopology(t *testing.T) {
	t.Helper()
	stock := s.stock(t, "ibnetdiscover")
	sameRecords(t, s.ours(t, "discover"), stock)

	nodes, links := len(simtest.Records(stock)), strings.Count(stock, "\n[")/2
	document := decodeJSON[fabricDocument](t, s.ours(t, "discover --json"))
	if len(document.Nodes) != nodes || len(document.Links) != links {
		t.Errorf("%d nodes and %d links in JSON, want %d and %d", len(document.Nodes), len(document.Links), nodes, links)
	}
	for _, n := range document.Nodes {
		rig.Contains(t, stock, fmt.Sprintf("\"%s-%s\"\t\t# %q", map[string]string{"ca": "H", "switch": "S"}[n.Type], n.GUID[2:], n.Description))
	}
	count := exec.CommandContext(t.Context(), "gc", "-n", "-e")
	count.Stdin = strings.NewReader(s.ours(t, "discover --graphviz"))
	if got := strings.Fields(outputOf(t, count)); !slices.Equal(got[:2], words(nodes, links)) {
		t.Errorf("Graphviz counts %v, want %d and %d", got, nodes, links)
	}
	t.Logf("%d nodes and %d links equal ibnetdiscover's", nodes, links)
}

var dottedLine = regexp.MustCompile(`(?m)^\s*(\w+):?\.\.+(.*)$`)

// dotted reads the "name......value" lines of the stock tools, with numbers in decimal.
func dotted(text string) map[string]string {
	values := map[string]string{}
	for _, match := range dottedLine.FindAllStringSubmatch(text, -1) {
		if _, seen := values[match[1]]; !seen {
			values[match[1]] = decimal(match[2])
		}
	}
	return values
}

func decimal(value any) string {
	if n, err := strconv.ParseUint(fmt.Sprint(value), 0, 64); err == nil {
		return fmt.Sprint(n)
	}
	return fmt.Sprint(value)
}

// sameFields compares fields of ours with a stock tool's, given as "Ours=theirs" or by their one name.
func sameFields(t *testing.T, ours map[string]any, stock map[string]string, names string) {
	t.Helper()
	for pair := range strings.FieldsSeq(names) {
		our, their, renamed := strings.Cut(pair, "=")
		if !renamed {
			their = our
		}
		if ours[our] == nil || decimal(ours[our]) != stock[their] {
			t.Errorf("%s is %v, and the stock tool's %s is %q", our, ours[our], their, stock[their])
		}
	}
}

type pathsDocument struct {
	Paths []struct {
		From, To fabricPort
		Record   map[string]any
		Hops     []fabricPort
	}
}

// packSelectors adds to a record the bytes that saquery prints in place of several fields.
func packSelectors(t *testing.T, record map[string]any) {
	t.Helper()
	number := func(name string) int { n, _ := strconv.Atoi(fmt.Sprint(record[name])); return n }
	record["mtu"] = number("MTUSelector")<<6 | (1 + slices.Index([]int{256, 512, 1024, 2048, 4096}, number("MTU")))
	record["rate"] = number("RateSelector")<<6 | (2 + slices.Index(words("2.5 10 30 5 20 40 60 80 120 14 56 112 168 25 100 200 300"), fmt.Sprint(record["Rate"])))
	record["pkt_life"] = number("LifetimeSelector")<<6 | number("Lifetime")
}

func (s *subnet) comparePaths(t *testing.T) {
	t.Helper()
	paths := decodeJSON[pathsDocument](t, s.ours(t, "path --json")).Paths
	for _, p := range paths {
		packSelectors(t, p.Record)
		if p.Record["revers"] = 0; p.Record["Reversible"] == true {
			p.Record["revers"] = 0x80
		}
		stock := dotted(s.stock(t, "saquery --src-to-dst", fmt.Sprintf("%d:%d", p.From.LID, p.To.LID)))
		sameFields(t, p.Record, stock, "DGID=dgid SGID=sgid DLID=dlid SLID=slid TrafficClass=tclass PKey=pkey QoSClass=qos_class SL=sl mtu rate pkt_life revers=num_path_revers")
	}
	from, to := paths[len(paths)-1].To.LID, paths[0].To.LID
	var ours, stock []string
	for _, hop := range decodeJSON[pathsDocument](t, s.ours(t, "path --json", from, to)).Paths[0].Hops {
		ours = append(ours, fmt.Sprint(hop.Port))
	}
	for _, match := range regexp.MustCompile(`(?m)^\[(\d+)\] ->`).FindAllStringSubmatch(s.stock(t, "ibtracert", from, to), -1) {
		stock = append(stock, match[1])
	}
	if !slices.Equal(ours, stock) || len(ours) == 0 {
		t.Errorf("from %d to %d by ports %v, and for ibtracert by %v", from, to, ours, stock)
	}
	t.Logf("%d paths equal saquery's", len(paths))
}

type countersDocument struct {
	Ports []struct {
		Port        fabricPort
		Description string
		Counters    map[string]any
		Faults      []string
	}
	BadLinks int `json:"bad_links"`
}

func (s *subnet) compareCounters(t *testing.T) {
	t.Helper()
	errorNames := words(`SymbolErrorCounter LinkErrorRecoveryCounter LinkDownedCounter PortRcvErrors PortRcvRemotePhysicalErrors
		PortRcvSwitchRelayErrors PortXmitDiscards PortXmitConstraintErrors PortRcvConstraintErrors LocalLinkIntegrityErrors
		ExcessiveBufferOverrunErrors VL15Dropped PortXmitWait`)
	s.ours(t, "counters --reset") // of what OpenSM's first sweep left
	for i, name := range errorNames {
		s.console(t, `PerformanceSet "h0"[1] PortCounters.%s=%d`, name, i+1)
	}
	s.console(t, `PerformanceSet "h0"[1] PortCountersExtended.PortXmitData=%d`, uint64(1)<<40)

	before, compared := decodeJSON[countersDocument](t, s.ours(t, "counters --json")), map[int][2]map[string]string{}
	for i, p := range before.Ports {
		if p.Description == "h0" || i%(len(before.Ports)/12+1) == 0 {
			compared[i] = [2]map[string]string{dotted(s.stock(t, "perfquery", p.Port.LID, p.Port.Port)), dotted(s.stock(t, "perfquery -x", p.Port.LID, p.Port.Port))}
		}
		if bad := p.Description == "h0"; bad != (len(p.Faults) > 0) || bad && p.Faults[0] != "SymbolErrorCounter=1" {
			t.Errorf("%s: faults %v", p.Description, p.Faults)
		}
	}
	after := decodeJSON[countersDocument](t, s.ours(t, "counters --json"))
	for i, stock := range compared {
		sameFields(t, after.Ports[i].Counters, stock[0], strings.Join(errorNames, " "))
		for _, name := range words("PortXmitData PortRcvData PortXmitPkts PortRcvPkts") { // which the queries themselves advance
			var low, theirs, high uint64
			if _, err := fmt.Sscan(fmt.Sprintln(before.Ports[i].Counters[name], stock[1][name], after.Ports[i].Counters[name]), &low, &theirs, &high); err != nil || low > theirs || theirs > high {
				t.Errorf("%s went from %d to %d, and between perfquery read %d (%v)", name, low, high, theirs, err)
			}
		}
	}
	if before.BadLinks != 1 || after.BadLinks != 1 || s.command(t, "counters --strict").Run() == nil {
		t.Errorf("%d bad links, then %d", before.BadLinks, after.BadLinks)
	}
	rig.Contains(t, s.ours(t, "counters --reset h0"), `BAD "h0"`, "SymbolErrorCounter=1")
	rig.Contains(t, s.ours(t, "counters --strict"), "Bad links: 0.")
	t.Logf("the counters of %d of %d ports equal perfquery's", len(compared), len(before.Ports))
}

func (s *subnet) compareQueries(t *testing.T) {
	t.Helper()
	query := func(args ...any) map[string]any {
		return decodeJSON[struct{ Result map[string]any }](t, s.ours(t, append([]any{"query --json"}, args...)...)).Result
	}
	leaf := query("portinfo 0,1")["LID"]
	sameFields(t, query("nodeinfo", leaf), dotted(s.stock(t, "smpquery nodeinfo", leaf)), "NumPorts GUID=Guid PortGUID=PortGuid SystemGUID=SystemGuid LocalPort PartitionCap=PartCap")
	sameFields(t, query("portinfo H3"), dotted(s.stock(t, "smpquery portinfo", query("portinfo h3")["LID"])), "LID=Lid SMLID=SMLid State=LinkState PhysicalState=PhysLinkState NeighborMTU GIDPrefix=GidPrefix CapabilityMask=CapMask")
	sameFields(t, query("switchinfo 0,1"), dotted(s.stock(t, "smpquery -D switchinfo 0,1")), "LinearFDBCap=LinearFdbCap LinearFDBTop=LinearFdbTop LifeTime")
	rig.Contains(t, s.stock(t, "sminfo"), fmt.Sprint("sm guid 0x", strings.TrimLeft(fmt.Sprint(query("sminfo")["GUID"]), "0x"), ","), "SMINFO_MASTER")
	rig.Contains(t, s.ours(t, "query pkeys"), "0   0xffff")
	table := decodeJSON[struct{ Result []int }](t, s.ours(t, "query --json lft", leaf)).Result
	routes := s.stock(t, "ibroute", leaf)
	for lid := 1; lid <= 14; lid++ {
		rig.Contains(t, routes, fmt.Sprintf("0x%04x %03d", lid, table[lid]))
	}

	groups := decodeJSON[struct{ Result []map[string]any }](t, s.ours(t, "query --json groups")).Result
	packSelectors(t, groups[0])
	sameFields(t, groups[0], dotted(s.stock(t, "saquery MCMR")), "MGID QKey=qkey MLID=mlid PKey=pkey SL Scope mtu rate pkt_life")

	// ibsim cuts a long table to one MAD, which must not pass for the whole.
	if out, err := s.command(t, "query nodes").CombinedOutput(); err == nil {
		t.Errorf("a cut table was accepted: %s", out)
	}
}

func checkFaultyFabric(t *testing.T) {
	// No subnet manager runs, since none is needed and it would change the fabric meanwhile.
	sim, err := simtest.Start(t.Context(), simtest.FatTree(8, 0))
	if err != nil {
		t.Fatal(err)
	}
	defer sim.Close()
	s := &subnet{sim, rig.Build(t, "cmd/hcactl")}

	s.console(t, `Unlink "leaf0"[5]`)
	s.console(t, `Unlink "h20"`)
	cut := s.stock(t, "ibnetdiscover")
	if strings.Contains(cut, `"h20"`) || strings.Count(cut, "\n[") != 2*(64-2) {
		t.Fatalf("the cables are still there: %s", cut)
	}
	sameRecords(t, s.ours(t, "discover"), cut)

	// With the default patience. The shortest routes that are found first cross the lossy cable.
	s.console(t, `Error "spine1"[1] 30`)
	s.console(t, `Error "h9"[1] 20`)
	sameRecords(t, outputOf(t, s.command(t, "discover")), cut)

	s.console(t, `Error "spine1"[1] 0`)
	s.console(t, `Error "h9"[1] 100`)
	document := decodeJSON[fabricDocument](t, outputOf(t, s.command(t, "discover --json")))
	if len(document.Nodes) != len(simtest.Records(cut))-1 || len(document.Problems) != 1 {
		t.Fatalf("%d nodes, %v", len(document.Nodes), document.Problems)
	}
	p := document.Problems[0]
	rig.Contains(t, p.Error, p.Route, "no answer", `"leaf2"`)
	s.console(t, `Error "h9"[1] 0`)
	rig.Contains(t, s.stock(t, "smpquery -D nodedesc", p.Route), "h9")
}
