package dump

import (
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"unicode/utf16"
)

func grouped(b []byte, size int, separator string) string {
	var groups []string
	for group := range slices.Chunk(b, size) {
		groups = append(groups, hex.EncodeToString(group))
	}
	return strings.Join(groups, separator)
}

func textColumn(b []byte) string {
	text := slices.Clone(b)
	for i, c := range text {
		if c < ' ' || c > '~' {
			text[i] = '.'
		}
	}
	return string(text)
}

// inRows prints 16 bytes a line. The format takes the offset, the groups and the text column.
func inRows(heading, format string, size int) func([]byte) string {
	return func(b []byte) string {
		text := []byte(heading)
		for at := 0; at < len(b); at += 16 {
			part := b[at:min(at+16, len(b))]
			text = fmt.Appendf(text, format+"\n", at, grouped(part, size, " "), textColumn(part))
		}
		return string(text)
	}
}

// hexdumpC is as hexdump -C prints, with a star for repeated rows.
func hexdumpC(b []byte) (text string) {
	for at, line := range slices.Collect(strings.Lines(hex.Dump(b))) {
		if at *= 16; at == 0 || at+16 > len(b) || !slices.Equal(b[at-16:at], b[at:at+16]) {
			text += line
		} else if !strings.HasSuffix(text, "\n*\n") {
			text += "*\n"
		}
	}
	return text + fmt.Sprintf("%08x\n", len(b))
}

// forms are the ways in which programs print bytes.
var forms = map[string]func([]byte) string{
	"bare":      hex.EncodeToString,
	"0x":        func(b []byte) string { return "0x" + hex.EncodeToString(b) },
	"spaced":    func(b []byte) string { return grouped(b, 1, " ") },
	"colons":    func(b []byte) string { return grouped(b, 1, ":") },
	"dashes":    func(b []byte) string { return grouped(b, 1, "-") },
	"xxd -p":    func(b []byte) string { return grouped(b, 30, "\n") },
	"array":     func(b []byte) string { return "{0x" + grouped(b, 1, ", 0x") + "};" },
	"escapes":   func(b []byte) string { return `"\x` + grouped(b, 1, `\x`) + `"` },
	"json":      func(b []byte) string { return `{"raw": "` + hex.EncodeToString(b) + `", "qpn": 12}` },
	"wrapped":   func(b []byte) string { return hex.EncodeToString(b)[:37] + "\n" + hex.EncodeToString(b)[37:] },
	"kernel":    inRows("infiniband mlx5_0: dump_cqe:272:(pid 0): WC error: 10, Message: remote access error\n", "cqe_dump: %08x: %[2]s", 1),
	"mlx5e":     inRows("mlx5_core 0000:3b:00.0 eth2: Error cqe on cqn 0x41b, ci 0x10, qn 0x1dbb, opcode 0xd, syndrome 0x1\n", "%08x: %[2]s", 1),
	"dpdk":      inRows("MLX5 Error CQE: at [0x7f6a7d20c000], len=64\n", "%08X: %-47s | %s", 1),
	"xxd":       inRows("", "%08x: %-39s  %s", 2),
	"tcpdump":   inRows("10:54:25.000001 IP 192.0.2.1.49152 > 192.0.2.2.4791: UDP, length 32\n", "\t0x%04x:  %-39s  %s", 2),
	"wireshark": inRows("", "%04x   %-47s   %s", 1),
	"od":        inRows("", "%06x %-47s  >%s<", 1),
	"hexdump":   hexdumpC,
}

var libmlx5 = inRows("mlx5: node12: got completion with error:\n", "%[2]s", 4)

var prefixes = []string{
	"", "    ", "> ", "[ 1234.567890] ", "[12345.678901] [  T123] ", "<4>[   12.000000] ", "[Sat Jan  2 14:00:00 2027] ",
	"Jan  2 14:00:00 cafe kernel: ", "Jan 02 14:00:00 host app[1234]: ", "2027-01-02T14:00:00.123456+00:00 host kernel: [ 12.5] ",
	"2027-01-02 14:00:00,123 ", "2027-01-02T14:00:00.1Z stderr F ", "[1,0]<stderr>:", "12: ", "4,1234,5678901,-; ", "kern.log:812:", "web-1  | ",
}

func prefixed(prefix, text string) string {
	return prefix + strings.ReplaceAll(strings.TrimSuffix(text, "\n"), "\n", "\n"+prefix) + "\n"
}

// savings are what happens to text on its way to us.
var savings = map[string]func(string) string{
	"as it is":   func(s string) string { return s },
	"upper case": strings.ToUpper,
	"CRLF":       strings.NewReplacer("\n", "\r\n").Replace,
	"CR":         strings.NewReplacer("\n", "\r").Replace,
	"spaced out": strings.NewReplacer("\n", " \n\n").Replace,
	"no-break":   strings.NewReplacer(" ", "\u00a0").Replace,
	"BOM":        func(s string) string { return "\ufeff" + s },
	"fenced":     func(s string) string { return "I get this:\n```\n" + s + "\n```\nAny idea?" },
	"coloured":   func(s string) string { return "\x1b[31m" + strings.ReplaceAll(s, "\n", "\x1b[0m\n\x1b[1;31m") },
	"UTF-16": func(s string) string {
		var b []byte
		for _, unit := range utf16.Encode([]rune("\ufeff" + s)) {
			b = append(b, byte(unit), byte(unit>>8))
		}
		return string(b)
	},
}

// pastes yields a dump in every form, each under every prefix and saved in every way.
func pastes(b []byte) func(func(name, text string) bool) {
	return func(yield func(name, text string) bool) {
		texts := map[string]string{}
		for name, form := range forms {
			texts[name] = form(b)
		}
		logged := []string{"bare", "spaced", "kernel", "mlx5e", "dpdk", "tcpdump"}
		if len(b) == completionSize {
			texts["libmlx5"], logged = libmlx5(b), append(logged, "libmlx5")
		}
		for name, text := range texts {
			for how, save := range savings {
				yield(name+", "+how, save(text))
			}
		}
		for _, name := range logged {
			for _, prefix := range prefixes {
				yield(name+" after "+prefix, prefixed(prefix, texts[name]))
			}
		}
	}
}
