package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// setUpPatience bounds the time until both ends are connected. Ends that disagree can wait for each other.
const setUpPatience = 2 * time.Minute

// end is the client or the server of a run.
type end struct {
	Config
	terms
	exchange *exchange

	domain         *hca.Domain
	cq             *cq.Queue
	source, target *hca.Region // for our requests, and for the other end's
	lanes          []lane
	results        []Result

	size, stride int    // of the messages now, and between them in a buffer
	received     uint64 // messages
	emptyPolls   uint
}

// lane is a queue pair and its part of the regions.
type lane struct {
	qp           *qp.RC
	ours, theirs keys
	base, offset int // of its buffers in the regions, and of the next message in them

	posted, ended, limit uint64
	unsignalled          uint64
}

func runEnd(ctx context.Context, p *port.Port, conn io.ReadWriteCloser, config Config, client bool) ([]Result, error) {
	x, stop := openExchange(ctx, conn, client)
	go func() { // an end that only waits for the other does not poll
		select {
		case <-p.Device().Done():
			stop(p.Device().Err())
		case <-x.ctx.Done():
		}
	}()
	config, err := config.withDefaults()
	e := &end{Config: config, exchange: x}
	if err == nil {
		late := time.AfterFunc(setUpPatience, func() {
			stop(fmt.Errorf("setting up took over %v, so check that both ends have the same options: %w", setUpPatience, context.DeadlineExceeded))
		})
		err = e.setUp(x.ctx, p)
		late.Stop()
	}
	if err == nil {
		err = x.explain(e.run(x.ctx))
	}
	stop(nil)
	if cause := p.Device().Err(); err != nil && cause != nil && !errors.Is(err, cause) {
		err = fmt.Errorf("%w, and %w", cause, err)
	}
	if e.domain != nil {
		err = errors.Join(err, e.domain.Close())
	}
	if e.cq != nil {
		err = errors.Join(err, e.cq.Close())
	}
	return e.results, err
}

// setUp follows main in perftest's src/write_bw.c, as run does.
func (e *end) setUp(ctx context.Context, p *port.Port) (err error) {
	caps := p.Device().Capabilities()
	if e.Op.atomic() && !caps.Atomics {
		return &hca.UnsupportedError{Feature: "an atomic on this card"}
	}
	if caps.InfiniBand { // the subnet manager gives the port its address
		if err := p.Device().WaitLink(ctx); err != nil {
			return err
		}
	}
	_, mtu := p.Local()
	if e.terms, err = e.exchange.negotiate(e.Config, min(mtu, cmp.Or(e.MTU, mtu))); err != nil {
		return err
	}
	if err := e.allocate(ctx, p); err != nil {
		return err
	}
	for i := range e.lanes {
		l := &e.lanes[i]
		l.ours = keys{l.qp.Endpoint(), e.target.Remote().Add(l.base)}
		l.ours.endpoint.Reads = min(caps.MaxReads, cmp.Or(e.Reads, caps.MaxReads))
		if caps.InfiniBand && !e.Global {
			l.ours.endpoint.IP = netip.Addr{}
		}
		if l.theirs, err = e.exchange.swapKeys(l.ours); err != nil {
			return err
		}
	}
	for _, l := range e.lanes {
		peer := l.theirs.endpoint
		peer.MTU, peer.Reads = e.mtu, min(peer.Reads, l.ours.endpoint.Reads)
		if err := l.qp.Connect(ctx, peer); err != nil {
			return err
		}
	}
	for _, l := range e.lanes {
		if _, err := e.exchange.swapKeys(l.ours); err != nil {
			return err
		}
	}
	return e.meet()
}

