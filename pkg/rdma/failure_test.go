package rdma

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func TestDialFailuresNameBothEnds(t *testing.T) {
	t.Parallel() // it waits for a neighbour
	n := newPair(t)
	l, err := patient.Listen(t.Context(), n.server, " 192.0.2.2:7471\n")
	check(t, err)
	defer l.Close()
	rejected := start(func() (*Request, error) {
		r, err := l.Next(t.Context())
		if err != nil {
			return nil, err
		}
		return r, r.Reject([]byte("not\x1btoday"))
	})
	before := n.client.Device().Usage().Objects["region"]
	for address, want := range map[string]string{
		"192.0.2.2:9":       "nothing listens there",
		"192.0.2.2:7471":    `declined: "not\x1btoday"`,
		"192.0.2.77:7471":   "no route",
		"198.51.100.1:7471": "no gateway",
		"[2001:db8::2]:1":   "IPv6",
	} {
		_, err := offering(make([]byte, 10)).Dial(t.Context(), n.client, address)
		if err == nil || !strings.Contains(err.Error(), "192.0.2.1:") || !strings.Contains(err.Error(), "->"+address) || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", address, err)
		}
	}
	_, err = rejected()
	check(t, err)
	const managementRegions = 1
	if left := n.client.Device().Usage().Objects["region"]; left > before+managementRegions {
		t.Errorf("%d regions, from %d", left, before)
	}
}

func TestBadArguments(t *testing.T) {
	n := newPair(t)
	l := listen(t, n.server, patient)
	for _, address := range []string{"", "192.0.2.2", "192.0.2.2:65536", "192.0.2.2:x", "fe80::1:7"} {
		if _, err := Dial(t.Context(), n.client, address); !is[*net.AddrError](err) {
			t.Errorf("%q: %v", address, err)
		}
	}
	if _, err := Listen(t.Context(), n.server, "192.0.2.1:1"); !is[*net.AddrError](err) {
		t.Error(err)
	}
	if _, err := Listen(t.Context(), n.server, l.Addr().String()); !errors.Is(err, ErrAddressInUse) {
		t.Error(err)
	}
	long := offering([]byte{0})
	long.Data = make([]byte, MaxDialData-OfferSize+1)
	if _, err := long.Dial(t.Context(), n.client, l.Addr().String()); !is[*hca.LimitError](err) {
		t.Error(err)
	}
}

func TestListenerBoundToOneAddress(t *testing.T) {
	n := newPair(t)
	l, err := Listen(t.Context(), n.server, "192.0.2.2:0")
	check(t, err)
	defer l.Close()
	other := Addr{Address: qp.Address{IP: port.LinkLocal(l.Addr().MAC)}, Port: l.Addr().Port}
	if _, err := patient.DialAddr(t.Context(), n.client, other); !errors.Is(err, NoListener) {
		t.Error(err)
	}
}

func TestOwnFailureReachesBothEnds(t *testing.T) {
	n := newPair(t)
	l := listen(t, n.server, Config{QP: qp.Config{SendDepth: -1}})
	accepted := start(func() (*Conn, error) { return l.Accept(t.Context()) })
	if _, err := patient.Dial(t.Context(), n.client, l.Addr().String()); !errors.Is(err, NoResources) {
		t.Error(err)
	}
	if _, err := accepted(); !is[*hca.LimitError](err) {
		t.Error(err)
	}
}

func TestSilentListener(t *testing.T) {
	n := newPair(t)
	defer n.lan.Tap(func(frame []byte) bool { return kindOf(frame) == 0 })()
	if _, err := (Config{Timeout: 50 * time.Millisecond}).Dial(t.Context(), n.client, "192.0.2.2:1"); !errors.Is(err, ErrNoAnswer) {
		t.Error(err)
	}
}

