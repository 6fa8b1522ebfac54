package dump

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/mlx5/mlx5/internal/carddata"
	"github.com/mlx5/mlx5/pkg/wire"
)

var (
	madeUp        = append(make([]byte, 52), 0x11, 0x20, 0x88, 0x13, 0x08, 0x00, 0x12, 0x34, 0x00, 0x07, 0x00, 0xd2)
	madeUpMeaning = Completion{Syndrome: 0x13, VendorSyndrome: 0x88, HardwareSyndrome: 0x11, HardwareSyndromeType: 0x20, Queue: 0x1234, Counter: 7}
)

func checkCompletions(t *testing.T, name, text string, want ...Completion) {
	t.Helper()
	got, err := Completions(strings.NewReader(text))
	for i := range got {
		if got[i].Meaning == "" || got[i].Meaning == "unknown error" {
			t.Errorf("%s: no meaning", name)
		}
		got[i].Meaning, got[i].Operation = "", ""
	}
	if !slices.Equal(got, want) {
		t.Errorf("%s: got %+v (%v) from\n%s", name, got, err, text)
	}
}

func TestCompletionInEveryForm(t *testing.T) {
	for name, text := range pastes(madeUp) {
		checkCompletions(t, name, text, madeUpMeaning)
	}
	words, kernel := libmlx5(madeUp), forms["kernel"](madeUp)
	zeros := "00000000 00000000 00000000 00000000"
	for name, text := range map[string]string{
		"one line":     strings.ReplaceAll(words, "\n", " "),
		"in a record":  `{"log":"` + strings.ReplaceAll(words, "\n", `\n`) + `"}`,
		"rsyslog":      "a: " + zeros + "\na: message repeated 2 times: [ " + zeros + "]\na: " + grouped(madeUp[48:], 4, " "),
		"with request": kernel + "WQE DUMP: WQ size 1024 WQ cur size 0, WQE index 0xf, len: 64\n" + inRows("", "%08x: %[2]s", 1)(madeUp),
		"interrupted":  strings.Replace(kernel, "cqe_dump: 00000020", "eth0: 1500 10 20 link up\ncqe_dump: 00000020", 1),
		"in a log":     "131072 685.32 676.04 100\n4096\nwr_id 0x00007f0012345678 failed\n" + words + "failed\n12 34\n",
		"gdb":          inRows("", "0x7ffe00%02x:\t%[2]s", 1)(madeUp),
	} {
		checkCompletions(t, name, text, madeUpMeaning)
	}
	checkCompletions(t, "several", words+words+kernel+kernel, slices.Repeat([]Completion{madeUpMeaning}, 4)...)
}

func TestRealCompletions(t *testing.T) {
	var file struct {
		CQEs []struct {
			Raw carddata.Hex
			Completion
		}
	}
	carddata.Load(t, "error-cqes.json", &file)
	for _, real := range file.CQEs {
		for name, text := range pastes(real.Raw) {
			checkCompletions(t, name, text, real.Completion)
		}
	}
}

// Whatever the bytes, and so whatever a text column shows, a dump gives them back.
func TestDumpsGiveBackTheirBytes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := rapid.SliceOfN(rapid.OneOf(rapid.Byte(), rapid.SampledFrom([]byte("\x00\x00ab12 :|"))), 32, 100).Draw(t, "bytes")
		for name, form := range forms {
			if blocks, err := readBlocks(strings.NewReader(form(b))); len(blocks) != 1 || !bytes.Equal(blocks[0].bytes, b) {
				t.Fatalf("%s: %d blocks (%v) from\n%s", name, len(blocks), err, form(b))
			}
		}
	})
}

func roceFrame(source, destination string) []byte {
	p := wire.RoCE{Route: wire.Route{Src: netip.MustParseAddr(source), Dst: netip.MustParseAddr(destination), Tagged: true, VLAN: 7}}
	p.Opcode, p.DestQP, p.PSN, p.RETH, p.Payload = wire.WriteOnly, 0x1234, 99, wire.RETH{Address: 1 << 63, Key: 5, Length: 3}, []byte("abc")
	return p.Append(nil)
}

func infiniBandPacket() []byte {
	p := wire.InfiniBand{LRH: wire.LRH{SLID: 1, DLID: 2}}
	p.Opcode, p.DestQP, p.PSN, p.AETH = wire.Acknowledge, 0x1234, 99, wire.AETH{Syndrome: wire.NAKRemoteAccess}
	return p.Append(nil)
}

func onePacket(t *testing.T, name, text string, link Link) *Packet {
	t.Helper()
	got, err := Packets(strings.NewReader(text), link)
	if len(got) != 1 {
		t.Fatalf("%s: %d packets (%v) from\n%s", name, len(got), err, text)
	}
	return got[0]
}

