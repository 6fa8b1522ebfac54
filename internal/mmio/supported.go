//go:build amd64 || arm64 || 386 || ppc64 || ppc64le

package mmio

// Supported reports whether this package has instructions for the processor.
const Supported = true

// Load32 reads a word, before any later read.
//
//go:noescape
func Load32(p *uint32) uint32

// Store32 writes a word, after all earlier reads and writes.
//
//go:noescape
func Store32(p *uint32, v uint32)
