package emu

import (
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	cardSocketPrefix = "emu-"
	listingLifetime  = 2 * time.Millisecond
)

// folder is a network of unix datagram sockets, one for each member, in which a datagram
// is one Ethernet frame. Each card does its own switching: it floods a frame to every
// socket until it has seen which one the destination sends from.
type folder struct {
	backlog
	dir     *os.File
	name    string
	socket  *net.UnixConn
	inbox   *frameQueue
	done    chan struct{}
	workers sync.WaitGroup

	mu      sync.Mutex
	peers   map[string]*peer
	listed  time.Time
	learned learned[string]
}

// Each peer has a socket and a goroutine, so that a slow one holds up no other.
type peer struct {
	socket *net.UnixConn
	outbox *frameQueue
}

func joinFolder(path string, inbox *frameQueue) (cable, error) {
	f := &folder{
		name: fmt.Sprintf("%s%016x", cardSocketPrefix, rand.Uint64()), inbox: inbox, done: make(chan struct{}),
		peers: map[string]*peer{}, learned: learned[string]{},
	}
	err := os.MkdirAll(path, 0o700)
	if err == nil {
		f.dir, err = os.Open(path)
	}
	if err == nil {
		if f.socket, err = net.ListenUnixgram("unixgram", f.address(f.name)); err != nil {
			_ = f.dir.Close()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("emu: joining the network in %s: %w", path, err)
	}
	f.workers.Go(f.receive)
	return f, nil
}

// address is short however long the folder's path is, as a socket's must be.
func (f *folder) address(name string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixgram", Name: fmt.Sprintf("/proc/self/fd/%d/%s", f.dir.Fd(), name)}
}

func (f *folder) receive() {
	frame := make([]byte, maxFrame)
	for {
		n, from, err := f.socket.ReadFromUnix(frame)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if n < ethernetHeader {
			continue
		}
		if from != nil {
			f.mu.Lock()
			f.learned.note(frame, filepath.Base(from.Name))
			f.mu.Unlock()
		}
		for f.inbox.push(frame[:n], fromWire); f.inbox.crowded(); {
			select {
			case <-f.done:
				return
			case <-time.After(spinTime):
			}
		}
	}
}

func (f *folder) send(frame []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if p := f.peers[f.learned[[6]byte(frame)]]; p != nil {
		f.push(p.outbox, frame)
		return
	}
	if time.Since(f.listed) > listingLifetime {
		f.findPeers()
	}
	for _, p := range f.peers {
		f.push(p.outbox, frame)
	}
}

func (f *folder) findPeers() {
	entries, _ := os.ReadDir(f.address("").Name) // a folder that has gone holds no peers
	for _, entry := range entries {
		name := entry.Name()
		if entry.Type() != fs.ModeSocket || name == f.name || f.peers[name] != nil {
			continue
		}
		// The sending socket's name is in no folder, and ends in that of the receiving one.
		local := &net.UnixAddr{Net: "unixgram", Name: fmt.Sprintf("@%016x/%s", rand.Uint64(), f.name)}
		socket, err := net.DialUnix("unixgram", local, f.address(name))
		if err == nil {
			p := &peer{socket, newFrameQueue(make(chan struct{}, 1))}
			f.peers[name] = p
			f.workers.Go(func() { f.deliver(name, p) })
		} else if errors.Is(err, syscall.ECONNREFUSED) && strings.HasPrefix(name, cardSocketPrefix) {
			_ = os.Remove(f.address(name).Name) // its process was killed
		}
	}
	f.listed = time.Now()
}

// deliver writes a peer's frames until it goes away.
func (f *folder) deliver(name string, p *peer) {
	defer func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.peers, name)
		_ = p.socket.Close()
	}()
	for last := false; !last; {
		select {
		case <-f.done:
			last = true
		case <-p.outbox.wake:
		}
		for frame := range p.outbox.drain() {
			if _, err := p.socket.Write(frame); err != nil {
				return
			}
		}
	}
}

// unplug gives frames that the card has already sent a moment to leave.
func (f *folder) unplug() error {
	err := os.Remove(f.address(f.name).Name)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	err = errors.Join(err, f.socket.Close())
	close(f.done)
	f.mu.Lock()
	for _, p := range f.peers {
		_ = p.socket.SetWriteDeadline(time.Now().Add(patience))
	}
	f.mu.Unlock()
	f.workers.Wait()
	return errors.Join(err, f.dir.Close())
}
