package main

import (
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/dump"
)

func init() { commands = append(commands, newDecode) }

func newDecode(a *app) *cobra.Command {
	c := &cobra.Command{Use: "decode", Short: "Explain a dump from a log or a capture"}
	var link string
	links := map[string]dump.Link{"ethernet": dump.Ethernet, "eth": dump.Ethernet, "roce": dump.Ethernet, "ib": dump.InfiniBand, "infiniband": dump.InfiniBand}
	packet := decoder(a, "packet", "Explain a RoCEv2 or InfiniBand packet in hexadecimal, and check its ICRC", printPacket,
		func(r io.Reader) ([]*dump.Packet, error) {
			kind, known := links[strings.ToLower(link)]
			if !known {
				return nil, usagef("--link %q is neither ethernet nor ib", link)
			}
			return dump.Packets(r, kind)
		})
	packet.Flags().StringVar(&link, "link", "ethernet", "what the packet is from: ethernet or ib")
	cobra.CheckErr(packet.RegisterFlagCompletionFunc("link", cobra.FixedCompletions([]string{"ethernet", "ib"}, cobra.ShellCompDirectiveNoFileComp)))
	c.AddCommand(packet,
		decoder(a, "cqe", "Explain an error completion, in hexadecimal or as the kernel or libmlx5 prints it", printCompletion, dump.Completions),
		decoder(a, "health", "Explain a firmware health report from the kernel log", printHealth, dump.HealthReports))
	return c
}

// decoder makes a command that reports each thing that parse finds.
func decoder[T any](a *app, name, short string, show func(rowFunc, T), parse func(io.Reader) ([]T, error)) *cobra.Command {
	return &cobra.Command{
		Use:   name + " [FILE]",
		Short: short,
		Long:  short + ".\nIt reads standard input unless a file is named.",
		Args:  cobra.MaximumNArgs(1),
		RunE: func(c *cobra.Command, args []string) error {
			input := a.stdin
			if len(args) > 0 && args[0] != "-" {
				file, err := os.Open(args[0])
				if err != nil {
					return err
				}
				defer file.Close()
				input = file
			} else if isTerminal(input) {
				fmt.Fprintln(a.stderr, "Paste the dump, then press Ctrl-D on a new line.")
			}
			found, err := interruptible(c.Context(), func() ([]T, error) { return parse(input) })
			for i := 0; err == nil && i < len(found); i++ {
				err = a.report(found[i], func(w io.Writer) {
					fmt.Fprint(w, choose(i > 0, "\n", ""))
					printRows(w, func(row rowFunc) { show(row, found[i]) })
				})
			}
			return err
		},
	}
}

func printCompletion(row rowFunc, c dump.Completion) {
	row("Meaning", "%s", c.Meaning)
	row("Request", "%s, at index %d of its queue", c.Operation, c.Counter)
	row("Queue", "%#x (%[1]d)", c.Queue)
	row("Syndrome", "%#02x, vendor %#02x, hardware %#02x of type %#02x", c.Syndrome, c.VendorSyndrome, c.HardwareSyndrome, c.HardwareSyndromeType)
}

func printHealth(row rowFunc, h *dump.Health) {
	row("Meaning", "%s", h.Meaning)
	row("Syndrome", "%#02x", h.Syndrome)
	if h.Fatal != nil {
		row("Fatal", "%s", choose(*h.Fatal, "yes: firmware asks for a reset", "no: firmware asks for no reset"))
	}
	if h.Device != "" {
		row("Device", "%s", h.Device)
	}
	if h.Firmware != "" {
		row("Firmware", "%s", h.Firmware)
	}
	for _, name := range slices.Sorted(maps.Keys(h.Details)) {
		if value := h.Details[name]; name == "time" && value != 0 {
			row(name, "%s", time.Unix(int64(value), 0).UTC().Format(time.RFC3339))
		} else {
			row(name, "%#x", value)
		}
	}
}

func printPacket(row rowFunc, p *dump.Packet) {
	row("Opcode", "%#02x, %s%s", p.Opcode, p.Meaning, choose(p.AckRequest, ", asking for an acknowledgement", ""))
	row("From", "%s", p.Source)
	row("To", "%s, queue pair %#x (%[2]d)", p.Destination, p.DestQP)
	row("PSN", "%d", p.PSN)
	row("P_Key", "%#04x", p.PKey)
	row("Payload", "%d bytes", p.PayloadBytes)
	row("ICRC", "%s, %s", p.ICRC, choose(p.ICRCOK, "right", "WRONG: a card would drop the packet"))
	if p.VCRCOK != nil {
		row("VCRC", "%s", choose(*p.VCRCOK, "right", "WRONG"))
	}
	for _, name := range slices.Sorted(maps.Keys(p.Details)) {
		row(name, "%v", p.Details[name])
	}
}
