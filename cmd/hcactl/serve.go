package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/metrics"
	"github.com/mlx5/mlx5/pkg/port"
)

func init() { commands = append(commands, newServe) }

const defaultListen = "127.0.0.1:9415"

func newServe(a *app) *cobra.Command {
	var address string
	c := &cobra.Command{
		Use:   "serve",
		Short: "Hold a card and serve its metrics to Prometheus",
		Long: "Hold a card and serve its metrics at /metrics until interrupted.\n" +
			"A function belongs to one process, so an application serves its own, with package metrics.",
		Args: cobra.NoArgs,
		RunE: func(c *cobra.Command, _ []string) error {
			if _, _, err := net.SplitHostPort(address); err != nil {
				return usagef("--listen %q is not HOST:PORT, such as %s", address, defaultListen)
			}
			listener, err := net.Listen("tcp", address)
			if err != nil {
				return err
			}
			defer listener.Close()
			return a.withPort(c.Context(), func(p *port.Port) error { return a.serveMetrics(c.Context(), p, listener) })
		},
	}
	a.deviceFlags(c)
	c.Flags().StringVar(&address, "listen", defaultListen, "listen at `HOST:PORT`; with no host, anyone who can reach this machine may read")
	return c
}

// serveMetrics goes on if the card fails, since that is when they matter most.
func (a *app) serveMetrics(ctx context.Context, p *port.Port, listener net.Listener) error {
	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.New(p.Device()))
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 64}))
	routes.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	server := &http.Server{Handler: routes, ReadTimeout: 30 * time.Second, WriteTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute}
	defer context.AfterFunc(ctx, func() { server.Close() })()

	info := p.Device().Info()
	if info.Emulated {
		fmt.Fprintln(a.stderr, emulatedNotice)
	}
	fmt.Fprintf(a.stderr, "Serving %s at http://%v/metrics\n", printable(info.Name), listener.Addr())
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
