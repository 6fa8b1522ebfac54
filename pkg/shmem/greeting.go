package shmem

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"

	"github.com/mlx5/mlx5/pkg/hca"
)

// greeting is the private data of a request to connect.
type greeting struct {
	Kind  greetingKind
	To    uint32
	About uint32 // the PE that has gone
	Nonce nonce
}

type nonce [12]byte

type greetingKind uint8

const (
	hello greetingKind = iota + 1
	lost               // asks for no connection, and only brings news
	left               // likewise
)

func newGreeting(kind greetingKind, to, about int) greeting {
	g := greeting{Kind: kind, To: uint32(to), About: uint32(about)}
	rand.Read(g.Nonce[:])
	return g
}

// welcome is the private data of the answer. Only through it does a PE learn another's key.
type welcome struct {
	Nonce  nonce // the greeting's
	Heap   hca.Remote
	Masked bool // the card has masked atomics
}

// secret is known to the PEs of one job. It never crosses the network.
type secret string

const proofSize = 16

var errStranger = errors.New("the other end does not know the job's secret")

// seal encodes a greeting or a welcome, with proof that it comes from the job. Their lengths keep the two apart.
func (s secret) seal(message any) []byte {
	data, _ := binary.Append(nil, binary.BigEndian, message) // both have a fixed size
	mac := hmac.New(sha256.New, []byte(s))
	mac.Write(data)
	return mac.Sum(data)[:len(data)+proofSize]
}

// open reverses seal. The connection manager pads what it carries.
func (s secret) open(sealed []byte, message any) error {
	n, err := binary.Decode(sealed, binary.BigEndian, message)
	if err != nil || len(sealed) < n+proofSize || !hmac.Equal(s.seal(message), sealed[:n+proofSize]) {
		return errStranger
	}
	return nil
}
