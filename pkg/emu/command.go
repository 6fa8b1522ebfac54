package emu

import (
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

type field = prm.Field

// The command queue: mlx5_cmd_layout and mlx5_cmd_prot_block in Linux's include/linux/mlx5/device.h.
const (
	logSlots, logSlotSize = 5, 6
	slotSize              = 1 << logSlotSize

	entryType      = 0x00
	entryInLength  = 0x04
	entryInChain   = 0x08
	entryIn        = 0x10
	entryOut       = 0x20
	entryOutChain  = 0x30
	entryOutLength = 0x38
	entryToken     = 0x3c
	entrySignature = 0x3d
	entryStatus    = 0x3f
	entryData      = 16 // bytes of a message that lie in the entry
	typePCI        = 7

	blockData   = 512
	blockNext   = 560
	blockNumber = 568
	blockToken  = 573
	blockSize   = 576
	blockAlign  = 1024

	maxMessage = 256 << 20
)

// Delivery statuses, from deliv_status_to_str in Linux's cmd.c.
const (
	deliveryToken       = 0x02
	deliveryBlockNumber = 0x03
	deliveryOutPointer  = 0x04
	deliveryInPointer   = 0x05
	deliveryInLength    = 0x07
	deliveryOutLength   = 0x08
	deliveryType        = 0x10
)

// Command statuses.
const (
	badOpcode       = prm.CmdStatBadOpErr
	badParameter    = prm.CmdStatBadParamErr
	badSystemState  = prm.CmdStatBadSysStateErr
	badResource     = prm.CmdStatBadResErr
	resourceBusy    = prm.CmdStatResBusy
	limitExceeded   = prm.CmdStatLimErr
	badState        = prm.CmdStatBadResStateErr
	noResources     = prm.CmdStatNoResErr
	badInputLength  = prm.CmdStatBadInpLenErr
	badOutputLength = prm.CmdStatBadOutpLenErr
	badQPState      = prm.CmdStatBadQPStateErr
)

// Command is a firmware command that has ended.
type Command struct {
	Name    string
	In, Out []byte
	Refusal error // why it failed, in words
}

type command struct {
	slot           int
	due            time.Duration
	entry          [slotSize]byte
	in, out        []byte
	outBlocks      []uint64
	opcode, opMod  uint16
	waitedForPages bool
	fault          *CommandFault // nil until it is decided
}

type refusalError struct {
	status   uint8
	syndrome uint32
	reason   string
}

func (r *refusalError) Error() string { return r.reason }

// refuse makes up a syndrome that is the same for each reason.
func refuse(status uint8, format string, args ...any) *refusalError {
	return &refusalError{status, crc32.ChecksumIEEE([]byte(format)) & mask24, fmt.Sprintf(format, args...)}
}

func (r *refusalError) with(syndrome uint32) *refusalError {
	r.syndrome = syndrome
	return r
}

// need refuses a command unless ok. Handlers pick the first of several with cmp.Or.
func need(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return refuse(badParameter, format, args...)
}

// within refuses a field outside low to high.
func within(f field, b []byte, low, high uint64) error {
	v := f.Get(b)
	return need(low <= v && v <= high, "%s is %d, not from %d to %d", f.Name, v, low, high)
}

// errStalled leaves a command pending until firmware has pages.
var errStalled = errors.New("waiting for pages")

type handler struct {
	in, out prm.Layout
	run     func(*Card, *command) error
}

var handlers = map[uint16]handler{}

func register(opcode uint16, in, out prm.Layout, run func(*Card, *command) error) {
	handlers[opcode] = handler{in, out, run}
}

func (c *Card) ringCommands(slots uint32) {
	switch {
	case c.interfaceState == interfaceDisabled:
		return
	case !c.queueSet || c.now < c.readyAt:
		c.violate("command doorbell before the queue address was set and the initializing bit cleared")
		return
	case slots&c.busySlots != 0:
		c.violate("doorbell for command slots %#x, which firmware still owns", slots&c.busySlots)
	}
	for slot := range 1 << logSlots {
		if (slots&^c.busySlots)>>slot&1 != 0 {
			c.pending = append(c.pending, &command{slot: slot, due: c.now + c.config.CommandLatency})
		}
	}
	c.busySlots |= slots
}

// runFirmware does what goes on even in a manual card.
func (c *Card) runFirmware() (active bool) {
	if c.halted() {
		return false
	}
	c.updateLink()
	if c.config.Manual && c.awaitingEQDoorbell() {
		c.pollEventQueues()
	}
	var due []*command
	c.pending = slices.DeleteFunc(c.pending, func(cmd *command) bool {
		if cmd.due <= c.now {
			due = append(due, cmd)
		}
		return cmd.due <= c.now
	})
	c.random.Shuffle(len(due), func(i, j int) { due[i], due[j] = due[j], due[i] })
	for _, cmd := range due {
		c.runCommand(cmd)
	}
	return len(due) > 0
}

func (c *Card) slotAddress(cmd *command) uint64 { return c.commandQueue + uint64(cmd.slot)*slotSize }

func (c *Card) runCommand(cmd *command) {
	eventsBefore := c.subscriber(prm.EventTypeCmd)
	if !cmd.waitedForPages {
		if !c.dma(c.slotAddress(cmd), cmd.entry[:], fromHost, "command entry") {
			return
		}
		if cmd.entry[entryStatus]&1 == 0 {
			c.violate("doorbell for command slot %d, which was not handed to firmware", cmd.slot)
			c.busySlots &^= 1 << cmd.slot
			return
		}
		if status, problem := c.fetchCommand(cmd); status != 0 {
			c.violate("command in slot %d: %s", cmd.slot, problem)
			c.finishCommand(cmd, status, eventsBefore)
			return
		}
		if c.holdBack(cmd) {
			return
		}
	}
	err := c.executeUnlessRefused(cmd)
	if errors.Is(err, errStalled) {
		cmd.waitedForPages = true
		c.pages.stalled = append(c.pages.stalled, cmd)
		return
	}
	name := prm.CommandName(cmd.opcode)
	if r, ok := errors.AsType[*refusalError](err); ok {
		clear(cmd.out)
		prm.NopOut.Status.Set(cmd.out, uint64(r.status))
		prm.NopOut.Syndrome.Set(cmd.out, uint64(r.syndrome))
		c.refusals = append(c.refusals[max(0, len(c.refusals)+1-maxReports):], fmt.Errorf("emu: %s refused: %w", name, err))
	}
	if c.config.Trace != nil {
		c.config.Trace(Command{name, cmd.in, cmd.out, err})
	}
	copy(cmd.entry[entryOut:][:entryData], cmd.out)
	for i, block := range cmd.outBlocks {
		data := cmd.out[entryData+i*blockData:]
		c.dma(block, data[:min(len(data), blockData)], toHost, "output mailbox")
	}
	c.finishCommand(cmd, 0, eventsBefore)
}

func (c *Card) finishCommand(cmd *command, delivery byte, eventsBefore *eventQueue) {
	c.stats.Commands++
	c.busySlots &^= 1 << cmd.slot
	cmd.entry[entryStatus] = delivery << 1
	cmd.entry[entrySignature] = byte(c.random.Uint32()) // cards do not sign replies either
	c.publish(c.slotAddress(cmd), cmd.entry[:], "command entry")
	// The commands that create and destroy the queue of command events are themselves polled.
	if eq := c.subscriber(prm.EventTypeCmd); eq != nil && eq == eventsBefore {
		var e event
		be.PutUint32(e[eventData:], 1<<cmd.slot)
		c.postEvent(eq, prm.EventTypeCmd, &e)
	}
}

// fetchCommand reads the input and checks both chains. It returns a delivery status.
func (c *Card) fetchCommand(cmd *command) (status byte, problem string) {
	const shortest = 8
	e := cmd.entry[:]
	inLength, outLength := be.Uint32(e[entryInLength:]), be.Uint32(e[entryOutLength:])
	switch {
	case e[entryType] != typePCI:
		return deliveryType, fmt.Sprintf("entry type %d", e[entryType])
	case inLength < shortest || inLength > maxMessage:
		return deliveryInLength, fmt.Sprintf("input length %d", inLength)
	case outLength < shortest || outLength > maxMessage:
		return deliveryOutLength, fmt.Sprintf("output length %d", outLength)
	}
	cmd.in, cmd.out = make([]byte, inLength), make([]byte, outLength)
	copy(cmd.in, e[entryIn:][:entryData])
	cmd.opcode, cmd.opMod = uint16(prm.NopIn.Opcode.Get(cmd.in)), uint16(prm.NopIn.OpMod.Get(cmd.in))
	status, problem = c.walkChain(be.Uint64(e[entryInChain:]), len(cmd.in), e[entryToken], deliveryInPointer, func(i int, _ uint64, data []byte) {
		copy(cmd.in[entryData+i*blockData:], data)
	})
	if status != 0 {
		return status, "input " + problem
	}
	status, problem = c.walkChain(be.Uint64(e[entryOutChain:]), len(cmd.out), e[entryToken], deliveryOutPointer, func(_ int, iova uint64, _ []byte) {
		cmd.outBlocks = append(cmd.outBlocks, iova)
	})
	return status, "output " + problem
}

func (c *Card) walkChain(iova uint64, length int, token, badPointer byte, visit func(int, uint64, []byte)) (status byte, problem string) {
	block := make([]byte, blockSize)
	for i := 0; entryData+i*blockData < length; i++ {
		switch {
		case iova%blockAlign != 0 || iova == 0 || !c.dma(iova, block, fromHost, "mailbox"):
			return badPointer, fmt.Sprintf("mailbox %d at %#x is missing or not aligned to %d", i, iova, blockAlign)
		case be.Uint32(block[blockNumber:]) != uint32(i):
			return deliveryBlockNumber, fmt.Sprintf("mailbox %d has block number %d", i, be.Uint32(block[blockNumber:]))
		case block[blockToken] != token:
			return deliveryToken, fmt.Sprintf("mailbox %d has token %d, and its entry %d", i, block[blockToken], token)
		}
		visit(i, iova, block[:blockData])
		iova = be.Uint64(block[blockNext:])
	}
	return 0, ""
}

func (c *Card) execute(cmd *command) error {
	h, ok := handlers[cmd.opcode]
	switch {
	case !ok:
		return refuse(badOpcode, "no such command")
	case len(cmd.in) < h.in.ByteSize:
		return refuse(badInputLength, "%d bytes of input, not %d", len(cmd.in), h.in.ByteSize)
	case len(cmd.out) < h.out.ByteSize:
		return refuse(badOutputLength, "room for %d bytes of output, not %d", len(cmd.out), h.out.ByteSize)
	}
	for _, reserved := range h.in.ReservedBits {
		for at, end := reserved.Offset, min(reserved.Offset+reserved.Width, 8*len(cmd.in)); at < end; at += 64 {
			if (field{Offset: at, Width: min(64, end-at)}).Bool(cmd.in) {
				return refuse(badParameter, "the reserved field at bit %#x is not zero", reserved.Offset)
			}
		}
	}
	if err := c.checkPhase(cmd.opcode); err != nil {
		return err
	}
	return h.run(c, cmd)
}
