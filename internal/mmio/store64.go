//go:build amd64 || arm64 || ppc64 || ppc64le

package mmio

// Store64 writes a doorbell in one access, after all earlier writes.
//
//go:noescape
func Store64(p *uint64, v uint64)
