//go:build !amd64

package qp

import "github.com/mlx5/mlx5/internal/inflight"

func (*frameSource) namePairs([]inflight.Segment, [][]byte) int { return 0 }
