package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func init() { commands = append(commands, newGenerate) }

// experimental is the EtherType that IEEE 802 keeps for experiments.
const experimental layers.EthernetType = 0x88b5

const (
	discardPort      = 9
	firstSourcePort  = 49152
	leastFrameOnWire = 60
)

type generator struct {
	path, toText, rateText string
	toMAC                  hca.MAC
	size, flows            uint16
	count                  uint64
	forever                bool

	to   netip.AddrPort
	rate float64 // frames a second; 0 for no limit

	Frames   uint64  `json:"frames"`
	Bytes    uint64  `json:"bytes"`
	Seconds  float64 `json:"seconds"`
	Emulated bool    `json:"emulated"`
}

func newGenerate(a *app) *cobra.Command {
	g := &generator{}
	c := &cobra.Command{
		Use:   "generate (--to ADDRESS | --to-mac MAC | --read FILE) (--count N | --forever)",
		Short: "Send Ethernet frames from a template or a capture",
		Long: `Send Ethernet frames from a template or a capture.

With --to they are UDP datagrams from the port's address. With only --to-mac they have the
EtherType 0x88b5. With --read they are those of a pcap or pcapng file, in order and round again.`,
		Example: "  hcactl generate -d 3b:00.2,addr=192.0.2.7/24 --to 192.0.2.8:9 --size 1514 --rate 100k --count 1000000\n" +
			"  hcactl generate --read dns.pcapng --rate 10 --forever",
		Args: cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) (err error) {
			if err := g.check(); err != nil {
				return err
			}
			var frames [][]byte
			if g.path != "" {
				if frames, err = loadCapture(g.path, a.stdin); err != nil {
					return err
				}
			}
			if err := a.withPort(c.Context(), func(p *port.Port) error { return g.run(c.Context(), p, frames) }); err != nil {
				return err
			}
			return a.report(g, g.summarize)
		},
	}
	flags := c.Flags()
	flags.StringVar(&g.toText, "to", "", "send UDP to `ADDRESS[:PORT]`; the default port is 9, discard")
	flags.TextVar(&g.toMAC, "to-mac", hca.MAC{}, "send to this `MAC` address, and ask for none")
	flags.Uint16VarP(&g.size, "size", "s", 0, "bytes in a frame, without the 4 of its check sequence (default the least)")
	flags.Uint16Var(&g.flows, "flows", 1, "how many UDP source ports to take turns with")
	flags.StringVarP(&g.path, "read", "r", "", "send the frames in `FILE`, or with - in standard input")
	flags.Uint64VarP(&g.count, "count", "c", 0, "send this many frames")
	flags.BoolVar(&g.forever, "forever", false, "send until Ctrl-C")
	flags.StringVar(&g.rateText, "rate", "", "`FRAMES` a second, such as 500, 20k or 1.5M (default as fast as the link takes them)")
	flags.Lookup("to-mac").DefValue = ""
	for _, other := range []string{"to", "to-mac", "size", "flows"} {
		c.MarkFlagsMutuallyExclusive("read", other)
	}
	a.deviceFlags(c)
	return c
}

func (g *generator) check() (err error) {
	if ip, notBare := netip.ParseAddr(g.toText); notBare == nil {
		g.to = netip.AddrPortFrom(ip, discardPort)
	} else if g.to, err = netip.ParseAddrPort(g.toText); err != nil && g.toText != "" {
		return usagef("--to %q is not an IP address, with or without a port", g.toText)
	}
	g.to = netip.AddrPortFrom(g.to.Addr().Unmap(), g.to.Port())
	if g.rateText != "" {
		number := strings.NewReplacer("k", "e3", "m", "e6").Replace(strings.TrimSuffix(strings.ToLower(strings.TrimSpace(g.rateText)), "pps"))
		if g.rate, err = strconv.ParseFloat(number, 64); err != nil || !(g.rate >= 0.001) || math.IsInf(g.rate, 0) {
			return usagef("--rate %q is not a number of frames a second, such as 500, 20k or 1.5M", g.rateText)
		}
	}
	switch {
	case g.path == "" && g.toText == "" && g.toMAC == hca.MAC{}:
		return usagef("say what to send: give --to, --to-mac or --read")
	case g.count > 0 == g.forever:
		return usagef("say how much to send: give either --count N or --forever")
	case g.flows == 0 || g.flows > math.MaxUint16-firstSourcePort+1 || g.flows > 1 && g.toText == "":
		return usagef("--flows is from 1 to 16384, and needs --to")
	}
	return nil
}

