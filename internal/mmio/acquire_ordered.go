//go:build !(arm64 || ppc64 || ppc64le)

package mmio

// Acquire keeps later reads behind the read that showed an entry to be ours.
// x86 does not reorder reads of cached memory, and that read is an atomic load,
// which the compiler moves nothing across.
func Acquire() {}
