package rdma

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"testing"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

func offering(memory []byte) Config {
	c := patient
	c.Offer, c.Access = memory, hca.RemoteRead|hca.RemoteWrite
	return c
}

// exercise moves several packets' worth to the peer's offer and back.
func exercise(t *testing.T, c *Conn) {
	t.Helper()
	const size = 5000
	local, err := c.Alloc(t.Context(), 2*size, hca.Local)
	check(t, err)
	for i := range size {
		local.Bytes()[i] = byte(i%251 + 1)
	}
	check(t, c.Put(t.Context(), local.Span(0, size), 100))
	check(t, c.Get(t.Context(), local.Span(size, size), 100))
	if !bytes.Equal(local.Bytes()[:size], local.Bytes()[size:]) {
		t.Error("read back something else")
	}
}

func TestConnect(t *testing.T) {
	v6 := func(text string) port.Config { return port.Config{Addr: netip.MustParsePrefix(text)} }
	for name, c := range map[string]struct {
		ports             []port.Config
		linkLocal, toSelf bool
		mtu               int
	}{
		"IPv4":                   {mtu: 1024},
		"IPv6":                   {ports: []port.Config{v6("2001:db8::1/64"), v6("2001:db8::2/64")}, mtu: 1024},
		"link-local beside IPv4": {linkLocal: true, mtu: 1024},
		"link-local beside IPv6": {ports: []port.Config{v6("2001:db8::1/64"), v6("2001:db8::2/64")}, linkLocal: true, mtu: 1024},
		"to itself":              {toSelf: true, mtu: 1024},
		"jumbo":                  {ports: []port.Config{{MTU: 9000}, {MTU: 9000}}, mtu: 4096},
		"smaller listener":       {ports: []port.Config{{MTU: 9000}, {}}, mtu: 1024},
		"smaller dialler":        {ports: []port.Config{{}, {MTU: 9000}}, mtu: 1024},
	} {
		t.Run(name, func(t *testing.T) {
			n := newPair(t, c.ports...)
			if c.toSelf {
				n.client = n.server
			}
			dialling, accepting := offering(make([]byte, 8192)), offering(make([]byte, 6000))
			dialling.Data, accepting.Data = []byte("hello"), []byte("welcome")
			l := listen(t, n.server, accepting)
			to := l.Addr()
			if c.linkLocal {
				to.IP = port.LinkLocal(to.MAC)
			}
			client, server := connectTo(t, n.client, dialling, l, to.String())
			if !bytes.HasPrefix(client.PeerData(), []byte("welcome\x00")) || !bytes.HasPrefix(server.PeerData(), []byte("hello\x00")) {
				t.Errorf("private data %q and %q", client.PeerData(), server.PeerData())
			}
			if client.LocalAddr().String() != server.RemoteAddr().String() || server.LocalAddr().String() != to.String() {
				t.Errorf("%v dialled %v, but %v accepted %v", client.LocalAddr(), to, server.LocalAddr(), server.RemoteAddr())
			}
			if client.MTU() != c.mtu || server.MTU() != c.mtu || client.Reads() != 16 {
				t.Errorf("MTUs %d and %d, %d reads", client.MTU(), server.MTU(), client.Reads())
			}
			exercise(t, client)
			exercise(t, server)

			check(t, server.QP().RecvList(7, nil))
			server.QP().RingRecv()
			check(t, client.Close())
			<-server.Context().Done()
			if _, err := porttest.Next(t, server.QP().CQ()); !errors.Is(err, ErrDisconnected) || !errors.Is(context.Cause(server.Context()), ErrDisconnected) {
				t.Errorf("the receive ended with %v, and the connection with %v", err, context.Cause(server.Context()))
			}
			check(t, server.Close())
		})
	}
}

// A short message lies in its completion, from which the peer's leaving must not take it.
func TestLastMessageOutlivesThePeer(t *testing.T) {
	n := newPair(t)
	client, server := connect(t, n.client, patient, listen(t, n.server, patient))
	buffer, err := server.Alloc(t.Context(), 4, hca.Local)
	check(t, err)
	q := server.QP()
	check(t, errors.Join(q.Recv(1, buffer.All()), client.QP().SendInline(2, []byte("last"), qp.Signalled)))
	q.RingRecv()
	client.QP().Ring()
	porttest.Await(t, client.QP().CQ(), 2)
	check(t, client.Close())
	<-server.Context().Done()
	check(t, q.Close()) // which waits for the connection's own call
	if porttest.Await(t, q.CQ(), 1); string(buffer.Bytes()) != "last" {
		t.Errorf("the buffer holds %q", buffer.Bytes())
	}
}

func TestInfiniBand(t *testing.T) {
	lan := emu.NewLAN()
	from, _ := porttest.Open(t, emu.Config{Profile: "ib", LAN: lan}, port.Config{})
	to, _ := porttest.Open(t, emu.Config{Profile: "ib", LAN: lan}, port.Config{})
	l := listen(t, to, offering(make([]byte, 8192)))
	at := l.Addr()
	for _, dialler := range []*port.Port{from, to} {
		for _, address := range []qp.Address{{IP: at.IP}, {LID: at.LID}, at.Address} {
			accepted := start(func() (*Conn, error) { return l.Accept(t.Context()) })
			client, err := offering(make([]byte, 8192)).DialAddr(t.Context(), dialler, Addr{address, at.Port})
			check(t, err)
			server, err := accepted()
			check(t, err)
			if server.RemoteAddr() != client.LocalAddr() {
				t.Errorf("%#v is seen as %#v", client.LocalAddr(), server.RemoteAddr())
			}
			exercise(t, client)
			exercise(t, server)
			if !client.session.alive(porttest.Patience) || !server.session.alive(porttest.Patience) {
				t.Error("the peer seems gone")
			}
			check(t, errors.Join(client.Close(), server.Close()))
		}
	}
	if _, err := patient.Dial(t.Context(), from, "[fe80::dead]:1"); !is[*port.RouteError](err) {
		t.Error(err)
	}
}
