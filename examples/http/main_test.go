package main

import (
	"bytes"
	"context"
	"os"
	"testing"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/rdma"
)

func TestFetchOwnSource(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{}, port.Config{})
	listener, err := rdma.ListenStream(t.Context(), p, ":0")
	porttest.Check(t, err)
	ctx, stop := context.WithCancel(t.Context())
	served := make(chan error)
	go func() { served <- serve(ctx, listener, ".") }()

	var got bytes.Buffer
	site := "http://" + listener.Addr().String()
	porttest.Check(t, fetch(ctx, p, site+"/main.go", &got))
	if want, _ := os.ReadFile("main.go"); !bytes.Equal(got.Bytes(), want) {
		t.Errorf("got %d other bytes", got.Len())
	}
	if fetch(ctx, p, site+"/missing", &got) == nil {
		t.Error("fetched a missing file")
	}
	stop()
	porttest.Check(t, <-served)
}
