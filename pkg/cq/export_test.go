package cq

// LoseSightOfOwner has Release look from the start of the ring, as it may while the owner polls.
func (c *Queue) LoseSightOfOwner() { c.seen = func() uint32 { return 0 } }
