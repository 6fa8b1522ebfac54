package perf

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Op is the kind of request that a run measures.
type Op uint8

// The kinds of Op.
const (
	Write Op = iota
	Read
	Send
	FetchAdd
	CompareSwap
)

func (o Op) String() string {
	if o > CompareSwap {
		return fmt.Sprintf("operation %d", uint8(o))
	}
	return [...]string{"write", "read", "send", "fetch-add", "compare-swap"}[o]
}

func (o Op) atomic() bool { return o == FetchAdd || o == CompareSwap }

// Limits of a run.
const (
	MaxQueuePairs = 1 << 14
	MaxDepth      = 1 << 14
	// MaxSamples is the most iterations of a latency run, which keeps the time of each.
	MaxSamples = 1 << 24
)

const (
	atomicSize  = 8
	largestSize = 1 << 23 // of all sizes
)

// Config describes a run. The zero value measures the bandwidth of writes, and all defaults are perftest's.
type Config struct {
	Op Op
	// Latency times one request after another. For writes and sends the server answers each
	// with one of its own, and the figure is half the round trip. For the rest it is all of it.
	Latency bool
	// Bidirectional has both ends post at once, and adds up their bandwidths.
	Bidirectional bool

	// Size is the bytes in a message. The default is 65536, or 2 for latency. An atomic has 8.
	Size int
	// AllSizes runs once for each power of two from 2 bytes to 8 MiB.
	AllSizes bool
	// Iterations is how many requests each queue pair posts. The default is 1000, or 5000 for the bandwidth of writes.
	Iterations int
	// Duration, if set, is how long to post for instead.
	Duration time.Duration
	// Forever repeats a one-way bandwidth run until the context ends. Its results go only to Report.
	Forever bool

	QueuePairs int // default 1
	SendDepth  int // requests in flight on a queue pair; default 128
	RecvDepth  int // receives posted on each; default 512
	PostList   int // requests per doorbell; default 1
	// Moderation is the requests per completion. The default is PostList if that is set, else 100, or 1 above 8 KiB.
	Moderation int
	// Inline is the longest write or send that is copied into its request, or -1 for
	// none. The default is none for bandwidth, and for latency 220 or 236 bytes.
	Inline int
	// Reads limits the reads and atomics in flight on a queue pair. The default is the card's limit.
	Reads int
	// Sleep waits for completions on the card's interrupt instead of spinning.
	Sleep bool

	MTU        int              // limits the payload of a packet; the default is the port's
	AckTimeout time.Duration    // see [qp.Config]
	Class      *qp.TrafficClass // see [qp.Config]
	// Global has an InfiniBand port exchange GIDs as well as LIDs, as perftest does with -x. RoCE always does.
	Global bool
	// Gigabits is for a perftest peer that prints Gb/sec, and so expects our figures in that unit.
	Gigabits bool

	// Progress, if set, is called about once a second with the size and the requests that have ended so far.
	Progress func(size int, ended uint64)
	// Report, if set, is called with each result as soon as it is known.
	Report func(Result)
}

// Check says what is wrong with c, as far as that can be known without a card.
func (c Config) Check() error {
	_, err := c.withDefaults()
	return err
}

func (c Config) withDefaults() (Config, error) {
	if err := c.conflict(); err != nil {
		return c, err
	}
	size, iterations, inline, mostIterations := 65536, 1000, -1, 1<<31-1
	switch {
	case c.Op.atomic():
		size = atomicSize
	case c.AllSizes:
		size = largestSize
	case c.Latency:
		size = 2
	}
	if c.Latency {
		inline, mostIterations = map[Op]int{Write: 220, Send: 236}[c.Op], MaxSamples
	} else if c.Op == Write {
		iterations = 5000
	}
	c.Size, c.Iterations, c.Inline = cmp.Or(c.Size, size), cmp.Or(c.Iterations, iterations), cmp.Or(c.Inline, inline)
	c.QueuePairs, c.PostList = cmp.Or(c.QueuePairs, 1), cmp.Or(c.PostList, 1)
	c.SendDepth, c.RecvDepth = cmp.Or(c.SendDepth, 128), cmp.Or(c.RecvDepth, 512)
	err := errors.Join(
		hca.CheckLimit("the operation", uint8(c.Op), 0, uint8(CompareSwap)),
		hca.CheckLimit("the size", c.Size, 1, hca.MaxMessage),
		hca.CheckLimit("the number of iterations", c.Iterations, 1, mostIterations),
		hca.CheckLimit("the duration, in nanoseconds,", c.Duration, 0, 1<<62),
		hca.CheckLimit("the number of queue pairs", c.QueuePairs, 1, MaxQueuePairs),
		hca.CheckLimit("the send depth", c.SendDepth, 1, MaxDepth),
		hca.CheckLimit("the receive depth", c.RecvDepth, 1, MaxDepth),
		hca.CheckLimit("the post list", c.PostList, 1, max(1, c.SendDepth)),
		hca.CheckLimit("the completion moderation", c.Moderation, 0, MaxDepth),
		hca.CheckLimit("the inline size", c.Inline, -1, qp.MaxInline),
		hca.CheckLimit("the number of reads in flight", c.Reads, 0, 255))
	if c.MTU != 0 && c.MTU != mtuOf(mtuCode(c.MTU)) {
		err = errors.Join(err, fmt.Errorf("the MTU is %d, and must be 256, 512, 1024, 2048 or 4096", c.MTU))
	}
	if c.Class != nil {
		err = errors.Join(err, c.Class.Check())
	}
	return c, err
}

// conflict finds options that make no sense together.
func (c Config) conflict() error {
	switch {
	case c.Op.atomic() && (c.AllSizes || c.Size != 0 && c.Size != atomicSize):
		return errors.New("an atomic is always 8 bytes")
	case c.AllSizes && c.Size != 0:
		return errors.New("a run has either one size or all sizes")
	case c.Duration != 0 && c.Iterations != 0:
		return errors.New("a run has either a number of iterations or a duration")
	case c.Inline > 0 && c.Op != Write && c.Op != Send:
		return errors.New("only writes and sends can be inline")
	case c.Latency && (c.Bidirectional || c.QueuePairs > 1 || c.PostList > 1):
		return errors.New("latency is measured with one request at a time, on one queue pair, in one direction")
	case c.Latency && c.Sleep && c.Op == Write:
		return errors.New("the latency of writes is measured by watching memory, so there is no event to sleep on")
	case c.Forever && (c.Latency || c.Bidirectional || c.AllSizes):
		return errors.New("only a one-way bandwidth run of one size can go on for ever")
	}
	return nil
}

func (c Config) sizes() []int {
	if !c.AllSizes {
		return []int{c.Size}
	}
	var sizes []int
	for size := 2; size <= largestSize; size *= 2 {
		sizes = append(sizes, size)
	}
	return sizes
}

func (c Config) moderation(size int) uint64 {
	usual := 100
	if c.PostList > 1 {
		usual = c.PostList
	} else if size > 8192 {
		usual = 1
	}
	return uint64(min(cmp.Or(c.Moderation, usual), c.SendDepth))
}

// echoes reports whether the server answers each request with one of its own.
func (c Config) echoes() bool { return c.Latency && (c.Op == Write || c.Op == Send) }
