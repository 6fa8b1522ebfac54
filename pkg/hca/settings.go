package hca

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/mlx5/mlx5/internal/prm"
)

// The settings in this file belong to the physical port. They affect every function
// on it, and closing the device does not undo them. The driver never changes them unasked.

const priorityCount = 8

// Priorities is a set of the eight Ethernet priorities: 1<<3 holds priority 3.
type Priorities uint8

// List returns the members in order.
func (p Priorities) List() []int {
	list := []int{}
	for priority := range priorityCount {
		if p>>priority&1 != 0 {
			list = append(list, priority)
		}
	}
	return list
}

func (p Priorities) String() string {
	switch p {
	case 0:
		return "none"
	case 0xff:
		return "all"
	}
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(p.List()), "[]"), " ", ",")
}

// MarshalJSON gives the members as a list.
func (p Priorities) MarshalJSON() ([]byte, error) { return json.Marshal(p.List()) }

func (d *Device) needEthernet(what string) error {
	if d.caps.InfiniBand {
		return &UnsupportedError{Feature: what + " on an InfiniBand port"}
	}
	return nil
}

// needOwnPort makes the check of Linux's mlx5e_ethtool_set_pauseparam.
func (d *Device) needOwnPort(what string) error {
	if !prm.CmdHCACap.VportGroupManager.Bool(d.caps.general) {
		return &UnsupportedError{Feature: what + " through a VF, whose port is its PF's,"}
	}
	return d.needEthernet(what)
}

// Pause says whether the port obeys and sends pause frames for the whole link.
type Pause struct {
	Receive  bool `json:"receive"`
	Transmit bool `json:"transmit"`
}

// FlowControl is how an Ethernet port avoids losing frames: by pausing the whole link, or single priorities (PFC).
type FlowControl struct {
	Pause       Pause      `json:"pause"`
	PFCReceive  Priorities `json:"pfc_receive"`
	PFCTransmit Priorities `json:"pfc_transmit"`
}

// ErrPFCOn is returned for pausing the whole link while single priorities are paused.
var ErrPFCOn = errors.New("a port cannot use pause and PFC together: turn PFC off first")

func newPFCC() []byte { return portRegister(prm.PfccReg.Layout, prm.PfccReg.LocalPort) }

// FlowControl reads the port's pause and PFC settings.
func (d *Device) FlowControl(ctx context.Context) (FlowControl, error) {
	if err := d.needEthernet("flow control"); err != nil {
		return FlowControl{}, err
	}
	pfcc, err := d.ReadRegister(ctx, prm.RegPfcc, newPFCC())
	if err != nil {
		return FlowControl{}, err
	}
	return FlowControl{
		Pause:      Pause{Receive: prm.PfccReg.Pprx.Bool(pfcc), Transmit: prm.PfccReg.Pptx.Bool(pfcc)},
		PFCReceive: Priorities(prm.PfccReg.Pfcrx.Get(pfcc)), PFCTransmit: Priorities(prm.PfccReg.Pfctx.Get(pfcc)),
	}, nil
}

// changeFlowControl runs change on the settings in force, with no other change under way.
func (d *Device) changeFlowControl(ctx context.Context, change func(now FlowControl) error) error {
	if err := d.needOwnPort("setting flow control"); err != nil {
		return err
	}
	d.link.config.Lock()
	defer d.link.config.Unlock()
	now, err := d.FlowControl(ctx)
	if err != nil {
		return err
	}
	return change(now)
}

// SetPause sets pause for the whole link, for every function on the port. Close does not undo it.
func (d *Device) SetPause(ctx context.Context, pause Pause) error {
	return d.changeFlowControl(ctx, func(now FlowControl) error {
		if pause != (Pause{}) && now.PFCReceive|now.PFCTransmit != 0 {
			return ErrPFCOn
		}
		pfcc := newPFCC()
		prm.PfccReg.Pprx.SetBool(pfcc, pause.Receive)
		prm.PfccReg.Pptx.SetBool(pfcc, pause.Transmit)
		return d.set(ctx, prm.RegPfcc, pfcc)
	})
}

