package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

// A run of like completions becomes a title and arrays of struct mlx5_mini_cqe8, in the
// basic layout that mlx5e_decompress_cqes_start in Linux's en_rx.c reads.
const (
	miniSize     = 8
	minisPerSlot = len(completion{}) / miniSize

	miniHash = 0
)

// A run is the completions that a CQ is holding back. A card compresses when its bus is busy;
// the emulator does when frames arrive together, and cuts runs at random.
type run struct {
	entries []completion
	queue   *receiveQueue
	limit   int
}

func (c *Card) checkCompression(context []byte) error {
	if !prm.CQC.CQECompEn.Bool(context) {
		return nil
	}
	format := prm.CQC.MiniCQEResFormat.Get(context)
	return cmp.Or(within(prm.CQC.CQESz, context, 0, 0), within(prm.CQC.CQECompressionLayout, context, 0, 0),
		need(format <= prm.CQEFormatCsum || format == prm.CQEFormatCsumStridx && c.offers(prm.CmdHCACap.MiniCQERespStrideIndex) == nil,
			"the card does not offer mini_cqe_res_format %d", format))
}

// shared returns what the completions of a run have in common.
func (e completion) shared() completion {
	clear(e[cqeHash : cqeHash+4])
	clear(e[cqeChecksum : cqeChecksum+2])
	clear(e[cqeByteCount : cqeByteCount+4])
	clear(e[cqeCounter : cqeCounter+2])
	return e
}

func (c *Card) compress(cq *completionQueue, from *receiveQueue, e *completion) {
	r := &cq.run
	if !prm.CQC.CQECompEn.Bool(cq.context) {
		c.complete(cq, e, nil)
		return
	}
	if len(r.entries) > 0 && (len(r.entries) == r.limit || r.queue != from || r.entries[0].shared() != e.shared()) {
		c.endRun(cq)
	}
	if len(r.entries) == 0 {
		r.queue, r.limit = from, 1+c.random.IntN(int(c.capability(prm.CmdHCACap.CQECompressionMaxNum)))
		c.compressed = append(without(c.compressed, cq), cq)
	}
	r.entries = append(r.entries, *e)
}

func (c *Card) endRuns() {
	for _, cq := range c.compressed {
		c.endRun(cq)
	}
	c.compressed = c.compressed[:0]
}

func (c *Card) endRun(cq *completionQueue) {
	entries := cq.run.entries
	cq.run.entries = entries[:0]
	if len(entries) < 2 || cq.broken || !c.hasRoom(cq, uint32(len(entries))) {
		for i := range entries {
			c.complete(cq, &entries[i], nil)
		}
		return
	}
	format := prm.CQC.MiniCQEResFormat.Get(cq.context)
	for first := 0; first < len(entries); first += minisPerSlot {
		var array completion
		for i, e := range entries[first:min(first+minisPerSlot, len(entries))] {
			mini := array[i*miniSize:]
			copy(mini, e[cqeChecksum:][:2])
			switch format {
			case miniHash:
				copy(mini, e[cqeHash:][:4])
			case prm.CQEFormatCsumStridx:
				copy(mini[2:], e[cqeCounter:][:2])
			}
			copy(mini[4:], e[cqeByteCount:][:4])
		}
		c.dma(cq.slot(cq.produced+uint32(max(first, 1))), array[:], toHost, "CQ")
	}
	title := entries[0]
	title[cqeOwner] |= cqeCompressed
	be.PutUint32(title[cqeByteCount:], uint32(len(entries)))
	c.stats.CompressedCompletions += uint64(len(entries))
	c.writeEntry(cq, &title, nil, uint32(len(entries)))
}
