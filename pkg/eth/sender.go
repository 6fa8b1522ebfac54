package eth

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// DefaultDepth is how many frames a sender has in flight. With the slack that the ring needs, it takes a power of two.
const DefaultDepth = 1008

// FrameError refuses a frame that is empty, shorter than its header or longer than [Interface.MaxFrame].
type FrameError = qp.FrameError

// Errors that refuse a frame.
var (
	// ErrFull says that the sender has no room until the card has caught up: call again, or [Sender.Wait].
	ErrFull = qp.ErrFull
	// ErrOutsideRegion says that a frame to be sent without copying is not in the memory named.
	ErrOutsideRegion = qp.ErrOutsideRegion
)

// SenderConfig describes a [Sender]. The zero value is a good one.
type SenderConfig struct {
	// Depth is the room for frames in flight, and at least 16. A frame that travels inside its request takes up to five times its share.
	Depth int
	// Checksums has the card fill in those of IPv4, TCP and UDP, whatever the fields hold.
	Checksums bool
	// Inline has Send and Forward copy frames of up to so many bytes, at most 252, into
	// their requests, as Write always does. It costs the processor more and the bus less.
	Inline int
	// Without lists features to leave unused.
	Without Features
}

// Sender is a queue of frames to send.
//
// Write, Send and Forward never wait. Each takes frames in order until one is refused,
// tells the card once, and returns how many it took and why it took no more.
type Sender struct {
	ring   *qp.EthSend
	inline int

	// Write copies the longer frames to a slot each, in turn.
	copies          *hca.Region
	slots, slotSize int
	staged          [64][]byte
}

// NewSender makes a send queue.
func (i *Interface) NewSender(ctx context.Context, config SenderConfig) (_ *Sender, err error) {
	if config.Checksums && !i.checksums {
		return nil, &hca.UnsupportedError{Feature: "filling in checksums on this card"}
	}
	if err := hca.CheckLimit("the longest inline frame", config.Inline, 0, qp.MaxInlineFrame); err != nil {
		return nil, err
	}
	headers, err := i.headersInline(ctx)
	if err != nil {
		return nil, err
	}
	s := &Sender{inline: config.Inline, slots: cmp.Or(config.Depth, DefaultDepth), slotSize: pages.RoundUp(i.MaxFrame(), cacheLine)}
	s.ring, err = qp.NewEthSend(ctx, qp.EthSendConfig{
		Domain: i.domain, Interface: i.exit, Depth: s.slots, MaxFrame: i.MaxFrame(), Checksums: config.Checksums,
		Inline: headers, InlineFromVport: i.inlineFromVport, MultiPacket: i.features&^config.Without&MultiPacket != 0,
	})
	if err != nil {
		return nil, err
	}
	if s.copies, err = i.Alloc(ctx, s.slots*s.slotSize); err != nil {
		return nil, errors.Join(err, s.ring.Close())
	}
	return s, nil
}

// headersInline adds the IP header where the card must find a frame's priority in it, as
// mlx5e_params_calc_trust_tx_min_inline_mode does in Linux's mlx5/core/en_dcbnl.c.
func (i *Interface) headersInline(ctx context.Context) (qp.InlineMode, error) {
	if i.inline != prm.InlineModeL2 {
		return i.inline, nil
	}
	switch trust, err := i.device.Trust(ctx); {
	case trust == hca.TrustDSCP:
		return prm.InlineModeIP, nil
	case err == nil, hca.Refused(err), errors.Is(err, errors.ErrUnsupported):
		return i.inline, nil
	default:
		return 0, err
	}
}

// Write sends copies of frames, which are the caller's again at once.
func (s *Sender) Write(frames ...[]byte) (n int, err error) {
	for n < len(frames) && err == nil {
		posted := s.ring.Posted()
		room := s.slots - int(posted-s.ring.Poll())
		if room <= 0 {
			return n, s.refusal()
		}
		var taken int
		taken, err = s.ring.Send(s.copies, s.stage(frames[n:min(len(frames), n+room, n+len(s.staged))], posted), qp.MaxInlineFrame)
		n += taken
	}
	return n, err
}

func (s *Sender) refusal() error {
	if cause := s.ring.Err(); cause != nil {
		return &qp.StoppedError{Cause: cause}
	}
	return ErrFull
}

// stage copies the frames that are too long to travel inside a request. The first is frame number posted.
func (s *Sender) stage(frames [][]byte, posted uint64) [][]byte {
	if !slices.ContainsFunc(frames, func(frame []byte) bool { return len(frame) > qp.MaxInlineFrame }) {
		return frames
	}
	staged, slot := s.staged[:len(frames)], int(posted%uint64(s.slots))
	for i, frame := range frames {
		if len(frame) > qp.MaxInlineFrame && len(frame) <= s.slotSize {
			room := s.copies.Bytes()[slot*s.slotSize:]
			frame = room[:copy(room, frame)]
		}
		if staged[i], slot = frame, slot+1; slot == s.slots {
			slot = 0
		}
	}
	return staged
}

// Send sends frames from where they lie in a region from [Interface.Alloc] or
// [Interface.Register]. They must not change until Pending no longer counts them.
func (s *Sender) Send(region *hca.Region, frames [][]byte) (n int, err error) {
	s.ring.Poll()
	return s.ring.Send(region, frames, s.inline)
}

// Forward sends frames, or parts of them, from where they lie in a receiver of the same
// port, which has just returned them. It keeps their memory from being filled again
// until they are sent, so the two must have one owner. Close the sender first.
func (s *Sender) Forward(from *Receiver, frames [][]byte) (n int, err error) {
	if n, err = s.Send(from.region, frames); n > 0 {
		from.lend(s.ring)
	}
	return n, err
}

// Pending is how many of the latest frames the card has yet to finish with. It finishes them in order.
func (s *Sender) Pending() int { return int(s.ring.Posted() - s.ring.Poll()) }

// Wait sleeps, on the card's interrupt, until it has finished with some more frames or
// none is pending. An error means that the sender is closed or has failed, or ctx has ended.
func (s *Sender) Wait(ctx context.Context) error { return s.await(ctx, max(s.Pending()-1, 0)) }

// Flush is Wait until no frame is pending.
func (s *Sender) Flush(ctx context.Context) error { return s.await(ctx, 0) }

func (s *Sender) await(ctx context.Context, pending int) error {
	for s.Pending() > pending {
		wakeup := s.ring.Arm()
		if s.Pending() <= pending {
			break
		}
		select {
		case <-wakeup:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return s.ring.Err()
}

// Features returns those in use.
func (s *Sender) Features() Features {
	if s.ring.MultiPacket() {
		return MultiPacket
	}
	return 0
}

// Close stops the sender, and pending frames may be lost: Flush first. When it returns,
// the card has finished with all memory. It is safe twice, and from any goroutine.
func (s *Sender) Close() error { return errors.Join(s.ring.Close(), s.copies.Close()) }
