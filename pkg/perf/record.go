package perf

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/bits"
	"net/netip"
	"strconv"
	"strings"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

// The formats here are those of perftest's src/perftest_communication.c and its header.

func malformed(what string, raw []byte) error {
	return &hca.FormatError{What: what + " from the other end", Problem: fmt.Sprintf("%q", bytes.TrimRight(raw, "\x00"))}
}

// keys is what one end tells the other of a queue pair and its buffer.
type keys struct {
	endpoint qp.Endpoint
	buffer   hca.Remote
}

// The sizes of a record of keys, which ends in a NUL.
const keysSize, keysWithGIDSize = 59, 108

func (k keys) encode() []byte {
	e := k.endpoint
	record := fmt.Appendf(nil, "%04x:%04x:%06x:%06x:%08x:%016x:", e.LID, e.Reads, e.QPN, e.PSN, uint32(k.buffer.Key), uint64(k.buffer.Address))
	if !e.IP.IsValid() {
		return append(record, "00000000\x00"...) // no shared receive queue
	}
	for _, b := range e.IP.As16() {
		record = fmt.Appendf(record, "%02x:", b)
	}
	return append(record, "00000000:\x00"...)
}

func parseKeys(record []byte) (k keys, err error) {
	widths := []int{16, 8, 24, 24, 32, 64} // in bits
	fields := strings.Split(strings.TrimRight(string(record), ":\x00"), ":")
	var gid [16]byte
	if len(fields) != len(widths)+1 && len(fields) != len(widths)+len(gid)+1 {
		return k, malformed("record", record)
	}
	values := make([]uint64, len(fields)-1) // the last is a shared receive queue's number
	for i := range values {
		width := 8
		if i < len(widths) {
			width = widths[i]
		}
		if values[i], err = strconv.ParseUint(fields[i], 16, width); err != nil {
			return k, malformed("record", record)
		}
	}
	k.endpoint = qp.Endpoint{Address: qp.Address{LID: uint16(values[0])}, Reads: int(values[1]), QPN: uint32(values[2]), PSN: uint32(values[3])}
	k.buffer = hca.Remote{Key: hca.RemoteKey(values[4]), Address: hca.RemoteAddress(values[5])}
	for i, b := range values[len(widths):] {
		gid[i] = byte(b)
	}
	if len(values) > len(widths) {
		k.endpoint.IP = netip.AddrFrom16(gid).Unmap()
	}
	return k, nil
}

// mtuCode returns the enum ibv_mtu of an MTU, rounded into range.
func mtuCode(mtu int) int { return min(max(bits.Len(uint(mtu))-8, 1), 5) }
func mtuOf(code int) int  { return 128 << code }

// greeting is the 16 bytes in which perftest sends its version, as a C string. We put
// after its end what both ends must agree on, where only another of us looks.
type greeting struct {
	Version                          [5]byte
	Ours                             bool
	Op                               Op
	Latency, Bidirectional, AllSizes bool
	QueuePairs                       uint16
	Size                             uint32
}

const (
	// version is Debian 12's. From 6.28 on, a peer would expect C structures as well.
	version      = "6.06\x00"
	leastVersion = 5.70
)

func (c Config) greeting() []byte {
	g := greeting{[5]byte([]byte(version)), true, c.Op, c.Latency, c.Bidirectional, c.AllSizes, uint16(c.QueuePairs), uint32(c.Size)}
	raw, _ := binary.Append(nil, binary.BigEndian, g) // fails only for a type of no fixed size
	return raw
}

// checkGreeting finds out whether the other end can take part in the run.
func (c Config) checkGreeting(raw []byte) error {
	var g greeting
	_, short := binary.Decode(raw, binary.BigEndian, &g)
	text, _, _ := bytes.Cut(raw, []byte{0})
	number, err := strconv.ParseFloat(string(text), 64)
	switch stock := !g.Ours || string(g.Version[:]) != version; {
	case short != nil || err != nil:
		return malformed("version", raw)
	case number < leastVersion:
		return &hca.UnsupportedError{Feature: fmt.Sprintf("perftest %s, which is older than %.2f,", text, leastVersion)}
	case stock && (c.Latency || c.Op == Send):
		return &hca.UnsupportedError{Feature: "measuring latency or sends against perftest"}
	case stock:
		return nil
	}
	for _, option := range []struct {
		name        string
		here, there any
	}{
		{"the operation", c.Op, g.Op},
		{"measuring latency", c.Latency, g.Latency},
		{"being bidirectional", c.Bidirectional, g.Bidirectional},
		{"running all sizes", c.AllSizes, g.AllSizes},
		{"the number of queue pairs", uint16(c.QueuePairs), g.QueuePairs},
		{"the size", uint32(c.Size), g.Size},
	} {
		if option.here != option.there {
			return &MismatchError{option.name, fmt.Sprint(option.here), fmt.Sprint(option.there)}
		}
	}
	return nil
}
