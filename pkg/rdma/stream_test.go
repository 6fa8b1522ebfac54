package rdma

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/nettest"
	"pgregory.net/rapid"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func buffered(size int) StreamConfig { return StreamConfig{Buffer: size, Timeout: porttest.Patience} }

func listenStream(tb testing.TB, p *port.Port, config StreamConfig) net.Listener {
	tb.Helper()
	l, err := config.Listen(tb.Context(), p, ":0")
	check(tb, err)
	tb.Cleanup(func() { check(tb, l.Close()) })
	return l
}

func connectStream(tb testing.TB, from *port.Port, config StreamConfig, l net.Listener) (client, server *Stream) {
	tb.Helper()
	dialled, err := config.Dial(tb.Context(), from, l.Addr().String())
	check(tb, err)
	accepted, err := l.Accept()
	check(tb, err)
	return dialled.(*Stream), accepted.(*Stream)
}

func streams(tb testing.TB, config StreamConfig) (n *pair, client, server *Stream) {
	tb.Helper()
	n = newPair(tb)
	client, server = connectStream(tb, n.client, config, listenStream(tb, n.server, config))
	return n, client, server
}

func noise(seed byte, size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{seed}), size)
}

func TestStreamIsAConn(t *testing.T) {
	n := newPair(t)
	l := listenStream(t, n.server, buffered(0))
	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		client, server := connectStream(t, n.client, buffered(0), l)
		return client, server, func() { _, _ = client.Close(), server.Close() }, nil
	})
}

func TestHTTPWithTLS(t *testing.T) {
	size := porttest.Sized[int64](1<<20, 4<<20, 1<<30)
	n := newPair(t, port.Config{MTU: 9000}, port.Config{MTU: 9000})
	server := &httptest.Server{Listener: listenStream(t, n.server, buffered(0)), Config: &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.Copy(w, noise(1, size)) }),
	}}
	server.StartTLS()
	defer server.Close()
	transport := server.Client().Transport.(*http.Transport)
	transport.TLSClientConfig.ServerName = "example.com" // the name in httptest's certificate
	transport.DialContext = func(ctx context.Context, _, address string) (net.Conn, error) {
		return buffered(0).Dial(ctx, n.client, address)
	}
	response, err := server.Client().Get(server.URL)
	check(t, err)
	defer response.Body.Close()
	got, want := sha256.New(), sha256.New()
	carried, err := io.Copy(got, response.Body)
	check(t, err)
	_, _ = io.Copy(want, noise(1, size))
	if !bytes.Equal(got.Sum(nil), want.Sum(nil)) || response.TLS == nil {
		t.Error("the hash is wrong")
	}
	t.Logf("%d bytes with SHA-256 %x", carried, got.Sum(nil))
}

// Any sizes of write and read, both ways at once, between any buffers.
func TestStreamCarriesBytes(t *testing.T) {
	n := newPair(t)
	l := listenStream(t, n.server, buffered(8192))
	sizes := rapid.SliceOfN(rapid.OneOf(rapid.IntRange(1, 100), rapid.IntRange(1, 20_000)), 1, 3)
	for seed := range porttest.Sized(3, 12, 12) {
		client, server := connectStream(t, n.client, buffered(MinBuffer<<(seed%3)), l)
		var group sync.WaitGroup
		for i, s := range []*Stream{client, server} {
			sent, _ := io.ReadAll(noise(byte(i), 30_000))
			want, _ := io.ReadAll(noise(byte(1-i), 30_000))
			group.Go(func() {
				for k, pieces := 0, sizes.Example(4*seed+i); len(sent) > 0; k++ {
					piece := min(len(sent), pieces[k%len(pieces)])
					if _, err := s.Write(sent[:piece]); err != nil {
						t.Error(err)
					}
					sent = sent[piece:]
				}
				_ = s.CloseWrite()
			})
			group.Go(func() {
				var got bytes.Buffer
				_, err := io.CopyBuffer(struct{ io.Writer }{&got}, s, make([]byte, sizes.Example(4*seed + 2 + i)[0]))
				if err != nil || !bytes.Equal(got.Bytes(), want) {
					t.Errorf("seed %d: read %d bytes: %v", seed, got.Len(), err)
				}
			})
		}
		group.Wait()
		check(t, errors.Join(client.Close(), server.Close()))
	}
}

