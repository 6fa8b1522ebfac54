package port

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/qp"
)

// portNumber is always 1: each port of a card is its own PCI function.
const portNumber = 1

// madTransport is a [mad.Transport] over QP1 and, if the port has one, QP0.
type madTransport struct {
	port     *Port
	domain   *hca.Domain
	receives *cq.Queue
	qp0, qp1 *madQueue
	local    chan mad.Datagram // the card's answers to our own requests

	life context.Context
	stop context.CancelCauseFunc
}

func newMADTransport(ctx context.Context, p *Port) (_ *madTransport, err error) {
	ib := p.device.InfiniBand()
	if ib == nil && !p.device.Capabilities().RoCE {
		return nil, &hca.UnsupportedError{Feature: "RoCE on this function"}
	}
	t := &madTransport{port: p, local: make(chan mad.Datagram, mad.MaxWindow)}
	t.life, t.stop = context.WithCancelCause(context.Background())
	defer func() {
		if err != nil {
			err = errors.Join(err, t.Close())
		}
	}()
	if t.domain, err = p.device.NewDomain(ctx); err != nil {
		return nil, err
	}
	if t.receives, err = p.NewCQ(ctx, cq.Config{Capacity: 2 * madReceives, Queues: 2}); err != nil {
		return nil, err
	}
	config := qp.Config{Domain: t.domain, Network: p, RecvCQ: t.receives}
	if t.qp1, err = newMADQueue(ctx, qp.NewQP1, config); err != nil {
		return nil, err
	}
	if ib != nil && ib.HasQP0 {
		t.qp0, err = newMADQueue(ctx, qp.NewQP0, config)
	}
	return t, err
}

func (t *madTransport) Close() (err error) {
	t.stop(net.ErrClosed)
	for _, q := range []*madQueue{t.qp0, t.qp1} {
		if q != nil && q.UD != nil {
			err = errors.Join(err, q.Close())
		}
	}
	if t.receives != nil {
		err = errors.Join(err, t.receives.Close())
	}
	if t.domain != nil {
		err = errors.Join(err, t.domain.Close())
	}
	return err
}

func (t *madTransport) Subnet() (mad.Subnet, error) {
	ib := t.port.device.InfiniBand()
	if ib == nil {
		return mad.Subnet{}, mad.ErrNotInfiniBand
	}
	return mad.Subnet{LID: mad.LID(ib.LID), GID: ib.GIDs[0], ManagerAt: mad.LID(ib.ManagerLID), ManagerSL: ib.ManagerSL}, nil
}

func (t *madTransport) Send(ctx context.Context, batch []mad.Datagram) error {
	for _, d := range batch {
		if err := t.send(ctx, &d); err != nil {
			return err
		}
	}
	return nil
}

// send sends d, which it may change.
func (t *madTransport) send(ctx context.Context, d *mad.Datagram) error {
	ib, class, q := t.port.device.InfiniBand(), d.MAD.Class(), t.qp1
	if ib == nil && (class.IsSubnetManagement() || !d.Addr.GID.IsValid()) {
		return mad.ErrNotInfiniBand
	}
	if class.IsSubnetManagement() {
		if q = t.qp0; q == nil {
			return &hca.UnsupportedError{Feature: "subnet management from this function, which has no QP0,"}
		}
	}
	if class == mad.ClassSubnetDirected {
		switch d.MAD.Depart(portNumber) {
		case mad.Discard:
			return nil // as a fabric would
		case mad.Local:
			t.sendToSelf(ctx, d)
			return nil
		}
	}
	path, err := t.path(ctx, d.Addr, ib, q == t.qp0)
	if err != nil {
		return err
	}
	to, err := q.DestinationPath(qp.Endpoint{Address: path.To, QPN: d.Addr.QP, QKey: d.Addr.QKey, MTU: mad.Size}, path)
	if err != nil {
		return err
	}
	return q.send(ctx, &d.MAD, to)
}

func (t *madTransport) path(ctx context.Context, to mad.Addr, ib *hca.InfiniBandPort, subnetManagement bool) (qp.Path, error) {
	p := t.port
	if ib == nil {
		path, err := p.Route(ctx, qp.Address{IP: to.GID, MAC: to.MAC})
		if to.LocalGID.WithZone("") == p.linkLocal.IP && to.GID.Is6() && !to.GID.Is4In6() {
			path.SourceIndex = p.linkLocal.Index
		}
		return path, err
	}
	if to.LID == 0 {
		return qp.Path{}, fmt.Errorf("on InfiniBand a management datagram needs a LID, which the path record for %v has", to.GID)
	}
	path := qp.Path{To: qp.Address{LID: uint16(to.LID)}, MTU: mad.Size, Class: qp.TrafficClass{Priority: to.SL}}
	if subnetManagement {
		return path, nil
	}
	path.To.IP, path.HopLimit = to.GID, hopLimit
	if ib.NeedsGRH && !to.GID.IsValid() && uint16(to.LID) == ib.ManagerLID {
		path.To.IP = administratorGID(ib.GIDs[0])
	}
	return path, nil
}

