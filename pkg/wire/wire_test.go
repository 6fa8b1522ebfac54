package wire_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"
	"pgregory.net/rapid"

	"github.com/mlx5/mlx5/internal/carddata"
	"github.com/mlx5/mlx5/pkg/wire"
)

func sample() wire.RoCE {
	return wire.RoCE{
		Route: wire.Route{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2"), HopLimit: 64, SrcPort: 0xc000},
		Transport: wire.Transport{
			BaseLayer: layers.BaseLayer{Payload: []byte("hello")},
			BTH:       wire.BTH{Opcode: wire.WriteOnly, PKey: 0xffff, DestQP: 0x122, PSN: 7},
			RETH:      wire.RETH{Address: 0x1000, Key: 0x5a, Length: 5},
		},
	}
}

func Example() {
	write := wire.RoCE{Route: wire.Route{Src: netip.MustParseAddr("192.0.2.1"), Dst: netip.MustParseAddr("192.0.2.2")}}
	write.BTH = wire.BTH{Opcode: wire.WriteOnly, PKey: 0xffff, DestQP: 0x122}
	write.RETH, write.Payload = wire.RETH{Address: 0x1000, Key: 0x5a, Length: 5}, []byte("hello")
	frame := write.Append(nil)

	var got wire.RoCE
	if err := got.Decode(frame); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%v of %q to %v\n", got.Opcode, got.Payload, got.Dst)

	for _, layer := range gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default).Layers() {
		fmt.Print(layer.LayerType(), ";")
	}
	// Output:
	// RC write only of "hello" to 192.0.2.2
	// Ethernet;IPv4;UDP;BTH;Payload;
}

func TestRealRoCEFrames(t *testing.T) {
	var file struct {
		Frames []struct {
			Opcode      uint8  `json:"bth_opcode"`
			QP          uint32 `json:"dest_qp"`
			PSN         uint32
			ICRC, Frame carddata.Hex
		}
	}
	carddata.Load(t, "rocev2-frames.json", &file)
	for i, f := range file.Frames {
		var p wire.RoCE
		if err := p.Decode(f.Frame); err != nil || uint8(p.Opcode) != f.Opcode || p.DestQP != f.QP || p.PSN != f.PSN || p.ICRC != binary.LittleEndian.Uint32(f.ICRC) {
			t.Errorf("frame %d: %+v (%v)", i, p, err)
		}
		// Append keeps neither the UDP checksum nor the reserved bits beside the congestion flags.
		if want := slices.Concat(f.Frame[:40], []byte{0, 0}, f.Frame[42:46], []byte{f.Frame[46] & 0xc0}, f.Frame[47:]); !bytes.Equal(p.Append(nil), want) {
			t.Errorf("frame %d is written as %x, not %x", i, p.Append(nil), want)
		}
	}
	if len(file.Frames) == 0 {
		t.Error("no frames")
	}
}

func TestRealInfiniBandPackets(t *testing.T) {
	var file struct {
		Packets []struct {
			What   string
			Packet carddata.Hex
		}
	}
	carddata.Load(t, "ib-packets.json", &file)
	for _, f := range file.Packets {
		var p wire.InfiniBand
		err := p.Decode(f.Packet)
		if p.Opcode.Service() == wire.UD && len(p.Payload) != 256 || p.Opcode.Service() == wire.RC && p.Opcode.String() != f.What || err != nil {
			t.Errorf("%s: %+v (%v)", f.What, p, err)
		}
		if again := p.Append(nil); !bytes.Equal(again, f.Packet) {
			t.Errorf("%s is written as %x", f.What, again)
		}
		if layer := gopacket.NewPacket(f.Packet, wire.LayerTypeLRH, gopacket.Default).Layer(wire.LayerTypeTransport); !reflect.DeepEqual(layer, &p.Transport) {
			t.Errorf("%s: gopacket finds %+v", f.What, layer)
		}
	}
	if len(file.Packets) == 0 {
		t.Error("no packets")
	}
}

func drawTransport(t *rapid.T) (p wire.Transport) {
	u24, u32, u64 := rapid.Uint32Max(1<<24-1), rapid.Uint32(), rapid.Uint64()
	p.BTH = rapid.Make[wire.BTH]().Draw(t, "BTH")
	p.Version, p.DestQP, p.PSN = p.Version&15, p.DestQP>>8, p.PSN>>8
	for header, fill := range []func(){
		func() { p.DETH = wire.DETH{QKey: u32.Draw(t, ""), SourceQP: u24.Draw(t, "")} },
		func() { p.RETH = rapid.Make[wire.RETH]().Draw(t, "") },
		func() { p.Atomic = rapid.Make[wire.AtomicETH]().Draw(t, "") },
		func() { p.AETH = wire.AETH{Syndrome: wire.Syndrome(u32.Draw(t, "")), MSN: u24.Draw(t, "")} },
		func() { p.Original = u64.Draw(t, "") },
		func() { p.Immediate = u32.Draw(t, "") },
		func() { p.Invalidate = u32.Draw(t, "") },
	} {
		if p.Opcode.Headers()>>header&1 != 0 {
			fill()
		}
	}
	p.Payload = rapid.SliceOfN(rapid.Byte(), 1, 50).Draw(t, "payload")
	return p
}