// checkPacket tries every form, and a flipped bit.
func checkPacket(t *testing.T, raw []byte, link Link) *Packet {
	t.Helper()
	want := onePacket(t, "bare", hex.EncodeToString(raw), link)
	for name, text := range pastes(raw) {
		if got := onePacket(t, name, text, link); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
	damaged := slices.Clone(raw)
	damaged[len(raw)-8] ^= 1
	if !want.ICRCOK || onePacket(t, "damaged", hex.EncodeToString(damaged), link).ICRCOK {
		t.Errorf("the ICRC of %x is misjudged", raw)
	}
	return want
}

func TestPackets(t *testing.T) {
	for _, frame := range [][]byte{roceFrame("192.0.2.1", "192.0.2.2"), roceFrame("fe80::1", "fe80::2")} {
		for _, raw := range [][]byte{frame, frame[18:]} {
			p := checkPacket(t, raw, Ethernet)
			if p.Opcode != 10 || p.DestQP != 0x1234 || p.PSN != 99 || p.PayloadBytes != 3 || p.Details["address"] != "0x8000000000000000" {
				t.Errorf("got %+v", p)
			}
		}
		onePacket(t, "with a checksum", hex.EncodeToString(frame)+"01020304", Ethernet)
	}
	raw := infiniBandPacket()
	if p := checkPacket(t, raw, InfiniBand); !*p.VCRCOK || p.Meaning != "RC acknowledge: access is denied" || p.Destination != "LID 2" {
		t.Errorf("got %+v", p)
	}
	if p := onePacket(t, "no VCRC", hex.EncodeToString(raw[:len(raw)-2]), InfiniBand); !p.ICRCOK || p.VCRCOK != nil {
		t.Errorf("got %+v", p)
	}
	if raw[len(raw)-1]++; *onePacket(t, "wrong VCRC", hex.EncodeToString(raw), InfiniBand).VCRCOK {
		t.Error("a wrong VCRC passes")
	}
}

func TestRealPackets(t *testing.T) {
	var file struct {
		Frames []struct {
			Frame  carddata.Hex
			Opcode uint8  `json:"bth_opcode"`
			DestQP uint32 `json:"dest_qp"`
			PSN    uint32
			ICRC   string
		}
		Packets []struct{ Packet carddata.Hex }
	}
	carddata.Load(t, "rocev2-frames.json", &file)
	carddata.Load(t, "ib-packets.json", &file)
	if testing.Short() {
		file.Frames, file.Packets = file.Frames[:min(4, len(file.Frames))], file.Packets[:min(4, len(file.Packets))]
	}
	for _, real := range file.Frames {
		if p := checkPacket(t, real.Frame, Ethernet); p.Opcode != real.Opcode || p.DestQP != real.DestQP || p.PSN != real.PSN || p.ICRC != real.ICRC {
			t.Errorf("got %+v, want %+v", p, real)
		}
	}
	for _, real := range file.Packets {
		if p := checkPacket(t, real.Packet, InfiniBand); !*p.VCRCOK {
			t.Errorf("got %+v", p)
		}
	}
}

const healthLog = `Health issue observed, High temperature, severity(2) CRITICAL:
assert_var[0] 0x00000073
assert_exit_ptr 0x00a00010
fw_ver 22.39.1002
time 1700000000
hw_id 0x00000212
rfr 1
severity 2 (CRITICAL)
irisc_index 10
synd 0x10: High temperature
ext_synd 0x8a02
raw fw_ver 0x162703ea
`

const healthPrefix = "mlx5_core 0000:3b:00.0: print_health_info:429:(pid 0): "

func healthPastes(log string) map[string]string {
	texts := map[string]string{"bare": log, "one line": strings.ReplaceAll(log, "\n", " ")}
	for how, save := range savings {
		texts[how] = save(prefixed(healthPrefix, log))
	}
	for _, prefix := range prefixes {
		texts[prefix] = "boot time 12 s, severity 1\n" + prefixed(prefix+healthPrefix, log) + "time 5\n"
	}
	return texts
}

func TestHealth(t *testing.T) {
	want := &Health{Syndrome: 0x10, Meaning: "the card is too hot", Firmware: "22.39.1002", Fatal: new(true), Details: map[string]uint32{
		"assert_var[0]": 0x73, "assert_exit_ptr": 0xa00010, "time": 1700000000, "hw_id": 0x212, "rfr": 1, "severity": 2,
		"irisc_index": 10, "ext_synd": 0x8a02, "raw fw_ver": 0x162703ea,
	}}
	for name, text := range healthPastes(healthLog) {
		got, err := HealthReports(strings.NewReader(text))
		if len(got) != 1 {
			t.Fatalf("%s: %d reports (%v)", name, len(got), err)
		}
		if got[0].Device, got[0].line = "", 0; !reflect.DeepEqual(got[0], want) {
			t.Errorf("%s: got %+v", name, got[0])
		}
	}

	var both strings.Builder
	for line := range strings.Lines(prefixed(healthPrefix, healthLog)) {
		both.WriteString(line + strings.NewReplacer("00.0", "00.1", "synd 0x10", "synd 0x1").Replace(line))
	}
	got, err := HealthReports(strings.NewReader(both.String() + both.String()))
	if len(got) != 4 || got[2].Syndrome != 0x10 || got[3].Syndrome != 1 || got[3].Device != "0000:3b:00.1" {
		t.Errorf("two functions twice gave %+v (%v)", got, err)
	}
}

func TestRealHealthReports(t *testing.T) {
	var file struct{ Buffers []map[string]any }
	carddata.Load(t, "health-buffers.json", &file)
	for _, real := range file.Buffers {
		var log strings.Builder
		for i, value := range real["assert_var"].([]any) {
			fmt.Fprintf(&log, "assert_var[%d] %s\n", i, value)
		}
		syndrome := uint8(real["synd"].(float64))
		fmt.Fprintf(&log, "assert_exit_ptr %s\nassert_callra %s\nfw_ver %s\nhw_id %s\nirisc_index %v\nsynd %#x: a fault\next_synd %s\nraw fw_ver %s\n",
			real["assert_exit_ptr"], real["assert_callra"], real["firmware"], real["hw_id"], real["irisc_index"], syndrome, real["ext_synd"], real["raw_fw_ver"])
		extended, _ := strconv.ParseUint(real["ext_synd"].(string), 0, 16)
		for name, text := range healthPastes(log.String()) {
			got, err := HealthReports(strings.NewReader(text))
			if len(got) != 1 || got[0].Syndrome != syndrome || got[0].Details["ext_synd"] != uint32(extended) ||
				got[0].Firmware != real["firmware"] || !strings.HasPrefix(real["meaning"].(string), got[0].Meaning) {
				t.Errorf("%s: got %+v (%v)", name, got, err)
			}
		}
	}
}

var parsers = map[string]func(io.Reader) error{
	"cqe":    func(r io.Reader) error { _, err := Completions(r); return err },
	"health": func(r io.Reader) error { _, err := HealthReports(r); return err },
	"roce":   func(r io.Reader) error { _, err := Packets(r, Ethernet); return err },
	"ib":     func(r io.Reader) error { _, err := Packets(r, InfiniBand); return err },
}

func TestRefusalsNameTheirCause(t *testing.T) {
	bare, kernel := hex.EncodeToString(madeUp), strings.SplitAfter(forms["kernel"](madeUp), "\n")
	frame, packet := hex.EncodeToString(roceFrame("192.0.2.1", "192.0.2.2")), hex.EncodeToString(infiniBandPacket())
	for _, c := range [][3]string{
		{"cqe", " \n", "empty"},
		{"cqe", "it failed", "no dump"},
		{"cqe", bare[32:], "too short: it has 48 bytes"},
		{"cqe", "8813", "too short: it has 2 bytes"},
		{"cqe", bare[1:], "127 hexadecimal digits"},
		{"cqe", bare + "00", "65 bytes"},
		{"cqe", bare[:40] + "O" + bare[41:], `"o" is not`},
		{"cqe", bare[:126] + "00", "opcode is 0"},
		{"cqe", strings.Join(slices.Delete(kernel, 2, 3), ""), "line 2: the dump is too short"},
		{"cqe", inRows("", "%07x %[2]s", 2)(madeUp), "byte order"},
		{"cqe", strings.Repeat("0", MaxSize+1), "longer than"},
		{"health", bare, "no health report"},
		{"health", "assert_var[0] 0x1\next_synd 0x2", "lacks the line with synd"},
		{"health", "synd 0x100", "8 bits"},
		{"health", "synd 10", "decimal or hexadecimal"},
		{"roce", frame[:len(frame)-2], "too short"},
		{"roce", frame[:20], "too short"},
		{"roce", bare, "not RoCEv2"},
		{"roce", frame + "\n" + frame, "follow the packet"},
		{"roce", packet, "--link ib"},
		{"ib", frame, "--link ethernet"},
		{"ib", packet[:len(packet)-6], "too short"},
	} {
		err := parsers[c[0]](strings.NewReader(c[1]))
		if _, ok := errors.AsType[*Error](err); !ok || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s %.60q: got %v, want %q", c[0], c[1], err, c[2])
		}
	}
}

func FuzzParsers(f *testing.F) {
	f.Add(healthLog)
	f.Add(libmlx5(madeUp))
	f.Add(hex.EncodeToString(infiniBandPacket()))
	for _, form := range forms {
		f.Add(form(madeUp))
		f.Add(form(roceFrame("192.0.2.1", "192.0.2.2")))
	}
	f.Fuzz(func(t *testing.T, text string) {
		for name, parse := range parsers {
			err := parse(strings.NewReader(text))
			if _, typed := errors.AsType[*Error](err); err != nil && !typed {
				t.Errorf("%s: %v", name, err)
			}
		}
	})
}

func BenchmarkLog(b *testing.B) {
	log := strings.Repeat("Jan  2 14:00:00 host kernel: [ 12.5] usb 1-1: new high-speed USB device number 2 using xhci_hcd\n", 10000) +
		libmlx5(madeUp) + healthLog
	for _, name := range []string{"cqe", "health"} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(log)))
			for b.Loop() {
				if err := parsers[name](strings.NewReader(log)); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
