package port

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
)

// ErrNoAnswer is wrapped by the error for a host on the link whose MAC address could not be found.
var ErrNoAnswer = errors.New("no answer to ARP or neighbour discovery: check that it is up, and the addresses, VLAN and cable")

const (
	// MaxNeighbours is the most hosts that a port remembers. One that is forgotten is asked for again.
	MaxNeighbours = 4096
	// ResolveTimeout is how long a port asks for a host, as in Linux.
	ResolveTimeout = 3 * time.Second

	neighbourLife         = 30 * time.Second
	firstRetry, lastRetry = 50 * time.Millisecond, 500 * time.Millisecond
)

// neighbours is what the port has heard of the hosts on its link.
type neighbours struct {
	mu     sync.Mutex
	known  map[netip.Addr]neighbour
	wanted map[netip.Addr]*inquiry
}

type neighbour struct {
	mac   hca.MAC
	heard time.Time
}

// inquiry is shared by all who wait for one host.
type inquiry struct {
	answered chan struct{}
	mac      hca.MAC

	// Guarded by neighbours.mu.
	waiters int
	due     time.Time // of the next question
	pause   time.Duration
}

// learn updates a host that is known or wanted. It adds any other only if told to.
func (n *neighbours) learn(ip netip.Addr, mac hca.MAC, add bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	_, known := n.known[ip]
	if q := n.wanted[ip]; q != nil {
		q.mac = mac
		close(q.answered)
		delete(n.wanted, ip)
	} else if !known && !add {
		return
	}
	if n.known == nil {
		n.known = map[netip.Addr]neighbour{}
	}
	if !known && len(n.known) >= MaxNeighbours {
		for other := range n.known {
			delete(n.known, other)
			break
		}
	}
	n.known[ip] = neighbour{mac, time.Now()}
}

// find returns a host's MAC, or else an inquiry, which the caller must leave.
func (n *neighbours) find(ip netip.Addr) (hca.MAC, *inquiry) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if known, ok := n.known[ip]; ok && time.Since(known.heard) < neighbourLife {
		return known.mac, nil
	}
	if n.wanted == nil {
		n.wanted = map[netip.Addr]*inquiry{}
	}
	if n.wanted[ip] == nil {
		n.wanted[ip] = &inquiry{answered: make(chan struct{}), pause: firstRetry}
	}
	n.wanted[ip].waiters++
	return hca.MAC{}, n.wanted[ip]
}

// turn reports whether the caller is to ask now, and when to look again.
func (n *neighbours) turn(q *inquiry) (ask bool, next time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if ask = time.Until(q.due) <= 0; ask {
		q.due, q.pause = time.Now().Add(q.pause), min(2*q.pause, lastRetry)
	}
	return ask, time.Until(q.due)
}

func (n *neighbours) leave(ip netip.Addr, q *inquiry) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if q.waiters--; q.waiters == 0 && n.wanted[ip] == q {
		delete(n.wanted, ip)
	}
}

// resolve finds the MAC of a host on the link, on behalf of one of the port's addresses.
func (h *host) resolve(ctx context.Context, source, ip netip.Addr) (hca.MAC, error) {
	if h.has(ip) {
		return h.mac, nil
	}
	if mac, ok := h.config.Neighbours[ip]; ok {
		return mac, nil
	}
	if h.sender == nil {
		return hca.MAC{}, fmt.Errorf("list %v in Neighbours: %w", ip, &hca.UnsupportedError{Feature: "ARP on this function"})
	}
	mac, q := h.neighbours.find(ip)
	if q == nil {
		return mac, nil
	}
	defer h.neighbours.leave(ip, q)
	for timeout := time.After(ResolveTimeout); ; {
		ask, next := h.neighbours.turn(q)
		if ask {
			h.ask(source, ip)
		}
		select {
		case <-q.answered:
			return q.mac, nil
		case <-time.After(next):
		case <-timeout:
			return hca.MAC{}, fmt.Errorf("%v gives %w", ip, ErrNoAnswer)
		case <-ctx.Done():
			return hca.MAC{}, fmt.Errorf("%v gives %w (%w)", ip, ErrNoAnswer, context.Cause(ctx))
		case <-h.done:
			return hca.MAC{}, hca.ErrClosed
		}
	}
}
