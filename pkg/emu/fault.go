package emu

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// faults is what has been done to a card from outside, which a reset does not undo.
type faults struct {
	decide    func(Command) CommandFault
	gone      bool
	unplugged bool
	frames    frameFaults

	clockStopped bool
	clock        time.Duration // of retransmissions, once it has stopped
}

// ailments are the faults that a reset mends.
type ailments struct {
	health   HealthFault
	lastBeat uint32
	cutOff   bool // the driver has taken bus mastering away
}

// halted reports whether the card neither runs commands nor moves data.
func (c *Card) halted() bool { return c.health.ResetRequested || c.cutOff }

// CommandFault is what goes wrong with one firmware command. The zero value is nothing.
type CommandFault struct {
	// Status, unless it is 0, refuses the command with Syndrome. Refusing a MANAGE_PAGES that lends pages
	// also fails the commands that wait for them.
	Status   uint8
	Syndrome uint32
	// Delay has the command run, or be refused, late.
	Delay time.Duration
	// Stall holds the command back until [Card.ResumeCommands]. A reset forgets it.
	Stall bool
}

// InterceptCommands has decide choose the fate of each command from now on, or with nil
// ends that. It is shown the Name and In. It must not call the card or keep the slice.
func (c *Card) InterceptCommands(decide func(Command) CommandFault) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.faults.decide = decide
}

// ResumeCommands runs the commands that are stalled or delayed.
func (c *Card) ResumeCommands() {
	c.lock()
	defer c.mu.Unlock()
	for _, cmd := range c.pending {
		cmd.due = min(cmd.due, c.now)
	}
	signal(c.wake)
}

// holdBack decides a command's fault, and reports whether that has put it back in the queue.
func (c *Card) holdBack(cmd *command) bool {
	if cmd.fault != nil || c.faults.decide == nil {
		return false
	}
	cmd.fault = new(c.faults.decide(Command{Name: prm.CommandName(cmd.opcode), In: cmd.in}))
	switch {
	case cmd.fault.Stall:
		cmd.due = never
	case cmd.fault.Delay > 0:
		cmd.due = c.now + min(cmd.fault.Delay, never-c.now)
	default:
		return false
	}
	cmd.outBlocks = nil // it is fetched again, so mailboxes that the driver has reused meanwhile are noticed
	c.pending = append(c.pending, cmd)
	return true
}

func (c *Card) executeUnlessRefused(cmd *command) error {
	if cmd.fault == nil || cmd.fault.Status == 0 {
		return c.execute(cmd)
	}
	if p := &c.pages; cmd.opcode == prm.CmdOpManagePages && cmd.opMod != prm.ManagePagesInOpModHCAReturnPages && p.awaited > 0 {
		p.awaited, p.starved = 0, true
		c.pending, p.stalled = append(c.pending, p.stalled...), nil
	}
	return refuse(cmd.fault.Status, "an injected fault").with(cmd.fault.Syndrome)
}

// RequestPages has firmware ask for more pages of 4 KiB, or with a negative count offer some back.
// It returns only those that it does not need.
func (c *Card) RequestPages(count int32) {
	c.lock()
	defer c.mu.Unlock()
	c.requestPages(int(count))
	signal(c.wake)
}

// HealthFault is a report in the card's health buffer.
type HealthFault struct {
	Syndrome         uint8
	ExtendedSyndrome uint16
	// ResetRequested, with a Syndrome, makes the fault fatal. The card does nothing more until it is reset.
	ResetRequested bool
	// HeartbeatStopped freezes the health counter.
	HeartbeatStopped bool
}

// SetHealth replaces the card's health report, until a reset.
func (c *Card) SetHealth(fault HealthFault) {
	c.lock()
	defer c.mu.Unlock()
	fault.ResetRequested = fault.ResetRequested && fault.Syndrome != 0
	c.lastBeat, c.health = c.register(regHealthCounter), fault
	signal(c.wake)
}

// ailingRegister returns a register that a health fault has changed.
func (c *Card) ailingRegister(offset int) (value uint32, changed bool) {
	if c.health == (HealthFault{}) {
		return 0, false
	}
	if offset == regHealthCounter {
		return c.lastBeat, c.health.HeartbeatStopped
	}
	buffer := prm.HealthBuffer.New()
	prm.HealthBuffer.Synd.Set(buffer, uint64(c.health.Syndrome))
	prm.HealthBuffer.ExtSynd.Set(buffer, uint64(c.health.ExtendedSyndrome))
	prm.HealthBuffer.Rfr.SetBool(buffer, c.health.ResetRequested)
	if at := offset - prm.InitialSeg.HealthBuffer.Offset/8; at >= 0 && at < len(buffer) {
		value = be.Uint32(buffer[at:])
	}
	return value, value != 0
}

// Vanish takes the card off the PCI bus, as a surprise removal does. It reads as all ones,
// ignores writes and forgets all it held. To its peers it is a host that has died.
func (c *Card) Vanish() {
	c.lock()
	defer c.mu.Unlock()
	c.faults.gone = true
	c.reset()
}

// Reappear undoes [Card.Vanish]. The card must be brought up anew.
func (c *Card) Reappear() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.faults.gone = false
}

// Lend returns the card as a function whose Close resets it instead of ending it, as closing a real
// one does. So a program can close its device and open the same card again, one loan at a time.
// That Close reports new violations and leaks as [Card.Close] does, and memory left mapped even after a reset.
func (c *Card) Lend() vfio.Device { return &loan{Card: c} }

type loan struct {
	*Card
	returned bool // guarded by the card's mu
}

func (l *loan) Close() error {
	c := l.Card
	c.lock()
	defer c.mu.Unlock()
	if l.returned || c.closed {
		return nil
	}
	problems := slices.Clone(c.violations)
	if left := c.leftovers(); len(left) > 0 {
		problems = append(problems, fmt.Errorf("emu: left at close: %q", left))
	}
	for _, f := range c.interrupts {
		if err := f.Close(); !errors.Is(err, os.ErrClosed) {
			problems = append(problems, err)
		}
	}
	c.reset()
	c.iommu.remove(0, ^uint64(0))
	l.returned, c.violations, c.windows, c.interrupts, c.pci = true, nil, nil, nil, newConfigSpace(c.profile)
	return errors.Join(problems...)
}
