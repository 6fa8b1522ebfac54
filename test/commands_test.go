//go:build linux

package test

import (
	"encoding/hex"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/prm/ifc"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/test/rig"
)

// TestCommands has Linux and our driver each bring up a card, make a region, an RC and a UD
// queue pair, Ethernet queues and rules, and shut down. It then sets the firmware commands side
// by side, field by field.
func TestCommands(t *testing.T) {
	rig.Need(t, "ibverbs-utils", "ibverbs-providers", "libibverbs-dev", "ethtool")
	headers, err := ifc.Load()
	succeed(t, err)
	seen := map[*difference]bool{}
	for _, profile := range []string{"cx6dx", "cx4lx"} {
		t.Run(profile, func(t *testing.T) {
			ours, linux := traceBothDrivers(t, profile)
			our, their := decodeCommands(t, headers, ours), decodeCommands(t, headers, linux)
			compareBringUp(t, our, their)
			if !takesRules(profile) {
				our, their = withoutRules(our), withoutRules(their)
			}
			compareCommands(t, our, their, seen)
		})
	}
	for i := range differences {
		d := &differences[i]
		if source, err := os.ReadFile(filepath.Join(rig.Root(), d.file)); !strings.Contains(strings.Join(strings.Fields(strings.ReplaceAll(string(source), "//", "")), " "), d.comment) {
			t.Errorf("%s no longer explains %s with %q (%v)", d.file, d.fields, d.comment, err)
		}
		if !seen[d] && !t.Failed() {
			t.Logf("not seen in this run: %s", d.fields)
		}
	}
}

// commandTrace is the commands that a card has run.
type commandTrace struct {
	mu       sync.Mutex
	commands []emu.Command
}

func (tr *commandTrace) add(c emu.Command) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.commands = append(tr.commands, emu.Command{Name: c.Name, In: slices.Clone(c.In)})
}

func (tr *commandTrace) all() []emu.Command {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.commands
}

func (tr *commandTrace) await(t *testing.T, what string, wanted func(emu.Command) bool) {
	t.Helper()
	for start := time.Now(); !slices.ContainsFunc(tr.all(), wanted); time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > rig.DefaultLimit {
			t.Fatalf("no command came for %s", what)
		}
	}
}

func tracedCard(t *testing.T, profile string, lan *rig.LAN, trace *commandTrace) *emu.Card {
	t.Helper()
	card, err := emu.New(emu.Config{Profile: profile, Dir: lan.Dir, NoUMRResize: true, Trace: trace.add})
	succeed(t, err)
	return card
}

// traceBothDrivers runs a subtest, so that the guest and both cards have ended when it returns.
func traceBothDrivers(t *testing.T, profile string) (ours, linux []emu.Command) {
	t.Helper()
	var our, their commandTrace
	passed := t.Run("trace", func(t *testing.T) {
		near, far := rig.NewLAN(t), rig.NewLAN(t)
		guest := rig.Boot(t, rig.Config{Sockets: []string{rig.Serve(t, tracedCard(t, profile, far, &their))}})
		guest.Run(t, loadMLX5)
		s := newSegment(t, guest, near, near.Bridge(t, far))
		t.Run("queues", func(t *testing.T) { s.makeQueues(t, tracedCard(t, profile, near, &our)) })
		t.Run("ethernet", func(t *testing.T) { makeStockEthernet(t, guest, profile, &their) })
		guest.Run(t, "echo "+rig.CardAddress(0)+" >/sys/bus/pci/drivers/mlx5_core/unbind")
	})
	if !passed {
		t.FailNow()
	}
	return our.all(), their.all()
}

func (s *segment) makeQueues(t *testing.T, card *emu.Card) {
	t.Helper()
	config := port.Config{Addr: segmentIPv4.ours}
	succeed(t, config.MAC.UnmarshalText([]byte(segmentMAC)))
	p, err := config.Attach(t.Context(), card)
	succeed(t, err)
	defer func() { succeed(t, p.Close()) }()
	_, err = p.NewUD(t.Context(), qp.Config{})
	succeed(t, err)
	stock := "ibv_ud_pingpong -n 1 -s 100 -e -g " + s.gidIndex(t)
	server := s.guest.Start(t, stock)
	s.guest.AwaitPort(t, 18515)
	s.guest.Run(t, stock+" 127.0.0.1")
	server.Wait(t)
	connectPeers(t, p, s.guest, qp.Address{IP: segmentIPv4.theirs.Addr(), MAC: s.guestMAC})
	makeEthernet(t, p)
}

