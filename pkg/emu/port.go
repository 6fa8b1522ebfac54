package emu

import (
	"cmp"
	"slices"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

const (
	linkDelay = 20 * time.Millisecond

	// MTUs count the Ethernet header, a VLAN tag and the checksum.
	defaultMTU  = 1500 + 22
	maxMTU      = 10000
	checksumLen = 4
	maxFrame    = 16 << 10

	ethernetHeader = 14
	shortestFrame  = 60
)

// port is the physical port and the function's virtual port on it.
type port struct {
	adminUp, up bool
	linkDue     time.Duration
	mtu         uint64

	vport          []byte // its context, without lists
	vportMTU       uint64
	roce           bool
	permanent      [6]byte
	lists          [3][]uint64 // unicast, multicast and VLAN entries
	l2Table        map[uint32][6]byte
	addresses      []address
	qkeyViolations uint16
}

func newPort(c *Card) port {
	p := port{
		adminUp: true, linkDue: never, mtu: defaultMTU, vportMTU: defaultMTU,
		vport: prm.NICVportContext.New(), permanent: c.mac, l2Table: map[uint32][6]byte{},
	}
	prm.NICVportContext.MTU.Set(p.vport, defaultMTU)
	prm.NICVportContext.MinWQEInlineMode.Set(p.vport, c.profile.inlineMode)
	copy(prm.NICVportContext.PermanentAddress.Bytes(p.vport)[2:], c.mac[:])
	for _, f := range []field{prm.NICVportContext.SystemImageGUID, prm.NICVportContext.NodeGUID, prm.NICVportContext.PortGUID} {
		f.Set(p.vport, c.guid)
	}
	return p
}

func init() {
	register(prm.CmdOpQueryNICVportContext, prm.QueryNICVportContextIn.Layout, prm.QueryNICVportContextOut.Layout, (*Card).queryVport)
	register(prm.CmdOpModifyNICVportContext, prm.ModifyNICVportContextIn.Layout, prm.ModifyNICVportContextOut.Layout, (*Card).modifyVport)
	register(prm.CmdOpQueryVportState, prm.QueryVportStateIn.Layout, prm.QueryVportStateOut.Layout, func(c *Card, cmd *command) error {
		prm.QueryVportStateOut.AdminState.SetBool(cmd.out, true)
		prm.QueryVportStateOut.State.SetBool(cmd.out, c.port.up)
		return nil
	})
	register(prm.CmdOpQueryHCAVportPkey, prm.QueryHCAVportPkeyIn.Layout, prm.QueryHCAVportPkeyOut.Layout, (*Card).queryPKey)
	register(prm.CmdOpSetL2TableEntry, prm.SetL2TableEntryIn.Layout, prm.SetL2TableEntryOut.Layout, func(c *Card, cmd *command) error {
		_, taken := c.port.l2Table[prm.SetL2TableEntryIn.TableIndex.Uint32(cmd.in)]
		// What firmware makes of this is unknown: Linux deletes an entry before it uses the index again.
		err := cmp.Or(c.checkL2Index(prm.SetL2TableEntryIn.TableIndex, cmd.in), need(!taken, "the L2 table has an entry there"))
		if err == nil {
			c.port.l2Table[prm.SetL2TableEntryIn.TableIndex.Uint32(cmd.in)] = [6]byte(prm.SetL2TableEntryIn.MACAddress.Bytes(cmd.in)[2:])
		}
		return err
	})
	register(prm.CmdOpDeleteL2TableEntry, prm.DeleteL2TableEntryIn.Layout, prm.DeleteL2TableEntryOut.Layout, func(c *Card, cmd *command) error {
		delete(c.port.l2Table, prm.DeleteL2TableEntryIn.TableIndex.Uint32(cmd.in))
		return c.checkL2Index(prm.DeleteL2TableEntryIn.TableIndex, cmd.in)
	})
}

func (c *Card) checkL2Index(index field, in []byte) error {
	return cmp.Or(c.offers(prm.CmdHCACap.EswitchManager), within(index, in, 0, uint64(c.limit(prm.CmdHCACap.LogMaxL2Table)-1)))
}

func (c *Card) raiseLink() {
	if c.phase == running && c.port.adminUp && !c.port.up && !c.faults.unplugged {
		c.port.linkDue = min(c.port.linkDue, c.now+linkDelay)
	}
}

func (c *Card) updateLink() {
	if c.now >= c.port.linkDue {
		c.setLink(true)
	}
}

func (c *Card) setLink(up bool) {
	c.port.linkDue = never
	if c.port.up == up {
		return
	}
	if c.port.up = up; !up {
		c.portCounts.linkDowns++
	}
	if c.ib != nil {
		c.trainInfiniBand()
		return
	}
	e := event{eventSubtype: prm.PortChangeSubtypeDown, eventData + 8: 1 << 4}
	if up {
		e[eventSubtype] = prm.PortChangeSubtypeActive
	}
	c.raise(prm.EventTypePortChange, &e)
}

func (c *Card) queryVport(cmd *command) error {
	kind := prm.QueryNICVportContextIn.AllowedListType.Get(cmd.in)
	err := cmp.Or(within(prm.QueryNICVportContextIn.VportNumber, cmd.in, 0, 0), within(prm.QueryNICVportContextIn.AllowedListType, cmd.in, 0, 2))
	if err != nil {
		return err
	}
	context := tail(prm.QueryNICVportContextOut.NICVportContext, cmd.out)
	copy(context, c.port.vport)
	prm.NICVportContext.QkeyViolationCounter.Set(context, uint64(c.port.qkeyViolations))
	prm.NICVportContext.AllowedListType.Set(context, kind)
	prm.NICVportContext.AllowedListSize.Set(context, uint64(len(c.port.lists[kind])))
	room := prm.NICVportContext.CurrentUCMACAddress.Bytes(context)
	for i, entry := range c.port.lists[kind][:min(len(c.port.lists[kind]), len(room)/8)] {
		be.PutUint64(room[8*i:], entry)
	}
	return nil
}

// vportFields has the fields that each bit of field_select changes.
var vportFields = map[field][]field{
	prm.ModifyNICVportFieldSelect.RoCEEn:           {prm.NICVportContext.RoCEEn},
	prm.ModifyNICVportFieldSelect.MTU:              {prm.NICVportContext.MTU},
	prm.ModifyNICVportFieldSelect.PermanentAddress: {prm.NICVportContext.PermanentAddress},
	prm.ModifyNICVportFieldSelect.Promisc:          {prm.NICVportContext.PromiscUC, prm.NICVportContext.PromiscMc, prm.NICVportContext.PromiscAll},
	prm.ModifyNICVportFieldSelect.DisableUCLocalLb: {prm.NICVportContext.DisableUCLocalLb},
	prm.ModifyNICVportFieldSelect.DisableMcLocalLb: {prm.NICVportContext.DisableMcLocalLb},
	prm.ModifyNICVportFieldSelect.NodeGUID:         {prm.NICVportContext.NodeGUID},
	prm.ModifyNICVportFieldSelect.PortGUID:         {prm.NICVportContext.PortGUID},
}

func (c *Card) modifyVport(cmd *command) error {
	selected, given := prm.ModifyNICVportContextIn.FieldSelect.Bytes(cmd.in), tail(prm.ModifyNICVportContextIn.NICVportContext, cmd.in)
	context := slices.Clone(c.port.vport)
	for bit, fields := range vportFields {
		if bit.Bool(selected) {
			copyFields(context, given, fields)
		}
	}
	err := cmp.Or(within(prm.ModifyNICVportContextIn.VportNumber, cmd.in, 0, 0), within(prm.NICVportContext.MTU, context, shortestFrame, maxMTU),
		within(prm.NICVportContext.DisableUCLocalLb, context, 0, c.capability(prm.CmdHCACap.DisableLocalLbUC)),
		within(prm.NICVportContext.DisableMcLocalLb, context, 0, c.capability(prm.CmdHCACap.DisableLocalLbMc)),
		need(!c.profile.virtual || !prm.ModifyNICVportFieldSelect.PermanentAddress.Bool(selected), "only the PF sets a VF's permanent address"))
	if err == nil && prm.ModifyNICVportFieldSelect.AddressesList.Bool(selected) {
		err = c.setList(given)
	}
	if err != nil {
		return err
	}
	p := &c.port
	p.vport, p.roce, p.vportMTU = context, prm.NICVportContext.RoCEEn.Bool(context), prm.NICVportContext.MTU.Get(context)
	p.permanent = [6]byte(prm.NICVportContext.PermanentAddress.Bytes(context)[2:])
	return nil
}

func (c *Card) setList(context []byte) error {
	if err := within(prm.NICVportContext.AllowedListType, context, 0, 2); err != nil {
		return err
	}
	kind, count := prm.NICVportContext.AllowedListType.Get(context), prm.NICVportContext.AllowedListSize.Int(context)
	entries := prm.NICVportContext.CurrentUCMACAddress.Bytes(context)
	limit := c.limit([...]field{prm.CmdHCACap.LogMaxCurrentUCList, prm.CmdHCACap.LogMaxCurrentMcList, prm.CmdHCACap.LogMaxVLANList}[kind])
	if count > limit || count > len(entries)/8 {
		return refuse(badParameter, "%d entries in a list of %d, where the card takes %d", count, len(entries)/8, limit)
	}
	list := make([]uint64, count)
	for i := range list {
		list[i] = be.Uint64(entries[8*i:])
	}
	c.port.lists[kind] = list
	return nil
}

func isMulticast(mac []byte) bool { return mac[0]&1 != 0 }

func (p *port) listed(kind int, mac [6]byte) bool {
	return slices.Contains(p.lists[kind], uint64(be.Uint16(mac[:]))<<32|uint64(be.Uint32(mac[2:])))
}

// ownsMAC reports whether frames to a unicast address come to this function. Any but
// the permanent one must be in the vport's list and, on a PF, in the L2 table.
func (c *Card) ownsMAC(mac [6]byte) bool {
	if mac == c.port.permanent {
		return mac != [6]byte{}
	}
	if !c.port.listed(prm.NvprtListTypeUC, mac) {
		return false
	}
	for _, entry := range c.port.l2Table {
		if entry == mac {
			return true
		}
	}
	return c.profile.virtual
}

func (p *port) fits(frame []byte) bool {
	return uint64(len(frame)+checksumLen) <= min(p.mtu, p.vportMTU)
}

// mayTransmit drops what is too long, and its share of the rest.
func (c *Card) mayTransmit(frame []byte) bool {
	switch {
	case !c.port.fits(frame):
		c.stats.FramesDropped++
		c.portCounts.vport[sent][badTraffic].add(frame)
	case c.config.Loss > 0 && c.random.Float64() < c.config.Loss:
		c.stats.FramesLost++
	default:
		c.stats.FramesSent++
		return true
	}
	return false
}

func (c *Card) pad(frame []byte) []byte {
	if len(frame) >= shortestFrame {
		return frame
	}
	clear(c.padded[copy(c.padded[:], frame):])
	return c.padded[:]
}

// transmit puts a frame on the wire.
func (c *Card) transmit(frame []byte) {
	if !c.port.up {
		c.stats.FramesDropped++
		return
	}
	frame = c.pad(frame)
	c.portCounts.physical[sent][trafficOf(frame)].add(frame)
	c.sendFaulty(frame)
}

func (c *Card) receiveFrames() (active bool) {
	for frame, from := range c.inbox.drain() {
		active = true
		switch {
		case c.phase != running || len(frame) < ethernetHeader || from == fromWire && !c.port.up:
			c.stats.FramesDropped++
			continue
		case from == fromWire && !c.port.fits(frame):
			c.stats.FramesDropped++
			c.portCounts.physical[received][badTraffic].add(frame)
			continue
		case from == fromWire:
			c.portCounts.physical[received][trafficOf(frame)].add(frame)
		}
		c.stats.FramesReceived++
		c.midMessage = false
		if c.ib != nil {
			if !c.receiveInfiniBand(frame, from) {
				c.stats.FramesDropped++
			}
		} else if !c.receiveRoCE(frame, from) {
			c.receiveEthernet(frame, from)
		}
	}
	c.endRuns()
	return active
}