// allocate makes the regions and queues, in a domain of their own so that the other end can reach no more.
func (e *end) allocate(ctx context.Context, p *port.Port) (err error) {
	buffer := pages.RoundUp(e.Size, max(e.page, e.cacheLine))
	if err := hca.CheckLimit("the size times the number of queue pairs", int64(buffer)*int64(e.QueuePairs), 1, hca.MaxRegion); err != nil {
		return err
	}
	if e.domain, err = p.Device().NewDomain(ctx); err != nil {
		return err
	}
	access, recvDepth := hca.Local, 1
	if !e.exchange.client || e.Bidirectional || e.echoes() {
		access = [...]hca.Access{Write: hca.RemoteWrite, Read: hca.RemoteRead, FetchAdd: hca.RemoteAtomic, CompareSwap: hca.RemoteAtomic}[e.Op]
	}
	if e.Op == Send {
		recvDepth = e.RecvDepth
	}
	if e.source, err = e.domain.Alloc(ctx, buffer*e.QueuePairs, hca.Local); err != nil {
		return err
	}
	if e.target, err = e.domain.Alloc(ctx, buffer*e.QueuePairs, access); err != nil {
		return err
	}
	// The newest request that has ended keeps its slots, and one that filled the queue would be signalled unasked.
	slots := max((e.SendDepth+2)*qp.Slots(1, max(0, min(e.Inline, e.Size))), qp.DefaultSendDepth)
	capacity := min(int64(slots+recvDepth)*int64(e.QueuePairs), 1<<30)
	if e.cq, err = p.NewCQ(ctx, cq.Config{Capacity: int(capacity), Queues: e.QueuePairs}); err != nil {
		return err
	}
	e.lanes = make([]lane, e.QueuePairs)
	for i := range e.lanes {
		l := &e.lanes[i]
		l.base = i * buffer
		l.qp, err = p.NewRC(ctx, qp.Config{Domain: e.domain, CQ: e.cq, SendDepth: slots, RecvDepth: recvDepth, AckTimeout: e.AckTimeout, Class: e.Class})
		for n := 0; err == nil && e.Op == Send && n < recvDepth; n++ {
			err = e.postReceive(uint64(i))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// meet returns once the other end has come as far.
func (e *end) meet() error {
	_, err := e.exchange.swapKeys(e.lanes[0].ours)
	return err
}

func (e *end) run(ctx context.Context) (err error) {
	var last Result
	for _, size := range e.sizes() {
		if last, err = e.runSize(ctx, size); err != nil {
			return err
		}
	}
	if !e.Bidirectional {
		if err := e.meet(); err != nil {
			return err
		}
		theirs, err := e.exchange.swapReports(last, e.unit())
		if err != nil {
			return err
		}
		if !e.exchange.client && !e.Latency {
			e.report(theirs)
		}
	}
	return e.meet()
}

func (e *end) runSize(ctx context.Context, size int) (result Result, err error) {
	e.size, e.stride = size, pages.RoundUp(size, e.cacheLine)
	for i := range e.lanes {
		e.lanes[i].offset = 0
	}
	if e.Latency && e.Op == Write { // so that the first write's count is new
		e.target.Bytes()[size-1] = byte(e.lanes[0].posted)
	}
	answers := e.Op == Send || e.echoes() // the other end's requests need our processor
	if e.Bidirectional || answers {
		if err := e.meet(); err != nil {
			return result, err
		}
	}
	if e.exchange.client || e.Bidirectional {
		if result, err = e.measure(ctx); err != nil {
			return result, err
		}
	}
	if answers {
		err = e.answerUntilMet(ctx)
	} else if e.Bidirectional && e.AllSizes {
		err = e.meet()
	}
	if err == nil && e.Bidirectional {
		result, err = e.addTheirs(result)
	}
	if err == nil && result.Size != 0 {
		e.report(result)
	}
	return result, err
}

func (e *end) measure(ctx context.Context) (Result, error) {
	if e.Latency {
		return e.latency(ctx)
	}
	for {
		result, err := e.bandwidth(ctx)
		if err != nil || !e.Forever {
			return result, err
		}
		if e.Report != nil {
			e.Report(result)
		}
	}
}

func (e *end) addTheirs(ours Result) (Result, error) {
	theirs, err := e.exchange.swapReports(ours, e.unit())
	if err == nil {
		a, b := ours.Bandwidth, theirs.Bandwidth
		ours.Bandwidth = &Bandwidth{a.Peak + b.Peak, a.Average + b.Average, a.MessageRate + b.MessageRate}
	}
	return ours, err
}

func (e *end) unit() float64 {
	if e.Gigabits {
		return GigabitPerSecond
	}
	return MiBPerSecond
}

func (e *end) report(r Result) {
	e.results = append(e.results, r)
	if e.Report != nil {
		e.Report(r)
	}
}