// command is a firmware command, with the values of its fields that are not 0.
type command struct {
	kind   string // its name, and what tells its uses apart
	fields map[string]string
}

// layouts chooses among the members of a union, and gives a register its structure, by kind of command.
var layouts = map[string]string{
	"SET_HCA_CAP/0": "cmd_hca_cap", "SET_HCA_CAP/6": "atomic_caps", "SET_HCA_CAP/8": "roce_cap",
	"ACCESS_REG/0/5003": "pmtu_reg", "ACCESS_REG/0/5006": "paos_reg",
}

var structNames = strings.NewReplacer("2rst_qp", "qp_2rst", "2err_qp", "qp_2err", "access_reg", "access_register", "flow_table_entry", "fte")

func decodeCommands(t *testing.T, headers *ifc.Headers, trace []emu.Command) (commands []command) {
	t.Helper()
	for _, c := range trace {
		layout := headers.Structs[structNames.Replace(strings.ToLower(c.Name))+"_in"]
		if layout == nil {
			t.Errorf("mlx5_ifc.h has no layout for %s", c.Name)
			continue
		}
		fields := map[string]string{lengthField: fmt.Sprintf("%x", len(c.In))}
		flatten(fields, "", layout, c.In, 0, nil)
		kind := c.Name + "/" + value(fields, "op_mod")
		switch {
		case c.Name == "ACCESS_REG":
			kind += "/" + value(fields, "register_id")
		case fields["qpc.pm_state"] != "" || c.Name == "CREATE_QP":
			kind += "/" + map[string]string{"0": "RC", "2": "UD"}[value(fields, "qpc.st")]
		}
		flatten(fields, "", layout, c.In, 0, headers.Structs[layouts[kind]])
		commands = append(commands, command{kind, fields}.split()...)
	}
	return commands
}

const (
	lengthField = "(length)"
	matchPart   = "/match"
)

// split makes a command of its own of what a flow group or entry matches. Linux has
// one way to ask for each of our matches, and another for each list of destinations.
func (c command) split() []command {
	if !strings.HasPrefix(c.kind, "CREATE_FLOW_GROUP") && !strings.HasPrefix(c.kind, "SET_FLOW_TABLE_ENTRY") {
		return []command{c}
	}
	match := command{c.kind + matchPart, maps.Clone(c.fields)}
	maps.DeleteFunc(match.fields, func(name, _ string) bool { return !strings.Contains(name, "match_") })
	maps.DeleteFunc(c.fields, func(name, _ string) bool { return strings.Contains(name, "match_") })
	return []command{c, match}
}

// withoutRules leaves out what Linux can be made to say only through users' rules: matches, and the lowest levels of table.
func withoutRules(commands []command) []command {
	for _, c := range commands {
		delete(c.fields, "flow_table_context.level")
	}
	return slices.DeleteFunc(commands, func(c command) bool { return strings.HasSuffix(c.kind, matchPart) })
}

func value(fields map[string]string, name string) string {
	if fields[name] == "" {
		return "0"
	}
	return fields[name]
}

// flatten also takes in reserved bits. It takes all of a flow's destinations. Of any other list
// with no fixed length it takes the first entry, and forgets the command's length.
func flatten(fields map[string]string, prefix string, s *ifc.Struct, data []byte, base int, payload *ifc.Struct) {
	for _, m := range s.Members {
		name, at := prefix+m.Name, base+m.Offset
		switch {
		case m.Name == "capability" || m.Name == "register_data":
			if payload != nil {
				delete(fields, name)
				flatten(fields, name+".", payload, data, at, nil)
				continue
			}
			m.Bits = 8*len(data) - at
		case m.Name == "destination":
			entry := m.Type.Members[0].Type.Members[0].Type // dest_format_struct, which the header gives only inside a longer form
			for i := 0; at+i*entry.Bits < 8*len(data); i++ {
				flatten(fields, fmt.Sprintf("%s.%d.", name, i), entry, data, at+i*entry.Bits, nil)
			}
			continue
		case m.Type != nil && !m.Type.Union && m.Stride == 0:
			flatten(fields, name+".", m.Type, data, at, nil)
			continue
		case m.Bits == 0:
			m.Bits = m.Stride
			delete(fields, lengthField)
		}
		digits := make([]byte, (m.Bits+7)/8)
		for i := range m.Bits {
			if bit := at + m.Bits - 1 - i; bit < 8*len(data) {
				digits[len(digits)-1-i/8] |= data[bit/8] >> (7 - bit%8) & 1 << (i % 8)
			}
		}
		if text := strings.TrimLeft(hex.EncodeToString(digits), "0"); text != "" {
			fields[name] = text
		}
	}
}

