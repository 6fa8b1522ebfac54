package metrics

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// MaxPageSize is the most that [Fetch] reads, in bytes.
const MaxPageSize = 64 << 20

// ErrNoCards is wrapped by the error for a page of metrics that has none of ours.
var ErrNoCards = errors.New("it has no mlx5_ metrics: does the program register metrics.New?")

// Reading is one card's metrics at one moment. Its text is the server's: escape it before printing.
type Reading struct {
	Device string            `json:"device"`
	Time   time.Time         `json:"time"`
	Info   map[string]string `json:"info"` // the labels of mlx5_info

	// The keys are names without the prefix, such as "state_id". The value of a label
	// other than device and port follows a slash, as in "queue_depth/send".
	Gauges   map[string]float64 `json:"gauges"`
	Counters map[string]float64 `json:"counters"`
}

// Rates returns how fast each counter has risen since an earlier reading, per second.
// It leaves out those that the earlier one lacks, or that have started again.
func (r *Reading) Rates(earlier *Reading) map[string]float64 {
	rates, seconds := map[string]float64{}, r.Time.Sub(earlier.Time).Seconds()
	for name, now := range r.Counters {
		if before, ok := earlier.Counters[name]; ok && now >= before && seconds > 0 {
			rates[name] = (now - before) / seconds
		}
	}
	return rates
}

// Fetch scrapes a URL at which some program serves a [Collector], and returns its cards in order of name.
func Fetch(ctx context.Context, url string) ([]*Reading, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	readings, err := readPage(response)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", request.URL.Redacted(), err)
	}
	return readings, nil
}

func readPage(response *http.Response) ([]*Reading, error) {
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("the server answers %s", response.Status)
	}
	page, err := io.ReadAll(io.LimitReader(response.Body, MaxPageSize+1))
	if err != nil {
		return nil, err
	}
	if len(page) > MaxPageSize {
		return nil, fmt.Errorf("it is longer than %d MiB", MaxPageSize>>20)
	}
	now, parser := time.Now(), expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(page))
	if err != nil {
		return nil, fmt.Errorf("it is not a page of Prometheus metrics: %w", err)
	}
	cards := map[string]*Reading{}
	for name, family := range families {
		if name, ours := strings.CutPrefix(name, prefix); ours {
			for _, m := range family.GetMetric() {
				file(cards, name, m, now)
			}
		}
	}
	if len(cards) == 0 {
		return nil, ErrNoCards
	}
	return slices.SortedFunc(maps.Values(cards), func(a, b *Reading) int { return cmp.Compare(a.Device, b.Device) }), nil
}

// file puts a sample with the others of its card. Labels that the program has added are ignored.
func file(cards map[string]*Reading, name string, m *dto.Metric, now time.Time) {
	labels := map[string]string{}
	for _, pair := range m.GetLabel() {
		labels[pair.GetName()] = pair.GetValue()
	}
	known := slices.IndexFunc(all, func(m *metric) bool { return m.name == name })
	device, named := labels["device"]
	value := m.GetGauge().GetValue() + m.GetCounter().GetValue()
	if known < 0 || !named || math.IsNaN(value) || math.IsInf(value, 0) {
		return
	}
	r := cards[device]
	if r == nil {
		r = &Reading{Device: device, Time: now, Gauges: map[string]float64{}, Counters: map[string]float64{}}
		cards[device] = r
	}
	for _, key := range all[known].labels {
		name += "/" + labels[key]
	}
	switch {
	case all[known] == info:
		r.Info = labels
	case m.GetCounter() != nil:
		r.Counters[name] = value
	case m.GetGauge() != nil:
		r.Gauges[name] = value
	}
}
