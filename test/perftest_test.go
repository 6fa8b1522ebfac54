//go:build linux

package test

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/test/rig"
)

// TestPerftest runs hcactl perf against perftest on Soft-RoCE, each as the client and as the server.
func TestPerftest(t *testing.T) {
	rig.Need(t, "perftest", "ibverbs-providers")
	rig.Build(t, "cmd/hcactl")
	lan, host := rig.NewLAN(t), rig.Host(t)
	nic := lan.NIC(t)
	guest := rig.Boot(t, rig.Config{NICs: []*rig.NIC{nic}})
	guest.Run(t, `modprobe -a virtio_net crc32_generic rdma_rxe
		ip link set eth0 up
		ip address add 192.0.2.1/24 dev eth0
		rdma link add rxe0 type rxe netdev eth0`)
	guest.Until(t, "grep -qs :ffff:c000:0201 /sys/class/infiniband/rxe0/ports/1/gids/1")

	for _, run := range []struct {
		verb, options          string
		size, requests, copies int // in the last row; copies is how often the wire carries that many bytes
		weServe                bool
	}{
		{"write", "-n 20", 65536, 20, 1, true},
		{"write", "-n 20", 65536, 20, 1, false},
		{"read", "-n 20", 65536, 20, 1, true},
		{"read", "-n 20 --report_gbits", 65536, 20, 1, false},
		{"write", "-s 100 -n 200 -q 3 -m 256 --report_gbits", 100, 600, 1, true},
		{"write", "-s 4K -n 50 -b", 4096, 50, 2, false},
		{"read", "-s 100 -n 200 -q 2 -b -o 4", 100, 400, 2, true},
		{"atomic", "-n 100", 8, 100, 1, true},
		{"atomic", "-n 100 -A CMP_AND_SWAP", 8, 100, 1, false},
	} {
		t.Run(fmt.Sprintf("%s %s, serving %t", run.verb, run.options, run.weServe), func(t *testing.T) {
			// The long timeout keeps a busy machine from exhausting the retries.
			ours := fmt.Sprintf("hcactl perf %s %s -u 18 -d %s,mac=02:00:00:00:00:02,addr=192.0.2.2/24", run.verb, run.options, lan.Device("cx6dx"))
			theirs := fmt.Sprintf("ib_%s_bw %s -u 18 -x 1 -F", run.verb, run.options)
			before := captureSize(t, nic)
			var ourOutput, theirOutput string
			if run.weServe {
				port := host.FreePort(t)
				server := host.Start(t, fmt.Sprint(ours, " --bind_source_ip 127.0.0.1 -p ", port))
				server.Await(t, "Waiting for a client")
				theirOutput = guest.Run(t, fmt.Sprint(theirs, " 127.0.0.1 -p ", rig.Tunnel(t, guest.Machine, host, port)))
				ourOutput = server.Wait(t)
			} else {
				port := guest.FreePort(t)
				server := guest.Start(t, fmt.Sprint(theirs, " -p ", port))
				guest.AwaitPort(t, port)
				ourOutput = host.Run(t, fmt.Sprint(ours, " 127.0.0.1 -p ", rig.Tunnel(t, host, guest.Machine, port)))
				theirOutput = server.Wait(t)
			}
			rig.Contains(t, ourOutput, "emulated card")
			our, their := perftestRow(t, ourOutput), perftestRow(t, theirOutput)
			if our[0] != float64(run.size) || their[0] != our[0] || our[1] != float64(run.requests) && our[1] != their[1] {
				t.Errorf("we report %v, and perftest %v", our, their)
			}
			for i, rounding := range map[int]float64{3: 0.011, 4: 0.0000011} { // the average and the message rate
				if gap := our[i] - their[i]; max(gap, -gap) > rounding+our[i]/100 || our[4] == 0 {
					t.Errorf("we report %v, and perftest %v", our, their)
				}
			}
			if carried := captureSize(t, nic) - before; carried < int64(run.size*run.requests*run.copies) {
				t.Errorf("the wire carried only %d bytes", carried)
			}
		})
	}
}

func captureSize(t *testing.T, nic *rig.NIC) int64 {
	t.Helper()
	file, err := os.Stat(nic.Capture(t))
	if err != nil {
		t.Fatal(err)
	}
	return file.Size()
}

var bandwidthRow = regexp.MustCompile(`(?m)^ \d+\s+\d+(\s+\d+\.\d+){3}\s*$`)

// perftestRow returns the five columns of a bandwidth result.
func perftestRow(t *testing.T, output string) (row []float64) {
	t.Helper()
	for field := range strings.FieldsSeq(bandwidthRow.FindString(output)) {
		value, _ := strconv.ParseFloat(field, 64) // the pattern admits only numbers
		row = append(row, value)
	}
	if row == nil {
		t.Fatalf("no result in:\n%s", output)
	}
	return row
}
