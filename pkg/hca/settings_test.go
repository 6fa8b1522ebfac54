package hca_test

import (
	"errors"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

func wantReading[T comparable](t *testing.T, want T) func(T, error) {
	t.Helper()
	return func(got T, err error) {
		t.Helper()
		if err != nil || got != want {
			t.Errorf("read %+v (%v), want %+v", got, err, want)
		}
	}
}

func TestSettingsChangeOnlyWhenAsked(t *testing.T) {
	var writes atomic.Int32
	trace := func(c emu.Command) {
		switch prm.CmdIn.Opcode.Get(c.In) {
		case prm.CmdOpModifyCongStatus:
			writes.Add(1)
		case prm.CmdOpAccessReg:
			setting := slices.Contains([]int{prm.RegPfcc, prm.RegQpts, prm.RegQpdpm}, prm.AccessRegisterIn.RegisterID.Int(c.In))
			if setting && prm.CmdIn.OpMod.Get(c.In) == prm.AccessRegisterInOpModWrite {
				writes.Add(1)
			}
		}
	}
	p, _ := porttest.Open(t, emu.Config{Trace: trace}, port.Config{})
	d, ctx := p.Device(), t.Context()
	both := hca.Pause{Receive: true, Transmit: true}
	wantReading(t, hca.FlowControl{Pause: both})(d.FlowControl(ctx))
	wantReading(t, hca.TrustPCP)(d.Trust(ctx))
	wantReading(t, hca.CongestionControl{React: 0xff, Notify: 0xff})(d.CongestionControl(ctx))
	priorities, err := d.DSCPPriorities(ctx)
	porttest.Check(t, errors.Join(err, d.SetPFC(ctx, 0)))
	if writes.Load() != 0 {
		t.Fatalf("%d settings were written unasked", writes.Load())
	}

	porttest.Check(t, d.SetPause(ctx, hca.Pause{Receive: true}))
	wantReading(t, hca.FlowControl{Pause: hca.Pause{Receive: true}})(d.FlowControl(ctx))
	porttest.Check(t, d.SetPFC(ctx, 1<<3|1<<5))
	porttest.Check(t, d.WaitLink(ctx))
	if err := d.SetPause(ctx, both); !errors.Is(err, hca.ErrPFCOn) {
		t.Errorf("pause beside PFC: %v", err)
	}
	porttest.Check(t, d.SetPause(ctx, hca.Pause{}))
	wantReading(t, hca.FlowControl{PFCReceive: 0x28, PFCTransmit: 0x28})(d.FlowControl(ctx))

	porttest.Check(t, d.SetTrust(ctx, hca.TrustDSCP))
	wantReading(t, hca.TrustDSCP)(d.Trust(ctx))
	porttest.Check(t, d.SetDSCPPriority(ctx, 26, 5))
	priorities[26] = 5
	wantReading(t, priorities)(d.DSCPPriorities(ctx))
	congestion := hca.CongestionControl{React: 1 << 3, Notify: 0x81}
	porttest.Check(t, d.SetCongestionControl(ctx, congestion))
	wantReading(t, congestion)(d.CongestionControl(ctx))
	if writes.Load() == 0 {
		t.Error("the trace sees no writes")
	}

	for _, err := range []error{d.SetTrust(ctx, 0), d.SetDSCPPriority(ctx, 64, 0), d.SetDSCPPriority(ctx, 0, 8)} {
		if _, ok := errors.AsType[*hca.LimitError](err); !ok {
			t.Errorf("a value out of range gave %v", err)
		}
	}
}

func TestSettingsNeedAnEthernetPF(t *testing.T) {
	for _, profile := range []string{"vf", "ib"} {
		p, _ := porttest.Open(t, emu.Config{Profile: profile}, port.Config{})
		d, ctx := p.Device(), t.Context()
		for i, err := range []error{
			d.SetPause(ctx, hca.Pause{}), d.SetPFC(ctx, 8), d.SetTrust(ctx, hca.TrustDSCP),
			d.SetDSCPPriority(ctx, 1, 1), d.SetCongestionControl(ctx, hca.CongestionControl{}),
		} {
			if !errors.Is(err, errors.ErrUnsupported) {
				t.Errorf("%s, setting %d: %v", profile, i, err)
			}
		}
	}
}

func TestSensorsAndModules(t *testing.T) {
	p, card := porttest.Open(t, emu.Config{}, port.Config{})
	d, ctx := p.Device(), t.Context()
	wantReading(t, hca.Speed{Mbps: 100000})(d.Speed(ctx))
	wantReading(t, hca.Module{Type: "QSFP28", Vendor: "Emulated", PartNumber: "EMU-CABLE", SerialNumber: "EMU0001"})(d.Module(ctx))

	osfp := make([]byte, 256) // laid out as ethtool's cmis.h has it
	osfp[0] = 0x19
	copy(osfp[0x81:], "Sixteen letters.")
	copy(osfp[0x94:], "PART            ")
	copy(osfp[0xa6:], "SERIAL")
	card.SetModule(osfp)
	wantReading(t, hca.Module{Type: "OSFP", Vendor: "Sixteen letters.", PartNumber: "PART", SerialNumber: "SERIAL"})(d.Module(ctx))
	card.SetModule([]byte{0x7f})
	wantReading(t, hca.Module{Type: "type 0x7f"})(d.Module(ctx))

	card.SetModule(nil)
	card.SetTemperature(-5.125)
	if _, err := d.Module(ctx); !errors.Is(err, hca.ErrNoModule) {
		t.Errorf("an empty cage gave %v", err)
	}
	if got, err := d.Temperatures(ctx); !slices.Equal(got, []hca.Temperature{{Sensor: "chip", Celsius: -5.125, Critical: 105}}) {
		t.Errorf("got %v (%v)", got, err)
	}
}
