package metrics_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.uber.org/goleak"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/metrics"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var patient = metrics.Config{Timeout: porttest.Patience}

func handler(collectors ...prometheus.Collector) http.Handler {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(collectors...)
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
}

func serve(t *testing.T, h http.Handler) (url string) {
	t.Helper()
	server := httptest.NewServer(h)
	t.Cleanup(server.Close)
	return server.URL
}

type values map[string]float64

func read(t *testing.T, url string) values {
	t.Helper()
	cards, err := metrics.Fetch(t.Context(), url)
	porttest.Check(t, err)
	maps.Copy(cards[0].Gauges, cards[0].Counters)
	return cards[0].Gauges
}

func (v values) expect(t *testing.T, want values, absent ...string) {
	t.Helper()
	for name, value := range want {
		if got, ok := v[name]; !ok || got != value {
			t.Errorf("%s is %v (present: %t), want %v", name, got, ok, value)
		}
	}
	for _, name := range absent {
		if got, ok := v[name]; ok {
			t.Errorf("%s is %v, and should be left out", name, got)
		}
	}
}

func TestEachProfile(t *testing.T) {
	for profile, c := range map[string]struct {
		want   values
		absent []string
	}{
		"cx6dx": {values{
			"rate_bytes_per_second": 12.5e9, "temperature_celsius/chip": 48, "temperature_celsius/module": 36.5, "link_downed_total": 0,
			"np_cnp_packets_sent_total": 0, "priority_pause_received_seconds_total/7": 0, "rx_icrc_encapsulated_errors_total": 0,
		}, []string{"vl15_dropped_total"}},
		"cx4lx": {values{"rate_bytes_per_second": 3.125e9, "symbol_error_total": 0}, []string{"temperature_celsius/chip", "req_cqes_errors_total"}},
		"vf":    {values{"req_cqes_errors_total": 0}, []string{"temperature_celsius/chip", "phy_received_bytes_total"}},
		"ib": {values{"rate_bytes_per_second": 12.5e9, "link_downed_total": 0, "local_link_integrity_errors_total": 0},
			[]string{"pause_frames_received_total", "np_cnp_packets_sent_total"}},
	} {
		t.Run(profile, func(t *testing.T) {
			p, _ := porttest.Open(t, emu.Config{Profile: profile}, port.Config{})
			collector := patient.New(p.Device())
			got := read(t, serve(t, handler(collector)))
			got.expect(t, c.want, c.absent...)
			got.expect(t, values{"up": 1, "firmware_healthy": 1, "state_id": 4, "physical_state_id": 5, "pinned_memory_bytes": float64(p.Device().Usage().PinnedBytes)})
			for name, n := range got {
				if strings.HasPrefix(name, "read_errors") && n != 0 {
					t.Errorf("%s is %v", name, n)
				}
			}
			if problems, err := testutil.CollectAndLint(collector); err != nil || len(problems) > 0 {
				t.Error(problems, err)
			}
		})
	}
}

func TestPortWithoutSubnetManager(t *testing.T) {
	p, err := port.Open(t.Context(), "emu:ib,sm=external")
	porttest.Check(t, err)
	defer p.Close()
	url := serve(t, handler(patient.New(p.Device())))
	for read(t, url)["state_id"] == 1 {
		time.Sleep(10 * time.Millisecond)
	}
	read(t, url).expect(t, values{"state_id": 2, "physical_state_id": 5})
}

// The owner runs while two scrapers do, which is what the race detector has to see.
func TestCountsUnderLoad(t *testing.T) {
	const writes, size = 500, 256
	p, _ := porttest.Open(t, emu.Config{}, port.Config{})
	url := serve(t, handler(patient.New(p.Device())))
	a, _ := porttest.Pair(t, p, qp.Config{SendDepth: 16, RecvDepth: 16})
	region := porttest.Alloc(t, p, size, hca.RemoteWrite)
	before := read(t, url)

	var (
		scrapers sync.WaitGroup
		finished atomic.Bool
	)
	scrapers.Go(func() {
		for !finished.Load() {
			if _, err := metrics.Fetch(t.Context(), url); err != nil {
				t.Error(err)
			}
		}
	})
	scrapers.Go(func() {
		for last := uint64(0); !finished.Load(); time.Sleep(50 * time.Microsecond) {
			q := p.Device().Queues()
			if q.Completions < last || q.Completions > writes+uint64(before["completions_total"]) || q.Sends.Fullest > 1 {
				t.Errorf("%+v after %d completions", q, last)
			}
			last = q.Completions
		}
	})
	defer scrapers.Wait()
	defer finished.Store(true)
	for id := range uint64(writes) {
		porttest.Check(t, a.Write(id, region.All(), region.Remote(), qp.Signalled))
		a.Ring()
		porttest.Await(t, a.CQ(), id)
	}
	want := values{"rx_write_requests_total": writes, "completions_total": before["completions_total"] + writes, "queue_depth/send": 0}
	read(t, url).expect(t, want)
	porttest.Check(t, a.Close())
	read(t, url).expect(t, want)
}

