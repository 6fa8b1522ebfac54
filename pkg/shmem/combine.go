package shmem

// Whole is the integer types.
type Whole interface {
	Integer | ~int | ~uint | ~int8 | ~uint8 | ~int16 | ~uint16
}

// Real is the types that have an order.
type Real interface{ Whole | ~float32 | ~float64 }

// Number is the types that can be added and multiplied.
type Number interface {
	Real | ~complex64 | ~complex128
}

// Sum is a combining function for [Reduce].
func Sum[T Number](into, from []T) {
	for i, v := range from[:len(into)] {
		into[i] += v
	}
}

// Product is a combining function for [Reduce].
func Product[T Number](into, from []T) {
	for i, v := range from[:len(into)] {
		into[i] *= v
	}
}

// Min is a combining function for [Reduce].
func Min[T Real](into, from []T) {
	for i, v := range from[:len(into)] {
		into[i] = min(into[i], v)
	}
}

// Max is a combining function for [Reduce].
func Max[T Real](into, from []T) {
	for i, v := range from[:len(into)] {
		into[i] = max(into[i], v)
	}
}

// And is a bitwise combining function for [Reduce].
func And[T Whole](into, from []T) {
	for i, v := range from[:len(into)] {
		into[i] &= v
	}
}

// Or is a bitwise combining function for [Reduce].
func Or[T Whole](into, from []T) {
	for i, v := range from[:len(into)] {
		into[i] |= v
	}
}

// Xor is a bitwise combining function for [Reduce].
func Xor[T Whole](into, from []T) {
	for i, v := range from[:len(into)] {
		into[i] ^= v
	}
}