// SetPFC makes some priorities lossless, for every function on the port. A change turns
// pause off and, as in Linux's mlx5e_dcbnl_ieee_setpfc, restarts the link, so make it
// before connecting. Close does not undo it.
func (d *Device) SetPFC(ctx context.Context, lossless Priorities) error {
	return d.changeFlowControl(ctx, func(now FlowControl) error {
		if now.PFCReceive == lossless && now.PFCTransmit == lossless {
			return nil
		}
		pfcc := newPFCC()
		prm.PfccReg.PrioMaskRx.Set(pfcc, 0xff)
		prm.PfccReg.PrioMaskTx.Set(pfcc, 0xff)
		prm.PfccReg.Pfcrx.Set(pfcc, uint64(lossless))
		prm.PfccReg.Pfctx.Set(pfcc, uint64(lossless))
		if err := d.set(ctx, prm.RegPfcc, pfcc); err != nil {
			return err
		}
		return d.restartLink(context.WithoutCancel(ctx)) // giving up half way would leave it down
	})
}

func (d *Device) restartLink(ctx context.Context) error {
	paos := portRegister(prm.PaosReg.Layout, prm.PaosReg.LocalPort)
	prm.PaosReg.AdminStatus.Set(paos, prm.PortDown)
	prm.PaosReg.Ase.Set(paos, 1)
	return cmp.Or(d.writePortRegister(ctx, prm.RegPaos, paos), d.raisePort(ctx))
}

// Trust is the part of a frame from which the port takes its priority.
type Trust uint8

// The kinds of Trust.
const (
	TrustPCP  Trust = prm.QptsTrustPcp  // the VLAN tag
	TrustDSCP Trust = prm.QptsTrustDSCP // the IP header, through [Device.DSCPPriorities]
)

func (t Trust) String() string {
	return cmp.Or(map[Trust]string{TrustPCP: "pcp", TrustDSCP: "dscp"}[t], strconv.Itoa(int(t)))
}

// MarshalText gives the name.
func (t Trust) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

func newQPTS() []byte { return portRegister(prm.QptsReg.Layout, prm.QptsReg.LocalPort) }

// Trust reads where the port takes priorities from.
func (d *Device) Trust(ctx context.Context) (Trust, error) {
	if err := cmp.Or(d.needEthernet("trust"), d.need(ctx, featureTrust, "trust")); err != nil {
		return 0, err
	}
	qpts, err := d.ReadRegister(ctx, prm.RegQpts, newQPTS())
	if err != nil {
		return 0, err
	}
	return Trust(prm.QptsReg.TrustState.Get(qpts)), nil
}

// SetTrust sets where the port takes priorities from, for every function on it. Close does not undo it.
// On a ConnectX-4, make Ethernet senders afterwards: what they must show the card depends on it.
func (d *Device) SetTrust(ctx context.Context, trust Trust) error {
	const what = "setting trust"
	if err := cmp.Or(CheckLimit("the trust", trust, TrustPCP, TrustDSCP), d.needOwnPort(what), d.need(ctx, featureTrust, what)); err != nil {
		return err
	}
	qpts := newQPTS()
	prm.QptsReg.TrustState.Set(qpts, uint64(trust))
	return d.set(ctx, prm.RegQpts, qpts)
}

func (d *Device) readDSCPMap(ctx context.Context) ([]byte, error) {
	const what = "mapping DSCPs to priorities"
	if err := cmp.Or(d.needEthernet(what), d.need(ctx, featureDSCPMap, what)); err != nil {
		return nil, err
	}
	return d.ReadRegister(ctx, prm.RegQpdpm, portRegister(prm.QpdpmReg.Layout, prm.QpdpmReg.LocalPort))
}

// DSCPPriorities reads the priority that each DSCP has under [TrustDSCP].
func (d *Device) DSCPPriorities(ctx context.Context) (priorities [64]uint8, err error) {
	qpdpm, err := d.readDSCPMap(ctx)
	if err != nil {
		return priorities, err
	}
	for dscp := range priorities {
		priorities[dscp] = uint8(within(prm.QpdpmReg.DSCP.At(dscp), prm.QpdpmDSCPReg.Prio).Get(qpdpm))
	}
	return priorities, nil
}

