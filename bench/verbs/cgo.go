package verbs

// #include "lanes.h"
import "C"

import (
	"unsafe"

	"github.com/mlx5/mlx5/internal/laps"
)

// LapThroughCgo is Lap as a Go program that wraps libibverbs runs it: it fills in
// the requests, and makes one cgo call to post a batch and one to poll.
func (l *Lane) LapThroughCgo(first, end uint64) (sum uint64) {
	c, batch, completions := l.c, uint64(l.c.shape.batch), C.int(1)
	if c.shape.verb == C.RECEIVE || c.shape.verb == C.SHARED_RECEIVE {
		completions = c.shape.batch
	}
	wcs := &c.wcs[0] // written out in the call, it would have cgo check the whole array for Go pointers
	for i := first; i < end; i += batch {
		if c.shape.verb == C.MASKED_ADD { // it takes three calls of the extended API, which a wrapper would join in C
			C.lane_post(c, C.uint64_t(i))
			sum += uint64(C.lane_poll(c))
			continue
		}
		if l.post(i) != 0 {
			panic("posting failed")
		}
		for k := range C.ibv_poll_cq(c.cq, completions, wcs) {
			done := &c.wcs[k]
			if sum += uint64(done.wr_id); done.status != C.IBV_WC_SUCCESS {
				panic("a request failed")
			} else if completions > 1 {
				sum += uint64(done.byte_len)
			}
		}
	}
	return sum
}

func (l *Lane) post(first uint64) C.int {
	c, shape := l.c, l.c.shape
	if shape.verb == C.EMPTY_POLL {
		return 0
	}
	for k := range uint64(shape.batch) {
		i, request, spans := first+k, &c.sends[k], c.sges[k][:shape.spans]
		request.wr_id, c.receives[k].wr_id = C.uint64_t(i), C.uint64_t(i)
		for j := range spans {
			spans[j].addr = c.local + C.uint64_t(i%laps.Buffers*laps.Page) + C.uint64_t(j)*C.uint64_t(shape.length)
		}
		if shape.is_inline != 0 {
			spans[0].addr = C.uint64_t(uintptr(unsafe.Pointer(&C.payload[i%laps.Buffers*laps.Line])))
		}
		if shape.length == 0 {
			spans[0].length = C.uint32_t(laps.Lengths[i%laps.Choices])
		}
		// The union starts with the remote address, and for atomics goes on with the operands.
		union := (*[3]uint64)(unsafe.Pointer(&request.wr))
		if shape.verb != C.DATAGRAM {
			union[0] = uint64(c.remote) + i%laps.Buffers*laps.Page
		}
		if shape.verb == C.COMPARE_SWAP {
			union[1], union[2] = i, i+1
		}
	}
	queue := c.queues
	if shape.queues > 1 {
		queue = &unsafe.Slice(c.queues, shape.queues)[laps.Order[first%laps.Choices]]
	}
	sends, badSend, receives, badReceive := &c.sends[0], &c.bad_send, &c.receives[0], &c.bad_receive
	switch shape.verb {
	case C.SHARED_RECEIVE:
		return C.ibv_post_srq_recv(c.srq, receives, badReceive)
	case C.RECEIVE:
		return C.ibv_post_recv(queue.qp, receives, badReceive)
	}
	return C.ibv_post_send(queue.qp, sends, badSend)
}
