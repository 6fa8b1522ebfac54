// Package laps has the workloads by which the data path is measured. Each runs the
// public API on queues made the ordinary way, on an emulated card that is never
// stepped: its completions are written before a lap, outside the timed part.
package laps

import "math/rand/v2"

// Operation i of a lap has the id i and uses buffer i % Buffers, here and at the peer.
const (
	Buffers = 64
	Page    = 4096 // between registered buffers
	Line    = 64   // between inline payloads
	// Choices is the length of the random sequences: too long for a branch predictor to learn.
	Choices = 1 << 16
)

// Verb is what a workload does.
type Verb int

// The kinds of Verb.
const (
	Write Verb = iota
	Read
	Send
	FetchAdd
	CompareSwap
	MaskedAdd32
	Datagram
	Receive
	SharedReceive
	EmptyPoll
)

// Workload is one row of the benchmark. An operation is a post with its share of a doorbell and of a poll.
type Workload struct {
	Name   string
	Verb   Verb
	Batch  int // posts to one doorbell; of requests that send, only the last is signalled
	Length int // of each span; for inline data, 0 means Lengths
	Inline bool
	Spans  int // 1 if not given
	Queues int // on the one completion queue, 1 if not given; more are visited in Order

	// These two make rows that show how cost scales, and have no peer.
	Depth int // of the send queue, if not the default
	Idle  int // further queue pairs on the completion queue

	lap func(l *Lane, first, end uint64) uint64
}

// Workloads lists them all.
var Workloads = []Workload{
	{Name: "WRITE 8 B inline", Verb: Write, Batch: 1, Length: 8, Inline: true, lap: write8},
	{Name: "WRITE 8 B inline x4", Verb: Write, Batch: 4, Length: 8, Inline: true, lap: inlineBatches},
	{Name: "WRITE 8 B inline x32", Verb: Write, Batch: 32, Length: 8, Inline: true, lap: inlineBatches},
	{Name: "WRITE 4 KiB", Verb: Write, Batch: 1, Length: Page, lap: writePage},
	{Name: "WRITE 4 KiB x4", Verb: Write, Batch: 4, Length: Page, lap: pageBatches},
	{Name: "WRITE 4 KiB x32", Verb: Write, Batch: 32, Length: Page, lap: pageBatches},
	{Name: "READ 4 KiB", Verb: Read, Batch: 1, Length: Page, lap: readPage},
	{Name: "fetch-add", Verb: FetchAdd, Batch: 1, Length: 8, lap: fetchAdd},
	{Name: "compare-swap", Verb: CompareSwap, Batch: 1, Length: 8, lap: compareSwap},
	{Name: "masked 4-byte fetch-add", Verb: MaskedAdd32, Batch: 1, Length: 4, lap: maskedAdd},
	{Name: "SEND 64 B inline", Verb: Send, Batch: 1, Length: 64, Inline: true, lap: send64},
	{Name: "SEND 64 B inline x32", Verb: Send, Batch: 32, Length: 64, Inline: true, lap: inlineBatches},
	{Name: "SEND 1-256 B inline", Verb: Send, Batch: 1, Inline: true, lap: sendRandom},
	{Name: "WRITE 3-entry gather", Verb: Write, Batch: 1, Length: 1024, Spans: 3, lap: gather},
	{Name: "UD send 1 KiB", Verb: Datagram, Batch: 1, Length: 1024, lap: datagram},
	{Name: "receive x32", Verb: Receive, Batch: 32, Length: Page, lap: receive},
	{Name: "shared receive x32", Verb: SharedReceive, Batch: 32, Length: Page, lap: receive},
	{Name: "empty poll", Verb: EmptyPoll, Batch: 1, lap: emptyPoll},
	{Name: "WRITE 4 KiB, 1024 QPs", Verb: Write, Batch: 1, Length: Page, Queues: 1024, lap: writeAnywhere},

	{Name: "WRITE 4 KiB, depth 16", Verb: Write, Batch: 1, Length: Page, Depth: 16, lap: writePage},
	{Name: "WRITE 4 KiB, depth 32752", Verb: Write, Batch: 1, Length: Page, Depth: 32752, lap: writePage},
	{Name: "WRITE 4 KiB, 2000 idle QPs", Verb: Write, Batch: 1, Length: Page, Idle: 2000, lap: writePage},
}

// HasPeer reports whether other implementations are run on the workload too.
func (w *Workload) HasPeer() bool { return w.Depth == 0 && w.Idle == 0 }

// Receives reports whether the workload's requests are receives.
func (w *Workload) Receives() bool { return w.Verb == Receive || w.Verb == SharedReceive }

// Ops is how many operations make a lap: as many as 1024 completions allow, and no more than 8192.
func (w *Workload) Ops() int {
	switch {
	case w.Verb == EmptyPoll:
		return 8192
	case w.Receives():
		return 1024
	}
	return min(1024*w.Batch, 8192)
}

// The input that every implementation gets.
var (
	Payload [Buffers*Line + 256]byte
	Lengths [Choices]uint16 // from 1 to 256
	Order   [Choices]uint16 // from 0 to 1023
)

func init() {
	source := rand.NewChaCha8([32]byte{})
	_, _ = source.Read(Payload[:])
	random := rand.New(source)
	for i := range Choices {
		Lengths[i], Order[i] = uint16(1+random.IntN(256)), uint16(random.IntN(1024))
	}
}
