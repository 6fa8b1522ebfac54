// Package selftest exercises a card against itself and checks the data. It needs one
// function and no peer, and is what "hcactl selftest" runs.
package selftest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

// Status is how a check ended.
type Status string

// The kinds of Status. A check is skipped if the card lacks what it tests.
const (
	Pass Status = "pass"
	Fail Status = "fail"
	Skip Status = "skip"
)

// Check is one result.
type Check struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
}

// Report is all of them.
type Report struct {
	OK       bool    `json:"ok"`
	Emulated bool    `json:"emulated"`
	Checks   []Check `json:"checks"`
}

// patience bounds each check. On a working card one takes milliseconds.
const patience = 20 * time.Second

// check tests one feature, and says what it saw. A *lackError skips it.
type check struct {
	name string
	run  func(*bench) (detail string, err error)
}

var checks = []check{
	{"commands", concurrentCommands},
	{"send", send},
	{"send with immediate", sendImmediate},
	{"send with invalidate", sendInvalidate},
	{"write", write},
	{"write with immediate", writeImmediate},
	{"read", read},
	{"inline data", inline},
	{"gather and scatter", gatherScatter},
	{"fence", fence},
	{"fetch-add", fetchAdd},
	{"compare-swap", compareSwap},
	{"masked atomics, 4 bytes", masked32},
	{"masked atomics, 8 bytes", masked64},
	{"selective signalling", selectiveSignalling},
	{"own memory", ownMemory},
	{"datagrams", datagrams},
	{"shared receive queue", sharedReceives},
	{"128-byte completions", wideCompletions},
	{"interrupts", interrupts},
	{"wrong key and reset", wrongKey},
	{"flush on close", flushOnClose},
	{"Ethernet frames", ethernetFrames},
	{"Ethernet packed formats", ethernetFormats},
	{"Ethernet steering", ethernetSteering},
	{"Ethernet offloads", ethernetOffloads},
	{"health", health},
}

// Run opens a port, runs every check, closes the port and checks that nothing is
// left. It passes each result to progress, unless that is nil. The error is that of
// the first check that failed.
func Run(ctx context.Context, open func(context.Context) (*port.Port, error), progress func(Check)) (Report, error) {
	var (
		report Report
		first  error
	)
	record := func(name, detail string, err error) {
		c := Check{name, Pass, detail}
		if _, lacking := errors.AsType[*lackError](err); lacking {
			c.Status, c.Detail = Skip, err.Error()
		} else if err != nil {
			if c.Status, c.Detail = Fail, err.Error(); first == nil {
				first = fmt.Errorf("%s: %w", name, err)
			}
		}
		if report.Checks = append(report.Checks, c); progress != nil {
			progress(c)
		}
	}

	p, err := open(ctx)
	if err != nil {
		record("bring-up", "", err)
		return report, first
	}
	device, info := p.Device(), p.Device().Info()
	report.Emulated = info.Emulated
	record("bring-up", fmt.Sprintf("%s, %s, firmware %s", info.Name, info.Model, info.Firmware), nil)
	record("link", "up", awaitLink(ctx, device))
	for _, c := range checks {
		if cause := cmp.Or(device.Err(), context.Cause(ctx)); cause != nil {
			if first == nil { // or a run that was cut short would pass
				record(c.name, "", fmt.Errorf("not run: %w", cause))
			}
			break
		}
		detail, err := runCheck(ctx, p, c)
		record(c.name, detail, err)
	}
	detail, err := closeAndCount(p)
	record("nothing leaked", detail, err)
	report.OK = first == nil
	return report, first
}

// lackError skips a check.
type lackError struct{ what string }

func (e *lackError) Error() string { return e.what }

func lacks(feature string) error { return &lackError{"the card lacks " + feature} }

func awaitLink(ctx context.Context, device *hca.Device) error {
	waiting, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	err := device.WaitLink(waiting)
	if errors.Is(err, hca.ErrLinkDown) && ctx.Err() == nil {
		return &lackError{"down; if the card then cannot reach itself, connect a cable"}
	}
	return err
}

// closeAndCount closes the port and looks at what the device still holds.
func closeAndCount(p *port.Port) (string, error) {
	before := p.Device().Usage()
	// Closing a card that has failed succeeds, but shows nothing of how firmware shuts down.
	if err := errors.Join(p.Device().Err(), p.Close()); err != nil {
		return "", err
	}
	if after := p.Device().Usage(); len(after.Objects) > 0 || after.Mappings > 0 || after.PinnedBytes > 0 || after.FirmwarePages > 0 {
		return "", fmt.Errorf("still held after closing: %+v", after)
	}
	return fmt.Sprintf("firmware returned %d pages; %d mappings and %d MiB released; no object is left",
		before.FirmwarePages, before.Mappings, before.PinnedBytes>>20), nil
}
