package cq

import (
	"context"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

// Wait is [Queue.Next] that sleeps, on the card's interrupt, until there is a
// completion or an error, or ctx ends.
func (c *Queue) Wait(ctx context.Context) (Completion, error) {
	for armed := false; ; armed = !armed {
		if done, ok, err := c.Next(); ok || err != nil {
			return done, err
		}
		if !armed {
			c.Arm() // and look again, for what came just before
			continue
		}
		select {
		case <-c.wakeup:
		case <-ctx.Done():
			return Completion{}, context.Cause(ctx)
		}
	}
}

// Arm asks to be woken at the next completion, for an owner that waits on other things
// too. Poll once more after it, then receive from the channel, then poll and arm again.
// The channel may also deliver when there is nothing to take.
func (c *Queue) Arm() <-chan struct{} {
	if c.notice.Load() != 0 {
		c.wake()
	} else {
		c.page.ArmCQ(c.armRecord, c.number, c.events.Load(), c.taken())
	}
	return c.wakeup
}

func (c *Queue) wake() {
	select {
	case c.wakeup <- struct{}{}:
	default:
	}
}

func (c *Queue) handleEvent(event hca.Event) {
	if event.Type == prm.EventTypeComp {
		c.events.Add(1)
		c.wake()
	} else if err := event.Err(); err != nil {
		c.end(err)
	}
}
