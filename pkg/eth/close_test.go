package eth_test

import (
	"bytes"
	"errors"
	"io"
	"runtime"
	"testing"
	"time"

	"github.com/google/gopacket"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

func TestCloseWakesReader(t *testing.T) {
	s := join(t, emu.Config{}, port.Config{})
	for round := range pt.Sized(10, 50, 500) {
		h, err := s.Open(t.Context(), eth.ReceiverConfig{Buffer: 1})
		pt.Check(t, err)
		want := plain(s.MAC(), 60+round%1400)
		s.lan.Inject(want)
		held, _, err := h.ZeroCopyReadPacketData()
		pt.Check(t, err)
		woke := make(chan error)
		go func() {
			_, _, err := h.ZeroCopyReadPacketData()
			woke <- err
		}()
		time.Sleep(time.Duration(round%4) * 100 * time.Microsecond)
		closer := io.Closer(h)
		if round%50 == 49 {
			closer = s.port
		}
		pt.Check(t, closer.Close())
		if err := <-woke; !errors.Is(err, hca.ErrClosed) || !errors.Is(err, io.EOF) {
			t.Fatalf("round %d: the read returned %v", round, err)
		}
		if err := h.WritePacketData(want); !errors.Is(err, hca.ErrClosed) {
			t.Fatalf("round %d: a write returned %v", round, err)
		}
		pt.Check(t, h.Close())
		if closer == s.port {
			s = join(t, emu.Config{}, port.Config{})
		}
		if round%10 == 9 {
			runtime.GC()
		}
		if !bytes.Equal(held, want) {
			t.Fatalf("round %d: the held frame changed", round)
		}
	}
}

func TestCloseWakesFlush(t *testing.T) {
	q := stepped(t, "").sender(eth.SenderConfig{})
	_, err := q.Write(plain(eth.Broadcast, 60))
	pt.Check(t, err)
	woke := make(chan error)
	go func() { woke <- q.Flush(patience(t)) }()
	pt.Check(t, q.Close())
	if err := <-woke; !errors.Is(err, hca.ErrClosed) {
		t.Error(err)
	}
}

// TestPacketSource writes more than the ring holds, and closes at once.
func TestPacketSource(t *testing.T) {
	const count = 3000
	card := emu.Config{LAN: emu.NewLAN()}
	near, far := join(t, card, port.Config{}), join(t, card, port.Config{})
	writer, err := near.Open(t.Context(), eth.ReceiverConfig{})
	pt.Check(t, err)
	reader, err := far.Open(t.Context(), eth.ReceiverConfig{})
	pt.Check(t, err)
	defer time.AfterFunc(pt.Patience, func() { _ = reader.Close() }).Stop()
	for i := range count {
		pt.Check(t, writer.WritePacketData(plain(far.MAC(), 60+i%300)))
	}
	pt.Check(t, writer.Close())
	var got int
	for p := range gopacket.NewPacketSource(reader, reader.LinkType()).Packets() {
		if !bytes.Equal(p.Data(), plain(far.MAC(), 60+got%300)) || p.Metadata().Length != len(p.Data()) {
			t.Errorf("frame %d is %v", got, p)
		}
		if got++; got == count {
			pt.Check(t, reader.Close())
		}
	}
	if got != count {
		t.Errorf("%d frames of %d", got, count)
	}
}
