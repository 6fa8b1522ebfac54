// Package perf measures the bandwidth, message rate and latency of reliable
// connections, as the perftest suite does.
//
// Two ends set a run up over a stream of their own, usually TCP: one calls [Serve] and
// the other [Run], with the same [Config]. For the bandwidth of writes, reads and
// atomics, either end may instead be perftest's ib_write_bw, ib_read_bw or ib_atomic_bw.
// [Loopback] runs both ends on one card.
//
// The peer is not authenticated. It can reach the run's own buffers, and no other memory.
package perf

import (
	"context"
	"errors"
	"io"
	"net"

	"github.com/mlx5/mlx5/pkg/port"
)

// DefaultPort is the TCP port on which perftest's servers listen.
const DefaultPort = 18515

// ErrPeerLeft is wrapped by the error for a run whose other end has gone.
var ErrPeerLeft = errors.New("the other end left before the run was over")

// MismatchError says that the two ends were set up for different runs.
type MismatchError struct{ What, Here, There string }

func (e *MismatchError) Error() string {
	return "the two ends differ in " + e.What + ": " + e.Here + " here, " + e.There + " there"
}

// Run is the client's end of a run. It returns a result for each size, and closes conn.
func Run(ctx context.Context, p *port.Port, conn io.ReadWriteCloser, config Config) ([]Result, error) {
	return runEnd(ctx, p, conn, config, true)
}

// Serve is the server's end of a run, and closes conn. It returns what the client
// reports: the bandwidth of the last size, or of each if the run is bidirectional.
func Serve(ctx context.Context, p *port.Port, conn io.ReadWriteCloser, config Config) ([]Result, error) {
	return runEnd(ctx, p, conn, config, false)
}

// Loopback runs both ends on one card, and returns the client's results.
func Loopback(ctx context.Context, p *port.Port, config Config) ([]Result, error) {
	near, far := net.Pipe()
	quiet := config
	quiet.Progress, quiet.Report = nil, nil
	served := make(chan error)
	go func() {
		_, err := Serve(ctx, p, far, quiet)
		served <- err
	}()
	results, err := Run(ctx, p, near, config)
	if serverErr := <-served; serverErr != nil && (err == nil || errors.Is(err, ErrPeerLeft)) {
		err = serverErr
	}
	return results, err
}