// bringUpOrder returns the commands up to INIT_HCA that change something or ask for pages.
func bringUpOrder(commands []command) (kinds []string) {
	for _, c := range commands {
		if !strings.HasPrefix(c.kind, "QUERY_HCA_CAP") {
			kinds = append(kinds, c.kind)
		}
		if strings.HasPrefix(c.kind, "INIT_HCA") {
			break
		}
	}
	return slices.Compact(kinds)
}

var differencePatterns = sync.OnceValue(func() (patterns []*regexp.Regexp) {
	for _, d := range differences {
		patterns = append(patterns, regexp.MustCompile("^("+d.fields+")$"))
	}
	return patterns
})

// explanation returns the listed difference that covers one that was found, or nil.
func explanation(what string) *difference {
	if i := slices.IndexFunc(differencePatterns(), func(p *regexp.Regexp) bool { return p.MatchString(what) }); i >= 0 {
		return &differences[i]
	}
	return nil
}

func compareBringUp(t *testing.T, ours, linux []command) {
	t.Helper()
	if ours, linux := bringUpOrder(ours), bringUpOrder(linux); !slices.Equal(ours, linux) {
		t.Errorf("our bring-up is\n%v\nand Linux's is\n%v", ours, linux)
	}
}

// differing returns the fields in which c is not like other.
func (c command) differing(other command) []string {
	both := maps.Clone(c.fields)
	maps.Copy(both, other.fields)
	return slices.DeleteFunc(slices.Sorted(maps.Keys(both)), func(field string) bool {
		a, b := c.fields[field], other.fields[field]
		return a == b || a != "" && b != "" && incidental.MatchString(field) || arbitrary.MatchString(field)
	})
}

// distance counts the fields that differ. One with no explanation outweighs all that have one.
func (c command) distance(other command) (n int) {
	for _, field := range c.differing(other) {
		if n++; explanation(c.kind+" "+field) == nil {
			n += 1000
		}
	}
	return n
}

// compareCommands sets each of our commands beside the most similar one of its kind from
// Linux, which makes many queues and keys for itself besides the application's.
func compareCommands(t *testing.T, ours, linux []command, seen map[*difference]bool) {
	t.Helper()
	kinds, problems := map[string]bool{}, map[string]string{}
	for _, our := range ours {
		theirs := slices.DeleteFunc(slices.Clone(linux), func(c command) bool { return c.kind != our.kind })
		if len(theirs) == 0 {
			problems[our.kind] = "only we send it"
			continue
		}
		kinds[our.kind] = true
		slices.Reverse(theirs) // of equals, the application's comes last
		their := slices.MinFunc(theirs, func(a, b command) int { return our.distance(a) - our.distance(b) })
		for _, field := range our.differing(their) {
			problems[our.kind+" "+field] = fmt.Sprintf("ours %.80s, Linux's %.80s", value(our.fields, field), value(their.fields, field))
		}
	}
	for _, what := range slices.Sorted(maps.Keys(problems)) {
		if d := explanation(what); d != nil {
			seen[d] = true
			t.Logf("listed: %s: %s", what, problems[what])
		} else {
			t.Errorf("%s: %s", what, problems[what])
		}
	}
	for _, kind := range []string{
		"INIT_HCA/0", "CREATE_MKEY/0", "RTR2RTS_QP/0/RC", "RTR2RTS_QP/0/UD", "DISABLE_HCA/0",
		"MODIFY_SQ/0", "MODIFY_RQ/0", "CREATE_RQT/0", "CREATE_TIR/0", "SET_FLOW_TABLE_ROOT/0", "SET_FLOW_TABLE_ENTRY/0",
		"DESTROY_FLOW_TABLE/0", "DELETE_L2_TABLE_ENTRY/0",
	} {
		if !kinds[kind] {
			t.Errorf("%s was not compared", kind)
		}
	}
	t.Logf("%d commands of %d kinds compared; %d fields differ", len(ours), len(kinds), len(problems))
}
