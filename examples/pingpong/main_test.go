package main

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"runtime"
	"testing"

	"github.com/mlx5/mlx5/pkg/hca"
)

func TestWithItself(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the emulator needs Linux")
	}
	lan, macs := t.TempDir(), [2]hca.MAC{{2, 0, 0, 0, 0, 1}, {2, 0, 0, 0, 0, 2}}
	end := func(i int) options {
		return options{device: fmt.Sprintf("emu,lan=%s,mac=%s", lan, macs[i]), peerMAC: macs[1-i], size: 5000, rounds: 20, mtu: 1024}
	}
	near, far := net.Pipe()
	server := make(chan error)
	go func() { server <- run(t.Context(), far, false, end(0)) }()
	if err := errors.Join(run(t.Context(), near, true, end(1)), <-server); err != nil {
		t.Fatal(err)
	}
}

func FuzzReadRecord(f *testing.F) {
	const record = "0000:000011:4fa3c1:00000000000000000000ffffc0000201\x00"
	if peer, err := readRecord(bytes.NewBufferString(record)); err != nil || peer.String() != "ip=192.0.2.1,qpn=17,psn=5219265,mtu=0" {
		f.Errorf("got %v, %v", peer, err)
	}
	f.Add([]byte(record))
	f.Fuzz(func(t *testing.T, record []byte) {
		if peer, err := readRecord(bytes.NewReader(record)); err == nil && peer.QPN >= 1<<24 {
			t.Errorf("%q gave %v", record, peer)
		}
	})
}
