package selftest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"runtime"
	"time"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/eth"
)

// The frames are for the port's own address, so they stay inside the card. Their
// addresses and ports, with the hash below, are the first of Microsoft's test values for RSS.
const (
	testSourcePort, testPort = 2794, 1766
	testHash                 = 0x51ccc178
	udpHeaders               = 14 + 20 + 8
)

func (b *bench) ethernet() *eth.Interface {
	raw, err := b.port.Ethernet()
	if errors.Is(err, errors.ErrUnsupported) {
		err = lacks("raw Ethernet")
	}
	b.must(err)
	return raw
}

func (b *bench) frameSender(config eth.SenderConfig) *eth.Sender {
	s, err := b.ethernet().NewSender(b.ctx, config)
	b.keep(s, err)
	return s
}

// frameReceivers take the frames that udpFrame makes for a port.
func (b *bench) frameReceivers(count int, port uint16, config eth.ReceiverConfig) []*eth.Receiver {
	config.Loopback = true
	config.Rules = []eth.Rule{{MAC: b.ethernet().MAC(), Protocol: layers.IPProtocolUDP, SourcePort: testSourcePort, DestinationPort: port}}
	queues, err := b.ethernet().NewReceivers(b.ctx, count, config)
	b.must(err)
	b.keep(queues[0], nil)
	return queues
}

func (b *bench) udpFrame(port uint16, length int) []byte {
	mac, payload, out := b.ethernet().MAC(), make([]byte, length-udpHeaders), gopacket.NewSerializeBuffer()
	b.scramble(payload)
	ip := &layers.IPv4{Version: 4, TTL: 1, Protocol: layers.IPProtocolUDP, SrcIP: net.IP{66, 9, 149, 187}, DstIP: net.IP{161, 142, 100, 80}}
	udp := &layers.UDP{SrcPort: testSourcePort, DstPort: layers.UDPPort(port)}
	b.must(udp.SetNetworkLayerForChecksum(ip))
	b.must(gopacket.SerializeLayers(out, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true},
		&layers.Ethernet{SrcMAC: mac[:], DstMAC: mac[:], EthernetType: layers.EthernetTypeIPv4}, ip, udp, gopacket.Payload(payload)))
	return out.Bytes()
}

// arrive checks that frames come, one at a time and in order.
func (b *bench) arrive(r *eth.Receiver, frames ...[]byte) {
	var got [1][]byte
	for len(frames) > 0 {
		b.must(context.Cause(b.ctx))
		n, err := r.Receive(got[:])
		if b.must(err); n == 0 {
			runtime.Gosched()
			continue
		}
		b.same("a frame", got[0], frames[0])
		frames = frames[1:]
	}
}

func (b *bench) transmit(s *eth.Sender, frames ...[]byte) {
	_, err := s.Write(frames...)
	b.must(err)
}

// circulate sends enough frames to wrap both rings, and returns the features that were in use.
func (b *bench) circulate(without eth.Features) (count int, used eth.Features) {
	s := b.frameSender(eth.SenderConfig{Depth: 240, Without: without})
	r := b.frameReceivers(1, testPort, eth.ReceiverConfig{Buffer: 1, Without: without})[0]
	longest := b.ethernet().MaxFrame() - 4
	frames := make([][]byte, 32)
	for round := range 32 {
		for i := range frames {
			if frames[i] = b.udpFrame(testPort, 60+i*7); round%2 == 1 {
				frames[i] = b.udpFrame(testPort, longest-i*(longest-60)/len(frames))
			}
		}
		b.transmit(s, frames...)
		b.arrive(r, frames...)
		count += len(frames)
	}
	return count, s.Features() | r.Features()
}

func ethernetFrames(b *bench) (string, error) {
	count, _ := b.circulate(eth.MultiPacket | eth.Striding | eth.Compression)
	return fmt.Sprintf("%d frames of 60 to %d bytes", count, b.ethernet().MaxFrame()-4), nil
}

func ethernetFormats(b *bench) (string, error) {
	if b.ethernet().Features() == 0 {
		return "", lacks("them")
	}
	count, used := b.circulate(0)
	return fmt.Sprintf("%d frames with %v turned on", count, used), nil
}

func ethernetSteering(b *bench) (string, error) {
	const queues = 4
	spread := b.frameReceivers(queues, testPort, eth.ReceiverConfig{Buffer: 1, Hashes: true})[testHash%queues]
	other := b.frameReceivers(1, testPort+1, eth.ReceiverConfig{Buffer: 1})[0]
	first, second := b.udpFrame(testPort, 100), b.udpFrame(testPort+1, 100)
	b.transmit(b.frameSender(eth.SenderConfig{Depth: 16}), first, second)
	b.arrive(other, second)
	b.arrive(spread, first)
	b.expect(spread.Info(0).Hash == testHash, "the hash is %#x in place of %#x", spread.Info(0).Hash, testHash)
	return "by UDP port, and over 4 queues by the published hash", nil
}

func ethernetOffloads(b *bench) (string, error) {
	const ipChecksum, udpChecksum, slack = 24, 40, 100 * time.Millisecond
	r := b.frameReceivers(1, testPort, eth.ReceiverConfig{Buffer: 1, Timestamps: true})[0]
	want := b.udpFrame(testPort, 101)
	blank := append([]byte(nil), want...)
	binary.BigEndian.PutUint16(blank[ipChecksum:], 0)
	binary.BigEndian.PutUint16(blank[udpChecksum:], 0)
	s, before := b.frameSender(eth.SenderConfig{Depth: 16, Checksums: true}), time.Now()
	b.transmit(s, blank)
	b.arrive(r, want)
	info := r.Info(0)
	b.expect(info.IPChecked && info.TransportChecked, "the card does not vouch for its own checksums")
	b.expect(info.Time.After(before.Add(-slack)) && time.Until(info.Time) < slack, "a frame sent at %v is stamped %v", before, info.Time)
	return "checksums both ways, and a timestamp", nil
}
