package vfio

import (
	"runtime"
	"sync"

	"github.com/mlx5/mlx5/internal/pages"
)

// Window is part of a BAR, mapped into this process.
type Window struct{ mapping *mapping }

// mapping lets a device detach a window without keeping it reachable.
type mapping struct {
	memory []byte

	mu       sync.Mutex
	unmapped bool
}

// NewWindow is for implementers of [Device]. It takes over pages that came from
// mmap, and unmaps them once the Window is unreachable.
func NewWindow(memory []byte) *Window {
	w := &Window{&mapping{memory: memory}}
	runtime.AddCleanup(w, (*mapping).unmap, w.mapping)
	return w
}

// Bytes returns the mapping, which lasts for as long as w is reachable.
func (w *Window) Bytes() []byte { return w.mapping.memory }

// Detach is for implementers of [Device]. It puts plain memory in place of the device's.
func (w *Window) Detach() error { return w.mapping.detach() }

func (m *mapping) detach() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.unmapped {
		return nil
	}
	return pages.Retire(m.memory)
}

func (m *mapping) unmap() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.unmapped = true
	_ = pages.Unmap(m.memory) // nobody is left to tell
}

func (m *mapping) isUnmapped() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.unmapped
}
