package eth

import (
	"context"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Receiver is a queue of received frames.
//
// The frames that Receive or Wait returns lie where the card put them. They are the
// caller's, to read or change, until its next call of either. To keep one longer, copy it.
type Receiver struct {
	*receivers
	ring   *qp.EthRecv
	region *hca.Region

	batchStart uint32 // the ring's position before the latest frames
	loans      []loan // oldest first

	features Features
	hashes   bool
	clock    *wallClock // nil without timestamps
}

// loan is memory, from a position on, that must not be filled again until a sender has finished some count of frames.
type loan struct {
	position uint32
	to       *qp.EthSend
	until    uint64
}

// Receive fills frames with as many as have arrived, up to [MaxBatch], and never waits.
// An error means that the receiver is closed or has failed.
func (r *Receiver) Receive(frames [][]byte) (n int, err error) {
	r.batchStart = r.ring.Settle()
	free := r.batchStart
	if len(r.loans) > 0 {
		free = r.recall()
	}
	r.ring.Release(free)
	return r.ring.Take(frames)
}

// lend keeps the latest frames in place until a sender has finished all that it has now.
func (r *Receiver) lend(to *qp.EthSend) {
	for i := len(r.loans) - 1; i >= 0 && r.loans[i].position == r.batchStart; i-- {
		if r.loans[i].to == to {
			r.loans[i].until = to.Posted()
			return
		}
	}
	r.loans = append(r.loans, loan{r.batchStart, to, to.Posted()})
}

// recall forgets the loans that have ended, and returns the position up to which memory is free.
func (r *Receiver) recall() uint32 {
	for i, l := range r.loans {
		if l.to.Poll() < l.until {
			if i > 0 {
				r.loans = r.loans[:copy(r.loans, r.loans[i:])]
			}
			return l.position
		}
	}
	r.loans = r.loans[:0]
	return r.batchStart
}

// Wait is Receive that sleeps, on the card's interrupt, until there is a frame or an error, or ctx ends.
func (r *Receiver) Wait(ctx context.Context, frames [][]byte) (n int, err error) {
	var (
		arrived, returned <-chan struct{}
		lender            *qp.EthSend // whose completion would free memory, for want of which no frame may come
	)
	for {
		if n, err = r.Receive(frames); n > 0 || err != nil || len(frames) == 0 {
			return n, err
		}
		if len(r.loans) > 0 && r.loans[0].to != lender {
			lender = r.loans[0].to
			returned = lender.Arm()
			continue
		}
		if arrived == nil {
			arrived = r.ring.Arm() // and look again, for what came just before
			continue
		}
		select {
		case <-arrived:
		case <-returned:
		case <-ctx.Done():
			return 0, context.Cause(ctx)
		}
		arrived, returned, lender = nil, nil, nil
	}
}

// Info is what the card knows of a received frame.
type Info struct {
	// Time is when it arrived, if the receiver has Timestamps.
	Time time.Time
	// Hash is that of its IP addresses and any ports, if the receiver has Hashes.
	Hash uint32
	// IPChecked says that it has a sound IP header, and TransportChecked that it has TCP or
	// UDP with the right checksum. Otherwise the checksum is wrong, or the card could not tell.
	IPChecked, TransportChecked bool
}

// Info describes frames[i] of the latest Receive or Wait.
func (r *Receiver) Info(i int) (info Info) {
	details := r.ring.Details(i)
	info.IPChecked, info.TransportChecked = details.Checksums()
	if r.hashes {
		info.Hash = details.Hash()
	}
	if r.clock != nil {
		info.Time = r.clock.at(details.Timestamp())
	}
	return info
}

// Features returns those in use.
func (r *Receiver) Features() Features { return r.features }
