package eth_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/google/gopacket/layers"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

// stream is frames whose every byte follows from their number.
type stream struct {
	to      hca.MAC
	longest int
	noise   []byte
}

func newStream(to hca.MAC, longest int) *stream {
	s := &stream{to, longest, make([]byte, longest+256)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(s.noise)
	return s
}

// frame mixes stretches of small frames, which the card packs, with stretches of any size.
func (s *stream) frame(into []byte, number int) []byte {
	longest := s.longest
	if number/100%2 == 0 {
		longest = 300
	}
	length := 60 + int(rand.NewPCG(uint64(number), 0).Uint64()%uint64(longest-59))
	frame := append(append(append(into[:0], s.to[:]...), stranger[:]...), 0x88, 0xb5)
	frame = binary.BigEndian.AppendUint32(frame, uint32(number))
	return append(frame, s.noise[number%251:][:length-len(frame)]...)
}

// TestStream sends frames through a forwarder, in batches of random sizes and with the smallest rings.
func TestStream(t *testing.T) {
	streamLength := pt.Sized(1500, 6000, 1_000_000)
	for _, mode := range []struct {
		profile     string
		without     eth.Features
		mtu, inline int
		hashes      bool
	}{
		{profile: "cx6dx"},
		{profile: "cx6dx", without: eth.Compression, inline: 252},
		{profile: "cx6dx", without: eth.Striding, inline: 100},
		{profile: "cx6dx", without: eth.Striding | eth.Compression | eth.MultiPacket},
		{profile: "cx6dx", mtu: 9000, hashes: true},
		{profile: "cx4lx", inline: 128},
		{profile: "cx4lx", without: eth.Striding | eth.Compression, mtu: 4000},
	} {
		t.Run(fmt.Sprintf("%s without %v mtu %d", mode.profile, mode.without, mode.mtu), func(t *testing.T) {
			card := emu.Config{Profile: mode.profile, Manual: true, LAN: emu.NewLAN()}
			near, far := join(t, card, port.Config{MTU: mode.mtu}), join(t, card, port.Config{MTU: mode.mtu})
			receives := eth.ReceiverConfig{Buffer: 1, Without: mode.without, Hashes: mode.hashes}
			sends := eth.SenderConfig{Depth: 48, Without: mode.without, Inline: mode.inline}
			e := echo{near: near, far: far, out: near.sender(sends), back: far.sender(sends), there: far.receiver(receives), home: near.receiver(receives)}
			e.run(t, streamLength)

			used := near.Features() &^ mode.without
			stats := far.card.Stats()
			for feature, uses := range map[eth.Features]uint64{
				eth.MultiPacket: stats.MultiPacketFrames, eth.Striding: stats.StridedFrames, eth.Compression: stats.CompressedCompletions,
			} {
				if uses > 0 != (used&feature != 0) {
					t.Errorf("%d uses of %v, with %v in use", uses, feature, used)
				}
			}
			if e.back.Features()|e.there.Features() != used {
				t.Errorf("the queues say that they use %v and %v", e.back.Features(), e.there.Features())
			}
			t.Logf("%d frames each way: %d in multi-packet sends, %d strided, %d compressed", streamLength, stats.MultiPacketFrames, stats.StridedFrames, stats.CompressedCompletions)
		})
	}
}

type echo struct {
	near, far   *station
	out, back   *eth.Sender
	there, home *eth.Receiver
}

func (e *echo) run(t *testing.T, total int) {
	t.Helper()
	const window = 40 // frames, which the smallest buffer holds
	var (
		random          = rand.New(rand.NewPCG(1, 2))
		frames          = newStream(e.far.MAC(), e.near.MaxFrame()-4)
		own             = e.near.MAC()
		sent, home      int
		batch, got, mid [window][]byte
		unsent          [][]byte
		want            []byte
	)
	taken := func(n int, err error) int {
		if !errors.Is(err, eth.ErrFull) {
			pt.Check(t, err)
		}
		return n
	}
	for idle := 0; home < total; idle++ {
		count := min(1+random.IntN(window), window-(sent-home), total-sent)
		for i := range count {
			batch[i] = frames.frame(batch[i], sent+i)
		}
		sent += taken(e.out.Write(batch[:count]...))
		e.near.card.Step()
		e.far.card.Step()
		if len(unsent) == 0 {
			unsent = mid[:taken(e.there.Receive(mid[:1+random.IntN(window)]))]
			for _, frame := range unsent {
				copy(frame, own[:])
			}
		}
		unsent = unsent[taken(e.back.Forward(e.there, unsent)):]
		for _, frame := range got[:taken(e.home.Receive(got[:1+random.IntN(window)]))] {
			if want = frames.frame(want, home); !bytes.Equal(frame[:6], own[:]) || !bytes.Equal(frame[6:], want[6:]) {
				t.Fatalf("frame %d has %d bytes, of %d, and starts %x", home, len(frame), len(want), frame[:20])
			}
			home, idle = home+1, 0
		}
		if idle > 100 {
			t.Fatalf("%d frames were sent and %d came back", sent, home)
		}
	}
}

func TestForwardKeepsMemoryUntilSent(t *testing.T) {
	lan := emu.NewLAN()
	s := join(t, emu.Config{Manual: true, LAN: lan}, port.Config{})
	r, q := s.receiver(eth.ReceiverConfig{Buffer: 1, Without: eth.Striding}), s.sender(eth.SenderConfig{})
	for range 127 {
		s.inject(plain(s.MAC(), 1000))
	}
	frames, sent := take(t, r), s.sent()
	for _, frame := range frames {
		copy(frame, eth.Broadcast[:])
	}
	if n, err := q.Forward(r, frames); n != 127 {
		t.Fatal(n, err)
	}
	take(t, r)
	for range 10 { // the card takes these in before it sends
		lan.Inject(plain(s.MAC(), 500))
	}
	s.card.Step()
	if len(*sent) != 127 || slices.ContainsFunc(*sent, func(f []byte) bool { return !bytes.Equal(f, plain(eth.Broadcast, 1000)) }) {
		t.Error("frames were overwritten before they were sent")
	}
	if drops, err := r.Drops(t.Context()); drops.NoRoom != 10 {
		t.Errorf("%+v, %v", drops, err)
	}
	take(t, r)
	if s.inject(plain(s.MAC(), 500)); len(take(t, r)) != 1 {
		t.Error("the memory did not come back")
	}
}

func TestRefusedFrames(t *testing.T) {
	for _, profile := range profiles {
		s := stepped(t, profile)
		q, sent := s.sender(eth.SenderConfig{Depth: 16}), s.sent()
		region, err := s.Alloc(t.Context(), 4096)
		pt.Check(t, err)
		good := region.Bytes()[:copy(region.Bytes(), plain(eth.Broadcast, 100))]
		for _, length := range []int{0, 13, s.MaxFrame() + 1, 4096} {
			frames := [][]byte{good, region.Bytes()[:length], good}
			written, writeErr := q.Write(frames...)
			named, sendErr := q.Send(region, frames)
			for _, err := range []error{writeErr, sendErr} {
				if refusal, ok := errors.AsType[*eth.FrameError](err); !ok || refusal.Length != length || written != 1 || named != 1 {
					t.Errorf("%s: %d bytes: %d, %d, %v", profile, length, written, named, err)
				}
			}
			s.card.Step()
		}
		part, err := s.Register(t.Context(), region.Bytes()[1:60])
		pt.Check(t, err)
		for _, outside := range [][]byte{plain(eth.Broadcast, 100), good, good[1:]} {
			if n, err := q.Send(part, [][]byte{outside}); n != 0 || !errors.Is(err, eth.ErrOutsideRegion) {
				t.Errorf("%s: a frame outside the region: %d, %v", profile, n, err)
			}
		}
		if _, err := q.Send(pt.Alloc(t, s.port, 100, hca.Local), nil); !errors.Is(err, hca.ErrOtherDomain) {
			t.Errorf("%s: a region for RDMA: %v", profile, err)
		}
		shortest := plain(eth.Broadcast, 14)
		if n, err := q.Write(shortest, plain(eth.Broadcast, 18), plain(eth.Broadcast, 19)); n != 3 {
			t.Error(n, err)
		}
		if s.card.Step(); len(*sent) != 11 || q.Pending() != 0 || !bytes.HasPrefix((*sent)[8], shortest) {
			t.Errorf("%s: %d frames were sent, and %d are pending", profile, len(*sent), q.Pending())
		}
	}
}

func TestFailedSenderSaysWhy(t *testing.T) {
	s := stepped(t, "")
	q := s.sender(eth.SenderConfig{})
	region, err := s.Register(t.Context(), plain(eth.Broadcast, 100))
	pt.Check(t, err)
	for range 3 {
		_, err = q.Send(region, [][]byte{region.Bytes()})
		pt.Check(t, err)
	}
	pt.Check(t, region.Close())
	s.card.Step()
	cause := q.Flush(patience(t))
	if _, err := q.Write(plain(eth.Broadcast, 100)); cause == nil || !errors.Is(err, cause) || q.Pending() != 0 {
		t.Errorf("Flush: %v; Write: %v; %d pending", cause, err, q.Pending())
	}
}

func TestChecksums(t *testing.T) {
	for _, profile := range profiles {
		s := stepped(t, profile)
		q, r, sent := s.sender(eth.SenderConfig{Checksums: true}), s.receiver(eth.ReceiverConfig{}), s.sent()
		for _, p := range []packet{
			{protocol: layers.IPProtocolUDP, source: "192.0.2.1:1", destination: "192.0.2.2:2"},
			{protocol: layers.IPProtocolTCP, source: "192.0.2.1:1", destination: "192.0.2.2:2", vlan: 7},
			{protocol: layers.IPProtocolUDP, source: "[2001:db8::1]:1", destination: "[2001:db8::2]:2"},
		} {
			p.to = eth.Broadcast
			right := p.bytes()
			p.unsummed = true
			_, err := q.Write(p.bytes())
			pt.Check(t, err)
			if s.card.Step(); len(*sent) == 0 || !bytes.Equal((*sent)[len(*sent)-1], right) {
				t.Errorf("%s: sent %x, not %x", profile, *sent, right)
			}
			wrong := bytes.Clone(right)
			wrong[len(wrong)-1]++
			s.inject(right, wrong, plain(eth.Broadcast, 60))
			if got := take(t, r); len(got) != 3 || !bytes.Equal(got[0], right) {
				t.Fatalf("%s: received %x", profile, got)
			}
			for i, want := range []eth.Info{{IPChecked: true, TransportChecked: true}, {IPChecked: true}, {}} {
				if r.Info(i) != want {
					t.Errorf("%s: frame %d of %+v: %+v", profile, i, p, r.Info(i))
				}
			}
		}
	}
}

func TestTimestamps(t *testing.T) {
	for _, profile := range profiles {
		s := stepped(t, profile)
		r := s.receiver(eth.ReceiverConfig{Timestamps: true})
		time.Sleep(200 * time.Millisecond) // so that a wrong rate shows
		before := time.Now()
		s.inject(plain(s.MAC(), 60))
		after := time.Now()
		time.Sleep(100 * time.Millisecond) // and so would the time of reading
		const slack = 50 * time.Millisecond
		if take(t, r); r.Info(0).Time.Before(before.Add(-slack)) || r.Info(0).Time.After(after.Add(slack)) {
			t.Errorf("%s: a frame that came between %v and %v is stamped %v", profile, before, after, r.Info(0).Time)
		}
	}
}

func TestFrameLongerThanExpected(t *testing.T) {
	s := stepped(t, "")
	striding := s.receiver(eth.ReceiverConfig{Rules: []eth.Rule{{MAC: eth.Broadcast}}})
	fixed := s.receiver(eth.ReceiverConfig{Rules: []eth.Rule{{MAC: s.MAC()}}, Without: eth.Striding})
	pt.Check(t, s.port.Device().SetMTU(t.Context(), 9000))
	s.inject(plain(eth.Broadcast, 5000), plain(s.MAC(), 100), plain(s.MAC(), 5000))
	if got := take(t, striding); len(got) != 1 || !bytes.Equal(got[0], plain(eth.Broadcast, 5000)) {
		t.Errorf("with striding, %d frames", len(got))
	}
	got := take(t, fixed) // the emulated card stops the queue, which a real one may not
	if _, err := fixed.Receive(got); len(got) != 1 || !errors.Is(err, cq.LocalLength) {
		t.Errorf("without striding, %d frames and then %v", len(got), err)
	}
}

func TestNoAllocation(t *testing.T) {
	s := stepped(t, "")
	q, r := s.sender(eth.SenderConfig{}), s.receiver(eth.ReceiverConfig{})
	small, large := plain(eth.Broadcast, 64), plain(eth.Broadcast, 1500)
	for range 100 {
		s.inject(small, large)
	}
	frames := make([][]byte, 2)
	if allocs := testing.AllocsPerRun(99, func() {
		n, _ := r.Receive(frames)
		forwarded, _ := q.Forward(r, frames)
		if written, _ := q.Write(small, large); n+forwarded+written != 6 {
			t.Fatal(n, forwarded, written)
		}
	}); allocs != 0 {
		t.Errorf("%v allocations", allocs)
	}
}