func TestQueueDepth(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{}, port.Config{})
	url := serve(t, handler(patient.New(p.Device())))
	base := read(t, url) // the port may have queues of its own
	srq, err := p.NewSRQ(t.Context(), qp.SRQConfig{Depth: 10, CQ: newCQ(t, p, cq.Config{})})
	porttest.Check(t, err)
	a, b := porttest.Pair(t, p, qp.Config{SendDepth: 16, RecvDepth: 20})
	region := porttest.Alloc(t, p, 64, hca.RemoteWrite)
	for id := range uint64(3) {
		porttest.Check(t, errors.Join(b.Recv(id, region.All()), srq.Recv(id, region.All()), a.Write(id, region.All(), region.Remote(), 0)))
	}
	porttest.Check(t, a.WriteInline(3, make([]byte, 40), region.Remote(), qp.Signalled)) // two slots
	more := func(v values) values {
		for name := range v {
			v[name] += base[name]
		}
		return v
	}
	read(t, url).expect(t, more(values{
		"queue_depth/send": 5, "queue_capacity/send": 32, "queue_fullest_ratio/send": 5.0 / 16, "queue_depth/receive": 6, "queue_capacity/receive": 50,
	}))
	a.Ring()
	porttest.Await(t, a.CQ(), 3)
	porttest.Check(t, errors.Join(b.Close(), srq.Close()))
	read(t, url).expect(t, more(values{"queue_depth/send": 0, "queue_capacity/send": 16, "queue_depth/receive": 0, "queue_capacity/receive": 20}))
}

func newCQ(t *testing.T, p *port.Port, config cq.Config) *cq.Queue {
	t.Helper()
	c, err := p.NewCQ(t.Context(), config)
	porttest.Check(t, err)
	return c
}

func TestCountersGoOnPastTheirWrap(t *testing.T) {
	p, card := porttest.Open(t, emu.Config{}, port.Config{})
	url := serve(t, handler(patient.New(p.Device())))
	for i := range 4 {
		read(t, url).expect(t, values{"out_of_buffer_drops_total": float64(i) * 3e9})
		card.AdvanceCounters(3e9)
	}
}

func TestTroubleShows(t *testing.T) {
	for _, profile := range []string{"cx6dx", "ib"} {
		card, err := emu.New(emu.Config{Profile: profile})
		porttest.Check(t, err)
		p, err := port.Config{}.Attach(t.Context(), card)
		porttest.Check(t, err)
		defer p.Close()
		porttest.Check(t, p.Device().WaitLink(t.Context()))
		url := serve(t, handler(patient.New(p.Device())))

		card.SetCable(false)
		card.SetTemperature(101.5)
		read(t, url).expect(t, values{"state_id": 1, "link_downed_total": 1, "temperature_celsius/chip": 101.5}, "rate_bytes_per_second")
		card.SetHealth(emu.HealthFault{Syndrome: 0x10, ResetRequested: true})
		<-p.Device().Done()
		read(t, url).expect(t, values{"up": 0, "firmware_healthy": 0, "firmware_syndrome": 0x10}, "state_id")
	}
}

func TestUnreadableIsLeftOutAndCounted(t *testing.T) {
	p, card := porttest.Open(t, emu.Config{}, port.Config{})
	hasty := serve(t, handler(metrics.Config{Timeout: -1}.New(p.Device())))
	read(t, hasty)
	absent := []string{"port_packets_received_total", "out_of_buffer_drops_total", "state_id", "temperature_celsius/chip"}
	read(t, hasty).expect(t, values{"up": 1, "read_errors_total/vport": 2, "read_errors_total/link": 2, "read_errors_total/infiniband": 0}, absent...)

	url := serve(t, handler(patient.New(p.Device())))
	card.InterceptCommands(func(c emu.Command) (fault emu.CommandFault) {
		if c.Name == "QUERY_VPORT_COUNTER" {
			fault.Status = 1
		}
		return fault
	})
	read(t, url).expect(t, values{"read_errors_total/vport": 1, "read_errors_total/queue": 0, "out_of_buffer_drops_total": 0, "state_id": 4}, absent[0])

	porttest.Check(t, p.Close())
	read(t, url).expect(t, values{"up": 0, "pinned_memory_bytes": 0}, absent...)
}

