package main

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
)

func TestWithItself(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{}, port.Config{})
	listener, err := config.Listen(t.Context(), p, ":0")
	porttest.Check(t, err)
	served := make(chan error)
	go func() { served <- serve(t.Context(), listener, options{pings: io.Discard}) }()
	var pings strings.Builder
	err = ping(t.Context(), p, listener.Addr().String(), options{count: 300, size: 3000, validate: true, pings: &pings})
	porttest.Check(t, errors.Join(err, <-served))
	if !strings.Contains(pings.String(), "rdma-ping-299: ") {
		t.Error("the last ping is missing")
	}
}
