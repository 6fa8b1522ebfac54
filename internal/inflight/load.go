package inflight

import "github.com/mlx5/mlx5/pkg/hca"

// AddLoad counts the queue's requests in flight, from any goroutine.
//
// It reads the owner's indexes as they change, so that the owner need publish nothing.
// Each is one word, of which Go promises some value that was written. A pair of them may
// be from different moments, which the clamps allow for. Only copies leave this function.
//
//go:norace
func (q *Queue) AddLoad(to *hca.Queues) {
	if s := q.Sends; s != nil {
		seen := Sends{Ring: s.Ring, Done: s.Done}
		seen.Doorbell.Cursor = s.Doorbell.Cursor
		used := 0
		if uint16(seen.Next()-seen.Done) > 1 { // which spares most idle queues a look at their ring
			used = int(uint16(seen.Next() - seen.oldest()))
		}
		if used > seen.Slots() {
			used = 0
		}
		to.Sends.Add(min(used, int(s.Depth)), int(s.Depth))
	}
	if r := q.Receives; r != nil && !q.Borrowed {
		posted := r.Posted
		to.Receives.Add(min(max(int(int32(posted-r.Done)), 0), int(r.Depth)), int(r.Depth))
	}
}
