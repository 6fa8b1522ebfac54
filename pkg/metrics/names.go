package metrics

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/mlx5/mlx5/pkg/hca"
)

const prefix = "mlx5_"

type metric struct {
	name, help string
	kind       prometheus.ValueType
	labels     []string // beside device and port
	ofPort     bool
}

var all []*metric

// define adds a metric, which is a counter if its name says so.
func define(name, help string, labels ...string) *metric {
	m := &metric{name: name, help: help, kind: prometheus.GaugeValue, labels: labels}
	if strings.HasSuffix(name, "_total") {
		m.kind = prometheus.CounterValue
	}
	all = append(all, m)
	return m
}

func (m *metric) onPort() *metric {
	m.ofPort = true
	return m
}

var (
	info     = define("info", "Which card this is. Always 1.", "board_id", "firmware_version", "hca_type", "model", "emulated")
	deviceUp = define("up", "1 while the card works, and 0 once it has failed or been closed.")
	healthy  = define("firmware_healthy", "1 unless firmware reports a fault or its heartbeat has stopped.")
	syndrome = define("firmware_syndrome", "The fault that firmware reports, or 0.")

	state         = define("state_id", "State of the port: 1 down, 2 init, 3 armed, 4 active.").onPort()
	physicalState = define("physical_state_id", "Physical state of the port: 2 polling, 3 disabled, 5 link up.").onPort()
	rate          = define("rate_bytes_per_second", "Speed of the link, while it is up.").onPort()

	temperature         = define("temperature_celsius", "Temperature of the chip or of the cable module.", "sensor")
	criticalTemperature = define("temperature_critical_celsius", "Temperature that the card holds to be too high.", "sensor")

	commandDuration = define("command_duration_seconds", "Time that firmware took over commands, those of scrapes included.")
	commandFailures = define("command_failures_total", "Commands that firmware refused or did not answer.")
	readErrors      = define("read_errors_total", "Times a group of readings was left out of a scrape because it could not be read.", "group")

	pinned         = define("pinned_memory_bytes", "Memory that the card can reach, which counts as locked.")
	firmwareMemory = define("firmware_memory_bytes", "Pinned memory that is lent to firmware.")
	objects        = define("objects", "Queues, regions and other things that firmware holds.", "kind")

	completions   = define("completions_total", "Completions taken from all completion queues.")
	queueDepth    = define("queue_depth", "Slots in use in all send or receive queues.", "queue")
	queueCapacity = define("queue_capacity", "Slots of all send or receive queues.", "queue")
	queueFullest  = define("queue_fullest_ratio", "Share in use of the fullest send or receive queue.", "queue")

	cardCounters = defineCardCounters()
)

type cardCounter struct {
	*metric
	perUnit float64 // the card's units in one base unit
}

func defineCardCounters() map[string]cardCounter {
	counters := map[string]cardCounter{}
	for _, kind := range hca.CounterKinds() {
		name, perUnit := kind.Name, 1.0
		if base, ok := strings.CutSuffix(name, "_microseconds"); ok {
			name, perUnit = base+"_seconds", 1e6
		}
		m := define(name+"_total", kind.Help).onPort()
		if kind.PerPriority {
			m.labels = []string{"priority"}
		}
		counters[kind.Name] = cardCounter{m, perUnit}
	}
	return counters
}
