package emu

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// SetCable pulls the card's cable, or plugs it in again. The link follows at once.
func (c *Card) SetCable(plugged bool) {
	c.lock()
	defer c.mu.Unlock()
	c.faults.unplugged = !plugged
	if c.phase == running {
		c.setLink(plugged && c.port.adminUp)
	}
	signal(c.wake)
}

// FrameFaults gives the shares, from 0 to 1, of a card's frames to which each thing happens on the way to
// other cards. The same Seed does the same to the same series of frames. The zero value is a good network.
type FrameFaults struct {
	Lose      float64
	Duplicate float64
	Reorder   float64 // the frame is held back until the next has gone
	Corrupt   float64 // one bit after the Ethernet header flips, unnoticed by the frame's checksum
	Seed      uint64
}

type frameFaults struct {
	FrameFaults
	random *rand.Rand // nil on a good network
	held   []byte
}

// SetFrameFaults replaces the faults of the frames that the card sends.
func (c *Card) SetFrameFaults(f FrameFaults) error {
	for _, share := range []float64{f.Lose, f.Duplicate, f.Reorder, f.Corrupt} {
		if !(share >= 0 && share <= 1) {
			return fmt.Errorf("emu: the share of frames %v is not between 0 and 1", share)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.faults.frames = frameFaults{FrameFaults: f} // which loses a frame that is held back
	if f != (FrameFaults{Seed: f.Seed}) {
		c.faults.frames.random = rand.New(rand.NewPCG(f.Seed, 0))
	}
	return nil
}

// sendFaulty puts a frame on the cable, as the network's faults leave it.
func (c *Card) sendFaulty(frame []byte) {
	f := &c.faults.frames
	if f.random == nil {
		c.cable.send(frame)
		return
	}
	if f.random.Float64() < f.Lose {
		c.stats.FramesLost++
		return
	}
	if f.random.Float64() < f.Corrupt {
		frame = slices.Clone(frame)
		frame[ethernetHeader+f.random.IntN(len(frame)-ethernetHeader)] ^= 1 << f.random.IntN(8)
	}
	if f.random.Float64() < f.Duplicate {
		c.cable.send(slices.Clone(frame)) // a tap may change it
	}
	if f.held == nil && f.random.Float64() < f.Reorder {
		f.held = slices.Clone(frame)
		return
	}
	if c.cable.send(frame); f.held != nil {
		c.cable.send(f.held)
		f.held = nil
	}
}

// Advance moves the clock by which a [Config.Manual] card retransmits, and steps the card. From
// the first call on only Advance moves that clock, so a test of timeouts is quick and repeatable.
func (c *Card) Advance(by time.Duration) (moved bool) {
	c.lock()
	c.faults.clock, c.faults.clockStopped = c.transportTime()+max(by, 0), c.config.Manual
	c.mu.Unlock()
	return c.Step()
}

func (c *Card) transportTime() time.Duration {
	if c.faults.clockStopped {
		return c.faults.clock
	}
	return c.now
}
