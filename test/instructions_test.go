//go:build linux

package test

import (
	"regexp"
	"strings"
	"testing"
)

// An emulator orders memory as its host does, so a missing barrier passes every test there.
// These patterns hold what was built against rdma-core's util/udma_barrier.h and Linux's asm/io.h instead.
//
// For assembly, a pattern sees the barriers, and the loads (<) and stores (>) that are not of the stack.
// For Go, it sees the calls into package mmio, locks, and acquiring loads.
var wantedInstructions = map[string]map[string]string{
	"amd64": {
		"mmio.Load32":  `MOVL<`,
		"mmio.Store32": `MOVL>`,
		"mmio.Store64": `MOVQ>`,
		"uar.ring":     `(\w+< )+MOVL> (\w+< )*MOVQ> MOVQ>`,
	},
	"386": {
		"mmio.Load32":  `MOVL<`,
		"mmio.Store32": `MOVL>`,
		"mmio.Store64": `Lock Store32 Store32`,
		"uar.ring":     `Store32 Store64`,
	},
	"arm64": {
		"mmio.Load32":          `MOVWU< DMB-OSHLD`,
		"mmio.Store32":         `DMB-OSH MOVW>`,
		"mmio.Store64":         `DMB-OSHST MOVD>`,
		"mmio.Acquire":         `DMB-OSHLD`,
		"uar.ring":             `(\w+< )+DMB-OSHST MOVW> DMB-OSHST MOVD> MOVD>`,
		"cq.(*Queue).Wait":     `(LDARW )+Acquire.*`,
		"cq.(*Queue).nextRare": `(LDARW )+Acquire.*`,
	},
	"ppc64":   powerInstructions,
	"ppc64le": powerInstructions,
}

var powerInstructions = map[string]string{
	"mmio.Load32":          `SYNC MOVWZ< SYNC`,
	"mmio.Store32":         `SYNC MOVW>`,
	"mmio.Store64":         `SYNC MOVD>`,
	"mmio.Acquire":         `LWSYNC`,
	"uar.ring":             `Store32 Store64`,
	"cq.(*Queue).Wait":     `Acquire.*`,
	"cq.(*Queue).nextRare": `Acquire.*`,
}

var wantedEverywhere = map[string]string{
	"uar.(*Page).ArmCQ":    `Store32 Store64`,
	"uar.(*Page).UpdateEQ": `Store32`,
}

var barriers = map[string]string{
	"DMB $1": "DMB-OSHLD", "DMB $2": "DMB-OSHST", "DMB $3": "DMB-OSH",
	"HWSYNC": "SYNC", "SYNC $0": "SYNC", "SYNC": "SYNC", "SYNC $1": "LWSYNC", "LWSYNC": "LWSYNC",
}

var (
	functionStart = regexp.MustCompile(`^TEXT \S+/(\S+?)(?:\.abi0)?\(SB\) \S+\.(go|s)$`)
	mmioCall      = regexp.MustCompile(`^CALL \S+/mmio\.(\w+)(?:\.abi0)?\(SB\)`)
	load, store   = regexp.MustCompile(`^\w+ \S*\(\w+\),`), regexp.MustCompile(`, ?\S*\(\w+\)$`)
)

// effect returns what the patterns see of an instruction, if anything.
func effect(instruction, stack string, assembly bool) string {
	name, _, _ := strings.Cut(instruction, " ")
	switch call := mmioCall.FindStringSubmatch(instruction); {
	case call != nil:
		return call[1]
	case name == "CALL" && strings.Contains(instruction, "(*Mutex).Lock("):
		return "Lock"
	case name == "CALL" && strings.Contains(instruction, "/uar.Publish("): // too large to inline on ppc64le
		return "Store32"
	case name == "LDARW":
		return name
	case !assembly || strings.Contains(instruction, stack) || strings.HasSuffix(instruction, "(PC)"):
	case barriers[instruction] != "":
		return barriers[instruction]
	case store.MatchString(instruction):
		return name + ">"
	case load.MatchString(instruction):
		return name + "<"
	}
	return ""
}

func checkInstructions(t *testing.T, arch, program string) {
	t.Helper()
	stack := "SP)"
	if strings.HasPrefix(arch, "ppc64") {
		stack = "(R1)"
	}
	var (
		effects  = map[string][]string{}
		function []string
	)
	for line := range strings.Lines(inRoot(t, nil, "go", "tool", "objdump", "-s", `/mlx5/(internal/mmio|pkg/uar|pkg/cq)\.`, program)) {
		if fields := strings.Fields(line); strings.HasPrefix(line, "TEXT") {
			function = functionStart.FindStringSubmatch(strings.TrimSpace(line))
		} else if function != nil && len(fields) > 3 {
			if e := effect(strings.Join(fields[3:], " "), stack, function[2] == "s"); e != "" {
				effects[function[1]] = append(effects[function[1]], e)
			}
		}
	}
	for _, wanted := range []map[string]string{wantedInstructions[arch], wantedEverywhere} {
		for name, pattern := range wanted {
			if got := strings.Join(effects[name], " "); !regexp.MustCompile("^(" + pattern + ")$").MatchString(got) {
				t.Errorf("%s has %q, which is not %q", name, got, pattern)
			}
		}
	}
}
