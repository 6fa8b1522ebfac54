//go:build linux

package uar_test

import (
	"encoding/binary"
	"fmt"
	"log"
	"os"

	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/pkg/uar"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// Plain memory stands in for the BAR here, to show what each doorbell stores.
func Example() {
	bar, err := pages.Map(os.Getpagesize(), -1)
	if err != nil {
		log.Fatal(err)
	}
	page, record := uar.New(16, vfio.NewWindow(bar), 0), make([]byte, 8)

	var send uar.Doorbell
	send.Bind(page, mmio.Word32(record, 4))
	send.Cursor, send.Last = 0x10003, binary.NativeEndian.Uint64([]byte{0, 0, 2, 8, 0, 0x1a, 0x2b, 3})
	send.Ring()
	fmt.Printf("send: record %x, register %x\n", record[4:], bar[0x800:0x808])

	page.ArmCQ(mmio.Word32(record, 4), 0x400, 6, 0x1000009)
	fmt.Printf("arm: record %x, register %x\n", record[4:], bar[0x20:0x28])

	page.UpdateEQ(0x11, 0x1000005, true)
	page.UpdateEQ(0x11, 6, false)
	fmt.Printf("events: %x\n", bar[0x40:0x4c])

	send.Mute()
	send.Last = 1
	send.Ring()
	fmt.Printf("muted: register %x\n", bar[0x800:0x808])
	// Output:
	// send: record 00000003, register 00000208001a2b03
	// arm: record 20000009, register 2000000900000400
	// events: 110000050000000011000006
	// muted: register 00000208001a2b03
}
