package uar

import (
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/mmio"
)

// Doorbell publishes the work in one send queue. It belongs to the queue's owner.
type Doorbell struct {
	// Last is the first 8 bytes of the newest request, or 0 if the card knows of it.
	Last uint64
	// Cursor counts the blocks written so far. The card is told its low 16 bits.
	Cursor uint32

	record   *uint32
	register atomic.Pointer[uint64]
	page     *Page
}

// nowhere takes the rings of muted doorbells. Only assembly writes to it, and nothing reads it.
var nowhere uint64

// Bind aims the doorbell at a UAR and at the send word of a doorbell record.
func (d *Doorbell) Bind(page *Page, record *uint32) {
	d.page, d.record = page, record
	d.register.Store(mmio.Word64(page.registers, send))
}

// Mute keeps later rings from the card, which may give the queue's number to
// another. It is safe from any goroutine.
func (d *Doorbell) Mute() { d.register.Store(&nowhere) }

// Ring stores the count in the record and then Last in the UAR, each behind a
// barrier, and clears Last. It does nothing if Last is 0.
func (d *Doorbell) Ring() { ring(d) }
