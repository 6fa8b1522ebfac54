package qp

import (
	"errors"
	"slices"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/pkg/hca"
)

func init() { replayers["raw_ethernet"] = replayEthernet }

func replayEthernet(v *vector, s *stage, direct bool) error {
	q := &EthSend{maxFrame: hca.MaxMessage, header: v.Queue.MinInlineHeader}
	s.openSends(&q.queue, v)
	defer q.queue.Ring()
	for _, given := range v.Requests {
		q.offloads = offloadWord(slices.Contains(given.Flags, "checksum"))
		r, first, at := given.request(), given.SGEs[0], q.queue.sends.Next()
		var posted int
		switch {
		case len(r.Spans) == 0:
			posted = q.postParts(r.Inline, nil)
		case direct && len(r.Spans) == 1:
			frame := append(slices.Clone(first.FirstBytes), make([]byte, int(first.Length)-len(first.FirstBytes))...)
			posted = q.postEach(&frameSource{
				start: addressOf(frame), size: uint(len(frame)), address: uint64(first.Addr), key: be.Pair(0, be.Swap32(first.LKey)),
				least: MinFrame, spread: hca.MaxMessage,
			}, [][]byte{frame})
		default:
			r.Spans[0] = forgeSpan(uint64(first.Addr)+uint64(q.header), first.Length-uint32(q.header), first.LKey)
			posted = q.postParts(first.FirstBytes[:q.header], r.Spans)
		}
		if posted != 1 {
			return errors.New("the frame was refused")
		}
		q.flag(at, r.Flags)
	}
	return nil
}
