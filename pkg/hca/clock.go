package hca

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

// The clocks of struct mlx5_init_seg in Linux's include/linux/mlx5/device.h, high word first.
const (
	freeRunningClock = 0x1000
	realTimeClock    = 0x1040
)

// Clock is the counter with which the card stamps received frames. It says nothing of the time of day.
type Clock struct {
	// Hertz is how fast it is meant to tick, or 0 if the card does not say.
	Hertz uint64

	device   *Device
	realTime bool // it counts seconds and nanoseconds, since the card has no other for frames
}

// Clock returns the card's clock.
func (d *Device) Clock() Clock {
	general := d.caps.general
	if prm.CmdHCACap.RQTsFormat.Get(general) == prm.TimestampFormatCapRealTime {
		return Clock{1e9, d, true}
	}
	return Clock{1000 * cmp.Or(prm.CmdHCACap.DeviceFrequencyKhz.Get(general), 1000*prm.CmdHCACap.DeviceFrequencyMhz.Get(general)), d, false}
}

// Ticks converts the timestamp in a completion.
func (c Clock) Ticks(timestamp uint64) uint64 {
	if c.realTime {
		return timestamp>>32*1e9 + timestamp&0xffffffff
	}
	return timestamp
}

// Now reads the clock's registers, as mlx5_read_time does in Linux's mlx5/core/lib/clock.c.
func (c Clock) Now() (ticks uint64) {
	offset, read := freeRunningClock, c.device.function.ReadRegister
	if c.realTime {
		offset = realTimeClock
	}
	before, low, high := read(offset), read(offset+4), read(offset)
	if high != before {
		low = read(offset + 4)
	}
	return c.Ticks(uint64(high)<<32 | uint64(low))
}
