package eth_test

import (
	"context"
	"fmt"
	"log"

	"github.com/google/gopacket"
	"github.com/google/gopacket/layers"

	"github.com/mlx5/mlx5/pkg/eth"
	"github.com/mlx5/mlx5/pkg/port"
)

// A gopacket program changes only the line that opens its source.
func Example() {
	handle, err := port.OpenLive(context.Background(), "emu,mac=02:00:00:00:00:01", eth.ReceiverConfig{Loopback: true})
	if err != nil {
		log.Fatal(err)
	}
	if err := handle.WritePacketData([]byte("\x02\x00\x00\x00\x00\x01" + "\x02\x00\x00\x00\x00\x02" + "\x88\xb5" + "hello")); err != nil {
		log.Fatal(err)
	}
	packet, err := gopacket.NewPacketSource(handle, handle.LinkType()).NextPacket()
	if err != nil {
		log.Fatal(err)
	}
	link := packet.LinkLayer().(*layers.Ethernet)
	fmt.Printf("%s from %v\n", link.Payload[:5], link.SrcMAC)
	if err := handle.Close(); err != nil {
		log.Fatal(err)
	}
	// Output: hello from 02:00:00:00:00:02
}