// The buffer counts in bytes however small the writes are, and none of it needs the reader's help.
func TestSmallWritesFillTheBuffer(t *testing.T) {
	for _, closing := range []bool{false, true} {
		_, client, server := streams(t, buffered(MinBuffer))
		want, _ := io.ReadAll(noise(1, MinBuffer+1000))
		_, err := client.Write(want[:1024]) // so that the rest wraps
		check(t, err)
		got := make([]byte, len(want))
		_, err = io.ReadFull(server, got[:1024])
		check(t, err)
		for i := 1024; i < len(want); i++ {
			_, err := client.Write(want[i : i+1])
			check(t, err)
		}
		if closing {
			check(t, client.Close())
			check(t, client.conn.session.port.Close())
		}
		if _, err := io.ReadFull(server, got[1024:]); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("closing %t: %v", closing, err)
		}
		if closing {
			if _, err := server.Read(got); err != io.EOF { //nolint:errorlint // it must be bare
				t.Errorf("the end is %v", err)
			}
		}
	}
}

func TestWriterWaitsForReader(t *testing.T) {
	_, client, _ := streams(t, buffered(MinBuffer))
	_, err := client.Write(make([]byte, MinBuffer))
	check(t, err)
	check(t, client.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	if n, err := client.Write([]byte{1}); n != 0 || !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("wrote %d bytes more: %v", n, err)
	}
}

func TestWritesAreNotMixed(t *testing.T) {
	const writers, size = 4, 3 * MinBuffer
	_, client, server := streams(t, buffered(MinBuffer))
	var group sync.WaitGroup
	defer group.Wait()
	for i := range writers {
		group.Go(func() { _, _ = client.Write(bytes.Repeat([]byte{byte(i)}, size)) })
	}
	got := make([]byte, size)
	for range writers {
		if _, err := io.ReadFull(server, got); err != nil || bytes.Count(got, got[:1]) != size {
			t.Errorf("mixed bytes, or %v", err)
		}
	}
}

func TestHalfClose(t *testing.T) {
	_, client, server := streams(t, buffered(0))
	_, _ = io.WriteString(client, "question")
	check(t, client.CloseWrite())
	if _, err := client.Write([]byte{1}); !errors.Is(err, ErrWriteClosed) {
		t.Error(err)
	}
	question, err := io.ReadAll(server)
	check(t, err)
	_, _ = server.Write(append(question, " answered"...))
	check(t, server.Close())
	if answer, err := io.ReadAll(client); err != nil || string(answer) != "question answered" {
		t.Errorf("%q, %v", answer, err)
	}
	check(t, client.Close())
}

func TestStreamCutShortIsNoEOF(t *testing.T) {
	_, client, server := streams(t, buffered(0))
	check(t, client.conn.Close())
	if _, err := io.ReadAll(server); !errors.Is(err, ErrDisconnected) {
		t.Error(err)
	}
	if _, err := server.Write([]byte{1}); !errors.Is(err, ErrDisconnected) {
		t.Error(err)
	}
}

func TestWriterNoticesLostPeer(t *testing.T) {
	config := buffered(MinBuffer)
	config.AckTimeout, config.PeerTimeout = time.Millisecond, -1
	n, client, _ := streams(t, config)
	defer n.lan.Tap(func([]byte) bool { return false })()
	if _, err := client.Write(make([]byte, 2*MinBuffer)); !errors.Is(err, ErrPeerLost) {
		t.Error(err)
	}
	if err := client.Close(); !errors.Is(err, ErrPeerLost) {
		t.Errorf("Close hid the loss: %v", err)
	}
}

func TestStreamRefusesOthers(t *testing.T) {
	n := newPair(t)
	if _, err := patient.Dial(t.Context(), n.client, listenStream(t, n.server, buffered(0)).Addr().String()); !errors.Is(err, Declined) {
		t.Error(err)
	}
	l := listen(t, n.server, patient)
	accepted := start(func() (*Conn, error) { return l.Accept(t.Context()) })
	if _, err := buffered(0).Dial(t.Context(), n.client, l.Addr().String()); !errors.Is(err, ErrProtocol) {
		t.Error(err)
	}
	_, _ = accepted()
	if _, err := buffered(5000).Dial(t.Context(), n.client, l.Addr().String()); err == nil {
		t.Error("took a Buffer of 5000")
	}
}

