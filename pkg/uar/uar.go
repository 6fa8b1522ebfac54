// Package uar rings a card's doorbells, which lie in its user access regions.
//
// Every step that hands work to the card is an assembly call, so its order does
// not depend on the compiler. Applications do not need this package: their queues use it.
package uar

import (
	"runtime"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// Size is the bytes of registers in a UAR.
const Size = 4096

// Registers in a UAR (Linux, include/linux/mlx5/doorbell.h and mlx5/core/eq.c).
const (
	armCQ    = 0x20
	armEQ    = 0x40
	updateEQ = 0x48
	send     = 0x800
)

// Page is one UAR. Any number of queues and goroutines may share it.
type Page struct {
	number    uint32
	registers []byte
	window    *vfio.Window // keeps registers mapped
}

// New returns the UAR that firmware calls number, which lies at offset in window.
func New(number uint32, window *vfio.Window, offset int) *Page {
	return &Page{number, window.Bytes()[offset : offset+Size], window}
}

// Number is what the context of a queue must name for the queue to be rung here.
func (p *Page) Number() uint32 { return p.number }

// UpdateEQ tells the card how many events have been taken from an event queue,
// and with arm asks for an interrupt at the next.
func (p *Page) UpdateEQ(eq uint8, consumed uint32, arm bool) {
	offset := updateEQ
	if arm {
		offset = armEQ
	}
	mmio.Store32(mmio.Word32(p.registers, offset), be.Swap32(uint32(eq)<<24|consumed&0xffffff))
	runtime.KeepAlive(p)
}

// ArmCQ asks for one event once a completion queue holds more than consumed
// entries. The card tells requests apart by events, the number received so far.
// The record is the second word of the queue's doorbell record (Linux, mlx5_cq_arm).
func (p *Page) ArmCQ(record *uint32, cq, events, consumed uint32) {
	request := be.Swap32(events&3<<28 | consumed&0xffffff)
	mmio.Store32(record, request)
	mmio.Store64(mmio.Word64(p.registers, armCQ), be.Pair(request, be.Swap32(cq)))
	runtime.KeepAlive(p)
}

// Publish stores a counter in a doorbell record, after all earlier reads and writes.
// It is all that receive and completion queues need: the card looks when it has to.
func Publish(record *uint32, counter uint32) { mmio.Store32(record, be.Swap32(counter)) }
