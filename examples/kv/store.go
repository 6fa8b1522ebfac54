package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/rdma"
)

// server offers its table for reading, so a get costs its processor nothing.
// A put is a message of one slot, and the answer is empty or says what went wrong.
type server struct {
	*rdma.Listener
	mu    sync.Mutex
	table []byte
}

func listen(ctx context.Context, p *port.Port, address string, buckets int) (s *server, err error) {
	s = &server{table: make([]byte, buckets*bucketSize)}
	s.Listener, err = rdma.Config{Offer: s.table, Access: hca.RemoteRead}.Listen(ctx, p, address)
	return s, err
}

func (s *server) serve(ctx context.Context) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	defer s.Close()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	for {
		conn, err := s.Accept(ctx)
		if err != nil {
			return err
		}
		clients.Go(func() {
			defer conn.Close()
			if err := s.attend(ctx, conn); ctx.Err() == nil && !errors.Is(err, rdma.ErrDisconnected) {
				log.Printf("%v: %v", conn.RemoteAddr(), err)
			}
		})
	}
}

func (s *server) attend(ctx context.Context, conn *rdma.Conn) error {
	inbox, err := conn.Alloc(ctx, slotSize, hca.Local)
	if err != nil {
		return err
	}
	for answer := []byte(nil); ; {
		if _, err := exchange(ctx, conn.QP(), answer, inbox); err != nil {
			return err
		}
		answer = []byte{}
		if err := s.put(inbox.Bytes()); err != nil {
			answer = []byte(err.Error())
		}
	}
}

func (s *server) put(slot []byte) error {
	key, _, err := decode(slot)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	place, _, _ := find(s.table[bucketAt(key, int64(len(s.table))):][:bucketSize], key)
	if place == nil {
		return errFull
	}
	copy(place, slot)
	return nil
}

// exchange sends a message, unless it is nil, and returns the peer's next. It leaves nothing in flight.
func exchange(ctx context.Context, q *qp.RC, message []byte, inbox *hca.Region) (received []byte, err error) {
	pending, err := 1, q.Recv(0, inbox.All())
	if err == nil && message != nil {
		pending, err = 2, q.SendInline(0, message, qp.Signalled)
	}
	q.RingRecv()
	q.Ring()
	for ; err == nil && pending > 0; pending-- {
		var done cq.Completion
		if done, err = q.CQ().Wait(ctx); err == nil && done.Op() == cq.OpRecv {
			received = inbox.Bytes()[:done.Bytes]
		}
	}
	return received, err
}

// client is for one goroutine.
type client struct {
	*rdma.Conn
	tableSize int64
	buffer    *hca.Region
}

func dial(ctx context.Context, p *port.Port, address string) (*client, error) {
	conn, err := rdma.Dial(ctx, p, address)
	if err != nil {
		return nil, err
	}
	table, _ := conn.PeerMemory()
	buffer, err := conn.Alloc(ctx, bucketSize, hca.Local)
	if err == nil && table.Size < bucketSize {
		err = fmt.Errorf("%s offers no table", address)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return &client{conn, table.Size, buffer}, nil
}

func (c *client) get(ctx context.Context, key string) (value string, err error) {
	const attempts = 10_000 // the server may be interrupted in the middle of a slot
	for range attempts {
		if err := c.Get(ctx, c.buffer.All(), bucketAt(key, c.tableSize)); err != nil {
			return "", err
		}
		if _, value, err = find(c.buffer.Bytes(), key); !errors.Is(err, errTorn) {
			break
		}
	}
	return value, err
}

func (c *client) put(ctx context.Context, key, value string) error {
	slot, err := encode(key, value)
	if err != nil {
		return err
	}
	answer, err := exchange(ctx, c.QP(), slot, c.buffer)
	if len(answer) > 0 {
		return fmt.Errorf("the server says %q", answer)
	}
	return err
}
