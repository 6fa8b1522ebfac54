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
	"testing"

	"github.com/mlx5/mlx5/internal/prm/ifc"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/test/rig"
)

// TestCommands has Linux and our driver each bring up a card, make a region, an RC and a UD
// queue pair, and shut down. It then sets the firmware commands side by side, field by field.
func TestCommands(t *testing.T) {
	rig.Need(t, "ibverbs-utils", "ibverbs-providers")
	headers, err := ifc.Load()
	succeed(t, err)
	seen := map[*difference]bool{}
	for _, profile := range []string{"cx6dx", "cx4lx"} {
		t.Run(profile, func(t *testing.T) {
			ours, linux := traceBothDrivers(t, profile)
			our, their := decodeCommands(t, headers, ours), decodeCommands(t, headers, linux)
			compareBringUp(t, our, their)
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

// tracedCard returns a card that appends its commands to trace.
func tracedCard(t *testing.T, profile string, lan *rig.LAN, trace *[]emu.Command) *emu.Card {
	t.Helper()
	card, err := emu.New(emu.Config{Profile: profile, Dir: lan.Dir, NoUMRResize: true, Trace: func(c emu.Command) {
		*trace = append(*trace, emu.Command{Name: c.Name, In: slices.Clone(c.In)})
	}})
	succeed(t, err)
	return card
}

// traceBothDrivers runs a subtest, so that the guest and both cards have ended when it returns.
func traceBothDrivers(t *testing.T, profile string) (ours, linux []emu.Command) {
	t.Helper()
	passed := t.Run("trace", func(t *testing.T) {
		near, far := rig.NewLAN(t), rig.NewLAN(t)
		guest := rig.Boot(t, rig.Config{Sockets: []string{rig.Serve(t, tracedCard(t, profile, far, &linux))}})
		guest.Run(t, loadMLX5)
		s := newSegment(t, guest, near, near.Bridge(t, far))
		t.Run("queues", func(t *testing.T) { s.makeQueues(t, tracedCard(t, profile, near, &ours)) })
		guest.Run(t, "echo "+rig.CardAddress(0)+" >/sys/bus/pci/drivers/mlx5_core/unbind")
	})
	if !passed {
		t.FailNow()
	}
	return ours, linux
}

func (s *segment) makeQueues(t *testing.T, card *emu.Card) {
	t.Helper()
	p, err := port.Config{Addr: segmentIPv4.ours}.Attach(t.Context(), card)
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
		fields := map[string]string{}
		flatten(fields, "", layout, c.In, 0, nil)
		kind := c.Name + "/" + value(fields, "op_mod")
		switch {
		case c.Name == "ACCESS_REG":
			kind += "/" + value(fields, "register_id")
		case fields["qpc.pm_state"] != "" || c.Name == "CREATE_QP":
			kind += "/" + map[string]string{"0": "RC", "2": "UD"}[value(fields, "qpc.st")]
		}
		flatten(fields, "", layout, c.In, 0, headers.Structs[layouts[kind]])
		commands = append(commands, command{kind, fields})
	}
	return commands
}

func value(fields map[string]string, name string) string {
	if fields[name] == "" {
		return "0"
	}
	return fields[name]
}

// flatten also takes in reserved bits. Of a list with no fixed length, it takes the first entry.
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
		case m.Type != nil && !m.Type.Union && m.Stride == 0:
			flatten(fields, name+".", m.Type, data, at, nil)
			continue
		case m.Bits == 0:
			m.Bits = m.Stride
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

// explained reports whether a difference is one of those listed.
func explained(what string, seen map[*difference]bool) bool {
	for i, d := range differences {
		if regexp.MustCompile("^(" + d.fields + ")$").MatchString(what) {
			seen[&differences[i]] = true
			return true
		}
	}
	return false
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

// compareCommands sets each of our commands beside the most similar one of its kind from
// Linux, which makes many queues and keys for itself besides the application's.
func compareCommands(t *testing.T, ours, linux []command, seen map[*difference]bool) {
	t.Helper()
	kinds, problems := map[string]bool{}, map[string]string{}
	ours = slices.DeleteFunc(ours, func(c command) bool { return ethernet.MatchString(c.kind) })
	for _, our := range ours {
		theirs := slices.DeleteFunc(slices.Clone(linux), func(c command) bool { return c.kind != our.kind })
		if len(theirs) == 0 {
			problems[our.kind] = "only we send it"
			continue
		}
		kinds[our.kind] = true
		slices.Reverse(theirs) // of equals, the application's comes last
		their := slices.MinFunc(theirs, func(a, b command) int { return len(our.differing(a)) - len(our.differing(b)) })
		for _, field := range our.differing(their) {
			problems[our.kind+" "+field] = fmt.Sprintf("ours %.80s, Linux's %.80s", value(our.fields, field), value(their.fields, field))
		}
	}
	for _, what := range slices.Sorted(maps.Keys(problems)) {
		if !explained(what, seen) {
			t.Errorf("%s: %s", what, problems[what])
		}
	}
	for _, kind := range []string{"INIT_HCA/0", "CREATE_MKEY/0", "RTR2RTS_QP/0/RC", "RTR2RTS_QP/0/UD", "DISABLE_HCA/0"} {
		if !kinds[kind] {
			t.Errorf("%s was not compared", kind)
		}
	}
	t.Logf("%d commands of %d kinds compared; %d fields differ", len(ours), len(kinds), len(problems))
}
