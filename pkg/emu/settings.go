package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

// portSettings is the physical port's quality of service, which outlasts a reset of the function.
// The card keeps and reports it, but its links never fill, so none of it changes how frames move.
// The zero value is a new card's: pause on, no PFC, trust in the VLAN tag, congestion control on.
type portSettings struct {
	noPause       [2]bool   // by direction
	pfc           [2]uint64 // likewise
	trustDSCP     bool
	dscp          [64]uint64 // each priority, exclusive-or its default of DSCP/8
	congestionOff [3]uint8   // priorities, by protocol
}

func init() {
	registers[prm.RegPcam] = accessRegister{layout: prm.PcamReg.Layout, read: (*Card).readPortMask, offeredBy: &prm.CmdHCACap.PcamReg}
	registers[prm.RegQcam] = accessRegister{layout: prm.QcamReg.Layout, read: (*Card).readQoSMask, offeredBy: &prm.CmdHCACap.QcamReg}
	registers[prm.RegPfcc] = accessRegister{layout: prm.PfccReg.Layout, read: (*Card).readFlowControl, write: (*Card).writeFlowControl}
	registers[prm.RegQpts] = accessRegister{layout: prm.QptsReg.Layout, read: (*Card).readTrust, write: (*Card).writeTrust, offeredBy: &prm.CmdHCACap.QcamReg}
	registers[prm.RegQpdpm] = accessRegister{layout: prm.QpdpmReg.Layout, read: (*Card).readDSCPMap, write: (*Card).writeDSCPMap, offeredBy: &prm.CmdHCACap.QcamReg}

	register(prm.CmdOpQueryCongStatus, prm.QueryCongStatusIn.Layout, prm.QueryCongStatusOut.Layout, (*Card).queryCongestion)
	register(prm.CmdOpModifyCongStatus, prm.ModifyCongStatusIn.Layout, prm.ModifyCongStatusOut.Layout, (*Card).modifyCongestion)
	register(prm.CmdOpQueryCongStatistics, prm.QueryCongStatisticsIn.Layout, prm.QueryCongStatisticsOut.Layout, func(c *Card, _ *command) error {
		return c.offers(prm.CmdHCACap.CcQueryAllowed) // there is no congestion to count
	})
}

func (c *Card) readPortMask(data []byte) error {
	prm.PcamRegs5000To507f.Ppcnt.SetBool(prm.PcamReg.PortAccessRegCapMask.Bytes(data), !c.profile.virtual)
	prm.PcamEnhancedFeatures.RxIcrcEncapsulatedCounter.SetBool(prm.PcamReg.FeatureCapMask.Bytes(data), !c.profile.virtual)
	return nil
}

func (c *Card) readQoSMask(data []byte) error {
	mask := prm.QcamReg.QosAccessRegCapMask.Bytes(data)
	prm.QcamAccessRegCapMask.Qpts.SetBool(mask, !c.profile.virtual)
	prm.QcamAccessRegCapMask.Qpdpm.SetBool(mask, !c.profile.virtual)
	return nil
}

// flowFields are the parts of PFCC, by direction.
var flowFields = [2]struct{ pause, keepPause, pfc, pfcMask field }{
	received: {prm.PfccReg.Pprx, prm.PfccReg.PprxMaskN, prm.PfccReg.Pfcrx, prm.PfccReg.PrioMaskRx},
	sent:     {prm.PfccReg.Pptx, prm.PfccReg.PptxMaskN, prm.PfccReg.Pfctx, prm.PfccReg.PrioMaskTx},
}

func (c *Card) readFlowControl(data []byte) error {
	for direction, f := range flowFields {
		f.pause.SetBool(data, !c.settings.noPause[direction])
		f.pfc.Set(data, c.settings.pfc[direction])
	}
	return within(prm.PfccReg.LocalPort, data, 1, 1)
}

