package emu

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
)

// Configuration space, from the PCI Express Base Specification, chapter 7.
const (
	configSize = 4096
	vectors    = 64

	commandRegister = 0x04
	memorySpace     = 1 << 1
	busMaster       = 1 << 2

	expressCapability = 0x60
	deviceControl     = expressCapability + 8
	msixCapability    = 0x9c
)

type configSpace struct{ value, writable [configSize]byte }

// newConfigSpace returns the space as VFIO leaves it at open: decoding memory, but no bus master.
func newConfigSpace(p *profile) (s configSpace) {
	const mellanox, link = 0x15b3, 16<<4 | 4 // x16 at 16 GT/s
	class := uint32(0x020000)                // Ethernet
	if p.infiniBand {
		class = 0x020700
	}
	for _, r := range []struct {
		offset          int
		value, writable uint32
	}{
		{0x00, uint32(p.deviceID)<<16 | mellanox, 0},
		{commandRegister, 1<<20 | memorySpace, 0x0546}, // with a capability list
		{0x08, class << 8, 0},
		{0x0c, 0, 0xff},
		{0x10, 0xc, -uint32(p.barSize)}, // BAR0: 64 bits, prefetchable
		{0x14, 0, ^uint32(0)},
		{0x2c, 1<<16 | mellanox, 0},
		{0x34, expressCapability, 0},
		{expressCapability, 2<<16 | msixCapability<<8 | 0x10, 0}, // version 2 endpoint
		{expressCapability + 4, 1<<28 | 1<<15 | 2, 0},            // with function-level reset
		{deviceControl, 0x2810, 0x7fff},
		{expressCapability + 0x0c, link, 0},
		{expressCapability + 0x10, link << 16, 0xffff},
		{expressCapability + 0x2c, 0x1e, 0},
		{msixCapability, (vectors-1)<<16 | 0x11, 0xc000 << 16},
		{msixCapability + 4, 0x2000, 0}, // table and pending bits, in BAR0
		{msixCapability + 8, 0x3000, 0},
	} {
		binary.LittleEndian.PutUint32(s.value[r.offset:], r.value)
		binary.LittleEndian.PutUint32(s.writable[r.offset:], r.writable)
	}
	return s
}

func (s *configSpace) enabled(bit byte) bool { return s.value[commandRegister]&bit != 0 }

func (c *Card) checkConfigAccess(offset, size int) error {
	if c.closed {
		return os.ErrClosed
	}
	if offset < 0 || offset > configSize-size {
		return fmt.Errorf("emu: %d bytes at %#x are outside configuration space", size, offset)
	}
	return nil
}

// ReadConfig implements [vfio.Device].
func (c *Card) ReadConfig(offset int, p []byte) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkConfigAccess(offset, len(p)); err != nil {
		return err
	}
	copy(p, c.pci.value[offset:])
	if c.faults.gone {
		copy(p, bytes.Repeat([]byte{0xff}, len(p)))
	}
	return nil
}

// WriteConfig implements [vfio.Device].
func (c *Card) WriteConfig(offset int, p []byte) error {
	c.lock()
	defer c.mu.Unlock()
	if err := c.checkConfigAccess(offset, len(p)); err != nil || c.faults.gone {
		return err
	}
	wasMaster := c.pci.enabled(busMaster)
	for i, b := range p {
		at := offset + i
		c.pci.value[at] ^= (c.pci.value[at] ^ b) & c.pci.writable[at]
		if at == deviceControl+1 && b&0x80 != 0 {
			c.reset()
		}
	}
	c.cutOff = (c.cutOff || wasMaster) && !c.pci.enabled(busMaster)
	signal(c.wake)
	c.iommu.epoch++ // bus mastering may have changed
	return nil
}

// Interrupts implements [vfio.Device].
func (c *Card) Interrupts(n int) ([]*os.File, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return nil, os.ErrClosed
	case c.interrupts != nil:
		return nil, errors.New("emu: interrupts are already enabled")
	case n < 1 || n > vectors:
		return nil, fmt.Errorf("emu: %d interrupt vectors asked for, and there are %d", n, vectors)
	}
	var files []*os.File
	for range n {
		f, err := newEventFile()
		if err != nil {
			for _, f := range files {
				_ = f.Close()
			}
			return nil, fmt.Errorf("emu: making an interrupt: %w", err)
		}
		files = append(files, f)
	}
	c.interrupts = append(c.interrupts, files...)
	return files, nil
}

func (c *Card) interrupt(vector int) {
	if vector < len(c.interrupts) && c.interrupts[vector] != nil {
		c.stats.Interrupts++
		_, _ = c.interrupts[vector].Write(binary.NativeEndian.AppendUint64(nil, 1)) // lost if nobody listens
	}
}
