package hca

import (
	"context"
	"sync"

	"github.com/mlx5/mlx5/internal/prm"
)

// featureMasks keeps the registers that say which other registers the card has. A mask
// is read when it is first needed, so a program that watches nothing sends no such command.
type featureMasks struct{ known sync.Map } // register id to its bytes

// A feature is a bit among the general capabilities, or in the mask that such a bit announces.
type feature struct {
	general prm.Field
	mask    uint16
	size    int
	bit     prm.Field
}

// within places a field of a nested structure.
func within(outer, inner prm.Field) prm.Field {
	inner.Offset += outer.Offset
	return inner
}

func portFeature(part, bit prm.Field) feature {
	return feature{prm.CmdHCACap.PcamReg, prm.RegPcam, prm.PcamReg.ByteSize, within(part, bit)}
}

var (
	featurePortCounters = portFeature(prm.PcamReg.PortAccessRegCapMask, prm.PcamRegs5000To507f.Ppcnt)
	featureICRCCounter  = portFeature(prm.PcamReg.FeatureCapMask, prm.PcamEnhancedFeatures.RxIcrcEncapsulatedCounter)
	featureSensors      = feature{
		prm.CmdHCACap.McamReg, prm.RegMcam, prm.McamReg.ByteSize, within(prm.McamReg.MngAccessRegCapMask, prm.McamAccessReg.Mtmp),
	}
	featureTrust = feature{
		prm.CmdHCACap.QcamReg, prm.RegQcam, prm.QcamReg.ByteSize, within(prm.QcamReg.QosAccessRegCapMask, prm.QcamAccessRegCapMask.Qpts),
	}
	featureDSCPMap = feature{
		prm.CmdHCACap.QcamReg, prm.RegQcam, prm.QcamReg.ByteSize, within(prm.QcamReg.QosAccessRegCapMask, prm.QcamAccessRegCapMask.Qpdpm),
	}
)

// has reports whether the card offers f. Like Linux, it takes a refused mask for an empty one.
func (d *Device) has(ctx context.Context, f feature) (bool, error) {
	if offered := f.general.Bool(d.caps.general); !offered || f.mask == 0 {
		return offered, nil
	}
	if mask, ok := d.features.known.Load(f.mask); ok {
		return f.bit.Bool(mask.([]byte)), nil
	}
	mask, err := d.ReadRegister(ctx, f.mask, make([]byte, f.size))
	if err != nil {
		return false, unlessRefused(err)
	}
	d.features.known.Store(f.mask, mask)
	return f.bit.Bool(mask), nil
}

// need returns an [*UnsupportedError] for what, unless the card offers f.
func (d *Device) need(ctx context.Context, f feature, what string) error {
	if offered, err := d.has(ctx, f); offered || err != nil {
		return err
	}
	return &UnsupportedError{Feature: what + " on this function"}
}

// portRegister returns a register that is zero but for the number of our port.
func portRegister(layout prm.Layout, localPort prm.Field) []byte {
	register := layout.New()
	localPort.Set(register, portNumber)
	return register
}
