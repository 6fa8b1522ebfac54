package cq

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/uar"
)

// MaxBatch is the most frames that one call takes.
const MaxBatch = 256

// Compression says whether the card may pack the completions of like frames eight
// to an entry, and what each then keeps of its own beside its length.
type Compression uint8

// The kinds of Compression.
const (
	Uncompressed Compression = iota
	// KeepHash keeps each frame's hash. Only frames of one stride are packed.
	KeepHash
	// KeepStride packs frames of any number of strides, and loses their hashes.
	KeepStride
)

// describe sets a completion queue's context (Linux, mlx5e_build_rx_cq_param; DPDK, mlx5_rxq_create_devx_cq_resources).
func (c Compression) describe(context []byte) {
	prm.CQC.CQECompEn.SetBool(context, c != Uncompressed)
	if c == KeepStride {
		prm.CQC.MiniCQEResFormat.Set(context, prm.CQEFormatCsumStridx)
	}
}

// FramesConfig describes the memory that an Ethernet receive queue fills, from
// start to end and round again.
type FramesConfig struct {
	// Memory is a power-of-two number of strides, at least 128.
	Memory     []byte
	StrideSize int
	// Striding says that a frame takes as many strides as it needs, rather than one.
	Striding    bool
	Compression Compression
}

// Frames is the completion queue of one Ethernet receive queue, for package qp. It
// keeps no record of requests: a frame lies where the one before it ended.
type Frames struct {
	ring        frameRing
	memory      []byte
	strideSize  uint32
	mask        uint32 // of both strides and entries, since each stride can cause one
	implied     uint32 // the strides of a frame that its completion does not count
	taken, told uint32 // entries
	position    uint32 // strides filled so far
	run         compressedRun
	damaged     atomic.Uint64
	lastLoss    error
	record      *uint32
	queue       *Queue
	origins     [MaxBatch]origin
}

// origin is where in the ring a frame's entry lies, in bytes. For a frame of a compressed
// run that is the title, with packedOrigin set and the frame's own hash in the top half.
type origin uint64

const packedOrigin origin = 1

// compressedRun is the completions that follow a title entry, whose byte count says
// how many they are. They use up that many entries, the title included, but are
// written only to those at 1, 8, 16 and so on from it (Linux, mlx5e_decompress_cqes_cont).
type compressedRun struct {
	count, done uint32
	position    uint32 // at its start
}

// The parts of a striding queue's byte count (mpwrq_* in Linux's include/linux/mlx5/device.h).
const (
	fillerBit    = 1 << 31
	stridesShift = 16
	lengthBits   = 1<<stridesShift - 1
)

const compressedFormat = formatBits

// Details is what the card says of a frame beside its length, kept in the card's order.
type Details struct {
	timestamp    uint64
	hash, status uint32
}

// Timestamp is when the frame arrived, by the card's clock. It means nothing on a queue with compression.
func (d Details) Timestamp() uint64 { return be.Swap64(d.timestamp) }

// Hash is what receive-side scaling made of the frame. It means nothing with KeepStride.
func (d Details) Hash() uint32 { return be.Swap32(d.hash) }

// Checksums reports whether the card found a sound IP header, and TCP or UDP with the right checksum.
func (d Details) Checksums() (ip, transport bool) {
	status := be.Swap32(d.status)
	good, isIP, isTransport := status>>24, status>>18&3 != 0, status>>20&7 != prm.CQEL4HdrTypeNone
	return isIP && good&prm.CQEL3Ok != 0, isTransport && good&prm.CQEL4Ok != 0
}

// NewFrames makes the completion queue for an Ethernet receive queue, which must
// leave at least one stride of the memory unposted.
func NewFrames(ctx context.Context, device *hca.Device, config FramesConfig) (*Frames, error) {
	strides := len(config.Memory) / max(config.StrideSize, 1)
	if err := hca.CheckLimit("the memory for frames", len(config.Memory), 1, 1<<30); err != nil {
		return nil, err
	}
	if strides < 2*leastStride || strides&(strides-1) != 0 {
		return nil, fmt.Errorf("the memory for frames has %d strides, not a power of two from %d up", strides, 2*leastStride)
	}
	queue, err := New(ctx, device, Config{Capacity: strides - leastStride - 1, Queues: 1, compression: config.Compression})
	if err != nil {
		return nil, err
	}
	f := &Frames{
		ring: newFrameRing(queue.ring.Bytes()), record: mmio.Word32(queue.record.Bytes(), 0), queue: queue,
		memory: config.Memory, strideSize: uint32(config.StrideSize), mask: uint32(strides - 1),
	}
	if !config.Striding {
		f.implied = 1
	}
	return f, nil
}

