//go:build linux

package emu

import (
	"bytes"
	"slices"
	"testing"

	"github.com/mlx5/mlx5/internal/carddata"
	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
)

type realCommand struct {
	Command string
	OpMod   int `json:"op_mod"`
	InLen   int `json:"in_len"`
	OutLen  int `json:"out_len"`
	In, Out carddata.Hex
}

func realBoot(t *testing.T) []realCommand {
	t.Helper()
	var boot struct{ Commands []realCommand }
	carddata.Load(t, "cx4lx-boot-commands.json", &boot)
	return boot.Commands
}

// A profile may lack a feature, but what it does report is what the card did.
func TestConnectX4LxEqualsItsDump(t *testing.T) {
	blocks := 0
	for _, c := range realBoot(t) {
		kind, maximum := c.OpMod>>1, c.OpMod&1 == 0
		if c.Command != "QUERY_HCA_CAP" || blocks > 1 && kind == capGeneral { // later, Linux has changed them
			continue
		}
		blocks++
		dumped, ours := c.Out.Padded(c.OutLen)[16:], connectX4Lx.capabilities(maximum)[kind]
		for _, s := range slices.Concat(connectX4Lx.current[kind], connectX4Lx.maximum[kind]) {
			if s.Get(ours) != s.Get(dumped) {
				t.Errorf("op_mod %d: %s is %d, and the card's %d", c.OpMod, s.Name, s.Get(ours), s.Get(dumped))
			}
		}
	}
	if blocks != 10 {
		t.Errorf("compared %d blocks", blocks)
	}
}

func TestConnectX6DxEqualsItsDump(t *testing.T) {
	var dump struct {
		Dumps []struct {
			What   string
			Fields map[string]uint64
			Raw    carddata.Hex
		}
	}
	carddata.Load(t, "cx6dx-caps.json", &dump)
	kinds := map[string]int{"capability GENERAL": capGeneral, "capability ETHERNET_OFFLOADS": capEthernet, "capability ROCE": capRoCE}
	compared := 0
	for _, d := range dump.Dumps {
		if d.Raw != nil && d.Fields == nil {
			if ours := open(t, manual).accessRegister(prm.RegDtor, 1, make([]byte, 64))[:64]; !bytes.Equal(ours, d.Raw) {
				t.Errorf("%s is %x, and the card's %x", d.What, ours, []byte(d.Raw))
			}
		}
		kind, ok := kinds[d.What]
		if !ok {
			continue
		}
		// Linux had raised some to their maximum.
		current, maximum := connectX6Dx.capabilities(false)[kind], connectX6Dx.capabilities(true)[kind]
		for _, s := range slices.Concat(connectX6Dx.current[kind], connectX6Dx.maximum[kind]) {
			if want, dumped := d.Fields[s.Name]; dumped {
				if compared++; s.Get(current) != want && s.Get(maximum) != want {
					t.Errorf("%s is %d, and the card's %d", s.Name, s.Get(current), want)
				}
			}
		}
	}
	if compared < 90 {
		t.Errorf("compared only %d fields", compared)
	}
}

func TestCapabilitiesBeforeSetISSI(t *testing.T) {
	var dump struct {
		Fields []struct {
			Name    string
			Current uint64
		}
	}
	carddata.Load(t, "cx4lx-issi0-caps.json", &dump)
	d := powerOn(t, Config{Profile: "cx4lx"})
	d.do(prm.CmdOpEnableHCA, nil)
	ours := d.generalCaps(1)
	for _, f := range dump.Fields {
		for _, s := range connectX4Lx.current[capGeneral] {
			if s.Name == f.Name && s.Get(ours) != f.Current {
				t.Errorf("%s is %d, and the card's %d", s.Name, s.Get(ours), f.Current)
			}
		}
	}
}

// TestRealBoot replays what Linux sent to a ConnectX-4 Lx, with our memory in place of its own.
func TestRealBoot(t *testing.T) {
	d := powerOn(t, Config{Profile: "cx4lx"})
	var realCurrent []byte
	for i, c := range realBoot(t) {
		in, want := c.In.Padded(c.InLen), c.Out.Padded(c.OutLen)
		same := true
		switch c.Command {
		case "MANAGE_PAGES":
			size := (len(in) - 16) / 8 * cardPage
			copy(in[16:], pageList(d.alloc(size), size))
		case "QUERY_HCA_CAP":
			realCurrent, same = want[16:], false
		case "SET_HCA_CAP": // the same changes, made to our capabilities
			for at, ours := range d.generalCaps(1) {
				in[16+at] ^= realCurrent[at] ^ ours
			}
		case "QUERY_ADAPTER":
			same = false
		case "CREATE_EQ":
			size := cardPage << prm.EQC.LogPageSize.Get(prm.CreateEQIn.EQContextEntry.Bytes(in))
			be.PutUint64(prm.CreateEQIn.PAS.Bytes(in), pages.RoundUp(d.alloc(2*size), uint64(size)))
			same = d.card.Stats().Objects["EQ"] == 0 // ours are sparse
		}
		if out := d.collect(d.submit(0, in, c.OutLen)); out[0] != 0 || same && !bytes.Equal(out, want) {
			t.Fatalf("command %d, %s: got %x, want %x; %s", i, c.Command, out[:16], want[:16], d.lastRefusal())
		}
	}
}
