package hca

import (
	"context"
	"math/bits"
	"os"
	"sync"
	"time"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/uar"
)

const (
	// eventQueueSize is ample because an overrun is fatal to the card, and a Go
	// program, unlike an interrupt handler, can be kept waiting.
	eventQueueSize = 1 << 15
	// eventsPerUpdate is MLX5_NUM_SPARE_EQE in Linux's include/linux/mlx5/eq.h.
	eventsPerUpdate = 128
)

// eventQueue is a ring of events, with a goroutine that reads it on each interrupt.
type eventQueue struct {
	number    uint32
	ring      *Buffer
	page      *uar.Page
	interrupt *os.File
	reader    sync.WaitGroup

	reading  sync.Mutex
	consumed uint32
	stopped  bool
}

func (d *Device) newEventQueue(ctx context.Context, vector uint64, interrupt *os.File, mask uint64) (*eventQueue, error) {
	page, err := d.uars.at(ctx, d, int(vector))
	if err != nil {
		return nil, err
	}
	q := &eventQueue{page: page, interrupt: interrupt}
	object, err := d.Create(ctx, ObjectSpec{
		Kind:    "event queue",
		Buffers: []int{eventQueueSize * prm.EQE.ByteSize},
		Prepare: func(buffers []*Buffer) ([]byte, error) {
			q.ring = buffers[0]
			prm.EQE.Owner.Set(q.entry(0), 1) // the card writes 0 on its first pass
			for entries, done := q.ring.Bytes(), prm.EQE.ByteSize; done < len(entries); done *= 2 {
				copy(entries[done:], entries[:done])
			}
			in, logPageSize := AppendPages(NewCommand(prm.CmdOpCreateEQ, 0, prm.CreateEQIn.ByteSize), q.ring)
			prm.CreateEQIn.EventBitmask.At(0).Set(in, mask)
			c := prm.CreateEQIn.EQContextEntry.Bytes(in)
			prm.EQC.LogEQSize.Set(c, uint64(bits.TrailingZeros(eventQueueSize)))
			prm.EQC.UARPage.Set(c, uint64(page.Number()))
			prm.EQC.Intr.Set(c, vector)
			prm.EQC.LogPageSize.Set(c, logPageSize)
			return in, nil
		},
		Destroy: prm.CmdOpDestroyEQ,
		core:    true,
	})
	if err != nil {
		return nil, err
	}
	q.number = object.Number() & 0xff
	q.drain(d.dispatch)
	q.reader.Go(func() {
		for count := make([]byte, 8); ; q.drain(d.dispatch) {
			if _, err := interrupt.Read(count); err != nil {
				return
			}
		}
	})
	return q, nil
}

func (q *eventQueue) entry(i uint32) []byte {
	return q.ring.Bytes()[int(i%eventQueueSize)*prm.EQE.ByteSize:][:prm.EQE.ByteSize]
}

// drain handles all that the card has written, and asks for an interrupt at the next.
func (q *eventQueue) drain(handle func(entry []byte)) {
	q.catchUp(handle)
	q.reading.Lock()
	defer q.reading.Unlock()
	q.page.UpdateEQ(uint8(q.number), q.consumed, true)
}

// catchUp handles all that the card has written. Any goroutine may call it.
func (q *eventQueue) catchUp(handle func(entry []byte)) {
	q.reading.Lock()
	defer q.reading.Unlock()
	for !q.stopped {
		entry := q.entry(q.consumed)
		owner := be.Swap32(mmio.Load32(mmio.Word32(entry, prm.EQE.Owner.Offset/32*4))) & 1
		if owner != q.consumed/eventQueueSize&1 {
			break
		}
		handle(entry)
		if q.consumed++; q.consumed%eventsPerUpdate == 0 {
			q.page.UpdateEQ(uint8(q.number), q.consumed, false)
		}
	}
}

func (q *eventQueue) stop() {
	if q != nil {
		_ = q.interrupt.SetReadDeadline(time.Unix(1, 0)) // fails only on a closed file, which ends the reader too
		q.reader.Wait()
		q.reading.Lock()
		defer q.reading.Unlock()
		q.stopped = true
	}
}
