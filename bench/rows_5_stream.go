package main

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"time"

	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/rdma"
)

func init() { sources = append(sources, streamRows) }

const loopbackTCP role = "tcp_ns"

// streamLoad is a net.Conn's work. An operation is a Write at one end and a Read at the other.
// In a lap, each connection reads what the lap before wrote, and writes again. So nobody sleeps.
type streamLoad struct {
	name               string
	size, conns, batch int
}

var streamLoads = []streamLoad{
	{"net.Conn 64 B", 64, 16, 1},
	{"net.Conn 64 B, batch 32", 64, 1, 32},
	{"net.Conn 64 KiB", 64 << 10, 1, 1},
}

func streamRows(ctx context.Context, wanted func(string) bool) (rows []*row, err error) {
	for _, load := range streamLoads {
		if wanted(load.name) {
			r := &row{name: load.name, batch: load.batch, ops: load.conns * load.batch}
			r.check = func() error { return load.setUp(ctx, r) } // so that no row's connections lie idle
			rows = append(rows, r)
		}
	}
	return rows, nil
}

func (w streamLoad) setUp(ctx context.Context, r *row) error {
	card, err := emu.New(emu.Config{Manual: true})
	if err != nil {
		return err
	}
	p, err := port.Config{MTU: 9000}.Attach(ctx, card)
	if err != nil {
		return err
	}
	streams, err := rdma.ListenStream(ctx, p, ":0")
	if err != nil {
		return err
	}
	sockets, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer sockets.Close()

	var overRDMA [][2]net.Conn
	connected := make(chan struct{})
	go func() {
		defer close(connected)
		overRDMA, err = w.connect(streams, func(to string) (net.Conn, error) { return rdma.DialStream(ctx, p, to) })
	}()
	for waiting := true; waiting; card.Step() {
		select {
		case <-connected:
			waiting = false
		case <-time.After(time.Millisecond):
		}
	}
	overTCP, tcpErr := w.connect(sockets, func(to string) (net.Conn, error) { return net.Dial("tcp", to) })
	if err = errors.Join(err, tcpErr); err != nil {
		return err
	}
	r.contestants = []*contestant{w.contestant(ours, overRDMA, func() { card.Step() }), w.contestant(loopbackTCP, overTCP, func() {})}
	r.close = func() (err error) {
		for _, ends := range overTCP {
			err = errors.Join(err, ends[0].Close(), ends[1].Close())
		}
		return errors.Join(err, p.Close())
	}
	return nil
}

func (w streamLoad) connect(l net.Listener, dial func(string) (net.Conn, error)) ([][2]net.Conn, error) {
	conns := make([][2]net.Conn, w.conns)
	for i := range conns {
		accepted := make(chan error, 1)
		go func() {
			var err error
			conns[i][1], err = l.Accept()
			accepted <- err
		}()
		var err error
		if conns[i][0], err = dial(l.Addr().String()); err != nil {
			return nil, err
		}
		if err := <-accepted; err != nil {
			return nil, err
		}
	}
	return conns, nil
}

// contestant ends each message with its number, and sums the numbers that it reads. A failure spoils the sum.
func (w streamLoad) contestant(role role, conns [][2]net.Conn, deliver func()) *contestant {
	out, in := make([]byte, w.size), make([]byte, w.size)
	return &contestant{
		role: role, name: string(role),
		prepare: func(first, end uint64) uint64 {
			if deliver(); first == 0 {
				return 0
			}
			ops := end - first
			return ops * (2*first - ops - 1) / 2
		},
		lap: func(first, _ uint64) (sum uint64) {
			next := first
			for _, ends := range conns {
				for i := 0; i < w.batch && first > 0; i++ {
					if _, err := io.ReadFull(ends[1], in); err != nil {
						return 1<<64 - 1
					}
					sum += binary.LittleEndian.Uint64(in[w.size-8:])
				}
				for range w.batch {
					binary.LittleEndian.PutUint64(out[w.size-8:], next)
					if _, err := ends[0].Write(out); err != nil {
						return 1<<64 - 1
					}
					next++
				}
			}
			return sum
		},
	}
}