// sendToSelf delivers a directed MAD whose route has no hops.
func (t *madTransport) sendToSelf(ctx context.Context, d *mad.Datagram) {
	if forCard(&d.MAD) && !t.askCard(ctx, &d.MAD) {
		return
	}
	select {
	case t.local <- *d:
	default: // the requester asks again
	}
}

// forCard reports whether a MAD is one for firmware's agents, as mlx5_ib_process_mad
// decides in Linux's infiniband/hw/mlx5/mad.c.
func forCard(m *mad.MAD) bool {
	const vendor1, vendor2, congestionControl = 0x09, 0x0a, 0x21
	asks := m.Method() == mad.MethodGet || m.Method() == mad.MethodSet
	switch m.Class() {
	case mad.ClassSubnet, mad.ClassSubnetDirected:
		return (asks || m.Method() == mad.MethodTrapRepress) && m.Attribute() != mad.AttributeSMInfo
	case mad.ClassPerformance, vendor1, vendor2, congestionControl:
		return asks
	}
	return false
}

// askCard replaces m with firmware's answer, and reports whether there is one.
// Firmware checks the keys, so a request that it would refuse on the wire gets none.
func (t *madTransport) askCard(ctx context.Context, m *mad.MAD) bool {
	method := m.Method()
	if t.port.device.ProcessMAD(ctx, (*[mad.Size]byte)(m)) != nil || method == mad.MethodTrapRepress || !m.Method().IsResponse() {
		return false
	}
	if m.Class() == mad.ClassSubnetDirected {
		m.TurnBack()
	}
	return true
}

func (t *madTransport) Receive(batch []mad.Datagram) (n int, err error) {
	for armed := (<-chan struct{})(nil); n < len(batch); {
		done, ok, err := t.receives.Next()
		switch {
		case t.life.Err() != nil:
			return 0, context.Cause(t.life)
		case err != nil:
			if err := t.recover(err); err != nil {
				return 0, err
			}
		case ok:
			if t.accept(done, &batch[n]) {
				n++
			}
		case n > 0:
			return n, nil
		case armed == nil:
			armed = t.receives.Arm() // and look again, for what came just before
		default:
			select {
			case batch[n] = <-t.local:
				n++
			case <-armed:
			case <-t.life.Done():
			}
			armed = nil
		}
	}
	return n, nil
}

func (t *madTransport) queue(number uint32) *madQueue {
	if t.qp0 != nil && t.qp0.Number() == number {
		return t.qp0
	}
	return t.qp1
}

// recover restarts the queue pair on which a receive failed. Any other error is final.
func (t *madTransport) recover(err error) error {
	failed, ok := errors.AsType[*cq.Error](err)
	if !ok {
		return err
	}
	if err := t.port.device.Err(); err != nil {
		return err
	}
	return t.queue(failed.Queue).restart(t.life)
}

// accept reads a received datagram into d, and reports whether it is for the agent.
func (t *madTransport) accept(done cq.Completion, d *mad.Datagram) bool {
	q := t.queue(done.Queue())
	class := mad.Class(q.slot(done.ID)[qp.HeaderSize+1])
	switch {
	case !q.take(done, d), class.IsSubnetManagement() != (q == t.qp0),
		class == mad.ClassSubnetDirected && d.MAD.Arrive(portNumber) != mad.Local:
		return false
	case t.port.device.InfiniBand() == nil || !forCard(&d.MAD):
		return true
	}
	// Some firmware answers these by itself, and some leaves them to be relayed.
	if t.askCard(t.life, &d.MAD) {
		d.Addr.QKey = mad.GeneralQKey
		_ = t.send(t.life, d) // the requester asks again
	}
	return false
}

// arrivedAt returns the destination in the routing header of a datagram, given its source.
func arrivedAt(header []byte, source netip.Addr) netip.Addr {
	switch {
	case source.Is4():
		return netip.AddrFrom4([4]byte(header[qp.HeaderSize-4:]))
	case source.IsValid():
		return netip.AddrFrom16([16]byte(header[qp.HeaderSize-16:])).Unmap()
	}
	return netip.Addr{}
}
