package eth

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/hca"
)

const (
	handleBatch = 64
	// lingerTime is how long Close waits for written frames to leave.
	lingerTime = time.Second
)

// Handle is a receiver and a sender with the methods of gopacket's pcap.Handle. One
// goroutine at a time may read. Any may write, or close.
type Handle struct {
	receiver    *Receiver
	frames      [handleBatch][]byte
	next, count int

	writing sync.Mutex
	sender  *Sender

	closing atomic.Bool
	life    context.Context
	end     context.CancelCauseFunc
	close   func() error
}

var (
	_ gopacket.PacketDataSource         = (*Handle)(nil)
	_ gopacket.ZeroCopyPacketDataSource = (*Handle)(nil)
)

// Open makes a Handle. Its frames always have Timestamps.
func (i *Interface) Open(ctx context.Context, config ReceiverConfig) (_ *Handle, err error) {
	h := &Handle{}
	if h.sender, err = i.NewSender(ctx, SenderConfig{Without: config.Without}); err != nil {
		return nil, err
	}
	config.Timestamps = true
	if h.receiver, err = i.NewReceiver(ctx, config); err != nil {
		return nil, errors.Join(err, h.sender.Close())
	}
	h.life, h.end = context.WithCancelCause(context.Background())
	h.close = sync.OnceValue(h.shutDown)
	return h, nil
}

// EndError is what reading returns once a [Handle] is closed or its card has failed. It matches [io.EOF] too.
type EndError struct{ Cause error }

// Error has the words by which a gopacket.PacketSource knows to stop.
func (e *EndError) Error() string {
	return "use of closed file: the Ethernet handle has ended: " + e.Cause.Error()
}

// Unwrap returns Cause and [io.EOF].
func (e *EndError) Unwrap() []error { return []error{e.Cause, io.EOF} }

// ZeroCopyReadPacketData sleeps until there is a frame, which is the caller's until its next read.
func (h *Handle) ZeroCopyReadPacketData() (data []byte, info gopacket.CaptureInfo, err error) {
	if h.next == h.count || h.closing.Load() {
		if err := h.refill(); err != nil {
			return nil, info, err
		}
	}
	data = h.frames[h.next]
	info.Timestamp = h.receiver.clock.at(h.receiver.ring.Details(h.next).Timestamp())
	info.CaptureLength, info.Length = len(data), len(data)
	h.next++
	return data, info, nil
}

func (h *Handle) refill() (err error) {
	h.next, h.count = 0, 0
	if h.closing.Load() {
		return &EndError{hca.ErrClosed}
	}
	if h.count, err = h.receiver.Wait(h.life, h.frames[:]); err != nil {
		return &EndError{err}
	}
	return nil
}

// ReadPacketData is ZeroCopyReadPacketData with a copy that is the caller's for good.
func (h *Handle) ReadPacketData() (data []byte, info gopacket.CaptureInfo, err error) {
	data, info, err = h.ZeroCopyReadPacketData()
	return bytes.Clone(data), info, err
}

// WritePacketData sends a copy of a frame, and sleeps if there is no room for it.
func (h *Handle) WritePacketData(data []byte) error {
	h.writing.Lock()
	defer h.writing.Unlock()
	for {
		if _, err := h.sender.Write(data); err == nil || !errors.Is(err, ErrFull) {
			return err
		}
		if err := h.sender.Wait(h.life); err != nil {
			return err
		}
	}
}

// LinkType is for gopacket.NewPacketSource.
func (*Handle) LinkType() layers.LinkType { return layers.LinkTypeEthernet }

// Drops is as [Receiver.Drops].
func (h *Handle) Drops(ctx context.Context) (Drops, error) { return h.receiver.Drops(ctx) }

// Close wakes a blocked read or write, and gives written frames up to a second to leave.
// A frame that the caller holds stays as it is. Close is safe twice, and from any goroutine.
func (h *Handle) Close() error { return h.close() }

func (h *Handle) shutDown() error {
	h.closing.Store(true)
	h.end(hca.ErrClosed)
	h.writing.Lock()
	defer h.writing.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), lingerTime)
	defer cancel()
	var unsent error
	if h.sender.Pending() > 0 {
		if err := h.sender.Flush(ctx); err != nil {
			unsent = fmt.Errorf("the last frames written may not have been sent: %w", err)
		}
	}
	return errors.Join(unsent, h.sender.Close(), h.receiver.Close())
}
