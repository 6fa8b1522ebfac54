// Package eth sends and receives raw Ethernet frames, beside any RDMA on the same card.
// Get an [Interface] from a port.Port.
//
// A [Handle] is the easy way: it has the methods that gopacket programs use. [Sender]
// and [Receiver] are the fast way: they move batches, take no lock, allocate nothing
// and need copy nothing. Each has one owner at a time, but Close is safe from any goroutine.
//
// A frame starts with its destination address and leaves out the frame check sequence.
// VLAN tags are where they were on the wire.
package eth

import (
	"context"
	"errors"
	"math/bits"
	"strings"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// MaxBatch is the most frames that one call receives.
const MaxBatch = cq.MaxBatch

// linkHeader is what a frame has beside an IP packet: addresses, one VLAN tag and a type.
const linkHeader = 18

// Features are ways to spare the bus at high rates. Queues use all that the card has, unless told not to.
type Features uint8

// The Features, which can be combined.
const (
	// MultiPacket sends many frames with one request.
	MultiPacket Features = 1 << iota
	// Striding packs received frames one after another into large buffers.
	Striding
	// Compression reports up to eight received frames in one entry.
	Compression
)

func (f Features) String() string {
	var names []string
	for i, name := range []string{"multi-packet sends", "striding receives", "compressed completions"} {
		if f&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if names == nil {
		return "none"
	}
	return strings.Join(names, ", ")
}

// Interface is the Ethernet side of a card. Its methods are safe from any goroutine,
// and it closes with the card.
type Interface struct {
	device *hca.Device
	domain *hca.Domain // its own, so that no RDMA peer can name a frame's memory
	offers

	transportDomain, exit *hca.Object
	control, rules        *table // a frame meets control first
	filter                filter
	clock                 wallClock
}

// offers is what the card's capabilities say about Ethernet.
type offers struct {
	features        Features
	inline          qp.InlineMode
	inlineFromVport bool
	checksums       bool
	strideIndexes   bool // compressed completions can be of frames of several strides
	copies          bool // a rule can deliver a frame and pass it on too
	maxSpread       int  // entries in an RSS table
	logMaxTable     int
}

// New is for package port, which makes the one Interface that a card can have.
func New(ctx context.Context, device *hca.Device) (_ *Interface, err error) {
	i := &Interface{device: device, filter: filter{device: device}}
	if err := i.readOffers(ctx, device); err != nil {
		return nil, err
	}
	if i.domain, err = device.NewDomain(ctx); err != nil {
		return nil, err
	}
	if err := i.start(ctx); err != nil {
		return nil, errors.Join(err, i.domain.Close())
	}
	return i, nil
}

func (o *offers) readOffers(ctx context.Context, device *hca.Device) error {
	caps := device.Capabilities()
	general := caps.General()
	if caps.InfiniBand || !prm.CmdHCACap.EthNetOffloads.Bool(general) || !prm.CmdHCACap.NICFlowTable.Bool(general) {
		return &hca.UnsupportedError{Feature: "raw Ethernet on this function"}
	}
	offloads, err := device.QueryCapabilities(ctx, prm.CapEthernetOffloads, true)
	if err != nil {
		return err
	}
	tables, err := device.QueryCapabilities(ctx, prm.CapFlowTable, true)
	if err != nil {
		return err
	}
	receive := prm.FlowTableNICCap.FlowTablePropertiesNICReceive.Bytes(tables)
	if !prm.FlowTablePropLayout.FtSupport.Bool(receive) || !prm.FlowTablePropLayout.ModifyRoot.Bool(receive) {
		return &hca.UnsupportedError{Feature: "steering frames on this function"}
	}
	if err := o.readInlineMode(ctx, device, offloads); err != nil {
		return err
	}
	for feature, offered := range map[Features]bool{
		MultiPacket: prm.PerProtocolNetworkingOffloadCaps.EnhancedMultiPktSendWQE.Bool(offloads) && o.inline == prm.InlineModeNone,
		Striding:    prm.CmdHCACap.StridingRQ.Bool(general),
		Compression: prm.CmdHCACap.CQECompression.Bool(general),
	} {
		if offered {
			o.features |= feature
		}
	}
	o.checksums = prm.PerProtocolNetworkingOffloadCaps.CsumCap.Bool(offloads)
	o.strideIndexes = prm.CmdHCACap.MiniCQERespStrideIndex.Bool(general)
	o.copies = prm.FlowTableNICCap.NICRxMultiPathTirs.Bool(tables)
	o.maxSpread = 1 << min(prm.CmdHCACap.LogMaxRQTSize.Int(general), prm.PerProtocolNetworkingOffloadCaps.RSSIndTblCap.Int(offloads), bits.Len(MaxQueues))
	o.logMaxTable = prm.FlowTablePropLayout.LogMaxFtSize.Int(receive)
	return nil
}

// readInlineMode follows mlx5_query_min_inline in Linux's mlx5/core/vport.c.
func (o *offers) readInlineMode(ctx context.Context, device *hca.Device, offloads []byte) error {
	switch prm.PerProtocolNetworkingOffloadCaps.WQEInlineMode.Get(offloads) {
	case prm.CapInlineModeNotRequired:
		o.inline = prm.InlineModeNone
	case prm.CapInlineModeVportContext:
		in := hca.NewCommand(prm.CmdOpQueryNICVportContext, 0, prm.QueryNICVportContextIn.ByteSize)
		out, err := device.Exec(ctx, in, prm.QueryNICVportContextOut.ByteSize)
		if err != nil {
			return err
		}
		o.inline = qp.InlineMode(prm.NICVportContext.MinWQEInlineMode.Get(prm.QueryNICVportContextOut.NICVportContext.Bytes(out)))
		o.inlineFromVport = true
	default:
		o.inline = prm.InlineModeL2
	}
	return nil
}

func (i *Interface) start(ctx context.Context) (err error) {
	i.transportDomain, err = i.device.Create(ctx, hca.ObjectSpec{
		Kind:    "transport domain",
		Uses:    []*hca.Object{i.domain.Object()},
		Create:  hca.NewCommand(prm.CmdOpAllocTransportDomain, 0, prm.AllocTransportDomainIn.ByteSize),
		Destroy: prm.CmdOpDeallocTransportDomain,
	})
	if err != nil {
		return err
	}
	in := hca.NewCommand(prm.CmdOpCreateTIS, 0, prm.CreateTISIn.ByteSize)
	prm.TISC.TransportDomain.Set(prm.CreateTISIn.Ctx.Bytes(in), uint64(i.transportDomain.Number()))
	i.exit, err = i.device.Create(ctx, hca.ObjectSpec{Kind: "Ethernet exit", Uses: []*hca.Object{i.transportDomain}, Create: in, Destroy: prm.CmdOpDestroyTIS})
	if err != nil {
		return err
	}
	if i.rules, err = i.newTable(ctx, 1, rulesPerGroup); err != nil {
		return err
	}
	if i.control, err = i.newTable(ctx, 0, controlRulesPerGroup); err != nil {
		return err
	}
	if _, err := i.control.add(ctx, Rule{}.matches(false)[0], nil, i.rules); err != nil {
		return err
	}
	return i.control.makeRoot(ctx)
}

// Features returns those that the card has.
func (i *Interface) Features() Features { return i.features }

// MAC is the port's address.
func (i *Interface) MAC() hca.MAC { return i.device.MAC() }

// MaxFrame is the longest frame that the port's MTU allows, with a VLAN tag.
func (i *Interface) MaxFrame() int { return i.device.MTU() + linkHeader }

// Alloc returns memory from which [Sender.Send] can send without copying: see [hca.Domain.Alloc].
func (i *Interface) Alloc(ctx context.Context, size int) (*hca.Region, error) {
	return i.domain.Alloc(ctx, size, hca.Local)
}

// Register is Alloc for the caller's own memory: see [hca.Domain.Register].
func (i *Interface) Register(ctx context.Context, memory []byte) (*hca.Region, error) {
	return i.domain.Register(ctx, memory, hca.Local)
}

func ceilPowerOfTwo(n int) int { return 1 << bits.Len(uint(n-1)) }
