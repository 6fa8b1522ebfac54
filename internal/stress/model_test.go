package stress

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/mlx5/mlx5/pkg/cq"
)

// The reference model knows only what a reliable connection promises: requests take
// effect in order, once each, and after a failure some first few of the open ones have.

// request is one that a queue pair has accepted.
type request struct {
	id        uint64
	op        cq.Op
	signalled bool
	poisoned  bool // it has a wrong key, so it can only fail

	at, length int    // in the peer's window
	data       []byte // of a write or send
	immediate  uint32

	compare, compareMask, operand, mask uint64 // the mask is a swap's, or an addition's boundary

	slot int // of local memory, or -1
}

func (r *request) isWrite() bool { return r.op == cq.OpWrite || r.op == cq.OpWriteImmediate }

func (r *request) usesReceive() bool {
	return r.op == cq.OpSend || r.op == cq.OpSendImmediate || r.op == cq.OpWriteImmediate
}

func (r *request) isAtomic() bool { return r.op >= cq.OpCompareSwap && r.op <= cq.OpMaskedFetchAdd }

// apply carries r out on a window, and returns what it brings back: bytes, or an atomic's old value.
func (r *request) apply(window []byte) (read []byte, old uint64) {
	target := window[r.at:][:r.length]
	switch {
	case r.poisoned:
	case r.isWrite():
		copy(target, r.data)
	case r.op == cq.OpRead:
		return target, 0
	case r.isAtomic() && r.length == 4:
		old = uint64(binary.NativeEndian.Uint32(target))
		binary.NativeEndian.PutUint32(target, uint32(r.atomic(old)))
	case r.isAtomic():
		old = binary.NativeEndian.Uint64(target)
		binary.NativeEndian.PutUint64(target, r.atomic(old))
	}
	return nil, old
}

func (r *request) atomic(old uint64) (sum uint64) {
	if r.op == cq.OpCompareSwap || r.op == cq.OpMaskedCompareSwap {
		if (old^r.compare)&r.compareMask != 0 {
			return old
		}
		return old&^r.mask | r.operand&r.mask
	}
	var carry uint64
	for bit := range 64 {
		digit := old>>bit&1 + r.operand>>bit&1 + carry
		sum, carry = sum|digit&1<<bit, digit>>1&^(r.mask>>bit)
	}
	return sum
}

// settle checks that memory is the model after some first few of the doubtful
// requests, and perhaps the start of one more write. It brings the model up to that.
func settle(model, memory []byte, doubtful []*request) error {
	for _, r := range doubtful {
		if bytes.Equal(model, memory) || r.poisoned {
			break
		}
		if r.isWrite() {
			partial, n := slices.Clone(model), 0
			for n < r.length && memory[r.at+n] == r.data[n] {
				n++
			}
			if copy(partial[r.at:], r.data[:n]); bytes.Equal(partial, memory) {
				copy(model, partial)
				return nil
			}
		}
		r.apply(model)
	}
	for i := range model {
		if model[i] != memory[i] {
			return fmt.Errorf("no history of %d doubtful requests explains memory, which differs from byte %d", len(doubtful), i)
		}
	}
	return nil
}
