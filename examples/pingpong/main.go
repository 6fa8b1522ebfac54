// Command pingpong bounces messages over a reliable connection. Its peer is
// another pingpong, or rdma-core's ibv_rc_pingpong, started with -g on RoCE.
//
//	pingpong -device 3b:00.2,addr=192.0.2.7/24             # the server
//	pingpong -device 3b:00.2,addr=192.0.2.8/24 HOST:18515  # the client
//
// HOST is the server on any network that has TCP, over which the two introduce
// their queue pairs. The server echoes each message, and the client checks it.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"time"

	_ "github.com/mlx5/mlx5/pkg/emu" // for -device emu
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

type options struct {
	device            string
	size, rounds, mtu int
	peerMAC           hca.MAC
}

func main() {
	var o options
	flag.StringVar(&o.device, "device", "", "the card and its settings")
	flag.IntVar(&o.size, "s", 4096, "bytes in a message")
	flag.IntVar(&o.rounds, "n", 1000, "round trips")
	flag.IntVar(&o.mtu, "m", 1024, "path MTU, which must be the peer's too")
	flag.TextVar(&o.peerMAC, "peer-mac", hca.MAC{}, "the peer's `MAC`, in place of looking it up")
	listen := flag.String("listen", ":18515", "where the server waits")
	flag.Parse()
	log.SetFlags(0)

	conn, err := meet(flag.Arg(0), *listen)
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err = run(ctx, conn, flag.NArg() > 0, o)
	if stop(); err != nil {
		log.Fatal(err)
	}
}

func meet(server, listen string) (net.Conn, error) {
	if server != "" {
		return net.Dial("tcp", server)
	}
	listener, err := net.Listen("tcp", listen)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	return listener.Accept()
}

func run(ctx context.Context, conn net.Conn, client bool, o options) (err error) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	p, err := port.Open(ctx, o.device)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.Close()) }()
	g := game{size: o.size, client: client}
	if g.memory, err = p.Alloc(ctx, 2*o.size, hca.Local); err != nil {
		return err
	}
	// The long timeout suits a peer in software, which may be kept off its processor.
	if g.rc, err = p.NewRC(ctx, qp.Config{AckTimeout: 500 * time.Millisecond}); err != nil {
		return err
	}
	err = introduce(conn, client, g.rc.Endpoint(), func(peer qp.Endpoint) error {
		peer.MAC, peer.MTU = o.peerMAC, o.mtu
		return errors.Join(g.expect(0), g.rc.Connect(ctx, peer))
	})
	if err != nil {
		return err
	}

	started := time.Now()
	if err := g.play(ctx, o.rounds); err != nil {
		return err
	}
	fmt.Printf("%d round trips of %d bytes, %v each\n", o.rounds, o.size, time.Since(started)/time.Duration(max(o.rounds, 1)))
	if p.Device().Info().Emulated {
		fmt.Println("The card is emulated: this is no measure of hardware.")
	}
	return nil
}

// game is one end. Its memory has two halves, so that one can arrive while the other leaves.
type game struct {
	rc             *qp.RC
	memory         *hca.Region
	size           int
	client         bool
	sent, received int // completed
}

func (g *game) span(half int) hca.Span { return g.memory.Span(half%2*g.size, g.size) }
func (g *game) bytes(half int) []byte  { return g.memory.Bytes()[half%2*g.size:][:g.size] }

func (g *game) expect(half int) error {
	defer g.rc.RingRecv()
	return g.rc.Recv(0, g.span(half))
}

func (g *game) send(half int) error {
	defer g.rc.Ring()
	return g.rc.Send(0, g.span(half), qp.Signalled)
}

// await sleeps until that many sends and receives have completed.
func (g *game) await(ctx context.Context, sent, received int) error {
	ctx, cancel := context.WithTimeoutCause(ctx, 30*time.Second, errors.New("the peer has gone quiet"))
	defer cancel()
	for g.sent < sent || g.received < received {
		done, err := g.rc.CQ().Wait(ctx)
		switch {
		case err != nil:
			return err
		case !done.Op().IsRecv():
			g.sent++
		case int(done.Bytes) != g.size:
			return fmt.Errorf("the peer sends %d bytes, not %d", done.Bytes, g.size)
		default:
			g.received++
		}
	}
	return nil
}

func (g *game) play(ctx context.Context, rounds int) error {
	turn := g.echo
	if g.client {
		turn = g.ping
	}
	for round := range rounds {
		if err := turn(ctx, round); err != nil {
			return fmt.Errorf("round %d: %w", round, err)
		}
	}
	return g.await(ctx, rounds, rounds)
}

func (g *game) ping(ctx context.Context, round int) error {
	for i := range g.size {
		g.bytes(1)[i] = byte(i * (2*round + 1)) // each page starts with the 0 that ibv_rc_pingpong -c wants
	}
	if err := g.send(1); err != nil {
		return err
	}
	if err := g.await(ctx, round+1, round+1); err != nil {
		return err
	}
	if !bytes.Equal(g.bytes(0), g.bytes(1)) {
		return errors.New("the echo differs")
	}
	return g.expect(0)
}

func (g *game) echo(ctx context.Context, round int) error {
	if err := g.await(ctx, round, round+1); err != nil {
		return err
	}
	return errors.Join(g.expect(round+1), g.send(round))
}
