// Package direct carries MADs straight to ibsim, with no card in between.
package direct

import (
	"context"
	"sync"

	"github.com/mlx5/mlx5/internal/ibsim"
	"github.com/mlx5/mlx5/pkg/mad"
)

type transport struct {
	*ibsim.Conn
	in []ibsim.Frame

	mu  sync.Mutex
	out []ibsim.Frame
}

// Dial attaches to a node of a simulator, as [ibsim.Dial] does.
func Dial(name, node string) (mad.Transport, error) {
	c, err := ibsim.Dial(name, node)
	if err != nil {
		return nil, err
	}
	return &transport{Conn: c, in: make([]ibsim.Frame, 64)}, nil
}

func (t *transport) Send(_ context.Context, batch []mad.Datagram) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.out = append(t.out[:0], make([]ibsim.Frame, len(batch))...)
	for i := range batch {
		d := &batch[i]
		t.out[i].Address(uint16(d.Addr.LID), d.Addr.QP)
		*t.out[i].MAD() = d.MAD
	}
	return t.Conn.Send(t.out)
}

func (t *transport) Receive(batch []mad.Datagram) (int, error) {
	n, err := t.Conn.Receive(t.in[:min(len(batch), len(t.in))])
	for i := range n {
		lid, qp := t.in[i].Source()
		batch[i] = mad.Datagram{Addr: mad.Addr{LID: mad.LID(lid), QP: qp}, MAD: *t.in[i].MAD()}
	}
	return n, err
}

func (t *transport) Subnet() (mad.Subnet, error) {
	var (
		node mad.NodeInfo
		port mad.PortInfo
	)
	for attribute, read := range map[mad.Attribute]func() ([64]byte, error){&node: t.NodeInfo, &port: t.PortInfo} {
		b, err := read()
		if err == nil {
			err = mad.Unmarshal(b[:], attribute)
		}
		if err != nil {
			return mad.Subnet{}, err
		}
	}
	// The simulator numbers a port's GUID from its node's.
	guid := node.GUID
	if node.Type != mad.NodeSwitch {
		guid++
	}
	return mad.Subnet{LID: port.LID, GID: guid.GID(port.GIDPrefix), ManagerAt: port.SMLID, ManagerSL: port.SMSL}, nil
}
