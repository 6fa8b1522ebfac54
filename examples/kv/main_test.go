package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
)

func TestStore(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{}, port.Config{})
	ctx, stop := context.WithCancel(t.Context())
	s, err := listen(ctx, p, ":0", 1)
	porttest.Check(t, err)
	served := make(chan error)
	go func() { served <- s.serve(ctx) }()
	defer func() {
		stop()
		<-served
	}()
	writer, err := dial(ctx, p, s.Addr().String())
	porttest.Check(t, err)
	reader, err := dial(ctx, p, s.Addr().String())
	porttest.Check(t, err)

	if _, err := reader.get(ctx, "0"); !errors.Is(err, errNotFound) {
		t.Error(err)
	}
	for i := range 100 {
		key, value := fmt.Sprint(i%8), strings.Repeat("v", i)
		porttest.Check(t, writer.put(ctx, key, value))
		if got, err := reader.get(ctx, key); got != value || err != nil {
			t.Fatalf("%s is %q: %v", key, got, err)
		}
	}
	if err := writer.put(ctx, "ninth", ""); err == nil || !strings.Contains(err.Error(), errFull.Error()) {
		t.Error(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if _, err := reader.get(ctx, "3"); err != nil {
		t.Errorf("with the server held up: %v", err)
	}
	if reader.Put(ctx, reader.buffer.All(), 0) == nil {
		t.Error("a client wrote to the table")
	}
}

func FuzzSlot(f *testing.F) {
	f.Add("key", "value", uint8(7), uint8(1))
	f.Fuzz(func(t *testing.T, key, value string, at, flip uint8) {
		slot, err := encode(key, value)
		if err != nil {
			return
		}
		slot[at] ^= flip
		if k, v, err := decode(slot); (flip == 0) != (err == nil && k == key && v == value) {
			t.Errorf("%q, %q, %v", k, v, err)
		}
	})
}
