package hca

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

// portPoll is how often an InfiniBand port is looked at without an event. None
// tells of a new subnet manager.
const portPoll = 5 * time.Second

// The states of an InfiniBand port that the driver acts on.
const portInitialize, portActive = 2, 4

// ErrNotActive is wrapped by the error for an InfiniBand port that has a link but cannot use it.
// It matches [ErrLinkDown] too.
var ErrNotActive error = notActiveError{}

type notActiveError struct{}

func (notActiveError) Error() string {
	return "no subnet manager has made the port active: start one, such as opensm, on the fabric"
}

func (notActiveError) Is(target error) bool { return target == ErrLinkDown }

// InfiniBandStatus is what the subnet manager has made of a port.
type InfiniBandStatus struct {
	State         uint8  `json:"state"`          // 1 down, 2 initialize, 3 armed, 4 active
	PhysicalState uint8  `json:"physical_state"` // 5 is link up
	LID           uint16 `json:"lid"`
	LMC           uint8  `json:"lmc"`
	ManagerLID    uint16 `json:"sm_lid"`
	ManagerSL     uint8  `json:"sm_sl"`
	MTU           int    `json:"mtu"`
	HasQP0        bool   `json:"has_qp0"`      // a VF normally may not manage the subnet
	NeedsGRH      bool   `json:"grh_required"` // every packet must carry a global route header
}

// Active reports whether the port can carry traffic other than subnet management.
func (s InfiniBandStatus) Active() bool { return s.State == portActive }

// InfiniBandPort is an InfiniBand port with its tables. Do not change them.
type InfiniBandPort struct {
	InfiniBandStatus
	GIDs  []netip.Addr `json:"gids"`  // by index, up to the last in use; an unused one is the zero Addr
	PKeys []uint16     `json:"pkeys"` // likewise
}

type infiniBand struct {
	reading sync.Mutex
	port    atomic.Pointer[InfiniBandPort]
}

// InfiniBand returns the port as of the card's latest event, or nil for an Ethernet port.
func (d *Device) InfiniBand() *InfiniBandPort { return d.link.infiniBand.port.Load() }

func (d *Device) startInfiniBand(ctx context.Context) error {
	changed := d.link.nextChange()
	if err := d.readInfiniBand(ctx, true); err != nil {
		return err
	}
	d.workers.Go(func() {
		for stale := false; ; {
			select {
			case <-changed:
				changed, stale = d.link.nextChange(), true
			case <-time.After(portPoll):
			case <-d.Done():
				return
			}
			stale = d.readInfiniBand(d.life, stale) != nil
		}
	})
	return nil
}

// infiniBandUp is [Device.LinkUp] for an InfiniBand port.
func (d *Device) infiniBandUp(ctx context.Context) (bool, error) {
	err := d.readInfiniBand(ctx, false)
	return err == nil && d.InfiniBand().Active(), err
}

// whyDown says what keeps the port from carrying traffic.
func (d *Device) whyDown() error {
	if p := d.InfiniBand(); p != nil && p.State >= portInitialize {
		return ErrNotActive
	}
	return ErrLinkDown
}

// readInfiniBand brings the port up to date. The tables take a command for each
// entry, so unless told to it reads them only if something else has changed.
//
// Like Linux (mlx5_use_mad_ifc in infiniband/hw/mlx5/main.c) it asks the virtual
// port if the card has one, and otherwise the card's subnet management agent.
func (d *Device) readInfiniBand(ctx context.Context, tables bool) error {
	ib := &d.link.infiniBand
	ib.reading.Lock()
	defer ib.reading.Unlock()
	readStatus, readTables := d.agentStatus, d.agentTables
	if prm.CmdHCACap.IBVirt.Bool(d.caps.general) {
		readStatus, readTables = d.vportStatus, d.vportTables
	}
	status, err := readStatus(ctx)
	if err != nil {
		return fmt.Errorf("reading the InfiniBand port: %w", err)
	}
	if known := ib.port.Load(); !tables && known.InfiniBandStatus == status {
		return nil
	}
	p := &InfiniBandPort{InfiniBandStatus: status}
	p.PKeys = make([]uint16, 128<<min(prm.CmdHCACap.PkeyTableSize.Get(d.caps.general), 5))
	if err := readTables(ctx, p); err != nil {
		return fmt.Errorf("reading the InfiniBand port's tables: %w", err)
	}
	if len(p.GIDs) == 0 {
		p.GIDs = []netip.Addr{{}}
	}
	p.GIDs, p.PKeys = inUse(p.GIDs), inUse(p.PKeys)
	ib.port.Store(p)
	return nil
}

