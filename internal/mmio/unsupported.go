//go:build !(amd64 || arm64 || 386 || ppc64 || ppc64le)

package mmio

import "sync/atomic"

// Supported reports whether this package has instructions for the processor.
// Here it has not: the functions below only let importers compile.
const Supported = false

// Load32 reads a word.
func Load32(p *uint32) uint32 { return atomic.LoadUint32(p) }

// Store32 writes a word.
func Store32(p *uint32, v uint32) { atomic.StoreUint32(p, v) }

// Store64 writes a doorbell.
func Store64(p *uint64, v uint64) { atomic.StoreUint64(p, v) }
