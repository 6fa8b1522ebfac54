//go:build linux

package rig

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"github.com/google/gopacket/pcapgo"
)

const maxFrame = 65536

// LAN is an emulated Ethernet: a folder in which each member has a unix datagram
// socket, and a datagram is a frame. Cards join it with the setting lan=Dir.
type LAN struct{ Dir string }

// NewLAN returns a LAN with no members.
func NewLAN(tb testing.TB) *LAN {
	tb.Helper()
	return &LAN{TempDir(tb)}
}

// Device returns the name of an emulated card on the LAN. More settings may be appended.
func (l *LAN) Device(profile string) string { return "emu:" + profile + ",lan=" + l.Dir }

// NIC is a guest's virtio-net device on a LAN. Put it in [Config.NICs].
type NIC struct {
	*Link
	MAC                      net.HardwareAddr
	guestSocket, relaySocket string
}

var serial atomic.Uint32

// NIC returns a new device on the LAN.
func (l *LAN) NIC(tb testing.TB) *NIC {
	tb.Helper()
	n, cable := serial.Add(1), NewLAN(tb)
	nic := &NIC{Link: l.Bridge(tb, cable), MAC: net.HardwareAddr{2, 0, 0, 0x52, byte(n >> 8), byte(n)}}
	nic.guestSocket, nic.relaySocket = filepath.Join(cable.Dir, "guest"), nic.ends[1].LocalAddr().String()
	return nic
}

// Link carries frames between two LANs. It records them, and can lose some.
type Link struct {
	ends [2]*net.UnixConn
	path string

	mu           sync.Mutex
	capture      *pcapgo.Writer
	random       *rand.Rand
	loss         float64
	among        func(frame []byte) bool
	frames, lost int
}

// Bridge joins two LANs.
func (l *LAN) Bridge(tb testing.TB, other *LAN) *Link {
	tb.Helper()
	link := &Link{path: filepath.Join(TempDir(tb), "link.pcap"), random: rand.New(rand.NewPCG(1, 2))}
	file, err := os.Create(link.path)
	check(tb, err)
	link.capture = pcapgo.NewWriter(file)
	check(tb, link.capture.WriteFileHeader(maxFrame, layers.LinkTypeEthernet))
	var relays sync.WaitGroup
	tb.Cleanup(func() {
		relays.Wait()
		file.Close()
	})
	for i, lan := range []*LAN{l, other} {
		link.ends[i], err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: filepath.Join(lan.Dir, fmt.Sprint("link", serial.Add(1)))})
		check(tb, err)
		tb.Cleanup(func() { link.ends[i].Close() })
	}
	for i := range link.ends {
		// A socket queues only a few datagrams. A switch's buffer takes a burst.
		queue := make(chan []byte, 8192)
		relays.Go(func() { link.receive(link.ends[i], queue) })
		relays.Go(func() { flood(link.ends[1-i], queue) })
	}
	return link
}

func (l *Link) receive(end *net.UnixConn, queue chan<- []byte) {
	defer close(queue)
	buffer := make([]byte, maxFrame)
	for {
		n, err := end.Read(buffer)
		if err != nil {
			return
		}
		if l.record(buffer[:n]) {
			select {
			case queue <- slices.Clone(buffer[:n]):
			default:
			}
		}
	}
}

func (l *Link) record(frame []byte) (delivered bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// A short capture shows in whatever reads it.
	_ = l.capture.WritePacket(gopacket.CaptureInfo{Timestamp: time.Now(), CaptureLength: len(frame), Length: len(frame)}, frame)
	l.frames++
	if (l.among == nil || l.among(frame)) && l.random.Float64() < l.loss {
		l.lost++
		return false
	}
	return true
}

// flood sends each frame to every other member of end's LAN.
func flood(end *net.UnixConn, queue <-chan []byte) {
	own := end.LocalAddr().String()
	for frame := range queue {
		members, _ := filepath.Glob(filepath.Dir(own) + "/*")
		for _, member := range members {
			if member != own {
				send(end, member, frame)
			}
		}
	}
}

// send drops the frame if the member is gone or has stopped reading.
func send(end *net.UnixConn, member string, frame []byte) {
	_ = end.SetWriteDeadline(time.Now().Add(2 * time.Second))
	if _, err := end.WriteToUnix(frame, &net.UnixAddr{Net: "unixgram", Name: member}); errors.Is(err, os.ErrDeadlineExceeded) && verbose {
		fmt.Println("dropped a frame for", member)
	}
}

// SetLoss sets the share of frames that are lost in each direction, such as 0.01.
func (l *Link) SetLoss(share float64) { l.SetLossAmong(share, nil) }

// SetLossAmong is SetLoss for the frames that among picks. The others all arrive.
func (l *Link) SetLossAmong(share float64, among func(frame []byte) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.loss, l.among = share, among
}

// Frames counts the frames so far, in both directions.
func (l *Link) Frames() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.frames
}

// Lost counts the frames that SetLoss has cost.
func (l *Link) Lost() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lost
}

// Capture returns a pcap file of the frames so far, the lost ones included.
func (l *Link) Capture(tb testing.TB) (path string) {
	tb.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	frames, err := os.ReadFile(l.path)
	check(tb, err)
	path = filepath.Join(TempDir(tb), "capture.pcap")
	check(tb, os.WriteFile(path, frames, 0o644))
	return path
}
