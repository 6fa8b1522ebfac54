package porttest

import (
	"os"
	"testing"
)

// Long reports whether MLX5_LONG asks for tests at their full sizes, which take minutes on the emulator.
func Long() bool { return os.Getenv("MLX5_LONG") != "" }

// Sized picks a test's size for -short, for an ordinary run, or for [Long].
// CI uses -short under the race detector and on emulated processors.
func Sized[T any](short, usual, full T) T {
	switch {
	case Long():
		return full
	case testing.Short():
		return short
	}
	return usual
}
