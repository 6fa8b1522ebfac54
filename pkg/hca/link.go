package hca

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

const (
	// portNumber is always 1: each port of a card is its own PCI function.
	portNumber = 1
	// frameOverhead is what the card counts beside the IP packet: header, one VLAN tag and checksum.
	frameOverhead = 22
	// MinMTU is the least size of IP packet. It leaves room for the smallest RoCE payload.
	MinMTU = 576
	// DefaultMTU is Ethernet's usual size of IP packet.
	DefaultMTU = 1500
)

// ErrLinkDown is wrapped by the error for a link that has not come up.
var ErrLinkDown = errors.New("the link is down: check the cable and the switch port, or for a VF that its PF is up")

// link is the state of the port.
type link struct {
	mu      sync.Mutex
	changes chan struct{} // closed at the next port event

	config    sync.Mutex // held while firmware is told of a change below
	mac       MAC
	mtu       int
	addresses []*Address // by index in the card's table
	roce      bool       // we turned it on

	inL2Table  atomic.Bool
	infiniBand infiniBand
}

func (l *link) changed() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.changes != nil {
		close(l.changes)
		l.changes = nil
	}
}

func (l *link) nextChange() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.changes == nil {
		l.changes = make(chan struct{})
	}
	return l.changes
}

// startLink does for an Ethernet port what Linux's network and RDMA drivers do between them.
func (d *Device) startLink(ctx context.Context) error {
	if d.caps.InfiniBand {
		return d.startInfiniBand(ctx)
	}
	out, err := d.exec(ctx, NewCommand(prm.CmdOpQueryNICVportContext, 0, prm.QueryNICVportContextIn.ByteSize), prm.QueryNICVportContextOut.ByteSize)
	if err != nil {
		return err
	}
	mac := macIn(prm.NICVportContext.PermanentAddress.Bytes(prm.QueryNICVportContextOut.NICVportContext.Bytes(out)))
	d.link.mac, d.link.mtu = mac, DefaultMTU
	if mac == (MAC{}) { // a VF whose PF has assigned none
		rand.Read(mac[:])
		mac[0] = mac[0]&^multicastBit | localBit
		err = d.SetMAC(ctx, mac)
	} else {
		err = d.optional("listing the permanent MAC address", d.SetMAC(ctx, mac))
	}
	if err != nil {
		return err
	}
	if err := d.optional("setting the default MTU", d.SetMTU(ctx, DefaultMTU)); err != nil {
		return err
	}
	if d.caps.RoCE {
		if err := d.enableRoCE(ctx, true); err != nil {
			return err
		}
	}
	if err := d.enableLoopback(ctx); err != nil {
		return err
	}
	return d.optional("raising the port", d.raisePort(ctx))
}

// optional logs firmware's refusal of a step that Linux goes on without, and returns any other error.
func (d *Device) optional(step string, err error) error {
	if Refused(err) {
		d.log.Warn("firmware refused a step; going on without it", "device", d.info.Name, "step", step, "cause", err)
	}
	return unlessRefused(err)
}

func (d *Device) stopLink(ctx context.Context) error {
	if err := d.leaveL2Table(ctx); err != nil {
		return err
	}
	if d.link.roce {
		return d.optional("turning RoCE off", d.enableRoCE(ctx, false))
	}
	return nil
}

// ModifyVport changes the parts of the function's virtual port that change selects, for experts.
// The context has room for listed addresses.
func (d *Device) ModifyVport(ctx context.Context, listed int, change func(selected, vport []byte)) error {
	in := NewCommand(prm.CmdOpModifyNICVportContext, 0, prm.ModifyNICVportContextIn.ByteSize+listed*prm.MACAddressLayout.ByteSize)
	change(prm.ModifyNICVportContextIn.FieldSelect.Bytes(in), in[prm.ModifyNICVportContextIn.NICVportContext.Offset/8:])
	_, err := d.Exec(ctx, in, headerSize)
	return err
}

func (d *Device) enableRoCE(ctx context.Context, on bool) error {
	err := d.ModifyVport(ctx, 0, func(selected, vport []byte) {
		prm.ModifyNICVportFieldSelect.RoCEEn.Set(selected, 1)
		prm.NICVportContext.RoCEEn.SetBool(vport, on)
	})
	d.link.roce = on && err == nil
	return err
}

// enableLoopback lets queue pairs of this function reach each other. Linux does so only
// once it has two, and for multicast as well, which no queue pair of ours sends.
func (d *Device) enableLoopback(ctx context.Context) error {
	if !prm.CmdHCACap.DisableLocalLbUC.Bool(d.caps.general) {
		return nil
	}
	return d.ModifyVport(ctx, 0, func(selected, _ []byte) { prm.ModifyNICVportFieldSelect.DisableUCLocalLb.Set(selected, 1) })
}

