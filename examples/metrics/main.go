// Command metrics is an application that serves its own metrics. It connects two
// queue pairs of one card, and writes from one to the other.
//
//	go run ./examples/metrics -device emu
//	hcactl top
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	_ "github.com/mlx5/mlx5/pkg/emu" // for -device emu
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/metrics"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

var (
	device = flag.String("device", "", "a PCI address, or emu")
	listen = flag.String("listen", "127.0.0.1:9415", "where to serve /metrics")
	size   = flag.Int("size", 4096, "bytes in each write")
	count  = flag.Uint64("count", 1_000_000, "how many writes; it serves on afterwards, until interrupted")
)

func main() {
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	if stop(); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	p, err := port.Open(ctx, *device)
	if err != nil {
		return err
	}
	defer p.Close()

	prometheus.MustRegister(metrics.New(p.Device()))
	http.Handle("/metrics", promhttp.Handler())
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		return err
	}
	go func() { log.Print((&http.Server{ReadTimeout: time.Minute}).Serve(listener)) }()
	fmt.Printf("serving http://%v/metrics\n", listener.Addr())

	if err := write(ctx, p); err != nil {
		return err
	}
	fmt.Printf("wrote %d times %d bytes\n", *count, *size)
	<-ctx.Done()
	return nil
}

func write(ctx context.Context, p *port.Port) error {
	region, err := p.Alloc(ctx, *size, hca.RemoteWrite)
	if err != nil {
		return err
	}
	sender, err := p.NewRC(ctx, qp.Config{})
	if err != nil {
		return err
	}
	receiver, err := p.NewRC(ctx, qp.Config{})
	if err != nil {
		return err
	}
	if err := cmp.Or(sender.Connect(ctx, receiver.Endpoint()), receiver.Connect(ctx, sender.Endpoint())); err != nil {
		return err
	}
	for id := range *count {
		if err := sender.Write(id, region.All(), region.Remote(), qp.Signalled); err != nil {
			return err
		}
		sender.Ring()
		if _, err := sender.CQ().Wait(ctx); err != nil {
			return err
		}
	}
	return nil
}
