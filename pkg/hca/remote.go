package hca

import (
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"
)

// RemoteAddress is a place in a peer's region. It is no address in either host's memory.
type RemoteAddress uint64

// RemoteKey names a region to a peer's card.
type RemoteKey uint32

// Remote is a byte in a peer's registered memory. The peer gets it from
// [Region.Remote] and sends it, as text or as 12 bytes.
type Remote struct {
	Address RemoteAddress
	Key     RemoteKey
}

const remoteSize = 12

// Add returns the place offset bytes further on.
func (r Remote) Add(offset int) Remote { return Remote{r.Address + RemoteAddress(offset), r.Key} }

// String returns the address and key in hexadecimal, such as "4000c1a0f000/17fe42".
func (r Remote) String() string { return fmt.Sprintf("%x/%x", uint64(r.Address), uint32(r.Key)) }

// MarshalText implements [encoding.TextMarshaler].
func (r Remote) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (r *Remote) UnmarshalText(text []byte) error {
	addressText, keyText, _ := strings.Cut(strings.TrimSpace(string(text)), "/")
	address, badAddress := strconv.ParseUint(addressText, 16, 64)
	key, badKey := strconv.ParseUint(keyText, 16, 32)
	if badAddress != nil || badKey != nil {
		return &FormatError{"remote memory", fmt.Sprintf("%.60q is not ADDRESS/KEY in hexadecimal", text)}
	}
	*r = Remote{RemoteAddress(address), RemoteKey(key)}
	return nil
}

// AppendBinary implements [encoding.BinaryAppender]: the address and then the key, big-endian.
func (r Remote) AppendBinary(b []byte) ([]byte, error) {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(b, uint64(r.Address)), uint32(r.Key)), nil
}

// MarshalBinary implements [encoding.BinaryMarshaler].
func (r Remote) MarshalBinary() ([]byte, error) { return r.AppendBinary(nil) }

// UnmarshalBinary implements [encoding.BinaryUnmarshaler].
func (r *Remote) UnmarshalBinary(b []byte) error {
	if len(b) != remoteSize {
		return &FormatError{"remote memory", fmt.Sprintf("%d bytes, not %d", len(b), remoteSize)}
	}
	*r = Remote{RemoteAddress(binary.BigEndian.Uint64(b)), RemoteKey(binary.BigEndian.Uint32(b[8:]))}
	return nil
}

// FormatError is a value from a peer that cannot be read.
type FormatError struct{ What, Problem string }

func (e *FormatError) Error() string { return "malformed " + e.What + ": " + e.Problem }
