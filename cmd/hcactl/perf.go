package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/perf"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func init() { commands = append(commands, newPerf) }

// perfOptions is a run's Config, and the flags that are not simply fields of it.
type perfOptions struct {
	perf.Config
	loopback           bool
	tcpPort            uint16
	bind               string
	seconds            uint32
	timeout, level     uint8
	atomic, connection string
}

func newPerf(a *app) *cobra.Command {
	group := &cobra.Command{Use: "perf", Short: "Measure bandwidth, message rate and latency, as perftest does"}
	a.deviceFlags(group)
	for name, op := range map[string]perf.Op{"write": perf.Write, "read": perf.Read, "send": perf.Send, "atomic": perf.FetchAdd} {
		o := &perfOptions{Config: perf.Config{Op: op}}
		c := &cobra.Command{
			Use:   name + " [HOST]",
			Short: "Measure " + name + "s",
			Long: "Measure " + name + "s against the server on HOST. With no HOST, be the server for one client.\n" +
				"Give both ends the same options.",
			Args: cobra.MaximumNArgs(1),
			RunE: func(c *cobra.Command, hosts []string) error {
				if err := o.resolve(c.Flags(), hosts); err != nil {
					return usageError{err}
				}
				return a.withPort(c.Context(), func(p *port.Port) error { return a.perf(c.Context(), p, o, hosts) })
			},
		}
		o.define(c.Flags())
		group.AddCommand(c)
	}
	return group
}

// define adds the flags, under perftest's names.
func (o *perfOptions) define(f *pflag.FlagSet) {
	f.SortFlags = false
	f.BoolVar(&o.loopback, "loopback", false, "run both ends on one card")
	f.BoolVar(&o.Latency, "latency", false, "measure latency: half the round trip of writes and sends, all of it otherwise")
	f.BoolVarP(&o.Bidirectional, "bidirectional", "b", false, "post from both ends at once")
	f.VarP((*perfSize)(&o.Size), "size", "s", "bytes in a message, or with K or M (default 65536; 2 for latency; 8 for atomics)")
	f.BoolVarP(&o.AllSizes, "all", "a", false, "run each power of two from 2 bytes to 8 MiB")
	f.IntVarP(&o.Iterations, "iters", "n", 0, "requests on each queue pair (default 1000; 5000 for write bandwidth)")
	f.Uint32VarP(&o.seconds, "duration", "D", 0, "run for `SECONDS` instead")
	f.BoolVar(&o.Forever, "run_infinitely", false, "report every --duration seconds (default 5) until interrupted")
	f.IntVarP(&o.QueuePairs, "qp", "q", 1, "queue pairs")
	f.IntVarP(&o.SendDepth, "tx-depth", "t", 128, "requests in flight on each")
	f.IntVarP(&o.RecvDepth, "rx-depth", "r", 512, "receives posted on each")
	f.IntVarP(&o.PostList, "post_list", "l", 1, "requests per doorbell")
	f.IntVarP(&o.Moderation, "cq-mod", "Q", 0, "requests per completion (default 100; 1 above 8 KiB; or the post list)")
	f.IntVarP(&o.Inline, "inline_size", "I", 0, "longest message to send inline (default 0; for latency 220 or 236)")
	f.IntVarP(&o.Reads, "outs", "o", 0, "reads or atomics in flight (default the card's limit)")
	if o.Op == perf.FetchAdd {
		f.StringVarP(&o.atomic, "atomic_type", "A", "FETCH_AND_ADD", "FETCH_AND_ADD or CMP_AND_SWAP")
	}
	f.BoolVarP(&o.Sleep, "events", "e", false, "sleep on interrupts instead of spinning")
	f.IntVarP(&o.MTU, "mtu", "m", 0, "most payload in a packet (default the port's)")
	f.Uint8VarP(&o.timeout, "qp-timeout", "u", 14, "send again after 4.096 µs times 2 to this power")
	f.Uint8VarP(&o.level, "sl", "S", 0, "service level, or on Ethernet the VLAN priority")
	f.BoolVar(&o.Gigabits, "report_gbits", false, "print Gb/sec instead of MiB/sec")
	f.Uint16VarP(&o.tcpPort, "port", "p", perf.DefaultPort, "the server's TCP port")
	f.StringVar(&o.bind, "bind_source_ip", "", "the host `ADDRESS` that a server listens on (default all)")
	f.UintP("gid-index", "x", 0, "on InfiniBand, any value has the ends exchange GIDs too; RoCE always uses the port's address")
	f.StringVarP(&o.connection, "connection", "c", "RC", "only RC")
	f.UintP("ib-port", "i", 1, "only 1: each port is a device of its own")
	f.BoolP("CPU-freq", "F", false, "no effect: times never depend on the processor's frequency")
}

