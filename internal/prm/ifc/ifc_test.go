package ifc_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/internal/carddata"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/internal/prm/ifc"
)

// load skips the test on a machine without the headers, unless MLX5_NEED_HEADERS is set, as it is in CI.
func load(t *testing.T) *ifc.Headers {
	t.Helper()
	h, err := ifc.Load()
	if errors.Is(err, ifc.ErrNotInstalled) && os.Getenv("MLX5_NEED_HEADERS") == "" {
		t.Skip(err)
	} else if err != nil {
		t.Fatal(err)
	}
	return h
}

// The kernel gets its offsets from the C compiler, so we must agree with that on every one.
func TestAgreesWithTheCCompiler(t *testing.T) {
	h := load(t)
	if _, err := exec.LookPath("gcc"); err != nil && os.Getenv("MLX5_NEED_HEADERS") == "" || testing.Short() {
		t.Skip("no C compiler, or no time")
	}
	var c strings.Builder
	fmt.Fprintf(&c, "typedef unsigned char u8;\n#define BIT(n) (1UL << (n))\n#define BIT_ULL(n) (1ULL << (n))\n"+
		"#define DECLARE_FLEX_ARRAY(type, name) type name[0]\n#include %q\n", filepath.Join(h.Dir, "mlx5_ifc.h"))
	var checks int
	for _, s := range h.Structs {
		fmt.Fprintf(&c, "_Static_assert(sizeof(%s) == %d, %[1]q);\n", s.CType, s.Bits)
		for _, m := range s.Members {
			fmt.Fprintf(&c, "_Static_assert(__builtin_offsetof(%s, %s) == %d, %[2]q);\n", s.CType, m.Name, m.Offset)
			checks++
		}
	}
	compiler := exec.Command("gcc", "-fsyntax-only", "-fmax-errors=5", "-xc", "-")
	compiler.Stdin = strings.NewReader(c.String())
	if out, err := compiler.CombinedOutput(); err != nil || checks < 5000 {
		t.Fatalf("%d offsets: %v\n%s", checks, err, out)
	}
}

// find follows a path such as "qpc.pd" or "periods[2]".
func find(s *ifc.Struct, path string) (f prm.Field, ok bool) {
	name, rest, nested := strings.Cut(path, ".")
	name, index, indexed := strings.Cut(name, "[")
	for _, m := range s.Members {
		if m.Name != name {
			continue
		}
		if f = (prm.Field{Offset: m.Offset, Width: m.Bits, Stride: m.Stride}); indexed {
			i, _ := strconv.Atoi(strings.TrimSuffix(index, "]"))
			f = f.At(i)
		}
		if nested {
			f, ok = find(m.Type, rest)
			f.Offset += m.Offset
			return f, ok
		}
		return f, true
	}
	return f, false
}

func TestRealCommandsDecodeToTheirRecordedValues(t *testing.T) {
	h := load(t)
	var checked int
	compare := func(what, layout string, raw []byte, fields map[string]uint64) {
		for path, want := range fields {
			if f, ok := find(h.Structs[layout], path); !ok || f.Get(raw) != want {
				t.Errorf("%s: %s.%s is %d, not %d", what, layout, path, f.Get(raw), want)
			}
			checked++
		}
	}
	for _, file := range []string{"cx4lx-boot-commands.json", "cx4-create-qp.json"} {
		var recorded struct {
			Commands []struct {
				Command, Layout string
				In, Out         carddata.Hex
				Fields          map[string]uint64 `json:"nonzero_fields"`
			}
		}
		carddata.Load(t, file, &recorded)
		for i, c := range recorded.Commands {
			what, in, out := fmt.Sprint(file, " ", i), c.In.Padded(512), c.Out.Padded(prm.QueryHCACapOut.ByteSize)
			if got := prm.CommandName(uint16(prm.CmdIn.Opcode.Get(in))); got != c.Command {
				t.Errorf("%s is %s, not %s", what, got, c.Command)
			}
			switch c.Command {
			case "QUERY_HCA_CAP":
				compare(what, c.Layout, prm.QueryHCACapOut.Capability.Bytes(out), c.Fields)
			case "CREATE_EQ":
				compare(what, "eqc", prm.CreateEQIn.EQContextEntry.Bytes(in), c.Fields)
			default:
				compare(what, strings.ToLower(c.Command)+"_in", in, c.Fields)
			}
		}
	}
	var cx6dx struct {
		Dumps []struct {
			What    string
			Raw     carddata.Hex
			Fields  map[string]uint64
			Seconds map[string]uint64
		}
	}
	carddata.Load(t, "cx6dx-caps.json", &cx6dx)
	for _, d := range cx6dx.Dumps {
		if d.What == "QUERY_CQ output" {
			d.Fields["c_eqn_or_apu_element"] = d.Fields["c_eqn"] // as the header has since renamed it
			delete(d.Fields, "c_eqn")
			compare(d.What, "cqc", d.Raw[16:], d.Fields)
		}
		for timeout, seconds := range d.Seconds {
			compare(d.What, "dtor_reg", d.Raw, map[string]uint64{timeout + ".to_multiplier": 1, timeout + ".to_value": seconds})
		}
	}
	if checked < 500 {
		t.Errorf("only %d values were checked", checked)
	}
}

func FuzzParse(f *testing.F) {
	f.Add("enum {\n\tA = 1 << 2,\n\tB,\n};\nstruct mlx5_ifc_x_bits {\n\tu8 a[B][0x8];\n\tunion {\n\t\tu8 b[1];\n\t};\n\tu8 c[][0x40];\n};\n")
	f.Fuzz(func(t *testing.T, text string) {
		if h, err := ifc.Parse(text); (h == nil) == (err == nil) {
			t.Fatal(h, err)
		}
	})
}
