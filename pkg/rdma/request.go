package rdma

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Request is a peer's wish to connect. It holds nothing on the card until it is accepted.
type Request struct {
	session       *session
	message       *message
	local, remote Addr

	// Guarded by the manager's mu.
	claimed bool
	expiry  *time.Timer
}

// LocalAddr returns the address that the peer dialled.
func (r *Request) LocalAddr() Addr { return r.local }

// RemoteAddr returns the peer's end. Nothing proves it.
func (r *Request) RemoteAddr() Addr { return r.remote }

// Data returns the peer's private data, padded with zeros to [MaxDialData] bytes.
func (r *Request) Data() []byte { return r.message.data }

// claim lets one caller answer the request, with mu held.
func (r *Request) claim() error {
	if r.claimed {
		return ErrAnswered
	}
	r.claimed = true
	r.expiry.Stop()
	r.session.withdraw = nil
	return context.Cause(r.session.life)
}

// Reject refuses the request. The dialler gets a [*RejectedError] with [Declined] and
// data, which is up to [MaxRejectData] bytes and is best a reason in words.
func (r *Request) Reject(data []byte) error {
	s := r.session
	var rej *mad.Message
	err := hca.CheckLimit("the length of private data", len(data), 0, MaxRejectData)
	if err == nil {
		s.locked(func() {
			if err = r.claim(); err == nil {
				rej = s.refusal(net.ErrClosed, Declined, slices.Clone(data))
			}
		})
	}
	if err != nil {
		return failed("reject", r.local, r.remote, err)
	}
	s.send(rej)
	return nil
}

// Accept makes our end of the connection, and returns once the peer has confirmed its
// own. That takes a round trip, so a server with many peers calls it on a goroutine.
// If it fails, the peer is refused.
func (r *Request) Accept(ctx context.Context, config Config) (*Conn, error) {
	s := r.session
	var err error
	if s.locked(func() { err = r.claim() }); err != nil {
		return nil, failed("accept", r.local, r.remote, err)
	}
	conn, err := r.accept(ctx, config)
	if err != nil {
		s.locked(func() {
			err = cmp.Or(context.Cause(s.life), err)
			s.leave(err)
		})
		if conn != nil {
			_ = conn.Close() // a failure to close fails the device, which reports it
		}
		return nil, failed("accept", r.local, r.remote, err)
	}
	conn.adopt(s)
	return conn, nil
}

// accept may return a connection to close along with an error.
func (r *Request) accept(ctx context.Context, config Config) (*Conn, error) {
	s, req := r.session, r.message
	config, err := config.withDefaults(MaxAcceptData)
	if err != nil {
		return nil, setupError{err}
	}
	ctx, stop := s.during(ctx)
	defer stop()
	path, err := r.route(ctx)
	if err != nil {
		return nil, err
	}
	conn, err := newConn(ctx, s.port, config, r.local, r.remote)
	if err != nil {
		return nil, setupError{err}
	}
	rep := s.message(kindREP)
	conn.introduce(rep, s.guid, MaxAcceptData)
	rep.responderReads, rep.initiatorReads = min(rep.responderReads, req.initiatorReads), min(rep.initiatorReads, req.responderReads)
	if err := conn.connect(ctx, rep, req, path); err != nil {
		return conn, err
	}
	s.locked(func() {
		if err = context.Cause(s.life); err == nil {
			s.state, s.reply, s.localQPN = replied, rep, rep.qpn
		}
	})
	if err != nil {
		return conn, err
	}
	return conn, s.repeat(ctx, rep, s.answered, config.Timeout)
}

// route returns the way back to the peer, from the address that it dialled.
func (r *Request) route(ctx context.Context) (qp.Path, error) {
	p, req := r.session.port, r.message
	path, err := p.Route(ctx, r.remote.Address)
	if err != nil {
		return qp.Path{}, err
	}
	source := slices.Index(p.Sources(), r.local.IP)
	if source < 0 {
		return qp.Path{}, fmt.Errorf("the port no longer has the address %v", r.local.IP)
	}
	path.SourceIndex, path.MTU, path.FlowLabel = uint8(source), 128<<req.mtu, req.flowLabel
	if r.remote.LID != 0 { // the dialler has the path record
		path.Class.Priority = req.serviceLevel
	}
	return path, nil
}
