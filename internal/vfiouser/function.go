// Package vfiouser serves one PCI function to a virtual machine over the
// vfio-user protocol, as QEMU's vfio-user-pci device speaks it.
//
// Guest memory must be a shared file (memory-backend-memfd with share=on): the
// server does no DMA by message. Every BAR access traps. The client is trusted
// not to shrink that file, but nothing it sends can crash the server.
package vfiouser

import (
	"context"
	"errors"
	"net"
	"os"
)

// ConfigSize is the size of a PCI Express function's configuration space.
const ConfigSize = 4096

// Function is the device being served. The server calls it from one goroutine, in
// the order the guest acted, and only with offsets and vectors that are in range.
// No method may keep p. QEMU gives up on a call that takes over 5 s.
type Function interface {
	// Shape returns the bytes in BAR0 and the number of MSI-X vectors. They never change.
	Shape() (barSize, vectors int)

	// ReadConfig and WriteConfig access configuration space. The Function supplies
	// all of it: BAR sizing, the capabilities, and the function-level reset bit,
	// which is how a guest's own resets arrive. QEMU keeps the MSI-X table.
	ReadConfig(offset int, p []byte) error
	WriteConfig(offset int, p []byte) error

	// ReadBAR and WriteBAR are one access to BAR0 of any width, with the bytes in
	// address order. For ReadBAR, p starts as zeros.
	ReadBAR(offset int, p []byte)
	WriteBAR(offset int, p []byte)

	// MapDMA makes memory reachable at iova. It is not empty and overlaps no other
	// mapping. A store to memory that is not writable faults.
	MapDMA(iova uint64, memory []byte, writable bool)
	// UnmapDMA undoes exactly one MapDMA: the server turns the client's arbitrary
	// ranges into such calls. The memory must not be touched after it returns.
	UnmapDMA(iova uint64, size int)

	// SetInterrupt gives a vector an eventfd, or takes it away with nil. Adding 1 to it
	// (eight bytes, in host order) interrupts the guest. The server closes the
	// vector's previous file once this returns.
	SetInterrupt(vector int, eventfd *os.File)

	// Reset is a reset of the machine. Mappings and interrupts stay.
	Reset()
}

// ErrProtocol is wrapped by the error for a stream that is not vfio-user.
var ErrProtocol = errors.New("not the vfio-user protocol")

// Serve answers one client until it hangs up or ctx ends, both of which return nil.
// By then conn is closed, and f has lost all its mappings and interrupts.
func Serve(ctx context.Context, conn *net.UnixConn, f Function) error {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := serve(conn, f); ctx.Err() == nil {
		return err
	}
	return nil
}
