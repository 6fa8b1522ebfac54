package port

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
)

// DefaultProbeTime is far less than RFC 5227's seconds, but a host on the same LAN answers in far less again.
const DefaultProbeTime = 30 * time.Millisecond

const (
	probes = 3
	// linkPatience is how long Open waits for a link on which to probe. A later result goes to Route.
	linkPatience = 2 * time.Second
	// defendInterval is RFC 5227's, which keeps two stubborn hosts from flooding the link.
	defendInterval = 10 * time.Second
)

// ConflictError says that another host uses, or wants, one of the port's addresses.
type ConflictError struct {
	IP  netip.Addr
	MAC hca.MAC // the other host's
}

func (e *ConflictError) Error() string {
	return fmt.Sprintf("the address %v is in use by %v: choose another addr", e.IP, e.MAC)
}

// claim is the port's right to the address that it was given.
type claim struct {
	linked  chan struct{} // closed when probing starts
	settled chan struct{} // closed when err is known
	once    sync.Once
	err     error

	conflict atomic.Pointer[ConflictError]
	defended time.Time // only the goroutine that serves uses it
}

// settle reports whether the claim was still open.
func (c *claim) settle(err error) (first bool) {
	c.once.Do(func() {
		c.err, first = err, true
		close(c.settled)
	})
	return first
}

func (c *claim) won() bool {
	select {
	case <-c.settled:
		return c.err == nil
	default:
		return false
	}
}

func (c *claim) await(ctx context.Context) error {
	select {
	case <-c.settled:
		return c.err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (c *claim) awaitAtOpen(ctx context.Context) error {
	select {
	case <-time.After(linkPatience):
		return nil
	case <-c.linked:
	case <-c.settled:
	case <-ctx.Done():
	}
	return c.await(ctx)
}

// takeAddress probes for the address once there is a link, and announces it if nobody objects.
func (h *host) takeAddress(device *hca.Device) {
	pause, asks := cmp.Or(h.config.ProbeTime, DefaultProbeTime)/probes, h.config.ProbeTime >= 0
	if !asks {
		h.claim.settle(nil)
	}
	for device.WaitLink(context.Background()) != nil {
		select {
		case <-h.done:
			h.claim.settle(device.Err())
			return
		case <-time.After(time.Second):
		}
	}
	close(h.claim.linked)
	if h.addr.Is6() {
		h.report(netip.IPv6Unspecified()) // before probing, so that a rival's probes reach us
	}
	for sent := 0; sent < probes && asks; sent++ {
		if h.addr.Is4() {
			h.ask(netip.IPv4Unspecified(), h.addr)
		} else {
			h.ask(netip.IPv6Unspecified(), h.addr)
		}
		select {
		case <-time.After(pause):
		case <-h.claim.settled:
			return
		case <-h.done:
			h.claim.settle(device.Err())
			return
		}
	}
	if h.claim.settle(nil); h.claim.won() {
		h.announce(h.addr)
	}
}

// ask asks the link who has target.
func (h *host) ask(source, target netip.Addr) {
	if target.Is4() {
		h.sendARP(eth.Broadcast, layers.ARPRequest, source, target)
	} else {
		h.solicit(source, target)
	}
}

// announce corrects what neighbours remember of an address.
func (h *host) announce(ip netip.Addr) {
	if ip.Is4() {
		h.ask(ip, ip)
	} else {
		h.advertise(groupMAC(allNodes), allNodes, ip, overrideFlag)
	}
}

// contested gives up an address that is not yet the port's, and defends one that is.
func (h *host) contested(ip netip.Addr, by hca.MAC) {
	conflict := &ConflictError{ip, by}
	h.claim.conflict.Store(conflict)
	if ip == h.addr && h.claim.settle(conflict) || !h.answersFor(ip) {
		return
	}
	if time.Since(h.claim.defended) >= defendInterval {
		h.claim.defended = time.Now()
		h.log.Warn("another host uses the port's address", "address", ip, "mac", by)
		h.announce(ip)
	}
}

// Conflict returns a [*ConflictError] for the latest host that was seen to use one of
// the port's addresses, or nil. Once it has taken an address, the port keeps and defends it.
func (p *Port) Conflict() error {
	if p.host == nil || p.host.claim.conflict.Load() == nil {
		return nil
	}
	return p.host.claim.conflict.Load()
}