func TestStreamChecksItsPeer(t *testing.T) {
	type write struct{ at, length, immediate int64 }
	n := newPair(t)
	l := listenStream(t, n.server, buffered(MinBuffer))
	for name, c := range map[string]struct {
		writes []write
		want   error
	}{
		"overfills the ring":   {[]write{{0, MinBuffer, 0}, {0, 1, 0}}, ErrProtocol},
		"leaves the ring":      {[]write{{MinBuffer - 1, 2, 0}}, nil},
		"writes after its end": {[]write{{0, 0, finishBit}, {0, 1, 0}}, ErrProtocol},
		"invents bytes":        {[]write{{0, 0, 1}}, ErrProtocol},
		"invents messages":     {[]write{{0, 0, 1 << messageShift}}, ErrProtocol},
	} {
		t.Run(name, func(t *testing.T) {
			config := offering(make([]byte, MinBuffer))
			config.Data = []byte(streamMark)
			liar, err := config.Dial(t.Context(), n.client, l.Addr().String())
			check(t, err)
			defer liar.Close()
			accepted, err := l.Accept()
			check(t, err)
			defer accepted.Close()
			ring, _ := liar.PeerMemory()
			for _, w := range c.writes {
				check(t, liar.QP().Post(&qp.Request{Op: cq.OpWriteImmediate, Flags: qp.Signalled, Remote: ring.Add(int(w.at)),
					Spans: []hca.Span{liar.Offered().Span(0, int(w.length))}, Immediate: uint32(w.immediate)}))
				liar.QP().Ring()
				if _, err := porttest.Next(t, liar.QP().CQ()); (c.want == nil) != errors.Is(err, cq.RemoteAccess) {
					t.Errorf("the write ended with %v", err)
				}
			}
			_, err = accepted.Write(make([]byte, 2*MinBuffer))
			if err == nil || c.want != nil && !errors.Is(err, c.want) {
				t.Errorf("got %v", err)
			}
			<-liar.Context().Done()
		})
	}
}

// A post can be refused before polling shows why, and the program may then call no more.
func TestFailedWriteTellsThePeer(t *testing.T) {
	n := newPair(t)
	client, server := connectStream(t, n.client, buffered(MinBuffer), listenStream(t, n.server, buffered(MinBuffer)))
	_, err := client.conn.queue.Reset(t.Context()) // which leaves it refusing posts, with nothing to poll
	check(t, err)
	if _, err := client.Write([]byte{1}); err == nil || client.Context().Err() == nil {
		t.Fatalf("the write ended with %v, and the connection with %v", err, client.Context().Err())
	}
	check(t, server.SetReadDeadline(time.Now().Add(porttest.Patience)))
	if _, err := server.Read(make([]byte, 1)); !errors.Is(err, ErrDisconnected) {
		t.Errorf("the peer's read ended with %v", err)
	}
}

// Whatever a peer claims, no count leaves its bounds.
func FuzzFlow(f *testing.F) {
	f.Add([]byte{0, 16, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0})
	f.Add(make([]byte, 6*300))
	f.Fuzz(func(t *testing.T, script []byte) {
		w := flow{window: MinBuffer, incoming: make([]byte, MinBuffer), credits: 100, written: 3000, posted: 2000}
		for ; len(script) >= 6; script = script[6:] {
			var length uint16
			var immediate uint32
			number(codec{b: script}, &length, 0, 0, 16)
			number(codec{b: script}, &immediate, 2, 0, 32)
			if w.receive(uint32(length), immediate) != nil {
				return
			}
			w.take(make([]byte, script[1]))
			if w.received-w.read > w.window || w.peerRead > w.posted || w.credits > messageCredits || w.owed > messageCredits+finishReserve {
				t.Fatalf("%+v", w)
			}
		}
	})
}
