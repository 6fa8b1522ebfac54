// Package cq has completion queues, from which a program learns that its requests have ended.
//
// A completion queue and the work queues that report to it have one owner: one
// goroutine at a time posts to them and polls it. That takes no lock, allocates
// nothing, makes no system call and reads no device register. Close is safe from
// any goroutine. Only while a work queue closes can polling wait, for it to copy out short messages.
package cq

import (
	"cmp"
	"context"
	"errors"
	"math/bits"
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/uar"
)

// DefaultCapacity is room for eight queue pairs of the default depths.
const DefaultCapacity = 4000

// MaxQueues is the most work queues that can report to one completion queue.
const MaxQueues = 1 << 20

// leastStride is the fewest entries taken between two reports to the card.
const leastStride = 64

// Config holds the options of [New]. The zero value is a good one.
type Config struct {
	// Capacity is the sum of the depths of the work queues that may report here.
	// The queue refuses more, so it cannot overrun.
	Capacity int
	// Queues is how many work queues may report here. The default is a sixteenth
	// of Capacity and at least 256, which only queue pairs that share a receive queue can reach.
	Queues int
	// EntrySize is 64, the default, or 128. A received message of up to half of
	// it travels inside its completion, which spares the bus a transaction.
	EntrySize int

	compression Compression // only [Frames] can read the result
}

// Queue is a completion queue.
type Queue struct {
	reader
	// A send queue that has reported lately, with its user index as entries hold it. For a
	// completion queue that has one, this takes a look-up out of each poll's chain of loads.
	recent      *inflight.Sends
	recentIndex uint32
	members

	device *hca.Device
	object *hca.Object
	number uint32

	seen     func() uint32 // taken, or a little less, for any goroutine
	settling atomic.Bool
	settled  uint32 // no message waits in the entries before this count; guarded by mu

	page      *uar.Page
	armRecord *uint32
	events    atomic.Uint32 // completion events so far
	wakeup    chan struct{}
}

// New makes a completion queue.
func New(ctx context.Context, device *hca.Device, config Config) (*Queue, error) {
	capacity, entrySize := cmp.Or(config.Capacity, DefaultCapacity), cmp.Or(config.EntrySize, entrySize)
	queues := cmp.Or(config.Queues, max(256, capacity/16))
	err := errors.Join(
		hca.CheckLimit("the capacity of a completion queue", capacity, 1, device.Capabilities().MaxCQDepth-leastStride-1),
		hca.CheckLimit("the number of work queues on a completion queue", queues, 1, MaxQueues),
		hca.CheckLimit("the number of completion queues", device.Usage().Objects[kind]+1, 1, hca.MaxCQs))
	if entrySize != 64 && entrySize != 128 {
		err = errors.Join(err, &hca.UnsupportedError{Feature: "a completion entry of other than 64 or 128 bytes"})
	}
	if err != nil {
		return nil, err
	}

	c := &Queue{device: device, wakeup: make(chan struct{}, 1)}
	c.members.init(capacity, queues)
	if c.page, err = device.UAR(ctx); err != nil {
		return nil, err
	}
	// The card hears of taken entries a stride at a time, and needs one entry spare.
	entries := 1 << bits.Len(uint(capacity+leastStride))
	stride := 1 << (bits.Len(uint(entries-capacity-1)) - 1)
	stopWatching, stopCounting := func() {}, func() {}
	object, err := device.Create(ctx, hca.ObjectSpec{
		Kind:    kind,
		Buffers: []int{entries * entrySize, hca.RecordSize},
		Prepare: func(buffers []*hca.Buffer) ([]byte, error) {
			c.reader.init(buffers[0], buffers[1], entrySize, stride)
			in := c.createCommand()
			config.compression.describe(prm.CreateCQIn.CQContext.Bytes(in))
			return in, nil
		},
		Start: func(_ context.Context, o *hca.Object) error {
			c.number = o.Number()
			stopWatching = device.Watch(hca.Subject{Kind: hca.SubjectCQ, Number: c.number}, c.handleEvent)
			c.seen = c.counter()
			stopCounting = device.TrackCompletions(c.seen)
			return nil
		},
		Destroy: prm.CmdOpDestroyCQ,
		Stopped: func(cause error) {
			stopWatching()
			stopCounting()
			c.end(cause)
		},
	})
	if err != nil {
		return nil, err
	}
	c.object = object
	return c, nil
}

const kind = "completion queue"

func (c *Queue) createCommand() []byte {
	c.armRecord = mmio.Word32(c.record.Bytes(), 4)
	uar.Publish(c.armRecord, 2<<28) // a sequence number that the first arming does not repeat, as in Linux

	in, logPageSize := hca.AppendPages(hca.NewCommand(prm.CmdOpCreateCQ, 0, prm.CreateCQIn.ByteSize), c.ring)
	context := prm.CreateCQIn.CQContext.Bytes(in)
	prm.CQC.CQESz.SetBool(context, c.EntrySize() == 128)
	prm.CQC.LogCQSize.Set(context, uint64(bits.TrailingZeros32(c.entries)))
	prm.CQC.UARPage.Set(context, uint64(c.page.Number()))
	prm.CQC.CEQNOrApuElement.Set(context, uint64(c.device.CompletionEvents()))
	prm.CQC.LogPageSize.Set(context, logPageSize)
	prm.CQC.DbrAddr.Set(context, uint64(c.record.IOVA()))
	return in
}

// Object is for those who build work queues.
func (c *Queue) Object() *hca.Object { return c.object }

// EntrySize is the bytes in each of the card's entries.
func (c *Queue) EntrySize() int { return int(c.step) }

// Close closes the work queues that report here, and then the queue. Polling goes on
// to deliver what they had in flight, and after that returns [hca.ErrClosed].
func (c *Queue) Close() error { return c.object.Close() }
