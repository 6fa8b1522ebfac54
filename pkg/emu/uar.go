package emu

import (
	"fmt"
	"os"
	"slices"
	"weak"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// Registers in a UAR: Linux's include/linux/mlx5/doorbell.h and the driver's eq.c.
const (
	uarArmCQ    = 0x20
	uarArmEQ    = 0x40
	uarUpdateEQ = 0x48
	uarSend     = 0x800 // the first of the BlueFlame buffers
	uarSendStep = 0x100
	uarSendEnd  = 0xc00 // of those that the emulator polls
)

// A window is plain memory that stands for part of the BAR.
type window struct {
	offset, size int
	handle       weak.Pointer[vfio.Window]
}

// A view is one UAR's page in a window.
type view struct {
	page  []byte
	owner *vfio.Window // keeps page mapped
}

type uar struct {
	object
	views   []view
	senders sweep[*sendQueue]
	cqs     sweep[*completionQueue]
}

// A sweep visits the queues of a UAR a few at a time, so that a crowd of idle ones does
// not delay the one that a doorbell names.
type sweep[T comparable] struct {
	queues     []T
	next, left int
}

const sweepStep = 64

func (s *sweep[T]) add(queue T) {
	s.queues = append(s.queues, queue)
	s.resume()
}

func (s *sweep[T]) remove(queue T) {
	s.queues = without(s.queues, queue)
	s.resume()
}

func (s *sweep[T]) start() { s.left = len(s.queues) }

func (s *sweep[T]) resume() {
	if s.left > 0 {
		s.start()
	}
}

// step reports whether the sweep was under way.
func (s *sweep[T]) step(c *Card, visit func(*Card, T)) bool {
	n := min(s.left, sweepStep)
	for range n {
		if s.next++; s.next >= len(s.queues) {
			s.next = 0
		}
		visit(c, s.queues[s.next])
	}
	s.left -= n
	return n > 0
}

func init() {
	register(prm.CmdOpAllocUAR, prm.AllocUARIn.Layout, prm.AllocUAROut.Layout, (*Card).allocUAR)
	register(prm.CmdOpDeallocUAR, prm.DeallocUARIn.Layout, prm.DeallocUAROut.Layout, (*Card).deallocUAR)
}

// MapBAR implements [vfio.Device].
func (c *Card) MapBAR(offset, size int) (*vfio.Window, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, os.ErrClosed
	}
	if offset < 0 || size <= 0 || offset > c.profile.barSize-size || (offset|size)%os.Getpagesize() != 0 {
		return nil, fmt.Errorf("emu: %d bytes at %#x are not whole pages of the BAR", size, offset)
	}
	memory, err := pages.Map(size, -1)
	if err != nil {
		return nil, fmt.Errorf("emu: %w", err)
	}
	handle := vfio.NewWindow(memory)
	w := window{offset, size, weak.Make(handle)}
	if len(c.windows) == cap(c.windows) {
		c.windows = slices.DeleteFunc(c.windows, func(w window) bool { return w.handle.Value() == nil })
	}
	c.windows = append(c.windows, w)
	for number := offset / c.uarStride(); number*c.uarStride() < offset+size; number++ {
		if u := c.uars.items[uint32(number)]; u != nil {
			c.watch(u, w)
		}
	}
	signal(c.wake)
	return handle, nil
}

func (c *Card) uarStride() int {
	general := c.caps[capGeneral]
	if prm.CmdHCACap.UAR4k.Bool(general) {
		return cardPage
	}
	return cardPage << prm.CmdHCACap.LogUARPageSz.Get(general)
}

func (c *Card) watch(u *uar, w window) {
	at := int(u.number)*c.uarStride() - w.offset
	if at < 0 || at >= w.size {
		return
	}
	if owner := w.handle.Value(); owner != nil {
		if len(u.views) == 0 {
			c.polled = append(c.polled, u)
		}
		v := view{owner.Bytes()[at:][:cardPage], owner}
		move(v.page, make([]byte, cardPage)) // late stores of the UAR's last holder
		u.views = append(u.views, v)
	}
}

// uarsPerPage is how many UARs one ALLOC_UAR gives.
func (c *Card) uarsPerPage() uint32 {
	return uint32(cardPage << prm.CmdHCACap.LogUARPageSz.Get(c.caps[capGeneral]) / c.uarStride())
}

