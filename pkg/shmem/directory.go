package shmem

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"strings"
	"sync"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/rdma"
)

const (
	// protocol changes when PEs of different releases can no longer work together.
	protocol = 1

	jobKey = "mlx5-shmem-job"
	absent = "absent" // the address of a PE that could not start
)

func addressKey(rank int) string { return fmt.Sprint("mlx5-shmem-", rank) }

// directory is what the job keeps in its store. Addresses are fetched as they are needed,
// since all PEs fetching all would take the launcher N² answers.
type directory struct {
	store     Store
	secret    secret
	addresses sync.Map // by rank
}

// meet publishes an address, waits for all PEs to have done so, and learns the job's secret.
func (d *directory) meet(ctx context.Context, rank int, address string, heapSize int) (mismatch, err error) {
	terms := fmt.Sprintf("protocol:%d,heap:%d,order:%d", protocol, heapSize, native.Uint32([]byte{0, 0, 0, 1}))
	if rank == 0 {
		if err := d.store.Put(ctx, jobKey, rand.Text()+"/"+terms); err != nil {
			return nil, err
		}
	}
	if err := d.store.Put(ctx, addressKey(rank), address); err != nil {
		return nil, err
	}
	if err := d.store.Barrier(ctx); err != nil {
		return nil, err
	}
	job, err := d.store.Get(ctx, jobKey)
	if err != nil {
		return nil, err
	}
	key, agreed, _ := strings.Cut(job, "/")
	if d.secret = secret(key); agreed != terms {
		return fmt.Errorf("%w: PE 0 has %.100q, and PE %d has %q", ErrMismatch, agreed, rank, terms), nil
	}
	return nil, nil
}

func (d *directory) lookUp(ctx context.Context, rank int) (rdma.Addr, error) {
	if known, ok := d.addresses.Load(rank); ok {
		return known.(rdma.Addr), nil
	}
	text, err := d.store.Get(ctx, addressKey(rank))
	if err != nil {
		return rdma.Addr{}, fmt.Errorf("looking up its address: %w", err)
	}
	if text == absent {
		return rdma.Addr{}, ErrLeft
	}
	address, err := parseAddress(text)
	if err == nil {
		d.addresses.Store(rank, address)
	}
	return address, err
}

// storedAddress is kept in hexadecimal. With the MAC or the LID in it, no PE needs to ask the network.
type storedAddress struct {
	IP        [16]byte
	MAC       hca.MAC
	LID, Port uint16
}

func formatAddress(a rdma.Addr) string {
	data, _ := binary.Append(nil, binary.BigEndian, storedAddress{a.IP.As16(), a.MAC, a.LID, a.Port}) // it has a fixed size
	return hex.EncodeToString(data)
}

func parseAddress(text string) (rdma.Addr, error) {
	var a storedAddress
	data, notHex := hex.DecodeString(text)
	if n, err := binary.Decode(data, binary.BigEndian, &a); notHex != nil || err != nil || n != len(data) {
		return rdma.Addr{}, &hca.FormatError{What: "address in the store", Problem: fmt.Sprintf("%.60q", text)}
	}
	return rdma.Addr{Address: qp.Address{IP: netip.AddrFrom16(a.IP).Unmap(), MAC: a.MAC, LID: a.LID}, Port: a.Port}, nil
}
