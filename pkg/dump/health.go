package dump

import (
	"io"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/mlx5/mlx5/pkg/hca"
)

// Health is firmware's report of a fault. What the log does not say is left empty.
type Health struct {
	Device   string `json:"device,omitzero"` // the PCI address
	Syndrome uint8  `json:"syndrome"`
	Meaning  string `json:"meaning"`
	Firmware string `json:"firmware,omitzero"`
	// Fatal is whether firmware asked for a reset. Older kernels do not print that.
	Fatal *bool `json:"fatal,omitzero"`
	// Details has the other numbers, for the card's vendor, under Linux's names.
	Details map[string]uint32 `json:"details"`

	line int
}

var (
	pciAddress = regexp.MustCompile(`\b[0-9a-f]{4,5}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b`)
	// healthHints spare most lines of a log the patterns.
	healthHints = []string{"mlx5", "assert_", "fw_ver", "time", "hw_id", "rfr", "severity", "irisc", "synd"}
	// healthField matches the lines of print_health_info in Linux's mlx5/core/health.c.
	healthField = regexp.MustCompile(`\b(assert_var\[\d\]|assert_exit_ptr|assert_callra|raw fw_ver|fw_ver|time|hw_id|rfr|severity|irisc_index|ext_synd|synd)` +
		`[ :=]+(0x[0-9a-f]+|\d+\.\d+\.\d+|\d+)\b`)
)

// HealthReports explains each health report in a kernel log. Those of several functions may be interleaved.
func HealthReports(r io.Reader) ([]*Health, error) {
	lines, err := readLines(r)
	if err != nil {
		return nil, err
	}
	var (
		all    []*Health
		open   = map[string]*Health{}
		device string // kept from line to line, as a terminal may have wrapped them
	)
	for i, line := range lines {
		if !slices.ContainsFunc(healthHints, func(hint string) bool { return strings.Contains(line, hint) }) {
			continue
		}
		line = strings.Join(strings.Fields(line), " ")
		if address := pciAddress.FindString(line); address != "" {
			device = address
		}
		for _, m := range healthField.FindAllStringSubmatch(line, -1) {
			name, h := m[1], open[device]
			if !h.expects(name) {
				continue
			}
			if h == nil || h.has(name) {
				h = &Health{Device: device, Details: map[string]uint32{}, line: i + 1}
				all, open[device] = append(all, h), h
			}
			if err := h.set(name, m[2], i+1); err != nil {
				return nil, err
			}
		}
	}
	if all == nil {
		return nil, problem(0, "the input has no health report: look in the kernel log for lines with assert_var and synd")
	}
	for _, h := range all {
		if err := h.finish(); err != nil {
			return nil, err
		}
	}
	return all, nil
}

func (h *Health) has(name string) bool {
	_, ok := h.Details[name]
	return ok
}

// expects tells a report's fields from the same common words elsewhere in a log.
func (h *Health) expects(name string) bool {
	switch name {
	case "time":
		return h != nil && !h.has(name) && !h.has("hw_id") && !h.has("synd")
	case "fw_ver", "hw_id", "rfr", "severity":
		return h != nil && !h.has(name) && !h.has("synd")
	}
	return true
}

func (h *Health) set(name, text string, line int) error {
	if name == "fw_ver" && strings.Contains(text, ".") {
		h.Firmware = text
		return nil
	}
	base, size := 10, 32
	digits, isHex := strings.CutPrefix(text, "0x")
	if isHex {
		base = 16
	}
	if name == "synd" {
		if size = 8; !isHex && len(digits) > 1 {
			return problem(line, "synd %s could be decimal or hexadecimal: Linux prints it with 0x", text)
		}
	}
	value, err := strconv.ParseUint(digits, base, size)
	if err != nil {
		return problem(line, "%s %.40s is not a number of %d bits", name, text, size)
	}
	h.Details[name] = uint32(value)
	return nil
}

func (h *Health) finish() error {
	if !h.has("synd") {
		return problem(h.line, "the health report is too short: it lacks the line with synd, which names the fault")
	}
	h.Syndrome = uint8(h.Details["synd"])
	delete(h.Details, "synd")
	report := hca.Health{Syndrome: hca.HealthSyndrome(h.Syndrome), ResetRequested: h.Details["rfr"] != 0}
	if h.Meaning = report.Syndrome.String(); h.has("rfr") {
		h.Fatal = new(report.Fatal())
	}
	return nil
}