// perfSize is a number of bytes, as perftest reads one, or with its unit spelled out.
type perfSize int

func (s *perfSize) String() string { return strconv.Itoa(int(*s)) }
func (*perfSize) Type() string     { return "int" }

func (s *perfSize) Set(text string) error {
	text, shift := strings.ToUpper(strings.TrimSpace(text)), 0
	text = strings.TrimSuffix(strings.NewReplacer("KIB", "K", "MIB", "M").Replace(text), "B")
	if digits, ok := strings.CutSuffix(text, "K"); ok {
		text, shift = digits, 10
	} else if digits, ok := strings.CutSuffix(text, "M"); ok {
		text, shift = digits, 20
	}
	n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 32)
	if n <<= shift; err != nil || n == 0 || n > hca.MaxMessage {
		return errors.New("a size is from 1 to 1024M, such as 4096 or 64K")
	}
	*s = perfSize(n)
	return nil
}

// resolve completes the Config.
func (o *perfOptions) resolve(f *pflag.FlagSet, hosts []string) error {
	for _, name := range []string{"iters", "duration", "qp", "tx-depth", "rx-depth", "post_list", "cq-mod", "outs", "mtu"} {
		if f.Changed(name) && f.Lookup(name).Value.String() == "0" { // which a Config takes for the default
			return fmt.Errorf("--%s cannot be 0", name)
		}
	}
	switch {
	case o.loopback && len(hosts) > 0:
		return errors.New("--loopback takes no host")
	case o.bind != "" && (o.loopback || len(hosts) > 0):
		return errors.New("--bind_source_ip is for a server")
	case !strings.EqualFold(o.connection, "RC"):
		return fmt.Errorf("only RC connections are measured, not %q", o.connection)
	case f.Lookup("ib-port").Value.String() != "1":
		return errors.New("--ib-port must be 1: name another port's PCI function with --device")
	case o.timeout < 1 || o.timeout > 31:
		return errors.New("--qp-timeout must be from 1 to 31")
	case strings.EqualFold(o.atomic, "CMP_AND_SWAP"):
		o.Op = perf.CompareSwap
	case o.Op == perf.FetchAdd && !strings.EqualFold(o.atomic, "FETCH_AND_ADD"):
		return fmt.Errorf("the atomic type is FETCH_AND_ADD or CMP_AND_SWAP, not %q", o.atomic)
	}
	if o.Forever && o.Iterations == 0 {
		o.seconds = cmp.Or(o.seconds, 5)
	}
	if f.Changed("inline_size") {
		o.Inline = cmp.Or(o.Inline, -1)
	}
	if f.Changed("sl") {
		o.Class = &qp.TrafficClass{Priority: o.level}
	}
	o.Duration, o.AckTimeout, o.Global = time.Duration(o.seconds)*time.Second, 4096<<o.timeout, f.Changed("gid-index")
	return o.Check()
}

// perfReport is what --json prints.
type perfReport struct {
	Device    string        `json:"device"`
	Emulated  bool          `json:"emulated"`
	Operation string        `json:"operation"`
	Results   []perf.Result `json:"results"`
}

