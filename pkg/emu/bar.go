package emu

import "time"

// The initialization segment: struct mlx5_init_seg in Linux's include/linux/mlx5/device.h.
const (
	regFirmware        = 0x00
	regInterface       = 0x04
	regQueueHigh       = 0x10
	regQueueLow        = 0x14
	regCommandDoorbell = 0x18
	regInitializing    = 0x1fc
	regHealthFirmware  = 0x230
	regHealthHardware  = 0x234
	regTimerHigh       = 0x1000
	regTimerLow        = 0x1004
	regHealthCounter   = 0x1010

	interfaceRevision = 5
	interfaceDisabled = 1
	interfaceReset    = 7

	firstUARPage = 0x10 // below lie the initialization segment and the MSI-X tables
)

// How long the initializing bit stays set.
const (
	bootTime      = 10 * time.Millisecond
	queueInitTime = time.Millisecond
)

// ReadRegister implements [vfio.Device].
func (c *Card) ReadRegister(offset int) uint32 {
	var word [4]byte
	c.readBAR(offset, word[:])
	return be.Uint32(word[:])
}

// WriteRegister implements [vfio.Device].
func (c *Card) WriteRegister(offset int, value uint32) {
	var word [4]byte
	be.PutUint32(word[:], value)
	c.writeBAR(offset, word[:])
}

func (c *Card) decodes(offset, size int) bool {
	switch {
	case c.closed, c.faults.gone:
	case !c.pci.enabled(memorySpace):
		c.violate("access to BAR offset %#x with memory decoding off", offset)
	case offset < 0 || offset > c.profile.barSize-size || size == 0 || offset%size != 0:
		c.violate("access of %d bytes at BAR offset %#x is misaligned or out of range", size, offset)
	default:
		return true
	}
	return false
}

func (c *Card) readBAR(offset int, p []byte) {
	c.lock()
	defer c.mu.Unlock()
	c.stats.RegisterReads++
	for i := range p {
		p[i] = 0xff
	}
	switch {
	case !c.decodes(offset, len(p)):
	case offset == regCommandDoorbell || offset >= firstUARPage*cardPage:
		c.violate("read of the doorbell at BAR offset %#x", offset)
	case len(p) <= 4: // Linux reads the bytes of the health buffer singly
		var word [4]byte
		be.PutUint32(word[:], c.register(offset&^3))
		copy(p, word[offset&3:])
	default:
		c.violate("read of %d bytes at BAR offset %#x", len(p), offset)
	}
}

func (c *Card) register(offset int) uint32 {
	if value, changed := c.ailingRegister(offset); changed {
		return value
	}
	version := c.profile.firmware
	switch offset {
	case regFirmware:
		return version[1]<<16 | version[0]
	case regInterface:
		return interfaceRevision<<16 | version[2]
	case regQueueHigh:
		return uint32(c.commandQueue >> 32)
	case regQueueLow:
		return uint32(c.commandQueue) | c.interfaceState<<8 | logSlots<<4 | logSlotSize
	case regInitializing:
		if c.now < c.readyAt {
			return 1 << 31
		}
	case regHealthFirmware:
		return version[0]<<24 | version[1]<<16 | version[2]
	case regHealthHardware:
		return c.profile.hardwareID
	case regTimerHigh:
		return uint32(c.ticks() >> 32)
	case regTimerLow:
		return uint32(c.ticks())
	case regHealthCounter:
		return uint32(c.now/(100*time.Microsecond)) & mask24
	}
	return 0
}

// ticks reads the free-running clock.
func (c *Card) ticks() uint64 {
	whole, part := uint64(c.now/time.Millisecond), uint64(c.now%time.Millisecond)
	return whole*c.profile.clockKHz + part*c.profile.clockKHz/uint64(time.Millisecond)
}

func (c *Card) writeBAR(offset int, p []byte) {
	c.lock()
	defer c.mu.Unlock()
	c.stats.RegisterWrites++
	switch {
	case !c.decodes(offset, len(p)):
	case offset >= firstUARPage*cardPage:
		c.writeUAR(offset, p)
	case len(p) != 4:
		c.violate("write of %d bytes at BAR offset %#x", len(p), offset)
	case offset == regQueueHigh:
		c.commandQueue, c.queueHighWritten, c.queueSet = uint64(be.Uint32(p))<<32, true, false
	case offset == regQueueLow:
		c.writeQueueLow(be.Uint32(p))
	case offset == regCommandDoorbell:
		c.ringCommands(be.Uint32(p))
	default:
		c.violate("write to BAR offset %#x, which is no register", offset)
	}
	signal(c.wake)
}

func (c *Card) writeQueueLow(value uint32) {
	address := value &^ (cardPage - 1)
	switch state := value >> 8 & 7; {
	case state == interfaceReset:
		c.violate("interface state 7 resets every function of the card")
	case state == interfaceDisabled:
		c.disableInterface(address)
	case state != 0 || value&0x800 != 0:
		c.violate("command queue address %#x is not aligned to 4 KiB", value)
	case !c.queueHighWritten:
		c.violate("the low word of the command queue address was written before the high one")
	case c.now < c.readyAt:
		c.violate("the command queue address was written while firmware was initializing")
	default:
		c.commandQueue |= uint64(address)
		c.queueHighWritten, c.queueSet, c.interfaceState, c.readyAt = false, true, 0, c.now+queueInitTime
	}
}

// disableInterface ends a fast teardown, after which firmware holds nothing.
func (c *Card) disableInterface(address uint32) {
	if c.phase != tearingDownFast || address != uint32(c.commandQueue) {
		c.violate("the interface was disabled outside a fast teardown, or without keeping the queue address")
	}
	queue := c.commandQueue
	c.powerOn()
	c.commandQueue, c.interfaceState, c.readyAt = queue, interfaceDisabled, 0
}
