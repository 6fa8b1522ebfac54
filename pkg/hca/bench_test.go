package hca_test

import (
	"fmt"
	"math/bits"
	"testing"

	"github.com/mlx5/mlx5/internal/pages"
	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
)

// BenchmarkRegister times the driver's share. The emulator pins nothing, whereas the kernel visits every page.
func BenchmarkRegister(b *testing.B) {
	if bits.UintSize < 64 {
		b.Skip("the memory does not fit this processor's addresses")
	}
	for _, gibibytes := range []int{1, 10} {
		b.Run(fmt.Sprint(gibibytes, " GiB"), func(b *testing.B) {
			d, _ := openCard(b, emu.Config{}, hca.Config{})
			domain := newDomain(b, d)
			memory, err := pages.Map(gibibytes<<30, -1)
			pt.Check(b, err)
			for b.Loop() {
				r, err := domain.Register(b.Context(), memory, hca.RemoteWrite)
				pt.Check(b, err)
				pt.Check(b, r.Close())
			}
			pt.Check(b, pages.Unmap(memory))
		})
	}
}