func (a *app) perf(ctx context.Context, p *port.Port, o *perfOptions, hosts []string) (err error) {
	info := p.Device().Info()
	report := perfReport{info.Name, info.Emulated, o.Op.String(), []perf.Result{}}
	if o.Class != nil {
		o.Class.DSCP, o.Class.ECN = p.Config().DSCP, qp.ECNCapable
	}
	table := &checkedWriter{to: a.stdout}
	o.Progress = func(size int, ended uint64) { fmt.Fprintf(a.stderr, "%d bytes: %d requests so far\n", size, ended) }
	o.Report = func(r perf.Result) {
		if !a.json {
			if len(report.Results) == 0 {
				o.printHeading(table, info.Emulated)
			}
			o.printRow(table, r)
		}
		report.Results = append(report.Results, r)
	}
	err = a.runPerf(ctx, p, o, hosts)
	if o.Forever && (ctx.Err() != nil || len(hosts) == 0 && errors.Is(err, perf.ErrPeerLeft)) {
		err = nil // the only way in which such a run ends
	}
	if err != nil && len(report.Results) == 0 {
		return err
	}
	return errors.Join(err, table.err, a.report(report, func(w io.Writer) {
		if len(report.Results) == 0 {
			fmt.Fprintln(w, "The run is over. The client has the figures.")
		}
	}))
}

func (a *app) runPerf(ctx context.Context, p *port.Port, o *perfOptions, hosts []string) error {
	if o.loopback {
		_, err := perf.Loopback(ctx, p, o.Config)
		return err
	}
	tcpPort := strconv.Itoa(int(o.tcpPort))
	if len(hosts) > 0 {
		conn, err := new(net.Dialer{Timeout: 30 * time.Second}).DialContext(ctx, "tcp", net.JoinHostPort(strings.Trim(hosts[0], "[]"), tcpPort))
		if err != nil {
			return fmt.Errorf("%w; start the server first, and name its host's address rather than its card's", err)
		}
		_, err = perf.Run(ctx, p, conn, o.Config)
		return err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(o.bind, tcpPort))
	if err != nil {
		return err
	}
	fmt.Fprintf(a.stderr, "Waiting for a client on %v\n", listener.Addr())
	stop := context.AfterFunc(ctx, func() { listener.Close() })
	conn, err := listener.Accept()
	stop()
	listener.Close()
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	_, err = perf.Serve(ctx, p, conn, o.Config)
	return err
}

func (o *perfOptions) unit() (name string, bytesPerSecond float64) {
	if o.Gigabits {
		return "Gb/sec", perf.GigabitPerSecond
	}
	return "MiB/sec", perf.MiBPerSecond
}

func (o *perfOptions) printHeading(w io.Writer, emulated bool) {
	if emulated {
		fmt.Fprintln(w, emulatedNotice)
	}
	if o.Latency {
		fmt.Fprintln(w, " #bytes     #iterations  t_min[usec]  t_max[usec]  t_typical[usec]  t_avg[usec]  t_stdev[usec]  99% percentile[usec]  99.9% percentile[usec]")
		return
	}
	unit, _ := o.unit()
	fmt.Fprintf(w, " #bytes     #iterations  %-17s %-20s MsgRate[Mpps]\n", "BW peak["+unit+"]", "BW average["+unit+"]")
}

func (o *perfOptions) printRow(w io.Writer, r perf.Result) {
	fmt.Fprintf(w, " %-10d %-12d ", r.Size, r.Iterations)
	if l := r.Latency; l != nil {
		usec := func(d time.Duration) float64 { return d.Seconds() * 1e6 }
		fmt.Fprintf(w, "%-12.2f %-12.2f %-16.2f %-12.2f %-14.2f %-21.2f %.2f\n",
			usec(l.Min), usec(l.Max), usec(l.Median), usec(l.Mean), usec(l.StdDev), usec(l.P99), usec(l.P999))
		return
	}
	_, unit := o.unit()
	fmt.Fprintf(w, "%-17.2f %-20.2f %.6f\n", r.Bandwidth.Peak/unit, r.Bandwidth.Average/unit, r.Bandwidth.MessageRate/1e6)
}
