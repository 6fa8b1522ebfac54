package emu

import (
	"slices"
	"sync"
)

// A cable joins a card to a network.
type cable interface {
	send(frame []byte) // never blocks
	congested() bool   // a receiver of recent frames is behind
	unplug() error
}

func plugIn(config Config, inbox *frameQueue) (cable, error) {
	switch {
	case config.Dir != "":
		return joinFolder(config.Dir, inbox)
	case config.LAN != nil:
		return config.LAN.plugIn(inbox), nil
	}
	return NewLAN().plugIn(inbox), nil
}

// maxLearned bounds a switch's table of addresses.
const maxLearned = 4096

// learned is where each source address was last seen.
type learned[Port comparable] map[[6]byte]Port

func (l learned[Port]) note(frame []byte, from Port) {
	if source := [6]byte(frame[6:]); !isMulticast(source[:]) && l[source] != from {
		if len(l) >= maxLearned {
			clear(l)
		}
		l[source] = from
	}
}

// backlog is the receivers that a sender should wait for.
type backlog []*frameQueue

func (b *backlog) push(to *frameQueue, frame []byte) {
	if to.push(frame, fromWire); to.crowded() && !slices.Contains(*b, to) {
		*b = append(*b, to)
	}
}

func (b *backlog) congested() bool {
	*b = slices.DeleteFunc(*b, func(q *frameQueue) bool { return !q.crowded() })
	return len(*b) > 0
}

// LAN is a learning Ethernet switch in this process. Its methods are safe from any goroutine.
type LAN struct {
	tapping sync.Mutex
	taps    []*func([]byte) bool

	mu      sync.Mutex
	ports   []*frameQueue
	learned learned[*frameQueue]
	guids   map[uint16]uint64 // the GUIDs of InfiniBand cards, by LID
}

// NewLAN returns a network with no cards on it.
func NewLAN() *LAN { return &LAN{learned: learned[*frameQueue]{}} }

// Tap shows observe each frame that a card sends to the network, one at a time, until
// remove is called. It may change the frame, and drops it by returning false. It must
// not keep the frame, or call a card or remove; it may call [LAN.Inject].
func (l *LAN) Tap(observe func(frame []byte) (deliver bool)) (remove func()) {
	l.tapping.Lock()
	defer l.tapping.Unlock()
	l.taps = append(l.taps, &observe)
	return func() {
		l.tapping.Lock()
		defer l.tapping.Unlock()
		l.taps = without(l.taps, &observe)
	}
}

// Inject delivers a copy of a frame as if another host had sent it. Taps do not see it.
func (l *LAN) Inject(frame []byte) {
	if len(frame) >= ethernetHeader {
		l.forward(frame, nil, new(backlog))
	}
}

func (l *LAN) passesTaps(frame []byte) bool {
	l.tapping.Lock()
	defer l.tapping.Unlock()
	return !slices.ContainsFunc(l.taps, func(observe *func([]byte) bool) bool { return !(*observe)(frame) })
}

func (l *LAN) forward(frame []byte, from *frameQueue, behind *backlog) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if from != nil {
		l.learned.note(frame, from)
	}
	known := l.learned[[6]byte(frame)]
	for _, to := range l.ports {
		if to != from && (known == nil || known == to) {
			behind.push(to, frame)
		}
	}
}

func (l *LAN) plugIn(inbox *frameQueue) *lanCable {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.ports = append(l.ports, inbox)
	return &lanCable{lan: l, inbox: inbox}
}

type lanCable struct {
	backlog
	lan   *LAN
	inbox *frameQueue
}

func (c *lanCable) send(frame []byte) {
	if c.lan.passesTaps(frame) {
		c.lan.forward(frame, c.inbox, &c.backlog)
	}
}

func (c *lanCable) unplug() error {
	c.lan.mu.Lock()
	defer c.lan.mu.Unlock()
	c.lan.ports = without(c.lan.ports, c.inbox)
	clear(c.lan.learned)
	return nil
}
