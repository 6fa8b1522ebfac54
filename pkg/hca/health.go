package hca

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

const (
	healthInterval = 250 * time.Millisecond
	// stallAfter is when Linux, which looks every 2 s, calls a still counter stalled.
	stallAfter = 6 * time.Second
)

// Health is firmware's report on itself (struct health_buffer in Linux's include/linux/mlx5/device.h).
type Health struct {
	Gone     bool `json:"gone"`     // the card reads as all ones, so nothing else is known
	Disabled bool `json:"disabled"` // firmware has shut this function's interface
	Stalled  bool `json:"stalled"`  // firmware's heartbeat has stopped

	Syndrome         HealthSyndrome `json:"syndrome"` // 0 if firmware reports no fault
	ExtendedSyndrome uint16         `json:"extended_syndrome"`
	ResetRequested   bool           `json:"reset_requested"`
	Severity         int            `json:"severity"` // a syslog level, or -1 if none is given
	Processor        uint8          `json:"processor"`
	Asserts          [6]uint32      `json:"assert_var"`
	ExitAddress      uint32         `json:"assert_exit_ptr"`
	ReturnAddress    uint32         `json:"assert_callra"`
	Time             uint32         `json:"time"`
	FirmwareWord     uint32         `json:"raw_fw_ver"`
	HardwareID       uint32         `json:"hw_id"`
}

// Fatal reports whether the card can no longer be used, by Linux's rule in
// mlx5_health_check_fatal_sensors. A stall, or a syndrome alone, is not fatal.
func (h Health) Fatal() bool { return h.Gone || h.Disabled || h.ResetRequested && h.Syndrome != 0 }

func (h Health) String() string {
	switch {
	case h.Gone:
		return "the card does not answer on the PCI bus"
	case h.Syndrome != 0:
		return fmt.Sprintf("%v (syndrome %#x, extended syndrome %#x, processor %d, reset requested %t, asserts %#x at %#x from %#x)",
			h.Syndrome, uint8(h.Syndrome), h.ExtendedSyndrome, h.Processor, h.ResetRequested, h.Asserts, h.ExitAddress, h.ReturnAddress)
	case h.Disabled:
		return "firmware has disabled the function"
	case h.Stalled:
		return "firmware's heartbeat has stopped"
	}
	return "healthy"
}

// HealthSyndrome is the kind of fault that firmware reports.
type HealthSyndrome uint8

func (s HealthSyndrome) String() string {
	if meaning, ok := healthSyndromes[s]; ok {
		return meaning
	}
	return "unknown fault"
}

var healthSyndromes = map[HealthSyndrome]string{
	0: "no fault",
	prm.InitialSegHealthSyndromeFWInternalErr:            "firmware internal error",
	prm.InitialSegHealthSyndromeDeadIrisc:                "an internal processor stopped answering",
	prm.InitialSegHealthSyndromeHWFatalErr:               "unrecoverable hardware fault",
	prm.InitialSegHealthSyndromeFWCrcErr:                 "the firmware image fails its checksum",
	prm.InitialSegHealthSyndromeIcmFetchPCIErr:           "the card could not read its pages in host memory",
	prm.InitialSegHealthSyndromeIcmPageErr:               "fault in the card's pages in host memory",
	prm.InitialSegHealthSyndromeAsynchronousEQBufOverrun: "the event queue overran",
	prm.InitialSegHealthSyndromeEQInErr:                  "an event queue failed",
	prm.InitialSegHealthSyndromeEQInv:                    "an event went to a queue that does not exist",
	prm.InitialSegHealthSyndromeFfserErr:                 "a soft error in the card's logic",
	prm.InitialSegHealthSyndromeHighTempErr:              "the card is too hot",
	prm.InitialSegHealthSyndromeIcmPCIPoisonedErr:        "the card read poisoned data from host memory",
}

// HealthError is a fatal health report.
type HealthError struct{ Health Health }

func (e *HealthError) Error() string {
	return fmt.Sprintf("the card has failed: %v; close it and open it again", e.Health)
}

type healthMonitor struct {
	latest atomic.Pointer[Health]
	quiet  atomic.Bool
}

// Health returns the latest report, which is under a second old while the card is up.
func (d *Device) Health() Health { return *d.health.latest.Load() }

func (d *Device) readHealth() Health {
	buffer := make([]byte, prm.HealthBuffer.ByteSize)
	for at := 0; at < len(buffer); at += 4 {
		binary.BigEndian.PutUint32(buffer[at:], d.function.ReadRegister(prm.InitialSeg.HealthBuffer.Offset/8+at))
	}
	h := decodeHealth(buffer)
	// The header gives the state two bits; Linux reads three, and both fatal states are odd.
	state := d.register(prm.InitialSeg.NICInterface)
	h.Disabled = !h.Gone && (state == prm.InitialSegNICInterfaceDisabled || state == prm.InitialSegNICInterfaceSwReset&3)
	return h
}

func decodeHealth(buffer []byte) Health {
	if prm.HealthBuffer.FWVersion.Get(buffer) == 0xffffffff {
		return Health{Gone: true, Severity: -1}
	}
	h := Health{
		Syndrome:         HealthSyndrome(prm.HealthBuffer.Synd.Get(buffer)),
		ExtendedSyndrome: uint16(prm.HealthBuffer.ExtSynd.Get(buffer)),
		ResetRequested:   prm.HealthBuffer.Rfr.Bool(buffer),
		Severity:         -1,
		Processor:        uint8(prm.HealthBuffer.IriscIndex.Get(buffer)),
		ExitAddress:      prm.HealthBuffer.AssertExistptr.Uint32(buffer),
		ReturnAddress:    prm.HealthBuffer.AssertCallra.Uint32(buffer),
		Time:             prm.HealthBuffer.Time.Uint32(buffer),
		FirmwareWord:     prm.HealthBuffer.FWVersion.Uint32(buffer),
		HardwareID:       prm.HealthBuffer.HWID.Uint32(buffer),
	}
	if prm.HealthBuffer.Valid.Bool(buffer) {
		h.Severity = prm.HealthBuffer.Severity.Int(buffer)
	}
	for i := range h.Asserts {
		h.Asserts[i] = binary.BigEndian.Uint32(buffer[4*i:])
	}
	return h
}

// failIfUnhealthy looks for a fatal report without waiting for the next poll.
func (d *Device) failIfUnhealthy() {
	if h := d.readHealth(); h.Fatal() && !d.health.quiet.Load() {
		d.health.latest.Store(&h)
		d.fail(&HealthError{h})
	}
}

// watchHealth polls until the card closes or fails.
func (d *Device) watchHealth() {
	ticker := time.NewTicker(healthInterval)
	defer ticker.Stop()
	beat, beatAt := d.register(prm.InitialSeg.HealthCounter), time.Now()
	for {
		select {
		case <-ticker.C:
		case <-d.Done():
			return
		}
		if now := d.register(prm.InitialSeg.HealthCounter); now != beat {
			beat, beatAt = now, time.Now()
		}
		h := d.readHealth()
		h.Stalled = time.Since(beatAt) > stallAfter
		if d.health.quiet.Load() {
			return
		}
		if before := d.health.latest.Swap(&h); h.Fatal() {
			d.fail(&HealthError{h})
			return
		} else if h.Syndrome != before.Syndrome || h.Stalled != before.Stalled {
			d.log.Warn("firmware's health has changed", "device", d.info.Name, "report", h)
		}
	}
}
