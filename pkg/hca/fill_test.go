package hca_test

import (
	"bytes"
	"testing"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
)

func TestCloseOutwaitsFill(t *testing.T) {
	const size = 8 << 20 // which takes longer to fill than a region to close
	d, _ := openCard(t, emu.Config{}, hca.Config{})
	domain, memory, ones := newDomain(t, d), make([]byte, size), bytes.Repeat([]byte{1}, size)
	for queue := range uint32(10) {
		r, err := domain.Register(t.Context(), memory, hca.Local)
		pt.Check(t, err)
		fill := func() bool {
			defer d.BeginFill(queue * 13).End()
			return copy(r.Locate(r.Key(), uint64(r.Remote().Address), size), ones) > 0
		}
		begun, ended := make(chan bool), make(chan struct{})
		go func() {
			defer close(ended)
			for begun <- fill(); fill(); {
				continue
			}
		}()
		if !<-begun {
			t.Fatal("an open region refused to be filled")
		}
		pt.Check(t, r.Close())
		memory[0], memory[size-1] = 0, 0
		if <-ended; memory[0]|memory[size-1] != 0 {
			t.Fatal("memory changed after its region was closed")
		}
	}
}
