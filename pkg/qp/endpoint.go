package qp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/mlx5/mlx5/pkg/hca"
)

// Address is a port on its network.
type Address struct {
	IP  netip.Addr // on InfiniBand, the GID
	MAC hca.MAC    // on Ethernet; zero if it is to be looked up
	LID uint16     // on InfiniBand
}

func (a Address) String() string {
	if !a.IP.IsValid() {
		return fmt.Sprintf("LID %d", a.LID)
	}
	return a.IP.String()
}

// Endpoint is all that a peer needs to know of a queue pair. Send it by any means, as text or in binary.
type Endpoint struct {
	Address
	QPN   uint32 // the queue pair's number
	PSN   uint32 // RC: the number of its first packet
	QKey  uint32 // UD: what datagrams must carry
	MTU   int    // the most payload in one of its port's packets
	Reads int    // RC: how many reads and atomics it can answer at once
}

// EndpointSize is the length of an [Endpoint] in binary.
const EndpointSize = 40

const endpointVersion = 1

func malformed(format string, args ...any) error {
	return &hca.FormatError{What: "endpoint", Problem: fmt.Sprintf(format, args...)}
}

func (e Endpoint) check() error {
	if !e.IP.IsValid() && e.LID == 0 {
		return malformed("it has no address")
	}
	return errors.Join(checkMTU(e.MTU), hca.CheckLimit("the endpoint's QPN", e.QPN, 0, 1<<24-1),
		hca.CheckLimit("the endpoint's PSN", e.PSN, 0, 1<<24-1), hca.CheckLimit("the endpoint's Reads", e.Reads, 0, 255))
}

// String returns the text form, such as
// "ip=192.0.2.7,mac=02:00:00:00:00:07,qpn=65826,psn=9211,mtu=1024,reads=16". Zeros are left out.
func (e Endpoint) String() string {
	var parts []string
	add := func(present bool, key string, value any) {
		if present {
			parts = append(parts, fmt.Sprintf("%s=%v", key, value))
		}
	}
	add(e.IP.IsValid(), "ip", e.IP.WithZone(""))
	add(e.MAC != hca.MAC{}, "mac", e.MAC)
	add(e.LID != 0, "lid", e.LID)
	add(true, "qpn", e.QPN)
	add(e.PSN != 0, "psn", e.PSN)
	add(e.QKey != 0, "qkey", e.QKey)
	add(true, "mtu", e.MTU)
	add(e.Reads != 0, "reads", e.Reads)
	return strings.Join(parts, ",")
}

// MarshalText implements [encoding.TextMarshaler].
func (e Endpoint) MarshalText() ([]byte, error) { return []byte(e.String()), e.check() }

// UnmarshalText implements [encoding.TextUnmarshaler]. Spaces and letter case do not matter.
func (e *Endpoint) UnmarshalText(text []byte) error {
	var parsed Endpoint
	seen := map[string]bool{}
	for part := range strings.SplitSeq(strings.ToLower(strings.TrimPrefix(string(text), "\ufeff")), ",") {
		key, value, _ := strings.Cut(part, "=")
		key, value = strings.TrimSpace(key), strings.TrimSpace(value)
		if seen[key] || parsed.set(key, value) != nil {
			return malformed("cannot read %.60q", strings.TrimSpace(part))
		}
		seen[key] = true
	}
	if !seen["qpn"] {
		return malformed("it has no qpn")
	}
	return e.accept(parsed)
}

func (e *Endpoint) accept(parsed Endpoint) error {
	if err := parsed.check(); err != nil {
		return err
	}
	*e = parsed
	return nil
}

func (e *Endpoint) set(key, value string) (err error) {
	number := func(bits int) (n uint64) {
		base := 10
		if digits, hex := strings.CutPrefix(value, "0x"); hex {
			value, base = digits, 16
		}
		n, err = strconv.ParseUint(value, base, bits)
		return n
	}
	switch key {
	case "ip":
		e.IP, err = netip.ParseAddr(value)
		e.IP = e.IP.Unmap().WithZone("")
	case "mac":
		err = e.MAC.UnmarshalText([]byte(value))
	case "lid":
		e.LID = uint16(number(16))
	case "qpn":
		e.QPN = uint32(number(24))
	case "psn":
		e.PSN = uint32(number(24))
	case "qkey":
		e.QKey = uint32(number(32))
	case "mtu":
		e.MTU = int(number(16))
	case "reads":
		e.Reads = int(number(8))
	default:
		err = errors.ErrUnsupported
	}
	if e.IP.IsUnspecified() {
		e.IP = netip.Addr{}
	}
	return err
}

// binaryEndpoint is the binary form. Its numbers are big-endian.
type binaryEndpoint struct {
	Version, Reads uint8
	MTU            uint16
	QPN, PSN, QKey uint32
	IP             [16]byte // IPv4 as ::ffff:a.b.c.d, and none as zeros
	MAC            hca.MAC
	LID            uint16
}

// AppendBinary implements [encoding.BinaryAppender].
func (e Endpoint) AppendBinary(b []byte) ([]byte, error) {
	if err := e.check(); err != nil {
		return b, err
	}
	return binary.Append(b, binary.BigEndian,
		binaryEndpoint{endpointVersion, uint8(e.Reads), uint16(e.MTU), e.QPN, e.PSN, e.QKey, e.IP.As16(), e.MAC, e.LID})
}

// MarshalBinary implements [encoding.BinaryMarshaler].
func (e Endpoint) MarshalBinary() ([]byte, error) { return e.AppendBinary(nil) }

// UnmarshalBinary implements [encoding.BinaryUnmarshaler].
func (e *Endpoint) UnmarshalBinary(data []byte) error {
	var b binaryEndpoint
	if _, err := binary.Decode(data, binary.BigEndian, &b); err != nil || len(data) != EndpointSize {
		return malformed("%d bytes, not %d", len(data), EndpointSize)
	}
	if b.Version != endpointVersion {
		return malformed("version %d, not %d", b.Version, endpointVersion)
	}
	parsed := Endpoint{Address{netip.AddrFrom16(b.IP).Unmap(), b.MAC, b.LID}, b.QPN, b.PSN, b.QKey, int(b.MTU), int(b.Reads)}
	if parsed.IP.IsUnspecified() {
		parsed.IP = netip.Addr{}
	}
	return e.accept(parsed)
}
