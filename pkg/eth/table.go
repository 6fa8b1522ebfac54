package eth

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

// A flow table is tried in the order of its indexes, and is cut into groups of
// entries that share a mask. Each rank has room for a fixed number of groups.
const (
	groupsPerRank        = 32
	rulesPerGroup        = 64
	controlRulesPerGroup = 4
)

// logTableSize is the least of firmware's few sizes of table that holds our groups.
// Linux asks for none in between (mlx5/core/fs_ft_pool.c).
const logTableSize = 16

// ErrTooManyRules is returned when the card's table has no room for another rule with so many fields.
var ErrTooManyRules = errors.New("no room for the rule: those with one number of fields are limited to 2048, of 32 combinations of fields and prefix lengths")

// table is a receive flow table. Its commands follow Linux's mlx5/core/fs_cmd.c. They run
// to their end whatever becomes of the context, so that it is known which indexes are free.
type table struct {
	device    *hca.Device
	object    *hca.Object
	groupSize int

	mu     sync.Mutex
	groups [ranks * groupsPerRank]*group
}

type group struct {
	object *hca.Object
	mask   []byte
	values [][]byte // of its entries; nil where there is none
}

// entry is a match that the card applies.
type entry struct {
	table       *table
	object      *hca.Object
	place, slot int // of the group in the table, and of the entry in the group
}

// newTable makes one that drops what it does not match. Linux names a table for misses in all
// but its last. Old firmware does not offer that, so we lead on with an entry that matches all.
func (i *Interface) newTable(ctx context.Context, level uint64, groupSize int) (_ *table, err error) {
	t := &table{device: i.device, groupSize: groupSize}
	logSize := min(logTableSize, i.logMaxTable)
	t.groupSize = max(1, min(groupSize, 1<<logSize/len(t.groups)))
	in := hca.NewCommand(prm.CmdOpCreateFlowTable, 0, prm.CreateFlowTableIn.ByteSize)
	context := prm.CreateFlowTableIn.FlowTableContext.Bytes(in)
	prm.FlowTableContext.Level.Set(context, level)
	prm.FlowTableContext.LogSize.Set(context, uint64(logSize))
	t.object, err = i.device.Create(ctx, hca.ObjectSpec{
		Kind: "flow table", Uses: []*hca.Object{i.domain.Object()}, Create: in,
		DestroyWith: func(number uint32) []byte {
			return tableCommand(prm.CmdOpDestroyFlowTable, prm.DestroyFlowTableIn.Layout, prm.DestroyFlowTableIn.TableID, number)
		},
	})
	return t, err
}

// tableCommand leaves the table's type at 0, which is that of the card's receive side.
func tableCommand(opcode uint16, layout prm.Layout, id prm.Field, number uint32) []byte {
	in := hca.NewCommand(opcode, 0, layout.ByteSize)
	id.Set(in, uint64(number))
	return in
}

func (t *table) makeRoot(ctx context.Context) error {
	in := tableCommand(prm.CmdOpSetFlowTableRoot, prm.SetFlowTableRootIn.Layout, prm.SetFlowTableRootIn.TableID, t.object.Number())
	_, err := t.device.Exec(ctx, in, prm.SetFlowTableRootOut.ByteSize)
	return err
}

