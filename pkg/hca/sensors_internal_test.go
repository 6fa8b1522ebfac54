package hca

import (
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/internal/prm/ifc"
)

// Linux's name for a link mode starts with its speed, so its header can judge our tables.
func TestSpeedsAgreeWithLinuxNames(t *testing.T) {
	headers, err := ifc.Load()
	if err != nil {
		t.Skip(err)
	}
	mode := regexp.MustCompile(`^MLX5E_(?:CAUI_4_|SGMII_)?(\d+)(G?)(?:BASE|AUI|M$)`)
	extended := regexp.MustCompile(`AUI|SGMII_100M|BASE_X_SGMII|5GBASE_R$`)
	checked := 0
	for name, bit := range headers.Constants {
		m := mode.FindStringSubmatch(name)
		if m == nil {
			continue
		}
		want, _ := strconv.Atoi(m[1] + strings.Replace(m[2], "G", "000", 1))
		index, _ := strconv.Atoi(bit.String())
		ptys, field := prm.PtysReg.New(), prm.PtysReg.EthProtoOper
		if extended.MatchString(name) {
			field = prm.PtysReg.ExtEthProtoOper
		}
		field.Set(ptys, 1<<index)
		if got := decodeSpeed(ptys, false); got.Mbps != want {
			t.Errorf("%s is %v", name, got)
		}
		checked++
	}
	if checked < 43 {
		t.Errorf("the header has only %d link modes", checked)
	}
}

func TestInfiniBandSpeeds(t *testing.T) {
	for want, bits := range map[string][2]uint64{
		"200 Gb/s (4x HDR)": {64, prm.PtysWidth4x}, "200 Gb/s (2x NDR)": {128, prm.PtysWidth2x},
		"2.5 Gb/s (1x SDR)": {1, prm.PtysWidth1x}, "168 Gb/s (12x FDR)": {16, prm.PtysWidth12x}, "unknown": {0, prm.PtysWidth4x},
	} {
		ptys := prm.PtysReg.New()
		prm.PtysReg.IBProtoOper.Set(ptys, bits[0])
		prm.PtysReg.IBLinkWidthOper.Set(ptys, bits[1])
		if got := decodeSpeed(ptys, true).String(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestNarrowCountersAreWidened(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			truth, seen uint64
			wide        wideCounter
			total       atomic.Uint64
		)
		completions := completionCounter{taken: func() uint32 { return uint32(seen) }}
		for _, step := range rapid.SliceOf(rapid.Uint64Max(1<<32-maxLag-1)).Draw(t, "steps") {
			truth += step
			if got := wide.advance(uint32(truth)); got != truth {
				t.Fatalf("widened to %d, not %d", got, truth)
			}
			for _, lag := range []uint64{0, min(truth, rapid.Uint64Max(maxLag).Draw(t, "lag"))} {
				seen = truth - lag
				if completions.addTo(&total); total.Load() != truth {
					t.Fatalf("%d completions after a reading that trails by %d, not %d", total.Load(), lag, truth)
				}
			}
		}
	})
}
