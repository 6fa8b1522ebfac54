package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// app is what all commands share.
type app struct {
	stdin          io.Reader
	stdout, stderr io.Writer

	json          bool
	device, trace string
}

// emulatedNotice goes with whatever was obtained on the emulator.
const emulatedNotice = "This is an emulated card: nothing here was measured on hardware."

// deviceFlags adds the flags of a command, or a group, that opens a card.
func (a *app) deviceFlags(c *cobra.Command) {
	c.PersistentFlags().StringVarP(&a.device, "device", "d", "",
		"PCI address or emu[:PROFILE], then any ,KEY=VALUE settings (default $"+vfio.DeviceVariable+", or the only one ready)")
	cobra.CheckErr(c.RegisterFlagCompletionFunc("device", completeDevice))
	c.PersistentFlags().StringVar(&a.trace, "trace", "", "record every firmware command and reply in `FILE`")
}

// withConfig runs f with the port options that the flags ask for.
func (a *app) withConfig(f func(port.Config) error) (err error) {
	var config port.Config
	config.Card.Logger = slog.New(slog.NewTextHandler(a.stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	if a.trace == "" {
		return blameName(f(config))
	}
	file, err := os.OpenFile(a.trace, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600) // it holds memory keys
	if err != nil {
		return err
	}
	trace := &checkedWriter{to: file}
	config.Card.Trace = trace
	err = blameName(f(config))
	return errors.Join(err, trace.err, file.Close())
}

// checkedWriter keeps the first error of a writer whose user goes on regardless.
type checkedWriter struct {
	to  io.Writer
	err error
}

func (w *checkedWriter) Write(p []byte) (n int, err error) {
	if w.err == nil {
		n, w.err = w.to.Write(p)
	}
	return n, w.err
}

// blameName makes a bad device name a mistake on the command line.
func blameName(err error) error {
	_, badName := errors.AsType[*vfio.NameError](err)
	if _, badSetting := errors.AsType[*vfio.SettingError](err); badName || badSetting {
		return usageError{err}
	}
	return err
}

// withPort opens the device for the length of f.
func (a *app) withPort(ctx context.Context, f func(*port.Port) error) error {
	return a.withConfig(func(config port.Config) error {
		p, err := config.Open(ctx, a.device)
		if err != nil {
			return err
		}
		return errors.Join(f(p), p.Close())
	})
}

// report prints a result: value with --json, and otherwise what text writes.
func (a *app) report(value any, text func(w io.Writer)) error {
	if a.json {
		encoder := json.NewEncoder(a.stdout)
		encoder.SetIndent("", "  ")
		return encoder.Encode(value)
	}
	out := &checkedWriter{to: a.stdout}
	text(out)
	return out.err
}

// printable escapes whatever in outside text a terminal would not show as text.
func printable(text string) string {
	var clean strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if strconv.IsPrint(r) && r != utf8.RuneError {
			clean.WriteRune(r)
		} else {
			clean.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		}
		text = text[size:]
	}
	return clean.String()
}

// printableLines is printable for text whose line ends are ours.
func printableLines(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = printable(line)
	}
	return strings.Join(lines, "\n")
}
