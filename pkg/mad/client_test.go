package mad

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestSweepsShareAnUnreliableWindow(t *testing.T) {
	const window, sweeps, each = 8, 4, 500
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, Options{Window: window, Attempts: 40})
		p.near.fault, p.remote.fault = unreliable(1, 10), unreliable(2, 10)
		p.serve(t, ClassPerformance, echo)
		var all sync.WaitGroup
		for s := range uint32(sweeps) {
			all.Go(func() {
				asked, answered := uint32(0), map[uint32]int{}
				err := Sweep(t.Context(), p.Client, func(m *Message) (uint32, bool) {
					if n := p.agent.tids.inFlight.Load(); n >= window {
						t.Errorf("%d requests in flight, and room for another", n)
					}
					*m = *question(ClassPerformance)
					m.Modifier = s*each + asked
					asked = min(asked+1, each+1)
					return m.Modifier, asked <= each
				}, func(tag uint32, m *Message, err error) {
					if answered[tag]++; err != nil || m.Modifier != tag || answered[tag] > 1 {
						t.Errorf("request %d, answer %d: %+v, %v", tag, answered[tag], m, err)
					}
				})
				if err != nil || len(answered) != each {
					t.Errorf("%d answers: %v", len(answered), err)
				}
			})
		}
		all.Wait()
		if s := p.agent.Stats(); s.Retries == 0 || s.Stale == 0 {
			t.Errorf("the cable was kind: %+v", s)
		}
	})
}

func TestSilenceIsReportedWithItsRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, Options{})
		start := time.Now()
		err := p.Get(t.Context(), Addr{Route: Here().Via(1).Via(200)}, 0, new(NodeInfo))
		if !errors.Is(err, ErrTimeout) || !strings.Contains(err.Error(), "NodeInfo of route 0,1,200") {
			t.Errorf("got %v", err)
		}
		if s, took := p.agent.Stats(), time.Since(start); s.Sent != 8 || s.Timeouts != 1 || took != defaultTimeout*27/4 {
			t.Errorf("%+v in %v", s, took)
		}
	})
}

func TestOnlyTheOneAskedMayAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, Options{})
		p.remote.fault = func(d Datagram) []Datagram {
			d.MAD[offTID] ^= 0xff // as Linux and ibsim may
			forged := d
			forged.MAD[offModifier] = 1
			stranger, otherClass, otherTID, future := forged, forged, forged, forged
			stranger.Addr.LID++
			otherClass.MAD[offClass] = byte(ClassConnection)
			otherTID.MAD[offTID+7]++
			future.MAD[offBaseVersion] = 0x80
			return []Datagram{stranger, otherClass, otherTID, future, d, d}
		}
		p.serve(t, ClassPerformance, echo)
		if m, err := p.Do(t.Context(), question(ClassPerformance)); err != nil || m.Modifier != 0 {
			t.Errorf("got %+v, %v", m, err)
		}
		synctest.Wait()
		if s := p.agent.Stats(); s.Mismatched != 2 || s.Stale != 2 || s.Malformed != 1 {
			t.Errorf("%+v", s)
		}
	})
}

func TestBusyAndRedirection(t *testing.T) {
	elsewhere := Marshal(&ClassPortInfo{RedirectQP: 77, RedirectQKey: 5})
	for name, c := range map[string]struct {
		answer   func(n int, m *Message) *Message
		requests int
		want     error
	}{
		"busy, then free": {func(n int, m *Message) *Message { return m.Response(StatusBusy*Status(min(3-n, 1)), nil) }, 3, nil},
		"always busy":     {func(_ int, m *Message) *Message { return m.Response(StatusBusy, nil) }, defaultAttempts, StatusError{ClassPerformance, StatusBusy}},
		"redirected": {func(_ int, m *Message) *Message {
			if m.Addr.QP == 77 {
				return echo(m)
			}
			return m.Response(StatusRedirect, elsewhere)
		}, 2, nil},
		"redirected for ever": {func(_ int, m *Message) *Message { return m.Response(StatusRedirect, elsewhere) }, 1 + maxRedirects, StatusError{ClassPerformance, StatusRedirect}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p := newPair(t, Options{})
				requests := 0
				p.serve(t, ClassPerformance, func(m *Message) *Message { requests++; return c.answer(requests, m) })
				if _, err := p.Do(t.Context(), question(ClassPerformance)); !errors.Is(err, c.want) || requests != c.requests {
					t.Errorf("%d requests: %v", requests, err)
				}
			})
		})
	}
}

func TestWaitingEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, Options{Window: 1})
		p.serve(t, ClassPerformance, func(*Message) *Message { return nil })
		both := func(ctx context.Context, want error) {
			var all sync.WaitGroup
			for range 2 { // one in flight, one waiting for the window
				all.Go(func() {
					if _, err := p.Do(ctx, question(ClassPerformance)); !errors.Is(err, want) {
						t.Errorf("got %v, want %v", err, want)
					}
				})
			}
			all.Wait()
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		both(ctx, context.DeadlineExceeded)
		time.AfterFunc(time.Millisecond, func() { p.agent.Close() })
		both(t.Context(), net.ErrClosed)
	})
}

func TestBadRequestsAreRefused(t *testing.T) {
	far := Here()
	for range MaxHops + 1 {
		far = far.Via(1)
	}
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, Options{})
		for _, c := range []struct {
			Message
			want error
		}{
			{Message{Class: ClassPerformance}, ErrMalformed},
			{Message{Class: ClassPerformance, Addr: Addr{Route: Here()}}, ErrMalformed},
			{Message{Class: ClassSubnet, Addr: Addr{Route: far}}, ErrMalformed},
			{Message{Class: ClassSubnetAdmin, Addr: Addr{LID: 2}, RecordSize: 108}, ErrMalformed},
			{Message{Class: ClassConnection, Addr: Addr{LID: 2}, Data: make([]byte, 233)}, ErrTooLarge},
			{Message{Class: ClassSubnetAdmin, Addr: Addr{LID: 2}, Data: make([]byte, MaxMessage+1)}, ErrTooLarge},
		} {
			if _, err := p.Do(t.Context(), &c.Message); !errors.Is(err, c.want) {
				t.Errorf("class %#x to %v: %v", c.Class, c.Addr, err)
			}
		}
		if s := p.agent.Stats(); s.Sent != 0 {
			t.Errorf("%+v", s)
		}
	})
}

func TestHandlers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, Options{})
		refused := StatusError{ClassConnection, StatusUnsupportedAttribute}
		if _, err := p.Do(t.Context(), question(ClassConnection)); !errors.Is(err, refused) {
			t.Errorf("without a handler: %v", err)
		}
		gate, served := make(chan struct{}), uint32(0)
		stop, err := p.server.Handle(ClassConnection, func(m *Message) {
			if <-gate; m.Modifier != served || m.Addr.LID != 1 {
				t.Errorf("message %d from %v came as number %d", m.Modifier, m.Addr, served)
			}
			served++
		})
		if _, again := p.server.Handle(ClassConnection, nil); err != nil || !errors.Is(again, ErrClassTaken) {
			t.Fatal(err, again)
		}
		const flood = handlerQueue + 100
		for i := range uint32(flood) {
			if err := p.agent.Send(t.Context(), &Message{Addr: Addr{LID: 2}, Class: ClassConnection, Method: MethodSend, Modifier: i}); err != nil {
				t.Fatal(err)
			}
			synctest.Wait()
		}
		close(gate)
		synctest.Wait()
		if s := p.server.Stats(); served != handlerQueue+1 || s.Overflowed != flood-uint64(served) {
			t.Errorf("%d served, %+v", served, s)
		}
		stop()
		if _, err := p.Do(t.Context(), question(ClassConnection)); !errors.Is(err, refused) {
			t.Errorf("after stop: %v", err)
		}
	})
}

func TestDirectedRoundTrip(t *testing.T) {
	var d Datagram
	request := Request(Addr{Route: Here().Via(1)}, MethodGet, 0, new(SMInfo))
	if _, err := request.encode(&d); err != nil {
		t.Fatal(err)
	}
	if wrong := d.MAD; wrong.Depart(2) != Discard || d.MAD.Depart(1) != Forward || d.MAD.Arrive(2) != Local {
		t.Fatalf("on the way out: %x", d.MAD)
	}
	received, err := Parse(&d)
	if err == nil {
		_, err = received.Response(0, nil).encode(&d)
	}
	if err != nil || d.MAD.Depart(2) != Forward || d.MAD.Arrive(1) != Local || d.MAD[offHopPointer] != 0 {
		t.Fatalf("on the way back: %x, %v", d.MAD, err)
	}
	request.Addr.Route = request.Addr.Route.Via(1)
	if _, err := request.encode(&d); err != nil || d.MAD.Depart(1) != Forward || d.MAD.Arrive(1) != Discard {
		t.Fatalf("a route through an adapter was followed: %v", err)
	}
}