// template returns one frame for each flow.
func (g *generator) template(ctx context.Context, p *port.Port) (frames [][]byte, err error) {
	config, mac := p.Config(), g.toMAC
	link := &layers.Ethernet{SrcMAC: config.MAC[:], DstMAC: mac[:], EthernetType: experimental}
	stack, innermost, headers := []gopacket.SerializableLayer{link}, &link.EthernetType, qp.MinFrame
	if config.VLAN != 0 {
		tag := &layers.Dot1Q{Priority: config.Priority, VLANIdentifier: config.VLAN, Type: experimental}
		link.EthernetType, stack, innermost, headers = layers.EthernetTypeDot1Q, append(stack, tag), &tag.Type, headers+4
	}
	udp := &layers.UDP{DstPort: layers.UDPPort(g.to.Port())}
	if to := g.to.Addr(); to.IsValid() {
		from := config.Addr.Addr()
		if to.Is6() && (to.IsLinkLocalUnicast() || !from.Is6()) {
			from = port.LinkLocal(config.MAC)
		} else if to.Is4() && !from.Is4() {
			return nil, usagef("to send to %v, give the device an IPv4 address, as in --device 3b:00.2,addr=192.0.2.7/24", to)
		}
		if mac == (hca.MAC{}) {
			path, err := p.Route(ctx, qp.Address{IP: to})
			if err != nil {
				return nil, err
			}
			mac = path.To.MAC
		}
		if to.Is4() {
			ip := &layers.IPv4{Version: 4, TOS: config.DSCP << 2, TTL: 64, Flags: layers.IPv4DontFragment, Protocol: layers.IPProtocolUDP, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
			*innermost, stack, headers, err = layers.EthernetTypeIPv4, append(stack, ip, udp), headers+20+8, udp.SetNetworkLayerForChecksum(ip)
		} else {
			ip := &layers.IPv6{Version: 6, TrafficClass: config.DSCP << 2, HopLimit: 64, NextHeader: layers.IPProtocolUDP, SrcIP: from.AsSlice(), DstIP: to.AsSlice()}
			*innermost, stack, headers, err = layers.EthernetTypeIPv6, append(stack, ip, udp), headers+40+8, udp.SetNetworkLayerForChecksum(ip)
		}
	}
	least, most := max(headers, leastFrameOnWire), config.MTU+qp.MinFrame+4*int(min(config.VLAN, 1))
	if g.size != 0 && (int(g.size) < least || int(g.size) > most) {
		return nil, usagef("--size must be from %d to %d with these headers and an mtu of %d", least, most, config.MTU)
	}
	stack = append(stack, make(gopacket.Payload, max(int(g.size), least)-headers))
	for flow := range g.flows {
		out := gopacket.NewSerializeBuffer()
		udp.SrcPort = layers.UDPPort(firstSourcePort + flow)
		err = errors.Join(err, gopacket.SerializeLayers(out, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, stack...))
		frames = append(frames, out.Bytes())
	}
	return frames, err
}

func (g *generator) run(ctx context.Context, p *port.Port, frames [][]byte) error {
	raw, err := p.Ethernet()
	if err == nil && frames == nil {
		frames, err = g.template(ctx, p)
	}
	if err != nil {
		return err
	}
	region, err := gather(ctx, raw, frames)
	if err != nil {
		return err
	}
	s, err := raw.NewSender(ctx, eth.SenderConfig{})
	if err != nil {
		return err
	}
	if err := p.Device().WaitLink(ctx); err != nil {
		return err
	}
	for len(frames) < eth.MaxBatch { // so that batches are full
		frames = append(frames, frames...)
	}
	start := time.Now()
	if err := g.send(ctx, s, region, frames); ctx.Err() == nil && err != nil {
		return err
	}
	ending, cancel := context.WithTimeoutCause(context.WithoutCancel(ctx), 10*time.Second, errors.New("the card does not send the last frames"))
	defer cancel()
	err = s.Flush(ending)
	g.Seconds, g.Emulated = time.Since(start).Seconds(), p.Device().Info().Emulated
	return err
}

// gather checks frames, and moves them to memory from which the card can send.
func gather(ctx context.Context, raw *eth.Interface, frames [][]byte) (*hca.Region, error) {
	size, longest := 0, raw.MaxFrame()
	for i, frame := range frames {
		if size += len(frame); len(frame) < qp.MinFrame || len(frame) > longest {
			return nil, fmt.Errorf("frame %d: %w", i+1, &eth.FrameError{Length: len(frame), Max: longest})
		}
	}
	region, err := raw.Alloc(ctx, size)
	if err != nil {
		return nil, err
	}
	free := region.Bytes()
	for i, frame := range frames {
		frames[i], free = free[:copy(free, frame)], free[len(frame):]
	}
	return region, nil
}

func (g *generator) send(ctx context.Context, s *eth.Sender, region *hca.Region, frames [][]byte) error {
	for start := time.Now(); ctx.Err() == nil && (g.forever || g.Frames < g.count); {
		batch := frames[g.Frames%uint64(len(frames)):]
		if !g.forever {
			batch = batch[:min(uint64(len(batch)), g.count-g.Frames)]
		}
		if g.rate > 0 {
			late := time.Since(start).Seconds() - float64(g.Frames)/g.rate
			if late < 0 {
				select {
				case <-time.After(time.Duration(-late * float64(time.Second))):
				case <-ctx.Done():
				}
				continue
			}
			batch = batch[:int(min(float64(len(batch)), 1+late*g.rate))]
		}
		n, err := s.Send(region, batch)
		for _, frame := range batch[:n] {
			g.Bytes += uint64(len(frame))
		}
		if g.Frames += uint64(n); errors.Is(err, eth.ErrFull) {
			err = s.Wait(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (g *generator) summarize(w io.Writer) {
	fmt.Fprintf(w, "%d frames sent, %d bytes, in %.3f s: %.0f frames a second\n", g.Frames, g.Bytes, g.Seconds, float64(g.Frames)/g.Seconds)
	if g.Emulated {
		fmt.Fprintln(w, emulatedNotice)
	}
}
