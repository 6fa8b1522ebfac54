// Package carddata gives tests the dumps taken from real cards. They are other
// people's data, so they live outside the repository.
package carddata

import (
	"encoding/hex"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
)

// Load decodes a JSON file of the folder named in MLX5_CARD_DATA into v. It skips
// the test if the variable is not set.
func Load(tb testing.TB, name string, v any) {
	tb.Helper()
	dir := os.Getenv("MLX5_CARD_DATA")
	if dir == "" {
		tb.Skip("MLX5_CARD_DATA does not name a folder of real-card dumps")
	}
	text, err := os.ReadFile(filepath.Join(dir, name))
	if err != nil {
		tb.Fatal(err)
	}
	if err := json.Unmarshal(text, v); err != nil {
		tb.Fatalf("%s: %v", name, err)
	}
}

// Hex is bytes that JSON holds as hexadecimal text.
type Hex []byte

// UnmarshalText implements [encoding.TextUnmarshaler].
func (h *Hex) UnmarshalText(text []byte) (err error) {
	*h, err = hex.AppendDecode(nil, text)
	return err
}

// Padded returns the bytes followed by zeros up to size, for dumps that drop trailing zeros.
func (h Hex) Padded(size int) []byte {
	b := make([]byte, max(size, len(h)))
	copy(b, h)
	return b
}
