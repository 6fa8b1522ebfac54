package hca

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/mlx5/mlx5/internal/prm"
)

var (
	// ErrClosed is returned by whatever has been closed, or stands on something that has.
	ErrClosed error = closedError{}
	// ErrOtherDevice is returned for combining things that belong to different cards.
	ErrOtherDevice = errors.New("it belongs to another device")
	// ErrTimeout is wrapped by the error for firmware that does not answer in time.
	ErrTimeout = errors.New("firmware did not answer in time")
)

type closedError struct{}

func (closedError) Error() string { return "closed" }
func (closedError) Unwrap() error { return fs.ErrClosed }

// UnsupportedError is a feature that the card or this driver lacks. It matches [errors.ErrUnsupported].
type UnsupportedError struct{ Feature string }

func (e *UnsupportedError) Error() string { return e.Feature + " is not supported" }

// Unwrap returns [errors.ErrUnsupported].
func (*UnsupportedError) Unwrap() error { return errors.ErrUnsupported }

// LimitError is a size, count or setting outside its range.
type LimitError struct {
	What            string
	Value, Min, Max int64
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("%s is %d, and must be from %d to %d", e.What, e.Value, e.Min, e.Max)
}

// CheckLimit returns a [*LimitError] unless least <= value <= most.
func CheckLimit[N ~int | ~int64 | ~uint8 | ~uint16 | ~uint32](what string, value, least, most N) error {
	if value < least || value > most {
		return &LimitError{what, int64(value), int64(least), int64(most)}
	}
	return nil
}

// CommandError is a firmware command that did not succeed.
type CommandError struct {
	Opcode, Modifier uint16
	Status           Status // not 0 if firmware refused the command
	Syndrome         uint32 // firmware's reason, which only its vendor can decode in full
	Delivery         uint8  // not 0 if firmware could not read the command
	Err              error  // not nil if there was no answer
}

func (e *CommandError) Error() string {
	name := fmt.Sprintf("%s (op_mod %d)", prm.CommandName(e.Opcode), e.Modifier)
	switch {
	case e.Err != nil:
		return fmt.Sprintf("%s: no status or syndrome: %v", name, e.Err)
	case e.Delivery != 0:
		return fmt.Sprintf("%s was not delivered: %s (delivery status %#x)", name, deliveryFaults[e.Delivery], e.Delivery)
	}
	text := fmt.Sprintf("%s failed: %v (status %#x, syndrome %#x)", name, e.Status, uint8(e.Status), e.Syndrome)
	if cause, ok := knownSyndromes[e.Syndrome]; ok {
		return text + ": " + cause
	}
	if remedy := statuses[e.Status].remedy; remedy != "" {
		return text + "; " + remedy
	}
	return text
}

// Unwrap returns Err.
func (e *CommandError) Unwrap() error { return e.Err }

// Refused reports whether err is firmware's refusal of a command, after which the card works on.
func Refused(err error) bool {
	e, ok := errors.AsType[*CommandError](err)
	return ok && e.Status != 0 && !errors.As(err, new(fatalError))
}

// fatalError marks a command's error that has failed the card, even if it is a refusal.
type fatalError struct{ error }

func (e fatalError) Unwrap() error { return e.error }

func unlessRefused(err error) error {
	if Refused(err) {
		return nil
	}
	return err
}

// Status is firmware's verdict on a command. 0 is success.
type Status uint8

func (s Status) String() string {
	if known, ok := statuses[s]; ok {
		return known.meaning
	}
	return "unknown status"
}

const (
	closeSome  = "close queues or regions that are no longer needed"
	sendATrace = "record a trace (hcactl selftest --trace FILE) and report it"
)

var statuses = map[Status]struct{ meaning, remedy string }{
	prm.CmdStatOk:                 {"success", ""},
	prm.CmdStatIntErr:             {"internal error", "open the card again, and update its firmware if this recurs"},
	prm.CmdStatBadOpErr:           {"operation not supported", "this function or its firmware lacks the feature"},
	prm.CmdStatBadParamErr:        {"bad parameter", sendATrace},
	prm.CmdStatBadSysStateErr:     {"the card is in the wrong state", "open the card again"},
	prm.CmdStatBadResErr:          {"no such resource, or none left", closeSome},
	prm.CmdStatResBusy:            {"resource busy", "try again"},
	prm.CmdStatNotReady:           {"firmware is not ready", "try again"},
	prm.CmdStatLimErr:             {"limit exceeded", closeSome},
	prm.CmdStatBadResStateErr:     {"the resource is in the wrong state", sendATrace},
	prm.CmdStatIxErr:              {"bad index", sendATrace},
	prm.CmdStatNoResErr:           {"out of resources", closeSome + ", or raise the locked-memory limit"},
	prm.CmdStatBadQPStateErr:      {"the queue pair is in the wrong state", "reset it"},
	prm.CmdStatBadPktErr:          {"bad management packet", ""},
	prm.CmdStatBadSizeOutsCqesErr: {"too many completions outstanding", ""},
	prm.CmdStatBadInpLenErr:       {"bad input length", sendATrace},
	prm.CmdStatBadOutpLenErr:      {"bad output length", sendATrace},
}

// deliveryFaults has the values of MLX5_CMD_DELIVERY_STAT_* in Linux's mlx5/core/cmd.c.
var deliveryFaults = map[uint8]string{
	0x01: "wrong signature",
	0x02: "wrong token",
	0x03: "wrong block number",
	0x04: "misaligned output",
	0x05: "misaligned input",
	0x06: "firmware fault",
	0x07: "wrong input length",
	0x08: "wrong output length",
	0x09: "a reserved field is set",
	0x10: "wrong entry type",
}

// knownSyndromes are those whose cause public bug reports establish.
var knownSyndromes = map[uint32]string{
	0x537801: "a capability was set above its maximum",
	0x48b5c0: "this kind of queue pair is not allowed on a RoCE port",
	0x65b500: "the card has no more queue pairs; " + closeSome,
	0x7ea02d: "no queue pair has this number",
	0x03bf6f: "the key's list of pages is empty",
	0x7e1580: "the flow group enables outer headers but masks none",
	0x17faa8: "the flow group masks inner headers without enabling them",
	0x3ad328: "the rule matches bits outside its group's mask",
}