// SetDSCPPriority sets the priority of one DSCP, for every function on the port. Close does not undo it.
func (d *Device) SetDSCPPriority(ctx context.Context, dscp, priority uint8) error {
	err := cmp.Or(CheckLimit("the DSCP", dscp, 0, 63), CheckLimit("the priority", priority, 0, priorityCount-1), d.needOwnPort("mapping a DSCP"))
	if err != nil {
		return err
	}
	d.link.config.Lock()
	defer d.link.config.Unlock()
	qpdpm, err := d.readDSCPMap(ctx)
	if err != nil {
		return err
	}
	entry := prm.QpdpmReg.DSCP.At(int(dscp)).Bytes(qpdpm)
	prm.QpdpmDSCPReg.E.Set(entry, 1)
	prm.QpdpmDSCPReg.Prio.Set(entry, uint64(priority))
	prm.QpdpmReg.LocalPort.Set(qpdpm, portNumber)
	return d.set(ctx, prm.RegQpdpm, qpdpm)
}

// CongestionControl says at which priorities the card takes part in RoCE's congestion control (DCQCN).
type CongestionControl struct {
	React  Priorities `json:"react"`  // as a sender, it slows down when notified
	Notify Priorities `json:"notify"` // as a receiver, it answers ECN marks with notifications
}

// roles goes by enum mlx5_ib_cong_node_type in Linux's infiniband/hw/mlx5/cong.c.
func (c *CongestionControl) roles() map[uint64]*Priorities {
	return map[uint64]*Priorities{1: &c.React, 2: &c.Notify}
}

// CongestionControl reads where congestion control is on.
func (d *Device) CongestionControl(ctx context.Context) (c CongestionControl, err error) {
	const what = "congestion control"
	if err := cmp.Or(d.needEthernet(what), d.need(ctx, feature{general: prm.CmdHCACap.CcQueryAllowed}, what)); err != nil {
		return c, err
	}
	for role, set := range c.roles() {
		for priority := range uint64(priorityCount) {
			in := NewCommand(prm.CmdOpQueryCongStatus, 0, prm.QueryCongStatusIn.ByteSize)
			prm.QueryCongStatusIn.CongProtocol.Set(in, role)
			prm.QueryCongStatusIn.Priority.Set(in, priority)
			out, err := d.Exec(ctx, in, prm.QueryCongStatusOut.ByteSize)
			if err != nil {
				return CongestionControl{}, err
			}
			*set |= Priorities(prm.QueryCongStatusOut.Enable.Get(out) << priority)
		}
	}
	return c, nil
}

// SetCongestionControl turns congestion control on and off, for every function on the port. Close does not undo it.
func (d *Device) SetCongestionControl(ctx context.Context, c CongestionControl) error {
	const what = "setting congestion control"
	if err := cmp.Or(d.needOwnPort(what), d.need(ctx, feature{general: prm.CmdHCACap.CcModifyAllowed}, what)); err != nil {
		return err
	}
	d.link.config.Lock()
	defer d.link.config.Unlock()
	for role, set := range c.roles() {
		for priority := range uint64(priorityCount) {
			in := NewCommand(prm.CmdOpModifyCongStatus, 0, prm.ModifyCongStatusIn.ByteSize)
			prm.ModifyCongStatusIn.CongProtocol.Set(in, role)
			prm.ModifyCongStatusIn.Priority.Set(in, priority)
			prm.ModifyCongStatusIn.Enable.Set(in, uint64(*set)>>priority&1)
			if _, err := d.Exec(ctx, in, prm.ModifyCongStatusOut.ByteSize); err != nil {
				return err
			}
		}
	}
	return nil
}

// set writes a register. Unlike writePortRegister it reports every refusal, since a caller asked for the change.
func (d *Device) set(ctx context.Context, id uint16, value []byte) error {
	_, err := d.WriteRegister(ctx, id, value)
	return err
}
