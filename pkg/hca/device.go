// Package hca drives a ConnectX card, from ConnectX-4 on: bring-up, firmware
// commands and pages, events, health, the link, protection domains and memory.
//
// Most applications open a card through package port and come here for [Region],
// [Span] and [Remote]. [Object], [Buffer] and [Device.Exec] are for those who
// build new kinds of queue.
//
// Every call is safe from any goroutine, and none waits on firmware for longer
// than [Config.CommandTimeout].
package hca

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// Config holds the options of [Open]. The zero value is a good one.
type Config struct {
	// CommandTimeout is how long firmware may take over a command before the card
	// counts as failed. The default is the card's own figure, or else a minute.
	CommandTimeout time.Duration
	// Trace receives every firmware command with its reply, as one [TraceRecord] a line.
	Trace io.Writer
	// Logger hears of link changes and of health reports. The default discards them.
	Logger *slog.Logger
}

// Device is a card that is up.
//
//	Open ──> up ──> Close ──> closed
//	          └──> failed ──> Close ──> closed
//
// A card fails on a fatal health report, a command that times out or an object
// that firmware will not destroy. Its DMA is then stopped, every request in
// flight is flushed, and every call returns the cause. Opening it again recovers.
type Device struct {
	function vfio.Device
	log      *slog.Logger
	info     Info
	caps     Capabilities

	dma      *mapper
	buffers  *bufferPool
	commands *commandQueue
	pages    *firmwarePages
	events   *events
	uars     uarPool
	link     link
	health   healthMonitor
	objects  objectTree
	regions  sync.Map // LocalKey to *Region
	fills    [64]Fill

	counterSet *Object
	counters   counterRegister
	features   featureMasks

	life        context.Context // ends, with the cause, once the card does no more DMA
	end         context.CancelCauseFunc
	logsFailure atomic.Bool // unless the caller of Open or Abort has the cause
	failOnce    sync.Once
	failing     sync.RWMutex // keeps commands from a function that is being reset
	workers     sync.WaitGroup
	close       func() error
}

// Open brings the card up. It takes over function, and closes it on failure.
func Open(ctx context.Context, function vfio.Device, config Config) (*Device, error) {
	d := &Device{function: function, log: config.Logger, dma: newMapper(function)}
	if d.log == nil {
		d.log = slog.New(slog.DiscardHandler)
	}
	d.life, d.end = context.WithCancelCause(context.Background())
	d.buffers = &bufferPool{dma: d.dma}
	d.pages = newFirmwarePages(d)
	d.close = sync.OnceValue(d.tearDown)

	err := error(&UnsupportedError{Feature: "this processor"})
	if mmio.Supported {
		err = d.bringUp(ctx, config)
	}
	if err != nil {
		// Firmware may be in the middle of a step that it would not let us undo.
		d.fail(err)
		return nil, errors.Join(fmt.Errorf("bringing up %s: %w", function.Info().Name, err), d.Close())
	}
	d.logsFailure.Store(true)
	return d, nil
}

// Close closes everything made on the card, takes back firmware's pages and
// releases the function. It is safe twice, and from any goroutine.
func (d *Device) Close() error { return d.close() }

// Abort fails the card with a cause: it resets the function and waits for no firmware
// command. Nor does Close afterwards, which must still be called.
func (d *Device) Abort(cause error) {
	d.logsFailure.Store(false)
	d.fail(cmp.Or(cause, context.Canceled))
}

// Done returns a channel that is closed when the card has failed or been closed.
func (d *Device) Done() <-chan struct{} { return d.life.Done() }

// Err returns nil while the card is up, and afterwards [ErrClosed] or why it failed.
func (d *Device) Err() error { return context.Cause(d.life) }

// Usage is what a device holds at one moment.
type Usage struct {
	Objects       map[string]int `json:"objects"` // in firmware, by kind
	Mappings      int            `json:"dma_mappings"`
	PinnedBytes   int64          `json:"pinned_bytes"`
	FirmwarePages int            `json:"firmware_pages"` // of 4 KiB, lent to firmware
}

// Usage reports what the device holds. After a successful Close, that is nothing.
func (d *Device) Usage() Usage {
	u := Usage{Objects: d.objects.count(), FirmwarePages: d.pages.count()}
	u.Mappings, u.PinnedBytes = d.dma.usage()
	return u
}

// fail stops the card's DMA and then ends everything that waits on it. Memory
// stays in place until Close.
func (d *Device) fail(cause error) {
	d.failOnce.Do(func() {
		d.health.quiet.Store(true) // keep the report from before the reset
		if d.logsFailure.Load() {
			d.log.Error("the card has failed", "device", d.info.Name, "cause", cause)
		}
		// Either step ends DMA, and both fail only if the card is gone, which ends it too.
		d.failing.Lock()
		_ = d.setBusMaster(false)
		_ = d.function.Reset()
		d.end(cause)
		d.failing.Unlock()
		d.objects.stopAll(cause)
	})
}