func TestSeriesDoNotGrowWithQueues(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{}, port.Config{})
	collector := patient.New(p.Device())
	porttest.RC(t, p, qp.Config{})
	few := testutil.CollectAndCount(collector)
	for range 50 {
		porttest.RC(t, p, qp.Config{})
	}
	if many := testutil.CollectAndCount(collector); many != few {
		t.Errorf("%d series, and %d with 50 more queue pairs", few, many)
	}
}

func TestTwoCardsAndOddNames(t *testing.T) {
	first, _ := porttest.Open(t, emu.Config{}, port.Config{})
	second, _ := porttest.Open(t, emu.Config{Profile: "ib"}, port.Config{})
	cards, err := metrics.Fetch(t.Context(), serve(t, handler(patient.New(first.Device()), metrics.Config{Device: "z\"\n\xff"}.New(second.Device()))))
	porttest.Check(t, err)
	if len(cards) != 2 || cards[1].Device != "z\"\n\uFFFD" || cards[0].Info["hca_type"] != "MT4125" || cards[0].Info["emulated"] != "true" {
		t.Errorf("got %+v", cards)
	}
}

func TestFetchSaysWhatIsWrong(t *testing.T) {
	page := func(text string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, text) }
	}
	for want, h := range map[string]http.Handler{"404": http.NotFoundHandler(), "not a page": page("<html>\n"), "no mlx5_": page("up 1\n")} {
		if _, err := metrics.Fetch(t.Context(), serve(t, h)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func FuzzPage(f *testing.F) {
	f.Add("# TYPE mlx5_queue_depth gauge\nmlx5_queue_depth{device=\"a\",queue=\"send\"} 1\nmlx5_info{device=\"a\"} NaN\n")
	var page atomic.Value
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, page.Load()) }))
	f.Cleanup(server.Close)
	f.Fuzz(func(t *testing.T, text string) {
		page.Store(text)
		cards, _ := metrics.Fetch(t.Context(), server.URL)
		if _, err := json.Marshal(cards); err != nil {
			t.Error(err)
		}
	})
}

func TestRates(t *testing.T) {
	before := &metrics.Reading{Counters: values{"risen": 10, "restarted": 10}}
	now := &metrics.Reading{Time: before.Time.Add(2 * time.Second), Counters: values{"risen": 30, "restarted": 1, "new": 5}}
	if got := now.Rates(before); !maps.Equal(got, values{"risen": 10}) {
		t.Errorf("got %v", got)
	}
}

func TestManualListsEveryMetric(t *testing.T) {
	manual, err := os.ReadFile("../../docs/monitoring.md")
	porttest.Check(t, err)
	for _, profile := range []string{"cx6dx", "ib"} {
		p, _ := porttest.Open(t, emu.Config{Profile: profile}, port.Config{})
		for _, name := range slices.Sorted(maps.Keys(read(t, serve(t, handler(patient.New(p.Device())))))) {
			name, _, _ = strings.Cut(name, "/")
			both := strings.NewReplacer("received", "{received,transmitted}", "transmitted", "{received,transmitted}").Replace(name)
			if !strings.Contains(string(manual), "`"+name+"`") && !strings.Contains(string(manual), "`"+both+"`") {
				t.Errorf("docs/monitoring.md lacks %s", name)
			}
		}
	}
}

// BenchmarkScrape includes the emulator's time over some twenty commands.
func BenchmarkScrape(b *testing.B) {
	p, _ := porttest.Open(b, emu.Config{}, port.Config{})
	h, made := handler(patient.New(p.Device())), 0
	for _, pairs := range []int{1, 10000} {
		for ; made < pairs; made++ {
			porttest.RC(b, p, qp.Config{SendDepth: 16, RecvDepth: 16})
		}
		b.Run(fmt.Sprint("pairs=", pairs), func(b *testing.B) {
			var page *httptest.ResponseRecorder
			for b.Loop() {
				page = httptest.NewRecorder()
				h.ServeHTTP(page, httptest.NewRequest(http.MethodGet, "/", nil))
			}
			b.ReportMetric(float64(page.Body.Len()), "bytes/page")
			b.ReportMetric(float64(strings.Count(page.Body.String(), "\nmlx5_")), "samples/page")
		})
	}
}
