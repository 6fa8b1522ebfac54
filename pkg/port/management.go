package port

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
)

// management is the port's QP0 and QP1, and the agent on them.
type management struct {
	mu     sync.Mutex
	agent  *mad.Agent
	closed bool
}

// Management returns the agent of the port's management datagrams, on RoCE as on
// InfiniBand. Register for a class with its Handle, send with its Send, and run
// transactions through a [mad.Client]. The agent is the port's, and closes with it.
//
// On InfiniBand the card answers for itself in subnet and performance management,
// so those requests, but for SMInfo, reach no handler.
func (p *Port) Management(ctx context.Context) (*mad.Agent, error) {
	m := &p.management
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return nil, hca.ErrClosed
	}
	if m.agent == nil {
		transport, err := newMADTransport(ctx, p)
		if err != nil {
			return nil, fmt.Errorf("opening the port's management queue pairs: %w", err)
		}
		m.agent = mad.NewAgent(transport, nil)
	}
	if err := m.agent.Err(); err != nil {
		return nil, errors.Join(p.device.Err(), err)
	}
	return m.agent, nil
}

func (m *management) close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed = true; m.agent == nil {
		return nil
	}
	return m.agent.Close()
}
