package shmem

import (
	"cmp"
	"fmt"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
)

// Team is some of a job's PEs, numbered from 0. All its members must make its collective
// calls, in the same order and with the same sizes. One goroutine at a time may use it.
//
// A PE that a split leaves out has a nil Team, for which Rank, Size and Translate give -1, and Close does nothing.
type Team struct {
	members
	pe      *PE
	context *Context
	rank    int
	rounds  []round
	region  *hca.Region // of the mailboxes; nil for the world, and for a team of one
	scratch []byte
	closed  bool
}

// members is an evenly spaced run of ranks.
type members struct{ start, stride, size int }

func (m members) worldRank(rank int) int { return m.start + rank*m.stride }

// index returns where a rank comes in the run, or -1.
func (m members) index(rank int) int {
	if i := (rank - m.start) / m.stride; i >= 0 && i < m.size && m.worldRank(i) == rank {
		return i
	}
	return -1
}

func (m members) after(rank, places int) int  { return (rank + places) % m.size }
func (m members) before(rank, places int) int { return (rank - places + m.size) % m.size }

func (p *PE) newTeam(m members, mailboxes []byte) *Team {
	t := &Team{members: m, pe: p, context: p.context, rank: m.index(p.rank), rounds: make([]round, roundsFor(m.size))}
	for k := range t.rounds {
		t.rounds[k] = round{inbox: &sliceOf[mailbox](mailboxes)[k], to: m.worldRank(m.after(t.rank, 1<<k))}
	}
	return t
}

// Rank is this PE's number in the team.
func (t *Team) Rank() int {
	if t == nil {
		return -1
	}
	return t.rank
}

// Size is how many members the team has.
func (t *Team) Size() int {
	if t == nil {
		return -1
	}
	return t.size
}

// Translate returns the number in another team of one of this team's members, or -1 if it is not in both.
func (t *Team) Translate(rank int, other *Team) int {
	if rank < 0 || rank >= t.Size() || other == nil {
		return -1
	}
	return other.index(t.worldRank(rank))
}

// SetContext has the team's calls go through one of the PE's contexts, so that the goroutine that
// owns that can make them. The world team, which allocation uses, keeps the default context.
func (t *Team) SetContext(c *Context) error {
	if c.pe != t.pe || t == t.pe.world && c != t.context {
		return fmt.Errorf("%w: the team cannot use this context", ErrArgument)
	}
	t.context = c
	return nil
}

func (t *Team) err() error {
	if t.closed {
		return ErrClosed
	}
	return t.context.err()
}

func (t *Team) observed(start time.Duration, name string, bytes int, err error) error {
	return t.context.observed(start, name, noTarget, bytes, err)
}

// Barrier does a Quiet on the team's context, and then waits for all members to have done so.
func (t *Team) Barrier() error {
	return t.observed(t.context.now(), "Barrier", 0, t.barrier(tagOf(syncing)))
}

// Sync waits for all members to call it or Barrier. Puts and atomics may still be on their way.
func (t *Team) Sync() error { return t.observed(t.context.now(), "Sync", 0, t.sync(tagOf(syncing))) }

func (t *Team) barrier(tag tag) error {
	if err := t.context.quiet(); err != nil {
		return err
	}
	return t.sync(tag)
}

// sync is a dissemination barrier.
func (t *Team) sync(tag tag) error {
	if err := t.err(); err != nil {
		return err
	}
	for k := range t.rounds {
		if err := t.exchange(k, tag, pieces{}, pieces{}); err != nil {
			return err
		}
	}
	// All have come this far, so they have taken every message of earlier calls.
	for k := range t.rounds {
		t.rounds[k].freed = t.rounds[k].sent - 1
	}
	return nil
}

// Split makes a team of size members: start, start+stride and so on. Every member of t
// must call it, and those who are left out get nil. The new team has t's context.
func (t *Team) Split(start, stride, size int) (*Team, error) {
	began := t.context.now()
	if size == 1 {
		stride = 1
	}
	var team *Team
	err := cmp.Or(t.err(), checkRank(start, t.size))
	switch {
	case err != nil:
	case size < 1 || size > t.size || stride == 0 || max(stride, -stride) > t.size || int64(size-1)*int64(max(stride, -stride)) >= int64(t.size):
		err = fmt.Errorf("%w: %d members, %d apart, in a team of %d", ErrLength, size, stride, t.size)
	default:
		if err = checkRank(start+(size-1)*stride, t.size); err == nil {
			team, err = t.form(members{start, stride, size}, tagOf(splitting, start, stride, size))
		}
	}
	return team, t.observed(began, "Split", 0, err)
}

// Split2D lays the team out in rows of some width, and returns this PE's row and column. Every member must call it.
func (t *Team) Split2D(width int) (row, column *Team, err error) {
	began := t.context.now()
	if err = t.err(); err == nil && width < 1 {
		err = fmt.Errorf("%w: rows of %d members", ErrLength, width)
	}
	if err == nil {
		width = min(width, t.size)
		x, tag := t.rank%width, tagOf(splitting, width)
		if row, err = t.form(members{t.rank - x, 1, min(width, t.size-(t.rank-x))}, tag); err == nil {
			column, err = t.form(members{x, width, (t.size - x + width - 1) / width}, tag)
		}
	}
	return row, column, t.observed(began, "Split2D", 0, err)
}

// form makes the team of some of t's members, if this PE is among them. Others may be forming other teams in the same call.
func (t *Team) form(m members, tag tag) (team *Team, err error) {
	addresses := make([]hca.Remote, t.size)
	if m.index(t.rank) >= 0 {
		var (
			region    *hca.Region
			mailboxes []byte
		)
		if m.size > 1 {
			if region, err = t.pe.domain.Alloc(t.pe.alive, roundsFor(m.size)*mailboxSize, hca.RemoteRead|hca.RemoteWrite); err != nil {
				return nil, t.pe.fail(err)
			}
			mailboxes, addresses[t.rank] = region.Bytes(), region.Remote()
		}
		team = t.pe.newTeam(members{t.worldRank(m.start), m.stride * t.stride, m.size}, mailboxes)
		team.region, team.context = region, t.context
	}
	if err := t.gather(tag, bytesOf(addresses), evenly(sizeOf[hca.Remote]())); err != nil || team == nil {
		return nil, err
	}
	for k := range team.rounds {
		team.rounds[k].outbox = addresses[m.worldRank(m.after(team.rank, 1<<k))].Add(k * mailboxSize)
	}
	return team, nil
}

// Close ends a team that came from a split. Every member must call it. The world team ends only with its PE.
func (t *Team) Close() error {
	if t == nil || t.closed || t == t.pe.world {
		return nil
	}
	return t.observed(t.context.now(), "Close", 0, t.close())
}

func (t *Team) close() error {
	// After this, nothing is on its way to our mailboxes.
	if err := t.sync(tagOf(closing)); err != nil {
		return err
	}
	if t.closed = true; t.region == nil {
		return nil
	}
	return t.region.Close()
}
