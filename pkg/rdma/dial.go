package rdma

import (
	"cmp"
	"context"
	"errors"
	"math/bits"
	"slices"
	"time"

	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

const (
	leastMTU = 256
	// staleRetries is how often to ask again while the peer drops a connection that we have forgotten.
	staleRetries = 5
)

// Dial connects to "host:port" with the zero [Config].
func Dial(ctx context.Context, p *port.Port, address string) (*Conn, error) {
	return Config{}.Dial(ctx, p, address)
}

// Dial connects to "host:port". No host means the port itself.
func (c Config) Dial(ctx context.Context, p *port.Port, address string) (*Conn, error) {
	to, err := resolve(ctx, p, address)
	if err != nil {
		return nil, failed("dial", nil, nil, err)
	}
	if !to.IP.IsValid() {
		to.Address, _ = p.Local()
	}
	return c.DialAddr(ctx, p, to)
}

// DialAddr connects to a listener. ctx bounds the connecting, not the connection.
// An error is a [*net.OpError], which names both ends and wraps the cause.
func (c Config) DialAddr(ctx context.Context, p *port.Port, to Addr) (*Conn, error) {
	to.IP = to.IP.Unmap().WithZone("")
	d := dialer{config: c, remote: to}
	d.local.Address, _ = p.Local()
	conn, err := d.dial(ctx, p)
	if err != nil {
		return nil, failed("dial", d.local, to, err)
	}
	return conn, nil
}

type dialer struct {
	*manager
	config        Config
	local, remote Addr
	path          qp.Path
}

func (d *dialer) dial(ctx context.Context, p *port.Port) (_ *Conn, err error) {
	if d.config, err = d.config.withDefaults(MaxDialData); err != nil {
		return nil, err
	}
	if d.manager, err = managerOf(ctx, p); err != nil {
		return nil, err
	}
	d.locked(func() { d.local.Port = d.freePort() })
	if d.path, err = p.Route(ctx, d.remote.Address); err != nil {
		return nil, err
	}
	d.local.Address, _ = p.Local() // it may have got its LID meanwhile
	sources := p.Sources()
	if d.remote.IP.Is6() && d.remote.IP.IsLinkLocalUnicast() && p.Device().InfiniBand() == nil {
		// The peer may have no way back to our other address (RFC 6724, section 5, rule 2).
		d.path.SourceIndex = uint8(slices.Index(sources, port.LinkLocal(d.local.MAC)))
	}
	d.local.IP = sources[d.path.SourceIndex]
	if class := d.config.QP.Class; class != nil {
		d.path.Class = *class
	}
	conn, err := newConn(ctx, p, d.config, d.local, d.remote)
	if err != nil {
		return nil, err
	}
	if err := d.negotiate(ctx, conn); err != nil {
		_ = conn.Close() // a failure to close fails the device, which reports it
		return nil, err
	}
	return conn, nil
}

// negotiate asks again after the refusals that asking again can mend.
func (d *dialer) negotiate(ctx context.Context, conn *Conn) error {
	for stale := 0; ; {
		err := d.attempt(ctx, conn)
		switch {
		case conn.peerData != nil: // the queue pair has been used
			return err
		case errors.Is(err, BadMTU) && d.path.MTU > leastMTU:
			d.path.MTU /= 2
		case errors.Is(err, Stale) && stale < staleRetries:
			select {
			case <-time.After(firstPause / 4 << stale):
			case <-ctx.Done():
				return context.Cause(ctx)
			}
			stale++
		default:
			return err
		}
	}
}

func (d *dialer) attempt(ctx context.Context, conn *Conn) (err error) {
	peer := mad.Addr{GID: d.remote.IP, LocalGID: d.local.IP, MAC: d.remote.MAC}
	if d.path.To.LID != 0 {
		peer = mad.Addr{LID: mad.LID(d.path.To.LID), GID: d.path.To.IP, SL: d.path.Class.Priority}
	}
	var (
		s   *session
		req *message
	)
	d.locked(func() {
		s = d.newSession(atQP1(peer), requesting)
		s.localQPN, req = conn.queue.Number(), s.message(kindREQ)
	})
	d.describe(req)
	conn.introduce(req, d.guid, MaxDialData)

	ctx, stop := s.during(ctx)
	defer stop()
	if err = s.repeat(ctx, req, s.answered, d.config.Timeout); err == nil {
		err = conn.connect(ctx, req, s.reply, d.path)
	}
	var rtu *message
	d.locked(func() {
		if err = cmp.Or(context.Cause(s.life), err); err != nil {
			s.leave(err)
		} else {
			s.state, rtu = established, s.message(kindRTU)
		}
	})
	if err != nil {
		return err
	}
	d.send(rtu.datagram(s.peer))
	conn.adopt(s)
	return nil
}

// describe puts the service and the path into a REQ, as cma_connect_ib and cm_format_req do in Linux.
func (d *dialer) describe(req *message) {
	const (
		mostRetries, mostMessageRetries = 7, 15
		defaultAckTimeout               = timeUnit << 14 // package qp's
		defaultPartition                = 0xffff
	)
	path, config := d.path, d.config.QP
	req.service, req.ip = tcpPortSpace|uint64(d.remote.Port), newIPHeader(d.local, d.remote)
	req.remoteTimeout, req.localTimeout, req.messageRetries = responseTimeoutCode, responseTimeoutCode, mostMessageRetries
	req.retries = uint8(max(cmp.Or(config.Retries, mostRetries), 0))
	req.ackTimeout = uint8(max(1, bits.Len64(uint64((cmp.Or(config.AckTimeout, defaultAckTimeout)-1)/timeUnit))))
	req.partition, req.mtu = defaultPartition, uint8(bits.Len(uint(path.MTU/leastMTU)))
	req.localGID, req.remoteGID = d.local.IP.As16(), d.remote.IP.As16()
	req.flowLabel, req.trafficClass = path.FlowLabel, path.Class.DSCP<<2|uint8(path.Class.ECN)
	req.serviceLevel = path.Class.Priority
	if ib := d.port.Device().InfiniBand(); ib != nil && len(ib.PKeys) > 0 {
		req.partition = ib.PKeys[0]
	}
	if path.To.IP.IsValid() {
		req.hopLimit, req.localLID, req.remoteLID = path.HopLimit, uint16(mad.PermissiveLID), uint16(mad.PermissiveLID)
	} else {
		req.subnetLocal, req.localLID, req.remoteLID = 1, d.local.LID, path.To.LID
	}
}
