package shmem_test

import (
	"errors"
	"sync/atomic"
	"testing"

	"github.com/mlx5/mlx5/pkg/shmem"
)

func TestThoseLeftOutOfATeamNeedNoCheck(t *testing.T) {
	var closes atomic.Int32
	observer := func(call shmem.Call) {
		if call.Name == "Close" {
			closes.Add(1)
		}
	}
	job{pes: 3, config: shmem.Config{Observer: observer}}.run(t, func(pe *shmem.PE, _ *shmem.Context) {
		team := get(pe.World().Split(0, 1, 2))
		if pe.Rank() == 2 {
			same([]int{team.Rank(), team.Size(), team.Translate(0, pe.World()), pe.World().Translate(0, team)}, []int{-1, -1, -1, -1})
		}
		must(team.Close())
	})
	if closes.Load() != 2 {
		t.Errorf("the observer saw %d of 2 members close the team", closes.Load())
	}
}

func TestTheFirstCauseOutlastsClose(t *testing.T) {
	var survivor *shmem.PE
	job{pes: 2}.start(t, func(pe *shmem.PE) error {
		if pe.Rank() == 0 {
			survivor = pe
		}
		if err := pe.World().Barrier(); err != nil || pe.Rank() == 1 {
			return errors.Join(err, errors.New("it gives up"))
		}
		<-pe.Done()
		return nil
	})
	if gone, ok := errors.AsType[*shmem.PEError](survivor.Err()); !ok || gone.PE != 1 || !errors.Is(survivor.Err(), shmem.ErrClosed) {
		t.Errorf("after Close, Err gives %v", survivor.Err())
	}
}