func TestCancelledDialWithdrawsItsRequest(t *testing.T) {
	n := newPair(t)
	l := listen(t, n.server, patient)
	ctx, cancel := context.WithCancel(t.Context())
	dialled := start(func() (*Conn, error) { return patient.Dial(ctx, n.client, l.Addr().String()) })
	r, err := l.Next(t.Context())
	check(t, err)
	cancel()
	if _, err := dialled(); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
	if _, err := r.Accept(t.Context(), patient); !is[*RejectedError](err) {
		t.Error(err)
	}
}

func TestVanishedPeer(t *testing.T) {
	t.Run("silent", func(t *testing.T) {
		n := newPair(t)
		client, server := connect(t, n.client, patient, listen(t, n.server, patient))
		defer n.lan.Tap(func([]byte) bool { return false })()
		for _, c := range []*Conn{client, server} {
			c.session.watch(100 * time.Millisecond)
			if <-c.Context().Done(); !errors.Is(context.Cause(c.Context()), ErrPeerLost) {
				t.Error(context.Cause(c.Context()))
			}
		}
	})
	t.Run("restarted", func(t *testing.T) {
		n := newPair(t)
		for i := range 2 {
			client, server := connect(t, n.client, patient, listen(t, n.server, patient))
			ends := []*session{client.session, server.session}
			ours, theirs := ends[i], ends[1-i]
			if !ours.alive(porttest.Patience) {
				t.Error("the peer seems gone")
			}
			theirs.locked(func() { theirs.forget(net.ErrClosed, nil) })
			if ours.alive(porttest.Patience) {
				t.Error("the peer seems to know the connection")
			}
		}
	})
}

func TestClosingThePortEndsEverything(t *testing.T) {
	n := newPair(t)
	l := listen(t, n.server, patient)
	_, server := connect(t, n.client, patient, l)
	_, stream := connectStream(t, n.client, buffered(0), listenStream(t, n.server, buffered(0)))
	read := start(func() (int, error) { return stream.Read(make([]byte, 1)) })
	check(t, n.server.Close())
	<-server.Context().Done()
	_, acceptErr := l.Accept(t.Context())
	_, dialErr := Dial(t.Context(), n.server, ":1")
	if _, readErr := read(); readErr == nil || acceptErr == nil || dialErr == nil {
		t.Error(readErr, acceptErr, dialErr)
	}
	check(t, errors.Join(server.Close(), stream.Close()))
}

// A client with another's exact key reaches that memory only if the server shares a domain.
func TestDomainsKeepClientsApart(t *testing.T) {
	n := newPair(t)
	for _, shared := range []*hca.Domain{nil, n.server.Domain()} {
		config := patient
		config.QP.Domain = shared
		l := listen(t, n.server, config)
		_, first := connect(t, n.client, patient, l)
		second, _ := connect(t, n.client, patient, l)
		secret, err := first.Alloc(t.Context(), 8, hca.RemoteRead)
		check(t, err)
		into, err := second.Alloc(t.Context(), 8, hca.Local)
		check(t, err)
		check(t, second.QP().Read(1, into.All(), secret.Remote(), qp.Signalled))
		second.QP().Ring()
		if _, err := porttest.Next(t, second.QP().CQ()); shared == nil && !errors.Is(err, cq.RemoteAccess) || shared != nil && err != nil {
			t.Errorf("shared %t: %v", shared != nil, err)
		}
	}
}

func TestOfferBounds(t *testing.T) {
	n := newPair(t)
	client, server := connect(t, n.client, patient, listen(t, n.server, offering(make([]byte, 100))))
	local, err := client.Alloc(t.Context(), 10, hca.Local)
	check(t, err)
	for _, offset := range []int64{-1, 91, 1<<63 - 1} {
		if err := client.Put(t.Context(), local.All(), offset); !errors.Is(err, ErrOutsideOffer) {
			t.Errorf("at %d: %v", offset, err)
		}
	}
	check(t, client.Put(t.Context(), local.All(), 90))
	if err := server.Get(t.Context(), hca.Span{}, 0); !errors.Is(err, ErrNoOffer) {
		t.Error(err)
	}
}
