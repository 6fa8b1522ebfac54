package perf

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
)

// exchange is the stream beside the queue pairs. In each step the client writes and then the server does.
type exchange struct {
	ctx    context.Context // that of the one run it serves
	in     io.Reader
	out    io.Writer
	client bool
}

const hangUpPatience = 250 * time.Millisecond

// openExchange returns a context that ends when the other end leaves, even while
// nothing is being read. When it ends for any reason, conn is closed.
func openExchange(ctx context.Context, conn io.ReadWriteCloser, client bool) (_ *exchange, stop context.CancelCauseFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	reader, writer := io.Pipe()
	hangUp := func() {
		conn.Close()
		reader.Close()
	}
	context.AfterFunc(ctx, hangUp)
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		_, _ = io.Copy(writer, conn) // however it ends, the peer is gone
		cancel(ErrPeerLeft)
	}()
	return &exchange{ctx, reader, conn, client}, func(cause error) {
		cancel(cause)
		hangUp()
		<-copied
	}
}

// explain adds to a run's error why the run ended, if it has. An end that leaves
// withdraws its memory, so a request can fail just before the hang-up arrives.
func (x *exchange) explain(err error) error {
	if err == nil {
		return nil
	}
	select {
	case <-x.ctx.Done():
	case <-time.After(hangUpPatience):
	}
	if cause := context.Cause(x.ctx); cause != nil && !errors.Is(err, cause) {
		return fmt.Errorf("%w, and %w", cause, err)
	}
	return err
}

// step sends ours, and has read take the other end's.
func (x *exchange) step(ours []byte, read func() error) (err error) {
	if !x.client {
		err = read()
	}
	if err == nil {
		_, err = x.out.Write(ours)
	}
	if err == nil && x.client {
		err = read()
	}
	if err == nil {
		return nil
	}
	if cause := context.Cause(x.ctx); cause != nil {
		return cause
	}
	return fmt.Errorf("%w: %w", ErrPeerLeft, err)
}

// swap trades ours for as many of the other end's bytes.
func (x *exchange) swap(ours []byte) ([]byte, error) {
	theirs := make([]byte, len(ours))
	return theirs, x.step(ours, func() error {
		_, err := io.ReadFull(x.in, theirs)
		return err
	})
}

// swapKeys trades a record. It is also how the ends wait for each other.
func (x *exchange) swapKeys(ours keys) (keys, error) {
	record := make([]byte, keysSize, keysWithGIDSize)
	err := x.step(ours.encode(), func() error {
		_, err := io.ReadFull(x.in, record)
		if err == nil && record[keysSize-1] != 0 {
			record = record[:keysWithGIDSize]
			_, err = io.ReadFull(x.in, record[keysSize:])
		}
		return err
	})
	if err != nil {
		return keys{}, err
	}
	theirs, err := parseKeys(record)
	if here, there := ours.endpoint.IP.IsValid(), theirs.endpoint.IP.IsValid(); err == nil && here != there {
		err = &MismatchError{"using a GID", fmt.Sprint(here), fmt.Sprint(there)}
	}
	return theirs, err
}

// terms is what the two ends settle on. Short messages move along a buffer of one page, a cache line or more at a time.
type terms struct{ page, cacheLine, mtu int }

func (x *exchange) negotiate(config Config, mtu int) (terms, error) {
	const cacheLine, largestPage = 64, 1 << 21
	t := terms{os.Getpagesize(), cacheLine, mtu}
	raw, err := x.swap(config.greeting())
	if err == nil {
		err = config.checkGreeting(raw)
	}
	if err != nil {
		return t, err
	}
	for _, size := range []*int{&t.page, &t.cacheLine} {
		if raw, err = x.swap(binary.BigEndian.AppendUint32(nil, uint32(*size))); err != nil {
			return t, err
		}
		theirs := binary.BigEndian.Uint32(raw)
		if theirs > largestPage || theirs&(theirs-1) != 0 {
			return t, malformed("page or cache line size", raw)
		}
		*size = max(*size, int(theirs))
	}
	if raw, err = x.swap([]byte{'0' + byte(mtuCode(mtu)), 0}); err != nil {
		return t, err
	}
	if raw[0] < '1' || raw[0] > '5' {
		return t, malformed("MTU", raw)
	}
	t.mtu = min(mtu, mtuOf(int(raw[0]-'0')))
	return t, nil
}

// swapReports trades results. Nothing says which unit a bandwidth is in, so the other end's follow from its message rate.
func (x *exchange) swapReports(ours Result, unit float64) (Result, error) {
	b := ours.Bandwidth
	if b == nil {
		b = &Bandwidth{}
	}
	words := []uint64{uint64(ours.Size), ours.Iterations, math.Float64bits(b.Peak / unit), math.Float64bits(b.Average / unit), math.Float64bits(b.MessageRate / 1e6)}
	for i, word := range words {
		raw, err := x.swap(binary.BigEndian.AppendUint64(nil, word))
		if err != nil {
			return Result{}, err
		}
		words[i] = binary.BigEndian.Uint64(raw)
	}
	figure := func(value float64) float64 {
		if value >= 0 && value < 1e18 { // a server that has measured nothing sends whatever was in its memory
			return value
		}
		return 0
	}
	size, rate := int(min(words[0], hca.MaxMessage)), figure(math.Float64frombits(words[4])*1e6)
	average := rate * float64(size)
	peak := figure(average * math.Float64frombits(words[2]) / math.Float64frombits(words[3]))
	return Result{Size: size, Iterations: words[1], Bandwidth: &Bandwidth{peak, average, rate}}, nil
}