func sameTransport(got, want wire.Transport) bool {
	got.Contents, got.ICRC = nil, 0
	return reflect.DeepEqual(got, want)
}

func TestRoundTrips(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		roce := sample()
		roce.Transport, roce.TrafficClass = drawTransport(t), rapid.Byte().Draw(t, "class")
		if roce.Tagged = rapid.Bool().Draw(t, "tagged"); roce.Tagged {
			roce.VLAN, roce.Priority = 100, 5
		}
		if rapid.Bool().Draw(t, "IPv6") {
			roce.Src, roce.Dst, roce.FlowLabel = netip.IPv6Loopback(), netip.IPv6LinkLocalAllNodes(), 0xabcde
		}
		var frame wire.RoCE
		if err := frame.Decode(append(roce.Append([]byte{1})[1:], 0, 0)); err != nil || frame.Route != roce.Route || !sameTransport(frame.Transport, roce.Transport) {
			t.Fatalf("got %+v (%v), want %+v", frame, err, roce)
		}

		ib := wire.InfiniBand{LRH: wire.LRH{VL: 3, SL: 5, DLID: 1, SLID: 2, Next: rapid.Uint8Range(2, 3).Draw(t, "next")}, Transport: roce.Transport}
		var packet wire.InfiniBand
		raw := ib.Append(nil)
		if err := packet.Decode(raw); err != nil || packet.LRH.SL != 5 || !sameTransport(packet.Transport, ib.Transport) {
			t.Fatalf("got %+v (%v), want %+v", packet, err, ib)
		}

		stack := []gopacket.SerializableLayer{&packet.LRH, &packet.GRH, &packet.Transport, gopacket.Payload(packet.Payload)}
		if ib.LRH.Next == wire.NextLocal {
			stack = slices.Delete(stack, 1, 2)
		}
		b := gopacket.NewSerializeBuffer()
		if err := gopacket.SerializeLayers(b, gopacket.SerializeOptions{FixLengths: true}, stack...); err != nil || !bytes.Equal(b.Bytes(), raw[:len(raw)-wire.VCRCSize]) {
			t.Fatalf("gopacket writes %x (%v), want %x", b.Bytes(), err, raw)
		}
	})
}

func TestICRCCoversAllButWhatSwitchesChange(t *testing.T) {
	p := sample()
	variant := []int{15, 22, 24, 25, 40, 41, 46} // type of service, TTL, two checksums, congestion bits
	for i := 15; i < len(p.Append(nil)); i++ {
		frame := p.Append(nil)
		frame[i] ^= 0x80
		err := new(wire.RoCE).Decode(frame)
		if (err == nil) != slices.Contains(variant, i) {
			t.Errorf("a change to byte %d gives %v", i, err)
		}
		if errors.Is(err, wire.ErrICRC) && (wire.SealRoCE(frame) != nil || new(wire.RoCE).Decode(frame) != nil) {
			t.Errorf("a change to byte %d cannot be sealed", i)
		}
	}
}

func TestNoAllocation(t *testing.T) {
	room := make([]byte, 0, 200)
	roce, ib := sample(), wire.InfiniBand{Transport: sample().Transport}
	if n := testing.AllocsPerRun(10, func() {
		var frame wire.RoCE
		var packet wire.InfiniBand
		if frame.Decode(roce.Append(room)) != nil || packet.Decode(ib.Append(room)) != nil {
			t.Fail()
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func FuzzDecode(f *testing.F) {
	p := sample()
	f.Add(p.Append(nil))
	p.Src, p.Tagged = netip.IPv6Loopback(), true
	f.Add(p.Append(nil))
	f.Add((&wire.InfiniBand{LRH: wire.LRH{Next: wire.NextGlobal}, Transport: p.Transport}).Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		var packet wire.InfiniBand
		if err := packet.Decode(b); err == nil || errors.Is(err, wire.ErrICRC) {
			if err := packet.Decode(packet.Append(nil)); err != nil {
				t.Errorf("written again: %v", err)
			}
		}
		gopacket.NewPacket(b, wire.LayerTypeLRH, gopacket.DecodeOptions{SkipDecodeRecovery: true})
		if b = slices.Clone(b); wire.SealRoCE(b) == nil {
			if err := new(wire.RoCE).Decode(b); err != nil {
				t.Errorf("after sealing: %v", err)
			}
		}
	})
}

func BenchmarkRoCE(b *testing.B) {
	p, frame := sample(), []byte(nil)
	p.Payload = make([]byte, 1024)
	b.SetBytes(1024)
	for b.Loop() {
		frame = p.Append(frame[:0])
		if err := new(wire.RoCE).Decode(frame); err != nil {
			b.Fatal(err)
		}
	}
}
