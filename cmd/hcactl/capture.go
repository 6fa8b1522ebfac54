package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"
	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

func init() { commands = append(commands, newCapture) }

type capture struct {
	*app
	path, filter     string
	count            uint64
	duration         time.Duration
	snapshot, buffer uint16
	ownOnly          bool

	Frames uint64     `json:"frames"`
	Bytes  uint64     `json:"bytes"`
	Drops  *eth.Drops `json:"drops"` // nil if the card had no counters to spare

	Emulated bool `json:"emulated"`
}

func newCapture(a *app) *cobra.Command {
	o := &capture{app: a}
	c := &cobra.Command{
		Use:   "capture --write FILE [FILTER...]",
		Short: "Write received Ethernet frames as pcapng",
		Long: `Write received Ethernet frames as pcapng, until --count, --duration or Ctrl-C.

The card applies the filter, which is written as for tcpdump:
  arp, ip, ip6, tcp, udp, icmp, icmp6, broadcast, multicast
  vlan ID, proto NUMBER, ether proto NUMBER, ether dst MAC
  [src|dst] host ADDRESS, [src|dst] net PREFIX, [src|dst] port NUMBER
joined by "and" and "or".`,
		Example: "  hcactl capture -w dns.pcapng udp port 53\n  hcactl capture -w - | wireshark -k -i -",
		RunE: func(c *cobra.Command, args []string) error {
			o.filter = strings.Join(args, " ")
			rules, err := eth.ParseRules(o.filter)
			switch {
			case err != nil:
				return usageError{err}
			case o.path == "":
				return usagef("give --write FILE, or --write - for standard output")
			case o.duration < 0 || o.buffer == 0 || o.buffer > eth.MaxBuffer>>20:
				return usagef("--duration cannot be negative, and --buffer is from 1 to %d", eth.MaxBuffer>>20)
			}
			if o.filter == "" {
				rules = nil
			}
			return a.withPort(c.Context(), func(p *port.Port) error { return o.run(c.Context(), p, rules) })
		},
	}
	flags := c.Flags()
	flags.StringVarP(&o.path, "write", "w", "", "write to `FILE`, or with - to standard output")
	flags.Uint64VarP(&o.count, "count", "c", 0, "stop after this many frames")
	flags.DurationVar(&o.duration, "duration", 0, "stop after this long")
	flags.Uint16VarP(&o.snapshot, "snapshot-length", "s", 0, "keep only so many bytes of each frame")
	flags.Uint16VarP(&o.buffer, "buffer", "B", 16, "`MiB` of memory in which frames wait to be written")
	flags.BoolVarP(&o.ownOnly, "no-promiscuous-mode", "p", false, "do not ask the port for other stations' frames")
	a.deviceFlags(c)
	return c
}

func (o *capture) run(ctx context.Context, p *port.Port, rules []eth.Rule) (err error) {
	raw, err := p.Ethernet()
	if err != nil {
		return err
	}
	r, err := raw.NewReceiver(ctx, eth.ReceiverConfig{Rules: rules, Promiscuous: !o.ownOnly, Buffer: int(o.buffer) << 20, Timestamps: true})
	if err != nil {
		return err
	}
	if err := p.Device().WaitLink(ctx); err != nil {
		return err
	}
	out, reporter := o.stdout, *o.app
	if o.path == "-" {
		reporter.stdout = o.stderr
	} else {
		file, openErr := os.OpenFile(o.path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600) // it holds others' traffic
		if openErr != nil {
			return openErr
		}
		defer func() { err = errors.Join(err, file.Close()) }()
		out = file
	}
	info := p.Device().Info()
	link := pcapgo.NgInterface{Name: info.Name, Description: info.Model, Filter: o.filter, LinkType: layers.LinkTypeEthernet, SnapLength: uint32(o.snapshot), TimestampResolution: 9}
	if o.Emulated = info.Emulated; o.Emulated {
		link.Comment = emulatedNotice
	}
	w, err := pcapgo.NewNgWriterInterface(out, link, pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{Application: "hcactl"}})
	if err != nil {
		return err
	}
	fmt.Fprintf(o.stderr, "capturing on %s, whose address is %v\n", info.Name, raw.MAC())
	start := time.Now()
	if err := errors.Join(o.copyFrames(ctx, r, w), w.Flush()); err != nil {
		return err
	}
	now, dropped := time.Now(), "drops were not counted"
	statistics := pcapgo.NgInterfaceStatistics{LastUpdate: now, StartTime: start, EndTime: now, PacketsReceived: pcapgo.NgNoValue64, PacketsDropped: pcapgo.NgNoValue64}
	drops, err := r.Drops(context.WithoutCancel(ctx))
	if err == nil {
		count := drops.NoRoom + drops.Damaged
		o.Drops, dropped = &drops, fmt.Sprint(count, " dropped")
		statistics.PacketsReceived, statistics.PacketsDropped = o.Frames+count, count
	} else if !hca.Refused(err) {
		return err
	}
	return errors.Join(w.WriteInterfaceStats(0, statistics), w.Flush(), reporter.report(o, func(w io.Writer) {
		fmt.Fprintf(w, "%d frames captured, %d bytes; %s\n", o.Frames, o.Bytes, dropped)
		if drops.NoRoom > 0 {
			fmt.Fprintln(w, "To drop fewer, raise --buffer, lower --snapshot-length or narrow the filter.")
		}
		if o.Emulated {
			fmt.Fprintln(w, emulatedNotice)
		}
	}))
}

// copyFrames returns nil when it is told to stop.
func (o *capture) copyFrames(ctx context.Context, r *eth.Receiver, w *pcapgo.NgWriter) error {
	if o.duration > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, o.duration)
		defer cancel()
	}
	frames := make([][]byte, eth.MaxBatch)
	for ctx.Err() == nil && (o.count == 0 || o.Frames < o.count) {
		if o.count != 0 {
			frames = frames[:min(uint64(len(frames)), o.count-o.Frames)]
		}
		n, err := r.Receive(frames)
		if n == 0 && err == nil {
			if err := w.Flush(); err != nil { // so that a reader of the pipe keeps up
				return err
			}
			n, err = r.Wait(ctx, frames)
		}
		if err != nil && ctx.Err() == nil {
			return err
		}
		for i, frame := range frames[:n] {
			info := gopacket.CaptureInfo{Timestamp: r.Info(i).Time, Length: len(frame), CaptureLength: len(frame)}
			if o.snapshot != 0 {
				info.CaptureLength = min(len(frame), int(o.snapshot))
			}
			if err := w.WritePacket(info, frame[:info.CaptureLength]); err != nil {
				return err
			}
			o.Frames, o.Bytes = o.Frames+1, o.Bytes+uint64(len(frame))
		}
	}
	return nil
}
