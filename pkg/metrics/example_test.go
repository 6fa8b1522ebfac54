package metrics_test

import (
	"context"
	"fmt"
	"log"
	"net/http/httptest"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/mlx5/mlx5/pkg/metrics"
	"github.com/mlx5/mlx5/pkg/port"
)

func Example() {
	ctx := context.Background()
	p, err := port.Open(ctx, "emu")
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()

	registry := prometheus.NewRegistry()
	registry.MustRegister(metrics.New(p.Device()))
	server := httptest.NewServer(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	defer server.Close()

	cards, err := metrics.Fetch(ctx, server.URL)
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(cards[0].Info["model"], cards[0].Gauges["firmware_healthy"])
	// Output: ConnectX-6 Dx 1
}
