package emu

import (
	"context"
	"net"
	"os"

	"github.com/mlx5/mlx5/internal/vfiouser"
)

// Serve offers the card to one virtual machine over vfio-user, until that hangs up or ctx ends.
// Nothing else may use the card as a device meanwhile. A machine may stop with its driver
// loaded, so the card is then reset; otherwise Close reports what the driver left behind.
func (c *Card) Serve(ctx context.Context, conn *net.UnixConn) error {
	f := &served{Card: c}
	c.mu.Lock()
	c.interrupts = make([]*os.File, vectors)
	c.mu.Unlock()
	err := vfiouser.Serve(ctx, conn, f)

	c.lock()
	defer c.mu.Unlock()
	c.interrupts = nil
	if f.unmapping { // that was the machine going away, and no fault of its driver
		c.violations = c.violations[:f.violationsBefore]
	}
	if c.phase != disabled {
		c.reset()
	}
	return err
}

// served adapts a card to the server, where every access traps.
type served struct {
	*Card
	unmapping        bool // since the last access to the BAR
	violationsBefore int
}

func (s *served) Shape() (barSize, vectorCount int) { return s.profile.barSize, vectors }

func (s *served) ReadBAR(offset int, p []byte) {
	s.unmapping = false
	s.readBAR(offset, p)
}

func (s *served) WriteBAR(offset int, p []byte) {
	s.unmapping = false
	s.writeBAR(offset, p)
}

func (s *served) MapDMA(iova uint64, memory []byte, writable bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.iommu.insert(&mapping{iova, memory, writable}) // the server lets none overlap
}

func (s *served) UnmapDMA(iova uint64, size int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.unmapping {
		s.unmapping, s.violationsBefore = true, len(s.violations)
	}
	s.unmap(iova, iova+uint64(size)-1)
}

func (s *served) SetInterrupt(vector int, eventfd *os.File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if vector < len(s.interrupts) {
		s.interrupts[vector] = eventfd
	}
}

func (s *served) Reset() {
	s.lock()
	defer s.mu.Unlock()
	s.reset()
	s.pci = newConfigSpace(s.profile)
}
