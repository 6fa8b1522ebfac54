package perf

import (
	"bytes"
	"io"
	"math"
	"testing"
	"time"
)

// Laid out by KEY_PRINT_FMT and KEY_PRINT_FMT_GID.
var records = map[string]string{
	"0007:0010:000123:abcdef:00000a01:00007f0012345000:00000000\x00":                                                  "lid=7,qpn=291,psn=11259375,mtu=0,reads=16",
	"0000:0001:000011:000002:00000a01:00007f0012345000:00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01:00000000:\x00": "ip=192.0.2.1,qpn=17,psn=2,mtu=0,reads=1",
}

func TestRecords(t *testing.T) {
	for record, want := range records {
		k, err := parseKeys([]byte(record))
		if err != nil || k.endpoint.String() != want || k.buffer.String() != "7f0012345000/a01" || string(k.encode()) != record {
			t.Errorf("%q gave %v, %v, %v", record, k.endpoint, k.buffer, err)
		}
		if len(record) != keysSize && len(record) != keysWithGIDSize {
			t.Errorf("%q has %d bytes", record, len(record))
		}
	}
}

func TestSummarise(t *testing.T) {
	samples := make([]time.Duration, 1000)
	for i := range samples {
		samples[i] = time.Duration(1000-i) * 10
	}
	if got, want := *summarise(samples), (Latency{Min: 10, Max: 10000, Median: 5000, Mean: 5005, StdDev: 2886, P99: 9900, P999: 9990}); got != want {
		t.Errorf("got %+v, not %+v", got, want)
	}
}

// FuzzExchange reads all that another end can send.
func FuzzExchange(f *testing.F) {
	config, _ := Config{}.withDefaults()
	for record := range records {
		f.Add(append(config.greeting(), "\x00\x00\x10\x00\x00\x00\x00\x403\x00"+record+string(make([]byte, 40))...))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		x := &exchange{t.Context(), bytes.NewReader(stream), io.Discard, true}
		if terms, err := x.negotiate(config, 1024); err == nil && (terms.mtu > 1024 || terms.mtu < 256 || terms.page > 1<<21) {
			t.Errorf("settled on %+v", terms)
		}
		if k, _ := x.swapKeys(keys{}); k != (keys{}) {
			if again, err := parseKeys(k.encode()); err != nil || again != k {
				t.Errorf("%+v came back as %+v, %v", k, again, err)
			}
		}
		if r, err := x.swapReports(Result{}, 1); err == nil {
			if sum := r.Bandwidth.Peak + r.Bandwidth.Average + r.Bandwidth.MessageRate; math.IsNaN(sum) || math.IsInf(sum, 0) || sum < 0 {
				t.Errorf("got %+v", r.Bandwidth)
			}
		}
	})
}
