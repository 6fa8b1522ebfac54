// Command rping speaks the protocol of librdmacm's rping, and either end may be that tool.
//
//	rping -device 3b:00.2,addr=192.0.2.7/24 -s
//	rping -device 3b:00.2,addr=192.0.2.8/24 -c -a 192.0.2.7 -C 10 -V -v
//
// In each round the client names a buffer, which the server reads, and then
// another, into which the server writes what it read.
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"time"

	_ "github.com/mlx5/mlx5/pkg/emu" // for -device emu
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/rdma"
)

const (
	minSize, maxSize = 26, 64 << 10
	// A note names a buffer: its address (8 bytes), key (4) and size (4), big-endian.
	noteSize = 16
)

type options struct {
	count, size int
	validate    bool
	pings       io.Writer
}

// config waits as long for an acknowledgement as Linux does.
var config = rdma.Config{QP: qp.Config{AckTimeout: time.Second}}

func main() {
	o := options{pings: io.Discard}
	device := flag.String("device", "", "the card and its settings")
	server, client := flag.Bool("s", false, "be the server"), flag.Bool("c", false, "be the client")
	host, service := flag.String("a", "", "the server's `address`"), flag.String("p", "7174", "the server's `port`")
	verbose := flag.Bool("v", false, "print each ping")
	flag.IntVar(&o.count, "C", 0, "end after this many pings")
	flag.IntVar(&o.size, "S", 64, "bytes in the client's pings")
	flag.BoolVar(&o.validate, "V", false, "check what the server writes back")
	flag.Parse()
	log.SetFlags(0)
	if *server == *client || *client && *host == "" || o.size < minSize || o.size > maxSize || flag.NArg() > 0 {
		log.Printf("give either -s, or -c and -a; -S is from %d to %d", minSize, maxSize)
		os.Exit(2)
	}
	if *verbose {
		o.pings = os.Stdout
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *device, net.JoinHostPort(*host, *service), *server, o)
	if stop(); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func run(ctx context.Context, device, address string, server bool, o options) (err error) {
	p, err := port.Open(ctx, device)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.Close()) }()
	if !server {
		return ping(ctx, p, address, o)
	}
	listener, err := config.Listen(ctx, p, address)
	if err != nil {
		return err
	}
	log.Print("listening at ", listener.Addr())
	return serve(ctx, listener, o)
}

// end is one end of the connection.
type end struct {
	*rdma.Conn
	inbox, buffers *hca.Region
	notes          int // received and not yet used
}

func newEnd(ctx context.Context, conn *rdma.Conn, size int, access hca.Access) (e *end, err error) {
	e = &end{Conn: conn}
	if e.inbox, err = conn.Alloc(ctx, noteSize, hca.Local); err != nil {
		return nil, err
	}
	if e.buffers, err = conn.Alloc(ctx, size, access); err != nil {
		return nil, err
	}
	return e, e.expectNote()
}

func (e *end) expectNote() error {
	defer e.QP().RingRecv()
	return e.QP().Recv(0, e.inbox.All())
}

// await rings the doorbell and waits for a note, or for the one signalled request.
func (e *end) await(ctx context.Context, note bool) error {
	for e.QP().Ring(); !note || e.notes == 0; {
		done, err := e.QP().CQ().Wait(ctx)
		switch {
		case err != nil:
			return err
		case !done.Op().IsRecv() && !note:
			return nil
		case !done.Op().IsRecv():
		case done.Bytes != noteSize:
			return fmt.Errorf("the peer sent %d bytes, not a note of %d", done.Bytes, noteSize)
		default:
			e.notes++
		}
	}
	return nil
}

func (e *end) receive(ctx context.Context) (at hca.Remote, size int64, err error) {
	if err := e.await(ctx, true); err != nil {
		return at, 0, err
	}
	e.notes--
	note := e.inbox.Bytes()
	err, size = at.UnmarshalBinary(note[:12]), int64(binary.BigEndian.Uint32(note[12:]))
	return at, size, errors.Join(err, e.expectNote())
}

func (e *end) send(at hca.Remote, size int, flags qp.Flags) error {
	note, _ := at.MarshalBinary()
	return e.QP().SendInline(0, binary.BigEndian.AppendUint32(note, uint32(size)), flags)
}

func ping(ctx context.Context, p *port.Port, address string, o options) error {
	conn, err := config.Dial(ctx, p, address)
	if err != nil {
		return err
	}
	defer conn.Close()
	e, err := newEnd(ctx, conn, 2*o.size, hca.RemoteRead|hca.RemoteWrite)
	if err != nil {
		return err
	}
	source, sink := e.buffers.Bytes()[:o.size], e.buffers.Bytes()[o.size:]
	for round := 0; o.count == 0 || round < o.count; round++ {
		for i := range o.size - 1 { // the last byte ends the string
			source[i] = byte('A' + (round+i)%58)
		}
		copy(source[:o.size-1], fmt.Sprintf("rdma-ping-%d: ", round))
		for _, offset := range []int{0, o.size} {
			if err := e.send(e.buffers.Remote().Add(offset), o.size, 0); err != nil {
				return err
			}
			if err := e.await(ctx, true); err != nil {
				return err
			}
			// The server may be gone after its last note, which is no failure.
			if e.notes--; round+1 != o.count || offset == 0 {
				if err := e.expectNote(); err != nil {
					return err
				}
			}
		}
		if o.validate && !bytes.Equal(source, sink) {
			return fmt.Errorf("ping %d came back changed", round)
		}
		fmt.Fprintf(o.pings, "ping data: %q\n", text(sink))
	}
	return nil
}

func text(b []byte) []byte {
	before, _, _ := bytes.Cut(b, []byte{0})
	return before
}

// serve answers one client until it leaves, or has had its count.
func serve(ctx context.Context, listener *rdma.Listener, o options) error {
	conn, err := listener.Accept(ctx)
	if err = errors.Join(err, listener.Close()); err != nil {
		return err
	}
	defer conn.Close()
	e, err := newEnd(ctx, conn, maxSize, hca.Local)
	for round := 0; err == nil && (o.count == 0 || round < o.count); round++ {
		err = e.echo(ctx, o.pings)
	}
	if err == nil { // leaving first could overtake the last note in the client
		select {
		case <-conn.Context().Done():
		case <-time.After(time.Second):
		}
	}
	if errors.Is(err, rdma.ErrDisconnected) {
		return nil
	}
	return err
}

func (e *end) echo(ctx context.Context, pings io.Writer) error {
	var data hca.Span
	for step, move := range []func(uint64, hca.Span, hca.Remote, qp.Flags) error{e.QP().Read, e.QP().Write} {
		at, size, err := e.receive(ctx)
		switch {
		case err != nil:
			return err
		case size > maxSize || size < int64(data.Len()):
			return fmt.Errorf("the client named a buffer of %d bytes", size)
		case step == 0:
			data = e.buffers.Span(0, int(size))
		}
		// The note must not leave before the read has ended.
		if err := errors.Join(move(0, data, at, 0), e.send(hca.Remote{}, 0, qp.Fence|qp.Signalled)); err != nil {
			return err
		}
		if err := e.await(ctx, false); err != nil {
			return err
		}
		if step == 0 {
			fmt.Fprintf(pings, "server ping data: %q\n", text(e.buffers.Bytes()[:size]))
		}
	}
	return nil
}
