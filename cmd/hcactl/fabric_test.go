package main

import (
	"strings"
	"testing"
)

// test/run fabric holds the results against the stock tools. This is about the command line.
func TestFabricCommands(t *testing.T) {
	for _, c := range []struct {
		args   string
		status int
		says   string
	}{
		{"discover", exitFine, "# " + emulatedNotice},
		{"discover --json", exitFine, `"emulated": true`},
		{"discover --graphviz", exitFine, "// " + emulatedNotice + "\ngraph fabric {"},
		{"query NodeDesc 0,1", exitFine, `"emulated switch"`},
		{"query portinfo 0x0200000000000001 2", exitFine, "Polling"},
		{"query sminfo", exitFine, "Master"},
		{"path 49151 1", exitFine, `port 1 -> "emulated ib"`},
		{"counters --strict --reset", exitFine, "Bad links: 0."},
		{"path nobody", exitFailed, `no port has the LID, GUID or description "nobody"`},
		{"query nodeinfo 0,1,7 --attempts 1", exitFailed, "NodeInfo of route 0,1,7: no answer"},
		{"discover -d emu:ib,ibsim=nothing-has-this-name", exitFailed, "no simulator runs"},
		{"discover -d emu:cx6dx", exitFailed, "need an InfiniBand port"},
		{"discover -d emu:ib,vlan=5", exitUsage, "for Ethernet"},
		{"discover --json --graphviz", exitUsage, "either"},
		{"discover --window 0", exitUsage, "--window"},
		{"query nodeinfo 0,x", exitUsage, "not a directed route"},
		{"query nodeinfo 70000", exitUsage, "last unicast LID"},
		{"query weather", exitUsage, "nodeinfo"},
	} {
		var out strings.Builder
		args := strings.Fields("fabric -d emu:ib --attempts 200 --wait 1m " + c.args)
		if status := run(t.Context(), args, nil, &out, &out); status != c.status || !strings.Contains(out.String(), c.says) {
			t.Errorf("%s: status %d and:\n%s", c.args, status, &out)
		}
	}
}
