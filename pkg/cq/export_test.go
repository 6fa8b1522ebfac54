package cq

// LoseSightOfOwner has Settle look from the start of the ring, as it may while the owner polls.
func (c *Queue) LoseSightOfOwner() { c.seen = func() uint32 { return 0 } }

// Skip takes entries that the card has not written.
func (c *Queue) Skip(entries int) {
	for range entries {
		c.advance()
	}
}

// Seen is where Settle would start to look.
func (c *Queue) Seen() uint32 { return c.seen() }
