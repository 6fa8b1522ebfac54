package main

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/vfio"
)

func init() { commands = append(commands, emuCommand) }

func emuCommand(a *app) *cobra.Command {
	var socket, device string
	c := &cobra.Command{
		Use:   "emu --socket PATH",
		Short: "Serve an emulated card to a virtual machine",
		Long: `Serve an emulated card to one virtual machine over vfio-user, until the machine stops.
The exit status is 1 if its driver did anything that a card leaves undefined.`,
		Args: cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) error {
			if socket == "" {
				return usagef("--socket must say where to listen")
			}
			config, err := emulatorConfig(device)
			if err != nil {
				return usageError{err}
			}
			return a.serveEmulator(c.Context(), config, socket)
		},
	}
	c.Flags().StringVar(&socket, "socket", "", "listen on the unix socket `PATH`")
	c.Flags().StringVarP(&device, "device", "d", "emu", "emu[:PROFILE], then any of ,lan=DIR ,loss=SHARE ,mac=MAC ,seed=N")
	c.Flags().StringVar(&a.trace, "trace", "", "record every firmware command and reply in `FILE`")
	return c
}

func emulatorConfig(device string) (emu.Config, error) {
	name, err := vfio.ParseName(device)
	if err != nil {
		return emu.Config{}, err
	}
	if name.Kind == "" {
		return emu.Config{}, fmt.Errorf("%q is not an emulated card, such as emu:cx6dx", device)
	}
	return emu.ParseConfig(name)
}

func (a *app) serveEmulator(ctx context.Context, config emu.Config, socket string) (err error) {
	if a.trace != "" {
		file, openErr := os.OpenFile(a.trace, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
		if openErr != nil {
			return openErr
		}
		trace := &checkedWriter{to: file}
		config.Trace = traceCommands(json.NewEncoder(trace))
		defer func() { err = errors.Join(err, trace.err, file.Close()) }()
	}
	card, err := emu.New(config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, card.Close()) }()

	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket, Net: "unix"})
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	fmt.Fprintf(a.stderr, "Serving %s on %s.\n", card.Info().Name, printable(socket))
	conn, err := listener.AcceptUnix()
	listener.Close()
	switch {
	case err == nil:
		return card.Serve(ctx, conn)
	case errors.Is(err, net.ErrClosed): // by a signal, before any machine came
		return nil
	}
	return err
}

func traceCommands(lines *json.Encoder) func(emu.Command) {
	return func(c emu.Command) {
		line := struct {
			Command string `json:"command"`
			In      string `json:"in"`
			Out     string `json:"out"`
			Refused string `json:"refused,omitempty"`
		}{Command: c.Name, In: hex.EncodeToString(c.In), Out: hex.EncodeToString(c.Out)}
		if c.Refusal != nil {
			line.Refused = c.Refusal.Error()
		}
		_ = lines.Encode(line) // the writer keeps its error
	}
}
