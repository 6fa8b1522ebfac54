//go:build linux

// Command guestagent runs in a guest, and serves package agent on its virtio serial port.
package main

import (
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/mlx5/mlx5/test/rig/agent"
)

func main() {
	// The port appears a moment after its controller. The host limits the wait.
	for ; ; time.Sleep(20 * time.Millisecond) {
		names, _ := filepath.Glob("/dev/vport*")
		if len(names) == 0 {
			continue
		}
		port, err := os.OpenFile(names[0], os.O_RDWR, 0)
		if err != nil {
			log.Print(err)
			continue
		}
		// Writing waits until the host's end is known to be open; reading would see an end of file.
		if _, err := port.Write([]byte{0}); err != nil {
			log.Fatal(err)
		}
		agent.Serve(port)
		return
	}
}
