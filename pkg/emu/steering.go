package emu

import (
	"cmp"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// Syndromes that real firmware gives for its three checks of steering.
const (
	syndromeEmptyCriteria  = 0x7e1580
	syndromeUnusedCriteria = 0x17faa8
	syndromeOutsideMask    = 0x3ad328

	nicReceive = 0 // the one type of table
)

type flowTable struct {
	object
	level, size uint64
	miss        *flowTable // nil to drop
	groups      []*flowGroup
	entries     []*flowEntry // by index, which is the order of matching
}

type flowGroup struct {
	object
	table       *flowTable
	first, last uint64
	mask        []byte
}

type flowEntry struct {
	object
	index  uint64
	group  *flowGroup
	value  matchKey
	inner  bool // asks for something beyond the outer headers, which no frame here has
	tag    uint32
	tables []*flowTable
	tirs   []*receiveInterface
}

func init() {
	register(prm.CmdOpCreateFlowTable, prm.CreateFlowTableIn.Layout, prm.CreateFlowTableOut.Layout, (*Card).createFlowTable)
	register(prm.CmdOpModifyFlowTable, prm.ModifyFlowTableIn.Layout, prm.ModifyFlowTableOut.Layout, (*Card).modifyFlowTable)
	register(prm.CmdOpDestroyFlowTable, prm.DestroyFlowTableIn.Layout, prm.DestroyFlowTableOut.Layout, func(c *Card, cmd *command) error {
		t, err := c.flowTables.remove(c, prm.DestroyFlowTableIn.TableID.Uint32(cmd.in))
		if err == nil && t == c.root {
			c.root = nil
		}
		return err
	})
	register(prm.CmdOpSetFlowTableRoot, prm.SetFlowTableRootIn.Layout, prm.SetFlowTableRootOut.Layout, (*Card).setRoot)
	register(prm.CmdOpCreateFlowGroup, prm.CreateFlowGroupIn.Layout, prm.CreateFlowGroupOut.Layout, (*Card).createFlowGroup)
	register(prm.CmdOpDestroyFlowGroup, prm.DestroyFlowGroupIn.Layout, prm.DestroyFlowGroupOut.Layout, func(c *Card, cmd *command) error {
		g, err := c.flowGroups.remove(c, prm.DestroyFlowGroupIn.GroupID.Uint32(cmd.in))
		if err == nil {
			g.table.groups = without(g.table.groups, g)
		}
		return err
	})
	register(prm.CmdOpSetFlowTableEntry, prm.SetFteIn.Layout, prm.SetFteOut.Layout, (*Card).setFlowEntry)
	register(prm.CmdOpDeleteFlowTableEntry, prm.DeleteFteIn.Layout, prm.DeleteFteOut.Layout, (*Card).deleteFlowEntry)
}

func (c *Card) flowCap(f field) uint64 { return receiveTable(f).Get(c.caps[capFlow]) }

func (c *Card) offersFlow(f field) error {
	return need(c.flowCap(f) != 0, "the card does not offer %s", f.Name)
}

func (c *Card) findFlowTable(in []byte, kind, number field) (*flowTable, error) {
	t, err := c.flowTables.get(number.Uint32(in))
	return t, cmp.Or(within(kind, in, nicReceive, nicReceive), err)
}

// nextTable finds a table that t may send frames on to.
func (c *Card) nextTable(t *flowTable, number uint32) (*flowTable, error) {
	next, err := c.flowTables.get(number)
	if err != nil {
		return nil, err
	}
	return next, need(next.level > t.level, "a table of level %d cannot lead to one of level %d", t.level, next.level)
}

// setMiss needs no capability, nor does changing a table or an entry: Linux asks for none.
func (c *Card) setMiss(t *flowTable, context []byte) (err error) {
	var miss *flowTable
	if prm.FlowTableContext.TableMissAction.Bool(context) {
		miss, err = c.nextTable(t, prm.FlowTableContext.TableMissID.Uint32(context))
		err = cmp.Or(within(prm.FlowTableContext.TableMissAction, context, 1, 1), err)
	}
	if err != nil {
		return err
	}
	if t.release(); miss != nil {
		t.use(miss.base())
	}
	t.miss = miss
	return nil
}

func (c *Card) createFlowTable(cmd *command) error {
	context := prm.CreateFlowTableIn.FlowTableContext.Bytes(cmd.in)
	t := &flowTable{level: prm.FlowTableContext.Level.Get(context), size: 1 << prm.FlowTableContext.LogSize.Get(context)}
	err := cmp.Or(c.offers(prm.CmdHCACap.NICFlowTable), within(prm.CreateFlowTableIn.TableType, cmd.in, nicReceive, nicReceive),
		c.offersFlow(prm.FlowTablePropLayout.FtSupport), within(prm.FlowTableContext.Level, context, 0, c.flowCap(prm.FlowTablePropLayout.MaxFtLevel)),
		within(prm.FlowTableContext.LogSize, context, 0, c.flowCap(prm.FlowTablePropLayout.LogMaxFtSize)), c.setMiss(t, context))
	if err == nil {
		err = c.flowTables.create(c, cmd, prm.CreateFlowTableOut.TableID, t)
	}
	if err != nil {
		t.release()
	}
	return err
}

func (c *Card) modifyFlowTable(cmd *command) error {
	t, err := c.findFlowTable(cmd.in, prm.ModifyFlowTableIn.TableType, prm.ModifyFlowTableIn.TableID)
	if err = cmp.Or(err, within(prm.ModifyFlowTableIn.ModifyFieldSelect, cmd.in, 1, 1)); err != nil {
		return err
	}
	return c.setMiss(t, prm.ModifyFlowTableIn.FlowTableContext.Bytes(cmd.in))
}

func (c *Card) setRoot(cmd *command) error {
	t, err := c.findFlowTable(cmd.in, prm.SetFlowTableRootIn.TableType, prm.SetFlowTableRootIn.TableID)
	if cmd.opMod != 0 {
		t, err = nil, c.offersFlow(prm.FlowTablePropLayout.ResetRootToDefault)
	}
	if err = cmp.Or(c.offersFlow(prm.FlowTablePropLayout.ModifyRoot), err); err == nil {
		c.root = t
	}
	return err
}

func (c *Card) createFlowGroup(cmd *command) error {
	t, err := c.findFlowTable(cmd.in, prm.CreateFlowGroupIn.TableType, prm.CreateFlowGroupIn.TableID)
	if err != nil {
		return err
	}
	g := &flowGroup{
		table: t, mask: prm.CreateFlowGroupIn.MatchCriteria.Bytes(cmd.in),
		first: prm.CreateFlowGroupIn.StartFlowIndex.Get(cmd.in), last: prm.CreateFlowGroupIn.EndFlowIndex.Get(cmd.in),
	}
	for block, mask := range slices.Collect(slices.Chunk(g.mask, len(matchKey{}))) {
		switch enabled := prm.CreateFlowGroupIn.MatchCriteriaEnable.Get(cmd.in)>>block&1 != 0; {
		case enabled && isZero(mask):
			return refuse(badParameter, "criteria block %d is enabled and its mask is zero", block).with(syndromeEmptyCriteria)
		case !enabled && !isZero(mask):
			return refuse(badParameter, "criteria block %d has a mask and is not enabled", block).with(syndromeUnusedCriteria)
		}
	}
	matchesVersion := matchable(prm.FlowTableFieldsSupported.OuterIPVersion)[0].Bool(c.caps[capFlow])
	err = cmp.Or(need(g.first <= g.last && g.last < t.size, "entries %d to %d are not within a table of %d", g.first, g.last, t.size),
		need(!slices.ContainsFunc(t.groups, func(o *flowGroup) bool { return o.first <= g.last && g.first <= o.last }), "the group overlaps another"),
		need(matchesVersion || !prm.FteMatchSetLyr24.IPVersion.Bool(g.mask), "the card does not match on ip_version"))
	if err == nil {
		err = c.flowGroups.create(c, cmd, prm.CreateFlowGroupOut.GroupID, g, t.base())
	}
	if err == nil {
		t.groups = append(t.groups, g)
	}
	return err
}

func (t *flowTable) find(index uint64) (int, bool) {
	return slices.BinarySearchFunc(t.entries, index, func(e *flowEntry, index uint64) int { return cmp.Compare(e.index, index) })
}

func (c *Card) setFlowEntry(cmd *command) error {
	context := tail(prm.SetFteIn.FlowContext, cmd.in)
	t, noTable := c.findFlowTable(cmd.in, prm.SetFteIn.TableType, prm.SetFteIn.TableID)
	g, noGroup := c.flowGroups.get(prm.FlowContext.GroupID.Uint32(context))
	if err := cmp.Or(noTable, noGroup); err != nil {
		return err
	}
	value := prm.FlowContext.MatchValue.Bytes(context)
	for i := range value {
		if value[i]&^g.mask[i] != 0 {
			return refuse(badParameter, "byte %#x of the match value has bits outside the group's mask", i).with(syndromeOutsideMask)
		}
	}
	e := &flowEntry{
		index: prm.SetFteIn.FlowIndex.Get(cmd.in), group: g, value: matchKey(value), inner: !isZero(value[len(matchKey{}):]),
		tag: prm.FlowContext.FlowTag.Uint32(context),
	}
	at, exists := t.find(e.index)
	uses, err := c.readDestinations(t, e, context)
	err = cmp.Or(need(g.table == t, "%v is not in %v", g.base(), t.base()), within(prm.SetFteIn.FlowIndex, cmd.in, g.first, g.last),
		need(exists == (cmd.opMod != 0), "op_mod %d does not suit entry %d", cmd.opMod, e.index), err)
	if err != nil {
		return err
	}
	if e.use(append(uses, g.base())...); exists {
		t.entries[at].release()
		t.entries[at] = e
	} else {
		t.entries = slices.Insert(t.entries, at, e)
	}
	return nil
}

// readDestinations allows what Linux's mlx5_add_flow_rules does: a table comes last, and after a TIR only on some cards.
func (c *Card) readDestinations(t *flowTable, e *flowEntry, context []byte) (uses []*object, err error) {
	action, count := prm.FlowContext.Action.Get(context), prm.FlowContext.DestinationListSize.Int(context)
	list := prm.FlowContext.Destination.Bytes(context)
	forwards := action == prm.FlowContextActionFwdDest
	if !forwards && action != prm.FlowContextActionAllow && action != prm.FlowContextActionDrop || forwards != (count > 0) || count > len(list)/8 {
		return nil, refuse(badParameter, "action %#x with %d destinations in a list of %d", action, count, len(list)/8)
	}
	if most := 1 << c.flowCap(prm.FlowTablePropLayout.LogMaxDestination); count > most {
		return nil, refuse(badParameter, "%d destinations, of at most %d", count, most)
	}
	for destination := range slices.Chunk(list[:8*count], 8) {
		if e.tables != nil {
			return nil, refuse(badParameter, "a destination follows a table")
		}
		switch number := prm.DestFormatStruct.DestinationID.Uint32(destination); prm.DestFormatStruct.DestinationType.Get(destination) {
		case prm.IfcFlowDestinationTypeFlowTable:
			next, err := c.nextTable(t, number)
			if err != nil {
				return nil, err
			}
			e.tables, uses = append(e.tables, next), append(uses, next.base())
		case prm.IfcFlowDestinationTypeTIR:
			tir, err := c.tirs.get(number)
			if err != nil {
				return nil, err
			}
			e.tirs, uses = append(e.tirs, tir), append(uses, tir.base())
		default:
			return nil, refuse(badParameter, "a destination is neither a table nor a TIR")
		}
	}
	mayMix := prm.FlowTableNICCap.NICRxMultiPathTirs.Bool(c.caps[capFlow])
	return uses, need(mayMix || e.tirs == nil || e.tables == nil, "a TIR and a table in one entry need nic_rx_multi_path_tirs")
}

func (c *Card) deleteFlowEntry(cmd *command) error {
	t, err := c.findFlowTable(cmd.in, prm.DeleteFteIn.TableType, prm.DeleteFteIn.TableID)
	if err != nil {
		return err
	}
	at, exists := t.find(prm.DeleteFteIn.FlowIndex.Get(cmd.in))
	if !exists {
		return refuse(badResource, "%v has no such entry", t.base())
	}
	t.entries[at].release()
	t.entries = slices.Delete(t.entries, at, at+1)
	return nil
}

func (e *flowEntry) matches(key *matchKey) bool {
	for i := 0; i < len(key); i += 8 {
		if be.Uint64(key[i:])&be.Uint64(e.group.mask[i:]) != be.Uint64(e.value[i:]) {
			return false
		}
	}
	return !e.inner
}

// steer ends, because each table leads only to higher levels.
func (c *Card) steer(t *flowTable, a *arrival) {
	for _, e := range t.entries {
		if !e.matches(&a.key) {
			continue
		}
		a.flowTag = cmp.Or(e.tag, a.flowTag)
		for _, tir := range e.tirs {
			c.dispatch(tir, a)
		}
		for _, next := range e.tables {
			c.steer(next, a)
		}
		return
	}
	if t.miss != nil {
		c.steer(t.miss, a)
	}
}
