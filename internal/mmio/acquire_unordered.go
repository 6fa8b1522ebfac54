//go:build arm64 || ppc64 || ppc64le

package mmio

// Acquire keeps later reads behind the read that showed an entry to be ours.
func Acquire()
