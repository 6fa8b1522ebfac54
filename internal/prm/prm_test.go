package prm_test

import (
	"math/big"
	"testing"

	"pgregory.net/rapid"

	"github.com/mlx5/mlx5/internal/prm"
)

// The model reads the whole structure as one big-endian number.
func TestFieldsAgreeWithArithmetic(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const size = 24
		b := rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "bytes")
		f := prm.Field{Width: rapid.IntRange(1, 64).Draw(t, "width"), Offset: rapid.IntRange(0, 8*size-64).Draw(t, "offset")}
		v := rapid.Uint64().Draw(t, "value") >> (64 - f.Width)
		want := new(big.Int).SetBytes(b)
		for i := range f.Width {
			want.SetBit(want, 8*size-f.Offset-f.Width+i, uint(v>>i&1))
		}
		if f.Set(b, v); new(big.Int).SetBytes(b).Cmp(want) != 0 || f.Get(b) != v {
			t.Fatalf("got %x, want %x", b, want)
		}
	})
}

func TestSetRefusesToTruncate(t *testing.T) {
	defer func() {
		if recover() == nil {
			t.Error("32 went into 5 bits")
		}
	}()
	prm.QPC.LogPageSize.Set(prm.QPC.New(), 32)
}