func (c *Card) allocUAR(cmd *command) error {
	for i := range c.uarsPerPage() { // numbers run on, so each page's are together
		u := &uar{}
		if err := c.uars.add(c, u); err != nil {
			return err
		}
		if i == 0 {
			prm.AllocUAROut.UAR.Set(cmd.out, uint64(u.number))
		}
		for _, w := range c.windows {
			c.watch(u, w)
		}
	}
	return nil
}

// deallocUAR waits only for EQs. When a process exits, Linux frees its UARs and queues in any order.
func (c *Card) deallocUAR(cmd *command) error {
	first := prm.DeallocUARIn.UAR.Uint32(cmd.in)
	if first%c.uarsPerPage() != 0 {
		return refuse(badResource, "UAR %#x is not the first of its page", first)
	}
	for i := range c.uarsPerPage() {
		if _, err := c.uars.unused(first + i); err != nil {
			return err
		}
	}
	for i := range c.uarsPerPage() {
		u, _ := c.uars.remove(c, first+i)
		c.polled = without(c.polled, u)
	}
	return nil
}

func without[T comparable](list []T, item T) []T {
	if i := slices.Index(list, item); i >= 0 {
		return slices.Delete(list, i, i+1)
	}
	return list
}

// writeUAR handles a store that trapped.
func (c *Card) writeUAR(offset int, p []byte) {
	u, register := c.uars.items[uint32(offset/c.uarStride())], offset%c.uarStride()
	switch {
	case u == nil:
		c.violate("store at BAR offset %#x, which is in no allocated UAR", offset)
	case (register == uarArmEQ || register == uarUpdateEQ) && len(p) == 4:
		c.ringEQ(u, be.Uint32(p), register == uarArmEQ)
	case register == uarArmCQ && len(p) == 8:
		c.ringCQ(u, [8]byte(p))
	case register < uarSend || register >= cardPage || len(p) != 8:
		c.violate("store of %d bytes at %#x of UAR %#x", len(p), register, u.number)
	case register%uarSendStep == 0:
		if sq := c.ringSend(u, [8]byte(p)); sq != nil {
			c.checkDoorbell(sq, [8]byte(p), false)
			c.noticeSends(sq)
		}
	} // The rest of a BlueFlame copy is dropped: a card may always read the ring instead.
}

// pollUAR looks for stores to a UAR's windows. One store may hide another queue's, so it
// sends the card to the doorbell records of all the queues on that UAR.
func (c *Card) pollUAR(u *uar) (rung bool) {
	for _, v := range u.views {
		rung = c.pollEQDoorbells(u, v) || rung
		if doorbell, ok := takeDoorbell(v.page[uarArmCQ:]); ok {
			rung = true
			c.stats.RegisterWrites++
			c.ringCQ(u, doorbell)
			u.cqs.start()
		}
		rung = c.pollSendDoorbells(u, v) || rung
	}
	rung = u.cqs.step(c, (*Card).noticeArming) || rung
	return u.senders.step(c, (*Card).noticeSends) || rung
}

func (c *Card) pollEQDoorbells(u *uar, v view) (rung bool) {
	for _, register := range [...]int{uarUpdateEQ, uarArmEQ} {
		if word := takeWord(v.page[register:]); word != 0 {
			rung = true
			c.stats.RegisterWrites++
			c.ringEQ(u, word, register == uarArmEQ)
		}
	}
	return rung
}

func (c *Card) pollSendDoorbells(u *uar, v view) bool {
	var room [(uarSendEnd - uarSend) / uarSendStep][8]byte
	doorbells := room[:0]
	for register := uarSend; register < uarSendEnd; register += uarSendStep {
		if doorbell, ok := takeDoorbell(v.page[register:]); ok {
			doorbells = append(doorbells, doorbell)
		}
	}
	if len(doorbells) == 0 {
		return false
	}
	for _, doorbell := range doorbells {
		c.stats.RegisterWrites++
		if sq := c.ringSend(u, doorbell); sq != nil {
			if c.config.Manual {
				c.checkDoorbell(sq, doorbell, len(doorbells) == 1)
			}
			c.noticeSends(sq)
		}
	}
	u.senders.start()
	return true
}

// ringSend returns the queue that a send doorbell is for, or nil.
func (c *Card) ringSend(u *uar, doorbell [8]byte) *sendQueue {
	c.stats.Doorbells++
	sq := c.senders[be.Uint32(doorbell[4:])>>8]
	switch {
	case sq == nil: // closing a queue may overtake its owner's last doorbell
	case sq.uar != u:
		c.violate("%v was rung through UAR %#x instead of %#x", sq.owner, u.number, sq.uar.number)
	case sq.state != sendStopped:
		return sq
	}
	return nil
}