func (c *Card) writeFlowControl(data []byte) error {
	s := c.settings
	for direction, f := range flowFields {
		if !f.keepPause.Bool(data) {
			s.noPause[direction] = !f.pause.Bool(data)
		}
		mask := f.pfcMask.Get(data)
		s.pfc[direction] = s.pfc[direction]&^mask | f.pfc.Get(data)&mask
	}
	err := cmp.Or(within(prm.PfccReg.LocalPort, data, 1, 1), need(s.noPause == [2]bool{true, true} || s.pfc == [2]uint64{}, "pause and PFC are both on"))
	if err == nil {
		c.settings = s
	}
	return cmp.Or(err, c.readFlowControl(data))
}

func (c *Card) readTrust(data []byte) error {
	prm.QptsReg.TrustState.Set(data, prm.QptsTrustPcp)
	if c.settings.trustDSCP {
		prm.QptsReg.TrustState.Set(data, prm.QptsTrustDSCP)
	}
	return within(prm.QptsReg.LocalPort, data, 1, 1)
}

func (c *Card) writeTrust(data []byte) error {
	err := cmp.Or(within(prm.QptsReg.LocalPort, data, 1, 1), within(prm.QptsReg.TrustState, data, prm.QptsTrustPcp, prm.QptsTrustDSCP))
	if err == nil {
		c.settings.trustDSCP = prm.QptsReg.TrustState.Get(data) == prm.QptsTrustDSCP
	}
	return err
}

func (c *Card) readDSCPMap(data []byte) error {
	for dscp, change := range c.settings.dscp {
		prm.QpdpmDSCPReg.Prio.Set(prm.QpdpmReg.DSCP.At(dscp).Bytes(data), change^uint64(dscp/8))
	}
	return within(prm.QpdpmReg.LocalPort, data, 1, 1)
}

func (c *Card) writeDSCPMap(data []byte) error {
	changes, err := c.settings.dscp, within(prm.QpdpmReg.LocalPort, data, 1, 1)
	for dscp := range changes {
		if entry := prm.QpdpmReg.DSCP.At(dscp).Bytes(data); prm.QpdpmDSCPReg.E.Bool(entry) {
			changes[dscp], err = prm.QpdpmDSCPReg.Prio.Get(entry)^uint64(dscp/8), cmp.Or(err, within(prm.QpdpmDSCPReg.Prio, entry, 0, 7))
		}
	}
	if err == nil {
		c.settings.dscp = changes
	}
	return err
}

// congestionBit finds the bit that a command names. Protocols 1 and 2 are RoCE's reaction and notification points.
func (c *Card) congestionBit(in []byte, allowedBy, protocol, priority field) (off *uint8, bit uint8, err error) {
	if err := cmp.Or(c.offers(allowedBy), within(protocol, in, 1, 2), within(priority, in, 0, 7)); err != nil {
		return nil, 0, err
	}
	return &c.settings.congestionOff[protocol.Get(in)], 1 << priority.Get(in), nil
}

func (c *Card) queryCongestion(cmd *command) error {
	off, bit, err := c.congestionBit(cmd.in, prm.CmdHCACap.CcQueryAllowed, prm.QueryCongStatusIn.CongProtocol, prm.QueryCongStatusIn.Priority)
	if err == nil {
		prm.QueryCongStatusOut.Enable.SetBool(cmd.out, *off&bit == 0)
	}
	return err
}

func (c *Card) modifyCongestion(cmd *command) error {
	off, bit, err := c.congestionBit(cmd.in, prm.CmdHCACap.CcModifyAllowed, prm.ModifyCongStatusIn.CongProtocol, prm.ModifyCongStatusIn.Priority)
	if err = cmp.Or(err, need(!c.profile.virtual, "a VF may not change congestion control")); err != nil {
		return err
	}
	if *off |= bit; prm.ModifyCongStatusIn.Enable.Bool(cmd.in) {
		*off &^= bit
	}
	return nil
}
