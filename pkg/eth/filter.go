package eth

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

// maxGroups is the most multicast groups that are listed one by one. With more, the port takes all.
const maxGroups = 128

// filter is what the function's virtual port lets in beside frames for its own
// address, before any rule is tried (Linux, mlx5e_vport_context_update).
type filter struct {
	device *hca.Device

	mu                       sync.Mutex
	groups                   map[hca.MAC]int // how many want each
	allMulticast, everything int
	rules                    map[ruleKey]bool

	// What the card has been told.
	listed                        []hca.MAC
	toldMulticast, toldEverything bool
}

// ruleKey tells a rule from all that it may stand beside.
type ruleKey struct {
	table *table
	rule  Rule
}

// interest is one party's wish for more than the port's own frames.
type interest struct {
	group                    hca.MAC
	allMulticast, everything bool
}

func (r Rule) interest(own hca.MAC) interest {
	if r.MAC.Unicast() {
		return interest{everything: r.MAC != own}
	}
	return interest{group: r.MAC, allMulticast: r.Multicast}
}

// claim reports whether no such rule stands yet.
func (f *filter) claim(key ruleKey) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.rules == nil {
		f.rules = map[ruleKey]bool{}
	}
	taken := f.rules[key]
	f.rules[key] = true
	return !taken
}

func (f *filter) disclaim(key ruleKey) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.rules, key)
}

// add counts the interest even if it fails, so remove must follow either way.
func (f *filter) add(ctx context.Context, i interest) error { return f.change(ctx, i, 1) }

func (f *filter) remove(i interest) error {
	if err := f.change(context.Background(), i, -1); f.device.Err() == nil && !errors.Is(err, hca.ErrClosed) {
		return err
	}
	return nil
}

func (f *filter) change(ctx context.Context, i interest, by int) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.groups == nil {
		f.groups = map[hca.MAC]int{}
	}
	if i.group != (hca.MAC{}) {
		if f.groups[i.group] += by; f.groups[i.group] == 0 {
			delete(f.groups, i.group)
		}
	}
	if i.allMulticast {
		f.allMulticast += by
	}
	if i.everything {
		f.everything += by
	}
	return f.tellCard(context.WithoutCancel(ctx))
}

func (f *filter) tellCard(ctx context.Context) error {
	room := min(maxGroups, 1<<prm.CmdHCACap.LogMaxCurrentMcList.Get(f.device.Capabilities().General()))
	overflows := len(f.groups) > room
	if multicast, everything := f.allMulticast > 0 || overflows, f.everything > 0; multicast != f.toldMulticast || everything != f.toldEverything {
		err := f.device.ModifyVport(ctx, 0, func(selected, vport []byte) {
			prm.ModifyNICVportFieldSelect.Promisc.Set(selected, 1)
			prm.NICVportContext.PromiscMc.SetBool(vport, multicast)
			prm.NICVportContext.PromiscAll.SetBool(vport, everything)
		})
		if err != nil {
			return err
		}
		f.toldMulticast, f.toldEverything = multicast, everything
	}
	if overflows {
		return nil
	}
	groups := slices.SortedFunc(maps.Keys(f.groups), func(a, b hca.MAC) int { return slices.Compare(a[:], b[:]) })
	if slices.Equal(groups, f.listed) {
		return nil
	}
	err := f.device.ModifyVport(ctx, len(groups), func(selected, vport []byte) {
		prm.ModifyNICVportFieldSelect.AddressesList.Set(selected, 1)
		prm.NICVportContext.AllowedListType.Set(vport, prm.NvprtListTypeMc)
		prm.NICVportContext.AllowedListSize.Set(vport, uint64(len(groups)))
		for n, group := range groups {
			copy(prm.NICVportContext.CurrentUCMACAddress.At(n).Bytes(vport)[prm.MACAddressLayout.MACAddr4732.Offset/8:], group[:])
		}
	})
	if err == nil {
		f.listed = groups
	}
	return err
}
