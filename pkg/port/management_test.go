package port_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/mad"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// patientClient outwaits a busy machine.
func patientClient(t *testing.T, p *port.Port) *mad.Client {
	t.Helper()
	agent, err := p.Management(t.Context())
	porttest.Check(t, err)
	return mad.NewClient(agent, mad.Options{Attempts: 200})
}

func TestManagementDatagrams(t *testing.T) {
	macs := []hca.MAC{{2, 0, 0, 0, 0, 1}, {2, 0, 0, 0, 0, 2}}
	for name, c := range map[string]struct {
		profile string
		addrs   []string
	}{
		"IPv4":       {"cx4lx", []string{"192.0.2.1/24", "192.0.2.2/24"}},
		"IPv6":       {"cx6dx", []string{"2001:db8::1/64", "2001:db8::2/64"}},
		"InfiniBand": {"ib", nil},
	} {
		t.Run(name, func(t *testing.T) {
			lan, ports := emu.NewLAN(), make([]*port.Port, 2)
			for i := range ports {
				var config port.Config
				if c.addrs != nil {
					config.Addr = netip.MustParsePrefix(c.addrs[i])
					config.Neighbours = map[netip.Addr]hca.MAC{netip.MustParsePrefix(c.addrs[1-i]).Addr(): macs[1-i]}
				}
				ports[i], _ = porttest.Open(t, emu.Config{Profile: c.profile, LAN: lan, MAC: macs[i][:]}, config)
			}
			client, server := patientClient(t, ports[0]), patientClient(t, ports[1]).Agent()
			from, _ := ports[0].Local()
			to, _ := ports[1].Local()
			_, err := server.Handle(mad.ClassVendorFirst, func(m *mad.Message) {
				if want := (mad.Addr{LID: mad.LID(from.LID), GID: from.IP, LocalGID: to.IP, QP: 1}); m.Addr != want {
					t.Errorf("from %#v, want %#v", m.Addr, want)
				}
				_ = server.Send(t.Context(), m.Response(0, m.Data)) // the client checks that it arrives
			})
			porttest.Check(t, err)

			// A packet that is too long for a MAD must not stop QP1.
			stranger, err := ports[0].NewUD(t.Context(), qp.Config{})
			porttest.Check(t, err)
			qp1, err := stranger.Destination(t.Context(), qp.Endpoint{Address: to, QPN: 1, QKey: mad.GeneralQKey, MTU: 1024})
			porttest.Check(t, err)
			porttest.Check(t, stranger.SendInline(1, make([]byte, qp.MaxInline), qp1, qp.Signalled))
			stranger.Ring()
			porttest.Await(t, stranger.CQ(), 1)

			for _, size := range []int{216, 216 * 600} { // the second wraps both rings
				data := bytes.Repeat([]byte("abcdefghi"), size/9)
				response, err := client.Do(t.Context(), &mad.Message{
					Addr: mad.Addr{LID: mad.LID(to.LID), GID: to.IP}, Class: mad.ClassVendorFirst, Method: mad.MethodSet, Data: data,
				})
				if err != nil || !bytes.Equal(response.Data, data) {
					t.Fatalf("%d bytes: %v", size, err)
				}
			}
		})
	}
}

func TestSubnetQueriesNeedInfiniBand(t *testing.T) {
	p, _ := porttest.Open(t, emu.Config{}, port.Config{})
	c := patientClient(t, p)
	_, records := mad.Records(t.Context(), c, new(mad.NodeRecord), 0)
	_, raw := c.Do(t.Context(), &mad.Message{Addr: mad.Addr{Route: mad.Here()}, Class: mad.ClassSubnet, Method: mad.MethodGet})
	for _, err := range []error{records, raw, c.Get(t.Context(), mad.Addr{LID: 1}, 0, new(mad.PortCounters))} {
		if !errors.Is(err, mad.ErrNotInfiniBand) {
			t.Errorf("got %v", err)
		}
	}
}

func TestManagementEndsWithThePort(t *testing.T) {
	for _, closeFirst := range []func(*port.Port) error{(*port.Port).Close, func(p *port.Port) error { return p.Device().Close() }} {
		p, _ := porttest.Open(t, emu.Config{Profile: "ib"}, port.Config{})
		c := patientClient(t, p)
		time.AfterFunc(20*time.Millisecond, func() { _ = closeFirst(p) }) // the clean-up reports its error
		if err := c.Get(context.Background(), mad.Addr{LID: 99}, 0, new(mad.NodeInfo)); err == nil || errors.Is(err, mad.ErrTimeout) {
			t.Errorf("got %v", err)
		}
		<-c.Agent().Done()
		if _, err := p.Management(t.Context()); err == nil {
			t.Error("a closed port has an agent")
		}
	}
}