// inUse drops a table's unused end, but never its first entry.
func inUse[T comparable](table []T) []T {
	var unused T
	for len(table) > 1 && table[len(table)-1] == unused {
		table = table[:len(table)-1]
	}
	return slices.Clone(table)
}

func gidOf(prefix, guid []byte) netip.Addr {
	if binary.BigEndian.Uint64(guid) == 0 {
		return netip.Addr{}
	}
	return netip.AddrFrom16([16]byte(slices.Concat(prefix[:8], guid[:8])))
}

func (d *Device) vportStatus(ctx context.Context) (InfiniBandStatus, error) {
	out, err := d.exec(ctx, NewCommand(prm.CmdOpQueryHCAVportContext, 0, prm.QueryHCAVportContextIn.ByteSize), prm.QueryHCAVportContextOut.ByteSize)
	if err != nil {
		return InfiniBandStatus{}, err
	}
	pmtu := prm.PmtuReg.New()
	prm.PmtuReg.LocalPort.Set(pmtu, portNumber)
	if pmtu, err = d.ReadRegister(ctx, prm.RegPmtu, pmtu); err != nil {
		return InfiniBandStatus{}, err
	}
	vport := prm.QueryHCAVportContextOut.HCAVportContext.Bytes(out)
	return InfiniBandStatus{
		State:         uint8(prm.HCAVportContext.VportState.Get(vport)),
		PhysicalState: uint8(prm.HCAVportContext.PortPhysicalState.Get(vport)),
		LID:           uint16(prm.HCAVportContext.LID.Get(vport)),
		LMC:           uint8(prm.HCAVportContext.Lmc.Get(vport)),
		ManagerLID:    uint16(prm.HCAVportContext.SmLID.Get(vport)),
		ManagerSL:     uint8(prm.HCAVportContext.SmSl.Get(vport)),
		MTU:           packetSize(prm.PmtuReg.OperMTU.Int(pmtu)),
		// A port of several planes is managed plane by plane (set_has_smi_cap in Linux).
		HasQP0:   prm.HCAVportContext.HasSmi.Bool(vport) && !prm.HCAVportContext.NumPortPlane.Bool(vport),
		NeedsGRH: prm.HCAVportContext.GrhRequired.Bool(vport),
	}, nil
}

// packetSize returns the largest of InfiniBand's five sizes that is at most bytes, or else the least.
func packetSize(bytes int) int {
	size := 4096
	for size > max(bytes, 256) {
		size /= 2
	}
	return size
}

func (d *Device) vportTables(ctx context.Context, p *InfiniBandPort) error {
	for i := range uint64(8 << min(prm.CmdHCACap.GIDTableSize.Get(d.caps.general), 4)) {
		in := NewCommand(prm.CmdOpQueryHCAVportGID, 0, prm.QueryHCAVportGIDIn.ByteSize)
		prm.QueryHCAVportGIDIn.GIDIndex.Set(in, i)
		out, err := d.exec(ctx, in, prm.QueryHCAVportGIDOut.ByteSize+16)
		if err != nil {
			return err
		}
		gid := prm.QueryHCAVportGIDOut.GID.Bytes(out)
		p.GIDs = append(p.GIDs, gidOf(gid, gid[8:]))
	}
	for i := range p.PKeys {
		in := NewCommand(prm.CmdOpQueryHCAVportPkey, 0, prm.QueryHCAVportPkeyIn.ByteSize)
		prm.QueryHCAVportPkeyIn.PkeyIndex.Set(in, uint64(i))
		out, err := d.exec(ctx, in, prm.QueryHCAVportPkeyOut.ByteSize+prm.Pkey.ByteSize)
		if err != nil {
			return err
		}
		p.PKeys[i] = uint16(prm.Pkey.Pkey.Get(prm.QueryHCAVportPkeyOut.Pkey.Bytes(out)))
	}
	return nil
}