// Take fills frames with those that have arrived, up to [MaxBatch], and never waits.
// An error means that the queue is closed or has failed.
func (f *Frames) Take(frames [][]byte) (n int, err error) {
	if f.queue.notice.Load() != 0 {
		return 0, f.Err()
	}
	frames = frames[:min(len(frames), MaxBatch)]
	for n < len(frames) {
		if f.run.count != 0 {
			n = f.takeCompressed(frames, n)
			continue
		}
		e := f.ring.at(f.taken & f.mask)
		state := atomic.LoadUint32(&e.tail) ^ f.owner(f.taken)
		if state&be.Byte(3, ownerBit) != 0 {
			break
		}
		mmio.Acquire()
		switch count := be.Swap32(e.length); state & be.Byte(3, kindBits|formatBits) {
		case be.Byte(3, prm.CQERespSend<<4):
			before := n
			if n = f.takePlain(frames, n); n == before {
				f.skip(count)
				f.taken++
			}
		case be.Byte(3, prm.CQERespSend<<4|compressedFormat):
			if count-1 > f.mask {
				return f.fail(n, e.unexpected())
			}
			f.run = compressedRun{count: count, position: f.position}
		default:
			if err := f.judge(e); err != nil {
				return f.fail(n, err)
			}
			f.skip(count &^ fillerBit)
			f.taken++
		}
	}
	return n, nil
}

// owner is the owner bit, in its place in an entry's tail, of the entry after count others.
func (f *Frames) owner(count uint32) uint32 {
	if count&(f.mask+1) != 0 {
		return be.Byte(3, ownerBit)
	}
	return 0
}

// skip passes over strides that hold no frame: the rest of a buffer that the next
// frame did not fit, or a frame that the card could not deliver.
func (f *Frames) skip(count uint32) {
	if count&fillerBit == 0 {
		f.damaged.Add(1)
	}
	f.position += max(f.implied, count&^fillerBit>>stridesShift*(1-f.implied))
}

// judge returns nil for an entry that loses one frame, after which the queue goes on
// (Linux, cqe_syndrome_needs_recover in mlx5/core/en/health.h).
func (f *Frames) judge(e *frameEntry) error {
	if e.common().kind() != prm.CQERespErr {
		return e.unexpected()
	}
	failure := e.common().failure()
	switch failure.Syndrome {
	case Flushed:
		failure.Cause = f.lastLoss
		return failure
	case LocalOperation, LocalProtection:
		return failure
	}
	f.lastLoss = failure
	return nil
}

func (e *frameEntry) unexpected() error {
	return fmt.Errorf("%w: % x", ErrUnexpected, e.common().bytes()[32:])
}

// fail ends the queue, but lets the caller have the frames that came first.
func (f *Frames) fail(n int, cause error) (int, error) {
	f.End(cause)
	if n > 0 {
		return n, nil
	}
	return 0, f.Err()
}

// Settle tells the card of the entries that have been taken. It returns how many
// strides, modulo 2^32, may be posted again without the ring overrunning.
func (f *Frames) Settle() uint32 {
	if f.told != f.taken {
		f.told = f.taken
		uar.Publish(f.record, f.taken&0xffffff)
	}
	if f.run.count != 0 {
		return f.run.position
	}
	return f.position
}

// Details describes frame i of the latest Take, until Settle lets the card overwrite its entry.
func (f *Frames) Details(i int) Details {
	from := f.origins[i]
	e := f.ring.at(uint32(from) / entrySize)
	if from&packedOrigin != 0 {
		return Details{hash: uint32(from >> 32), status: e.status}
	}
	return Details{e.timestamp, e.hash, e.status}
}

// Damaged counts the frames that the card could not deliver. It is safe from any goroutine.
func (f *Frames) Damaged() uint64 { return f.damaged.Load() }

// Arm is as [Queue.Arm].
func (f *Frames) Arm() <-chan struct{} {
	c := f.queue
	if c.notice.Load() != 0 {
		c.wake()
	} else {
		c.page.ArmCQ(c.armRecord, c.number, c.events.Load(), f.taken)
	}
	return c.wakeup
}

// End makes Take return cause, unless the queue has ended already. It is safe from any goroutine.
func (f *Frames) End(cause error) { f.queue.end(cause) }

// Err returns why the queue has ended, or nil.
func (f *Frames) Err() error {
	f.queue.mu.Lock()
	defer f.queue.mu.Unlock()
	return f.queue.ended
}

// Object is for the receive queue to stand on.
func (f *Frames) Object() *hca.Object { return f.queue.object }
