//go:build linux

package test

import (
	"encoding/json"
	"fmt"
	"math"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mlx5/mlx5/test/rig"
)

// TestPrometheus has Debian's Prometheus scrape an application, and judge its metrics, the alerts and the dashboard.
func TestPrometheus(t *testing.T) {
	bin := filepath.Join(rig.Unpack(t, "prometheus"), "usr/bin")
	promtool, deploy := filepath.Join(bin, "promtool"), filepath.Join(rig.Root(), "deploy")
	rig.Build(t, "cmd/hcactl")
	rig.Build(t, "examples/metrics")
	rig.Need(t, "curl")
	host := rig.Host(t)

	t.Run("rules", func(t *testing.T) {
		host.Run(t, rig.Quote(promtool, "check", "config", deploy+"/prometheus.yml"))
		host.Run(t, rig.Quote(promtool, "test", "rules", deploy+"/alerts_test.yml"))
		tests := readDeployed(t, "alerts_test.yml")
		for _, alert := range regexp.MustCompile(`Mlx5\w+`).FindAllString(readDeployed(t, "alerts.yml"), -1) {
			rig.Contains(t, tests, `"`+alert+`"`)
		}
	})

	targets := map[string]string{}
	for _, profile := range []string{"cx4lx", "vf", "ib"} {
		server := host.Start(t, "exec hcactl serve --listen 127.0.0.1:0 --device emu:"+profile)
		targets[profile] = servedAt(t, server)
	}
	app := fmt.Sprint("127.0.0.1:", host.FreePort(t))
	config := strings.NewReplacer("15s", "500ms", "alerts.yml", deploy+"/alerts.yml", `"127.0.0.1:9415"`, fmt.Sprintf("%q, %q", app, targets["ib"])).
		Replace(readDeployed(t, "prometheus.yml"))
	if err := os.WriteFile(filepath.Join(host.Dir, "prometheus.yml"), []byte(config), 0o644); err != nil {
		t.Fatal(err)
	}
	server := prometheusServer(fmt.Sprint("127.0.0.1:", host.FreePort(t)))
	host.Start(t, rig.Quote("exec", bin+"/prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address="+string(server))).
		Await(t, "Server is ready")
	server.await(t, `up{instance="`+app+`"}`) // it is being tried, so the load will be seen from its start

	const writes, size = 5000, 1000
	load := host.Start(t, fmt.Sprintf("exec metrics -device emu -listen %s -count %d -size %d", app, writes, size))
	targets["cx6dx"] = servedAt(t, load)
	load.Await(t, "wrote")

	t.Run("counts", func(t *testing.T) {
		// The card talks to itself, so each write and its acknowledgement count both ways. They have Ethernet,
		// IPv6, UDP and transport headers and an ICRC; the write has a RETH, and the acknowledgement an AETH.
		const packets, bytes = 2, size + 2*(14+40+8+12+4) + 16 + 4
		for name, each := range map[string]int{
			"port_packets_transmitted_total": packets, "port_packets_received_total": packets,
			"port_data_transmitted_bytes_total": bytes, "port_data_received_bytes_total": bytes,
		} {
			// On a starved machine a write may time out and be sent again.
			server.await(t, fmt.Sprintf("mlx5_%s{instance=%q} - %d * mlx5_duplicate_requests_packets_total == %d", name, app, each, writes*each))
			t.Logf("%s is %d", name, writes*each)
		}
		for _, name := range []string{"rx_write_requests_total", "completions_total"} {
			server.await(t, fmt.Sprintf("mlx5_%s{instance=%q} == %d", name, app, writes))
		}
		during := server.await(t, fmt.Sprintf("changes(mlx5_rx_write_requests_total{instance=%q}[10m])", app))
		t.Logf("the count rose between %v pairs of scrapes", during)
	})

	t.Run("lint", func(t *testing.T) {
		for profile, address := range targets {
			page := fmt.Sprintf("curl -fsS --noproxy '*' -o %s http://%s/metrics; grep -q ^mlx5_up %[1]s", profile, address)
			if output := host.Run(t, page+"; "+rig.Quote(promtool)+" check metrics <"+profile); output != "" {
				t.Errorf("%s: %s", profile, output)
			}
		}
	})

	t.Run("dashboard", func(t *testing.T) {
		var dashboard struct {
			Panels []struct{ Targets []struct{ Expr string } }
		}
		if err := json.Unmarshal([]byte(readDeployed(t, "dashboard.json")), &dashboard); err != nil || len(dashboard.Panels) == 0 {
			t.Fatal("no panels: ", err)
		}
		variables, queries := strings.NewReplacer("$instance", app, "$device", ".*", "$__rate_interval", "5m"), 0
		for _, panel := range dashboard.Panels {
			for _, target := range panel.Targets {
				server.await(t, variables.Replace(target.Expr))
				queries++
			}
		}
		t.Logf("all %d queries return data", queries)
	})

	t.Run("alerts", func(t *testing.T) {
		for _, name := range regexp.MustCompile(`mlx5_\w+`).FindAllString(readDeployed(t, "alerts.yml"), -1) {
			server.await(t, name)
		}
		server.await(t, `absent(ALERTS{alertstate="firing"})`)
	})

	t.Run("top", func(t *testing.T) {
		rig.Contains(t, host.Run(t, "hcactl top -n 1 -i 50ms "+app), "ConnectX-6 Dx", "up, 100 Gb/s", "emulated")
	})
	load.Signal(syscall.SIGTERM)
	load.Wait(t)
}

func readDeployed(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(rig.Root(), "deploy", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

// servedAt returns the address that a program says it serves its metrics at.
func servedAt(t *testing.T, p *rig.Process) string {
	t.Helper()
	return regexp.MustCompile(`http://(\S+)/metrics`).FindStringSubmatch(p.Await(t, "/metrics\n"))[1]
}

type prometheusServer string

// await repeats a query until it has a result that is a number.
func (s prometheusServer) await(t *testing.T, query string) float64 {
	t.Helper()
	var answer struct {
		Error string
		Data  struct{ Result []struct{ Value [2]any } }
	}
	for deadline := time.Now().Add(time.Minute); answer.Error == "" && time.Now().Before(deadline); time.Sleep(100 * time.Millisecond) {
		response, err := http.PostForm("http://"+string(s)+"/api/v1/query", url.Values{"query": {query}})
		if err != nil {
			t.Fatal(err)
		}
		err = json.NewDecoder(response.Body).Decode(&answer)
		if response.Body.Close(); err != nil {
			t.Fatal(err)
		}
		if results := answer.Data.Result; len(results) > 0 {
			if value, err := strconv.ParseFloat(fmt.Sprint(results[0].Value[1]), 64); err == nil && !math.IsNaN(value) {
				return value
			}
		}
	}
	t.Fatalf("%s gives %+v", query, answer)
	return 0
}