// writePortRegister changes the physical port. A VF may be refused, since the port is its PF's.
func (d *Device) writePortRegister(ctx context.Context, id uint16, value []byte) error {
	_, err := d.WriteRegister(ctx, id, value)
	if d.info.VF {
		return unlessRefused(err)
	}
	return err
}

// raisePort follows mlx5e_modify_admin_state in Linux's mlx5/core/en_main.c.
func (d *Device) raisePort(ctx context.Context) error {
	paos := prm.PaosReg.New()
	prm.PaosReg.LocalPort.Set(paos, portNumber)
	prm.PaosReg.AdminStatus.Set(paos, prm.PortUp)
	prm.PaosReg.Ase.Set(paos, 1)
	if err := d.writePortRegister(ctx, prm.RegPaos, paos); err != nil || !prm.CmdHCACap.UplinkFollow.Bool(d.caps.general) {
		return err
	}
	in := NewCommand(prm.CmdOpModifyVportState, prm.VportStateOpModUplink, prm.ModifyVportStateIn.ByteSize)
	prm.ModifyVportStateIn.AdminState.Set(in, prm.VportAdminStateAuto)
	_, err := d.exec(ctx, in, headerSize)
	return unlessRefused(err) // as Linux does
}

// MTU is the largest IP packet that the Ethernet port carries.
func (d *Device) MTU() int {
	d.link.config.Lock()
	defer d.link.config.Unlock()
	return d.link.mtu
}

// SetMTU sets the largest IP packet of an Ethernet port. Connections keep the size that they were made with.
func (d *Device) SetMTU(ctx context.Context, mtu int) error {
	if d.caps.InfiniBand {
		return &UnsupportedError{Feature: "setting the MTU of an InfiniBand port"}
	}
	d.link.config.Lock()
	defer d.link.config.Unlock()
	pmtu := prm.PmtuReg.New()
	prm.PmtuReg.LocalPort.Set(pmtu, portNumber)
	check := func(limit prm.Field, what string) error {
		now, err := d.ReadRegister(ctx, prm.RegPmtu, pmtu)
		if err != nil {
			return err
		}
		return CheckLimit(what, mtu, MinMTU, limit.Int(now)-frameOverhead)
	}
	if err := check(prm.PmtuReg.MaxMTU, "the MTU"); err != nil {
		return err
	}
	prm.PmtuReg.AdminMTU.Set(pmtu, uint64(mtu+frameOverhead))
	if err := d.writePortRegister(ctx, prm.RegPmtu, pmtu); err != nil {
		return err
	}
	// Packets above the physical port's MTU would vanish, and show only as exhausted retries.
	if d.info.VF && mtu > DefaultMTU {
		if err := check(prm.PmtuReg.OperMTU, "the MTU, which the PF's limits,"); err != nil {
			return err
		}
	}
	err := d.ModifyVport(ctx, 0, func(selected, vport []byte) {
		prm.ModifyNICVportFieldSelect.MTU.Set(selected, 1)
		prm.NICVportContext.MTU.Set(vport, uint64(mtu+frameOverhead))
	})
	if err = unlessRefused(err); err == nil { // older firmware has no such field, so Linux ignores a refusal too
		d.link.mtu = mtu
	}
	return err
}

// LinkUp asks the card whether the port can carry traffic.
func (d *Device) LinkUp(ctx context.Context) (bool, error) {
	if d.caps.InfiniBand {
		return d.infiniBandUp(ctx)
	}
	in := NewCommand(prm.CmdOpQueryVportState, prm.VportStateOpModVnicVport, prm.QueryVportStateIn.ByteSize)
	out, err := d.Exec(ctx, in, prm.QueryVportStateOut.ByteSize)
	return err == nil && prm.QueryVportStateOut.State.Get(out) == prm.QueryVportStateOutStateUp, err
}

// LinkTimeout is the longest that [Device.WaitLink] waits. A link can take many seconds to train.
const LinkTimeout = 30 * time.Second

// WaitLink returns once the link is up.
func (d *Device) WaitLink(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, LinkTimeout)
	defer cancel()
	for {
		changed := d.link.nextChange()
		if up, err := d.LinkUp(ctx); up || err != nil && ctx.Err() == nil {
			return err
		}
		select {
		case <-changed:
		case <-time.After(500 * time.Millisecond): // a VF is not told of every change
		case <-d.Done():
			return d.Err()
		case <-ctx.Done():
			return fmt.Errorf("%w (%w)", d.whyDown(), context.Cause(ctx))
		}
	}
}
