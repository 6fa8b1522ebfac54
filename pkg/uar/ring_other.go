//go:build !(amd64 || arm64)

package uar

import "github.com/mlx5/mlx5/internal/mmio"

func ring(d *Doorbell) {
	if d.Last != 0 {
		Publish(d.record, d.Cursor&0xffff)
		mmio.Store64(d.register.Load(), d.Last)
		d.Last = 0
	}
}
