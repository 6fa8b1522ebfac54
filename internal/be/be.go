// Package be converts between the host's byte order and the card's, which is
// big-endian. Each function is its own inverse, and costs at most one instruction.
package be

import (
	"math/bits"

	"golang.org/x/sys/cpu"
)

// Swap16 converts a 16-bit word.
func Swap16(v uint16) uint16 {
	if cpu.IsBigEndian {
		return v
	}
	return bits.ReverseBytes16(v)
}

// Swap32 converts a 32-bit word.
func Swap32(v uint32) uint32 {
	if cpu.IsBigEndian {
		return v
	}
	return bits.ReverseBytes32(v)
}

// Swap64 converts a 64-bit word.
func Swap64(v uint64) uint64 {
	if cpu.IsBigEndian {
		return v
	}
	return bits.ReverseBytes64(v)
}

// Pair returns the word that, once stored, lays down two words as they are, first then second.
func Pair(first, second uint32) uint64 {
	if cpu.IsBigEndian {
		return uint64(first)<<32 | uint64(second)
	}
	return uint64(first) | uint64(second)<<32
}

// Byte returns the 32-bit word that, once stored, has v as its byte i and zeros elsewhere.
// Unlike Swap32, it leaves the compiler a constant when its arguments are.
func Byte(i int, v uint8) uint32 {
	if cpu.IsBigEndian {
		i = 3 - i
	}
	return uint32(v) << (8 * i)
}

// First undoes Pair.
func First(pair uint64) uint32 {
	if cpu.IsBigEndian {
		return uint32(pair >> 32)
	}
	return uint32(pair)
}