// add makes an entry that gives frames to a receive interface (TIR), to a further table, or to both.
func (t *table) add(ctx context.Context, m match, tir *hca.Object, next *table) (_ *entry, err error) {
	ctx = context.WithoutCancel(ctx)
	mask, value := m.encode()
	t.mu.Lock()
	defer t.mu.Unlock()
	e := &entry{table: t}
	if e.place, err = t.findGroup(ctx, m.rank, mask, value); err != nil {
		return nil, err
	}
	g := t.groups[e.place]
	e.slot = slices.IndexFunc(g.values, isFree)
	index := uint64(e.place*t.groupSize + e.slot)

	in := tableCommand(prm.CmdOpSetFlowTableEntry, prm.SetFteIn.Layout, prm.SetFteIn.TableID, t.object.Number())
	uses := []*hca.Object{g.object}
	lead := func(kind uint64, to *hca.Object) {
		destination := prm.DestFormatStruct.New()
		prm.DestFormatStruct.DestinationType.Set(destination, kind)
		prm.DestFormatStruct.DestinationID.Set(destination, uint64(to.Number()))
		in, uses = append(in, destination...), append(uses, to)
	}
	if tir != nil {
		lead(prm.IfcFlowDestinationTypeTIR, tir)
	}
	if next != nil { // a table must come last (Linux, create_flow_handle in mlx5/core/fs_core.c)
		lead(prm.IfcFlowDestinationTypeFlowTable, next.object)
	}
	prm.SetFteIn.FlowIndex.Set(in, index)
	flow := prm.SetFteIn.FlowContext.Bytes(in)
	prm.FlowContext.GroupID.Set(flow, uint64(g.object.Number()))
	prm.FlowContext.Action.Set(flow, prm.FlowContextActionFwdDest)
	prm.FlowContext.DestinationListSize.Set(flow, uint64(len(uses)-1))
	copy(prm.FteMatchParam.OuterHeaders.Bytes(prm.FlowContext.MatchValue.Bytes(flow)), value)
	e.object, err = t.device.Create(ctx, hca.ObjectSpec{
		Kind: "flow entry", Uses: uses, Create: in,
		DestroyWith: func(uint32) []byte {
			in := tableCommand(prm.CmdOpDeleteFlowTableEntry, prm.DeleteFteIn.Layout, prm.DeleteFteIn.TableID, t.object.Number())
			prm.DeleteFteIn.FlowIndex.Set(in, index)
			return in
		},
	})
	if err != nil {
		return nil, errors.Join(err, t.dropIfEmpty(e.place))
	}
	g.values[e.slot] = value
	return e, nil
}

func isFree(value []byte) bool { return value == nil }

// findGroup returns the place of a group that can take a value, and makes one if need be.
func (t *table) findGroup(ctx context.Context, rank int, mask, value []byte) (place int, err error) {
	first := (ranks - 1 - rank) * groupsPerRank
	groups := t.groups[first:][:groupsPerRank]
	place = slices.IndexFunc(groups, func(g *group) bool {
		return g != nil && bytes.Equal(g.mask, mask) && slices.ContainsFunc(g.values, isFree) &&
			!slices.ContainsFunc(g.values, func(v []byte) bool { return bytes.Equal(v, value) })
	})
	if place >= 0 {
		return first + place, nil
	}
	if place = slices.Index(groups, nil); place < 0 {
		return 0, ErrTooManyRules
	}
	place += first

	size := t.groupSize
	in := tableCommand(prm.CmdOpCreateFlowGroup, prm.CreateFlowGroupIn.Layout, prm.CreateFlowGroupIn.TableID, t.object.Number())
	if slices.Max(mask) == 0 { // firmware refuses to enable an empty mask, and it has only one value
		size = 1
	} else {
		prm.CreateFlowGroupIn.MatchCriteriaEnable.Set(in, prm.MatchOuterHeaders)
		copy(prm.FteMatchParam.OuterHeaders.Bytes(prm.CreateFlowGroupIn.MatchCriteria.Bytes(in)), mask)
	}
	prm.CreateFlowGroupIn.StartFlowIndex.Set(in, uint64(place*t.groupSize))
	prm.CreateFlowGroupIn.EndFlowIndex.Set(in, uint64(place*t.groupSize+size-1))
	object, err := t.device.Create(ctx, hca.ObjectSpec{
		Kind: "flow group", Uses: []*hca.Object{t.object}, Create: in,
		DestroyWith: func(number uint32) []byte {
			in := tableCommand(prm.CmdOpDestroyFlowGroup, prm.DestroyFlowGroupIn.Layout, prm.DestroyFlowGroupIn.TableID, t.object.Number())
			prm.DestroyFlowGroupIn.GroupID.Set(in, uint64(number))
			return in
		},
	})
	if err == nil {
		t.groups[place] = &group{object, mask, make([][]byte, size)}
	}
	return place, err
}

func (t *table) dropIfEmpty(place int) error {
	g := t.groups[place]
	if slices.ContainsFunc(g.values, func(v []byte) bool { return !isFree(v) }) {
		return nil
	}
	t.groups[place] = nil
	return g.object.Close()
}

// remove may be called once.
func (e *entry) remove() error {
	t := e.table
	t.mu.Lock()
	defer t.mu.Unlock()
	err := e.object.Close()
	t.groups[e.place].values[e.slot] = nil
	return errors.Join(err, t.dropIfEmpty(e.place))
}
