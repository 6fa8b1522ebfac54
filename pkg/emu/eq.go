package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

// An event is struct mlx5_eqe of Linux's include/linux/mlx5/device.h.
type event [64]byte

const (
	eventType    = 1
	eventSubtype = 3
	eventData    = 32
	eventObject  = eventData + 24 // the number of a CQ, QP or shared queue
	eventOwner   = 63
)

type eventQueue struct {
	object
	ring
	uar                *uar
	logSize            uint64
	vector             int
	events             uint64
	produced, consumed uint32
	armed, overrun     bool
}

func init() {
	register(prm.CmdOpCreateEQ, prm.CreateEQIn.Layout, prm.CreateEQOut.Layout, (*Card).createEQ)
	register(prm.CmdOpDestroyEQ, prm.DestroyEQIn.Layout, prm.DestroyEQOut.Layout, (*Card).destroyEQ)
}

func (c *Card) createEQ(cmd *command) error {
	context := prm.CreateEQIn.EQContextEntry.Bytes(cmd.in)
	eq := &eventQueue{
		logSize: prm.EQC.LogEQSize.Get(context), vector: prm.EQC.Intr.Int(context),
		events: prm.CreateEQIn.EventBitmask.At(0).Get(cmd.in),
	}
	var noUAR, badRing error
	eq.uar, noUAR = c.uars.get(prm.EQC.UARPage.Uint32(context))
	eq.ring, badRing = c.newRing("EQ", prm.CreateEQIn.PAS.Bytes(cmd.in),
		prm.EQC.LogPageSize.Get(context), prm.EQC.PageOffset.Get(context), uint64(len(event{}))<<eq.logSize)
	err := cmp.Or(noUAR, within(prm.EQC.LogEQSize, context, 0, c.capability(prm.CmdHCACap.LogMaxEQSz)),
		within(prm.EQC.Intr, context, 0, vectors-1), badRing)
	if err != nil {
		return err
	}
	if err := c.eqs.create(c, cmd, prm.CreateEQOut.EQNumber, eq, eq.uar.base()); err != nil {
		return err
	}
	if eq.events != 0 {
		c.subscribed = append(c.subscribed, eq)
	}
	return nil
}

func (c *Card) destroyEQ(cmd *command) error {
	eq, err := c.eqs.remove(c, prm.DestroyEQIn.EQNumber.Uint32(cmd.in))
	if err == nil {
		c.subscribed = without(c.subscribed, eq)
	}
	return err
}

func (c *Card) subscriber(kind byte) *eventQueue {
	for _, eq := range c.subscribed {
		if eq.events>>kind&1 != 0 {
			return eq
		}
	}
	return nil
}

// raise posts an event to the queue that subscribes to it, if there is one.
func (c *Card) raise(kind byte, e *event) {
	if eq := c.subscriber(kind); eq != nil {
		c.postEvent(eq, kind, e)
	}
}

// raiseFor raises an event about a QP or a shared queue.
func (c *Card) raiseFor(kind byte, o *object) {
	var e event
	be.PutUint32(e[eventObject:], o.number)
	c.raise(kind, &e)
}

func (eq *eventQueue) unread() uint32 { return (eq.produced - eq.consumed) & mask24 }

func (c *Card) postEvent(eq *eventQueue, kind byte, e *event) {
	for _, v := range eq.uar.views {
		c.pollEQDoorbells(eq.uar, v)
	}
	if eq.unread()>>eq.logSize != 0 && !eq.overrun {
		eq.overrun = true
		c.violate("%v overran: its consumer index is %d after %d events", eq.base(), eq.consumed, eq.produced)
	}
	if eq.overrun {
		return
	}
	e[eventType], e[eventOwner] = kind, byte(eq.produced>>eq.logSize&1)
	c.publish(eq.at(uint64(eq.produced&(1<<eq.logSize-1))*uint64(len(e))), e[:], "EQ")
	eq.produced++
	c.interruptIfDue(eq)
}

func (c *Card) interruptIfDue(eq *eventQueue) {
	if eq.armed && eq.unread() != 0 {
		eq.armed = false
		c.interrupt(eq.vector)
	}
}

func (c *Card) ringEQ(u *uar, word uint32, arm bool) {
	eq := c.eqs.items[word>>24]
	switch {
	case eq == nil: // a handler may still be running when its queue is destroyed
	case eq.uar != u:
		c.violate("%v was rung through UAR %#x instead of %#x", eq.base(), u.number, eq.uar.number)
	case (eq.produced-word)&mask24 > 1<<23:
		c.violate("%v got consumer index %d after %d events", eq.base(), word&mask24, eq.produced)
	default:
		if (word-eq.consumed)&mask24 < 1<<23 { // the two registers are polled in no order
			eq.consumed = word & mask24
		}
		eq.armed = eq.armed || arm
		c.interruptIfDue(eq)
	}
}

// awaitingEQDoorbell reports whether a driver may be about to arm an EQ through a window.
func (c *Card) awaitingEQDoorbell() bool {
	for _, eq := range c.eqs.items {
		if len(eq.uar.views) > 0 && !eq.armed && eq.unread() != 0 {
			return true
		}
	}
	return false
}

func (c *Card) pollEventQueues() {
	for _, eq := range c.eqs.items {
		for _, v := range eq.uar.views {
			c.pollEQDoorbells(eq.uar, v)
		}
	}
}
