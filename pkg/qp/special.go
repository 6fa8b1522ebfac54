package qp

import (
	"context"

	"github.com/mlx5/mlx5/internal/prm"
)

// NewQP0 makes the queue pair of subnet management. A port has one, which
// port.Port makes for itself. Peers address it as queue pair 0, whatever its Number.
func NewQP0(ctx context.Context, config Config) (*UD, error) {
	return newDatagram(ctx, prm.QPCStQp0, config)
}

// NewQP1 is NewQP0 for the queue pair of all other management, on RoCE too.
func NewQP1(ctx context.Context, config Config) (*UD, error) {
	config.QKey = 0x80010000 // the same on every port
	return newDatagram(ctx, prm.QPCStQp1, config)
}
