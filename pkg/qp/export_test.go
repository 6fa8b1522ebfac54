package qp

// SetFirstPSN replaces the random number of the first packet.
func (q *RC) SetFirstPSN(psn uint32) { q.firstPSN.Store(psn) }
