package qp

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
)

const (
	maxRetries     = 7 // for a receiver that is not ready, this many means for ever
	ackTimeoutUnit = 4096 * time.Nanosecond
	// notReadyDelay is how long we ask a sender to wait when we have no receive: code 12, 0.64 ms, as in perftest.
	notReadyDelay = 12
)

// RC is a reliable connection: its requests reach one peer in order and exactly once, or fail.
type RC struct {
	pair
	firstPSN atomic.Uint32
}

// NewRC makes a queue pair. Give its [RC.Endpoint] to the peer, and the peer's to [RC.Connect].
func NewRC(ctx context.Context, config Config) (*RC, error) {
	q := &RC{}
	q.firstPSN.Store(randomPSN())
	err := q.create(ctx, prm.QPCStRC, config, func(context.Context) error {
		if !q.caps.RC {
			return &hca.UnsupportedError{Feature: "RC on this card"}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return q, nil
}

func randomPSN() uint32 {
	var b [4]byte
	rand.Read(b[1:])
	return binary.BigEndian.Uint32(b[:])
}

// Endpoint returns what the peer needs in order to connect. Reset changes it.
func (q *RC) Endpoint() Endpoint {
	e := q.endpoint()
	e.PSN, e.Reads = q.firstPSN.Load(), q.caps.MaxReads
	return e
}

// Connect makes the queue pair ready to exchange requests with a peer. The peer must
// connect too, within the time that [Config.Retries] allows after our first request.
func (q *RC) Connect(ctx context.Context, peer Endpoint) error {
	path, err := q.route(ctx, peer)
	if err != nil {
		return err
	}
	return q.ConnectPath(ctx, peer, path)
}

// ConnectPath is Connect for a caller that has found the path itself, such as a connection manager.
func (q *RC) ConnectPath(ctx context.Context, peer Endpoint, path Path) error {
	if err := errors.Join(peer.check(), path.check()); err != nil {
		return err
	}
	err := q.change(ctx, func(ctx context.Context) error {
		if cause := q.Err(); cause != nil {
			return &StoppedError{cause}
		}
		if q.ready {
			return ErrConnected
		}
		if err := q.connect(ctx, peer, path); err != nil {
			q.queue.Fail(err, false)
			return err
		}
		return q.queue.Open(q.openSends)
	})
	if err != nil {
		return fmt.Errorf("connecting to %v: %w", peer.Address, err)
	}
	return nil
}

func (q *RC) connect(ctx context.Context, peer Endpoint, p Path) error {
	// Regions decide what the peer may do, so the queue pair allows all that the card can.
	const rights = prm.QPOptparRre | prm.QPOptparRwe | prm.QPOptparRae
	err := q.transition(ctx, prm.CmdOpInit2rtrQP, rights, func(qpc, path []byte) {
		prm.QPC.MTU.Set(qpc, log2(min(p.MTU, peer.MTU)/minMTU)+prm.QPCMTU256Bytes)
		prm.QPC.LogMsgMax.Set(qpc, prm.CmdHCACap.LogMaxMsg.Get(q.caps.General()))
		prm.QPC.RemoteQPN.Set(qpc, uint64(peer.QPN))
		prm.QPC.NextRcvPSN.Set(qpc, uint64(peer.PSN))
		prm.QPC.MinRNRNak.Set(qpc, notReadyDelay)
		prm.QPC.LogRraMax.Set(qpc, log2(q.caps.MaxReads))
		prm.QPC.Rre.Set(qpc, 1)
		prm.QPC.Rwe.Set(qpc, 1)
		prm.QPC.Rae.SetBool(qpc, q.caps.Atomics)
		// Linux allows the card's largest operands. We allow those that we use, as UCX does.
		if q.caps.MaskedAtomics {
			prm.QPC.AtomicMode.Set(qpc, prm.QPCAtomicModeUpTo8b)
		} else if q.caps.Atomics {
			prm.QPC.AtomicMode.Set(qpc, prm.QPCAtomicModeIBSpec)
		}
		p.encode(path, q.caps.InfiniBand, q.Number(), peer.QPN)
	})
	if err != nil {
		return err
	}
	q.ready = true
	return q.transition(ctx, prm.CmdOpRtr2rtsQP, 0, func(qpc, path []byte) {
		prm.QPC.NextSendPSN.Set(qpc, uint64(q.firstPSN.Load()))
		prm.QPC.LogSraMax.Set(qpc, uint64(bits.Len(uint(max(1, min(q.caps.MaxReads, peer.Reads))))-1))
		prm.QPC.RetryCount.Set(qpc, uint64(max(q.config.Retries, 0)))
		prm.QPC.RNRRetry.Set(qpc, maxRetries)
		if q.config.NotReadyRetries != 0 {
			prm.QPC.RNRRetry.Set(qpc, uint64(max(q.config.NotReadyRetries, 0)))
		}
		// A code of 0 would mean waiting for ever.
		prm.Ads.AckTimeout.Set(path, uint64(max(1, bits.Len64(uint64((q.config.AckTimeout-1)/ackTimeoutUnit)))))
	})
}

// Reset returns the queue pair, failed or not, to how [NewRC] left it, ready to connect
// again with a new [RC.Endpoint]. It ends every request that has not been polled, whatever
// became of it, and returns their ids: none of them will appear on a completion queue.
//
// The caller must own both completion queues for the length of the call.
func (q *RC) Reset(ctx context.Context) (abandoned []uint64, err error) {
	if abandoned, err = q.reset(ctx); err == nil {
		q.firstPSN.Store(randomPSN())
	}
	return abandoned, err
}
