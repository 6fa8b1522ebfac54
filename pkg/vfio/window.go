package vfio

import (
	"runtime"

	"github.com/mlx5/mlx5/internal/pages"
)

// Window is part of a BAR, mapped into this process.
type Window struct{ memory []byte }

// NewWindow is for implementers of [Device]. It takes over pages that came from
// mmap, and unmaps them once the Window is unreachable.
func NewWindow(memory []byte) *Window {
	w := &Window{memory}
	runtime.AddCleanup(w, func(b []byte) { _ = pages.Unmap(b) }, memory)
	return w
}

// Bytes returns the mapping, which lasts for as long as w is reachable.
func (w *Window) Bytes() []byte { return w.memory }

// Detach is for implementers of [Device]. It puts plain memory in place of the device's.
func (w *Window) Detach() error {
	defer runtime.KeepAlive(w)
	return pages.Retire(w.memory)
}
