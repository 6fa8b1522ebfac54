// Package metrics shows a card to Prometheus. While a program holds a card, the kernel
// and so node_exporter cannot see it, and the program has to serve its metrics:
//
//	prometheus.MustRegister(metrics.New(p.Device()))
//
// Names start with mlx5_, and go on as node_exporter's do after node_infiniband_.
// A scrape never makes a queue's owner wait, and the number of series does not
// depend on the number of queues.
package metrics

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/mlx5/mlx5/pkg/hca"
)

// DefaultTimeout is half of the time that Prometheus gives a scrape by default.
const DefaultTimeout = 5 * time.Second

// Config holds the options of [Config.New]. The zero value is a good one.
type Config struct {
	// Device is the value of the label "device". The default is the card's name, such as its PCI address.
	Device string
	// Timeout is how long a scrape waits for firmware. What has not been read by then is left out.
	Timeout time.Duration
}

// Collector is a [prometheus.Collector] for one card. It outlives the card: once that
// has failed or been closed, it reports so, with what it knows without asking firmware.
type Collector struct {
	device  *hca.Device
	timeout time.Duration
	descs   map[*metric]*prometheus.Desc

	mu     sync.Mutex        // so that scrapes take up only one of firmware's command slots
	unread map[string]uint64 // failed readings, by group
}

// New returns a collector for a card.
func New(device *hca.Device) *Collector { return Config{}.New(device) }

// New returns a collector for a card.
func (config Config) New(device *hca.Device) *Collector {
	device.FollowCounters()
	c := &Collector{
		device: device, timeout: cmp.Or(config.Timeout, DefaultTimeout),
		descs: map[*metric]*prometheus.Desc{}, unread: map[string]uint64{},
	}
	for _, group := range append(hca.CounterGroups(), groupLink, groupTemperature) {
		c.unread[group] = 0
	}
	for _, m := range all {
		labels := prometheus.Labels{"device": label(cmp.Or(config.Device, device.Info().Name))}
		if m.ofPort {
			labels["port"] = "1" // each port of a card is its own function
		}
		c.descs[m] = prometheus.NewDesc(prefix+m.name, m.help, m.labels, labels)
	}
	return c
}

// label makes outside text fit for a label's value.
func label(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

// Describe implements [prometheus.Collector].
func (c *Collector) Describe(to chan<- *prometheus.Desc) {
	for _, desc := range c.descs {
		to <- desc
	}
}

// Collect implements [prometheus.Collector].
func (c *Collector) Collect(to chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), c.timeout)
	defer cancel()
	c.mu.Lock()
	defer c.mu.Unlock()

	s := scrape{c, to}
	if c.device.Err() == nil {
		s.note(groupLink, s.link(ctx))
		s.counters(ctx)
		s.note(groupTemperature, s.temperatures(ctx))
	}
	s.identity()
	s.health()
	s.commands()
	s.usage()
	for group, n := range c.unread {
		s.put(readErrors, float64(n), group)
	}
}

// The groups of readings beside [hca.CounterGroups].
const groupLink, groupTemperature = "link", "temperature"

type scrape struct {
	*Collector
	to chan<- prometheus.Metric
}

func (s scrape) put(m *metric, value float64, labels ...string) {
	s.to <- prometheus.MustNewConstMetric(s.descs[m], m.kind, value, labels...)
}

func (s scrape) putBool(m *metric, on bool) {
	var value float64
	if on {
		value = 1
	}
	s.put(m, value)
}

// note counts a failed reading. What the card does not have is not one.
func (s scrape) note(group string, err error) {
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		s.unread[group]++
	}
}

func (s scrape) link(ctx context.Context) error {
	up, err := s.device.LinkUp(ctx)
	if err != nil {
		return err
	}
	// An Ethernet port reads as in mlx5_query_port_roce, in Linux's infiniband/hw/mlx5/main.c.
	const down, active, disabled, linkUp = 1, 4, 3, 5
	logical, physical := uint8(down), uint8(disabled)
	if up {
		logical, physical = active, linkUp
	}
	if ib := s.device.InfiniBand(); ib != nil {
		logical, physical = ib.State, ib.PhysicalState
	}
	s.put(state, float64(logical))
	s.put(physicalState, float64(physical))
	if physical != linkUp {
		return nil
	}
	speed, err := s.device.Speed(ctx)
	if speed.Mbps > 0 {
		s.put(rate, float64(speed.Mbps)*1e6/8)
	}
	return err
}

func (s scrape) counters(ctx context.Context) {
	counters, unread := s.device.Counters(ctx)
	for _, c := range counters {
		m := cardCounters[c.Name]
		if value := float64(c.Value) / m.perUnit; c.PerPriority {
			s.put(m.metric, value, strconv.Itoa(c.Priority))
		} else {
			s.put(m.metric, value)
		}
	}
	for _, e := range unread {
		s.note(e.Group, e)
	}
}

func (s scrape) temperatures(ctx context.Context) error {
	readings, err := s.device.Temperatures(ctx)
	for _, t := range readings {
		s.put(temperature, t.Celsius, t.Sensor)
		if t.Critical != 0 {
			s.put(criticalTemperature, t.Critical, t.Sensor)
		}
	}
	return err
}

func (s scrape) identity() {
	i := s.device.Info()
	s.put(info, 1, label(i.BoardID), i.Firmware, fmt.Sprint("MT", i.DeviceID), i.Model, strconv.FormatBool(i.Emulated))
}

func (s scrape) health() {
	h := s.device.Health()
	s.putBool(deviceUp, s.device.Err() == nil)
	s.putBool(healthy, !h.Fatal() && !h.Stalled && h.Syndrome == 0)
	if !h.Gone {
		s.put(syndrome, float64(h.Syndrome))
	}
}

func (s scrape) commands() {
	stats := s.device.CommandStats()
	buckets := map[float64]uint64{}
	for bound, n := range stats.Within {
		buckets[bound.Seconds()] = n
	}
	s.to <- prometheus.MustNewConstHistogram(s.descs[commandDuration], stats.Count, stats.Time.Seconds(), buckets)
	s.put(commandFailures, float64(stats.Failed))
}

func (s scrape) usage() {
	const firmwarePage = 4096
	u := s.device.Usage()
	s.put(pinned, float64(u.PinnedBytes))
	s.put(firmwareMemory, float64(u.FirmwarePages)*firmwarePage)
	for kind, n := range u.Objects {
		s.put(objects, float64(n), label(kind))
	}

	q := s.device.Queues()
	s.put(completions, float64(q.Completions))
	for kind, load := range map[string]hca.Load{"send": q.Sends, "receive": q.Receives} {
		s.put(queueDepth, float64(load.Used), kind)
		s.put(queueCapacity, float64(load.Capacity), kind)
		s.put(queueFullest, load.Fullest, kind)
	}
}
