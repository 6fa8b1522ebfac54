package rdma

import (
	"net/netip"
	"testing"

	"go.uber.org/goleak"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var check = porttest.Check

// patient is a Config that a busy machine cannot time out.
var patient = Config{Timeout: porttest.Patience}

// pair is two ports on one network.
type pair struct {
	lan            *emu.LAN
	client, server *port.Port
	cards          [2]*emu.Card
}

// newPair takes the client's and the server's settings. Without an Addr they are in 192.0.2.0/24.
func newPair(tb testing.TB, configs ...port.Config) *pair {
	tb.Helper()
	n := &pair{lan: emu.NewLAN()}
	configs = append(configs, port.Config{}, port.Config{})[:2]
	neighbours := map[netip.Addr]hca.MAC{}
	for i := range configs {
		c := &configs[i]
		if !c.Addr.IsValid() {
			c.Addr = netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 0, 2, byte(i + 1)}), 24)
		}
		c.MAC, c.Neighbours = hca.MAC{2, 0, 0, 0, 0, byte(i + 1)}, neighbours
		neighbours[c.Addr.Addr()], neighbours[port.LinkLocal(c.MAC)] = c.MAC, c.MAC
	}
	n.client, n.cards[0] = porttest.Open(tb, emu.Config{LAN: n.lan, Seed: 1}, configs[0])
	n.server, n.cards[1] = porttest.Open(tb, emu.Config{LAN: n.lan, Seed: 2}, configs[1])
	return n
}

func listen(tb testing.TB, p *port.Port, config Config) *Listener {
	tb.Helper()
	l, err := config.Listen(tb.Context(), p, ":0")
	check(tb, err)
	tb.Cleanup(func() { check(tb, l.Close()) })
	return l
}

// start runs f in the background, and returns a function that waits for its results.
func start[T any](f func() (T, error)) func() (T, error) {
	var (
		value T
		err   error
	)
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, err = f()
	}()
	return func() (T, error) {
		<-done
		return value, err
	}
}

func connectTo(tb testing.TB, from *port.Port, config Config, l *Listener, address string) (client, server *Conn) {
	tb.Helper()
	accepted := start(func() (*Conn, error) { return l.Accept(tb.Context()) })
	client, err := config.Dial(tb.Context(), from, address)
	check(tb, err)
	server, err = accepted()
	check(tb, err)
	return client, server
}

func connect(tb testing.TB, from *port.Port, config Config, l *Listener) (client, server *Conn) {
	tb.Helper()
	return connectTo(tb, from, config, l, l.Addr().String())
}
