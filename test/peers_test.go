//go:build linux

package test

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/test/rig"
)

// peer is one end of a reliable connection, with one region and one completion
// queue. Its methods end the test on failure.
type peer interface {
	put(offset int, data []byte)
	get(offset, length int) []byte
	old(offset int) uint64 // an atomic's result
	region() hca.Remote
	recv(offset, length int)
	post(work)
	wait() outcome
}

type work struct {
	op             cq.Op
	offset, length int
	remote         hca.Remote
	operand, swap  uint64 // the operand is an immediate, an addend, or what to compare with
}

// outcome is a successful completion. Only receives have more than an op.
type outcome struct {
	op               cq.Op
	bytes, immediate uint32
}

const (
	peerMemory = 1 << 19
	peerLimit  = 2 * time.Minute
)

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ourPeer is our driver, in this process.
type ourPeer struct {
	t      *testing.T
	rc     *qp.RC
	memory *hca.Region
}

func (p *ourPeer) put(offset int, data []byte) { copy(p.memory.Bytes()[offset:], data) }
func (p *ourPeer) get(offset, length int) []byte {
	return slices.Clone(p.memory.Bytes()[offset:][:length])
}
func (p *ourPeer) old(offset int) uint64 { return p.rc.Old64(p.get(offset, 8)) }
func (p *ourPeer) region() hca.Remote    { return p.memory.Remote() }

func (p *ourPeer) recv(offset, length int) {
	succeed(p.t, p.rc.Recv(0, p.memory.Span(offset, length)))
	p.rc.RingRecv()
}

func (p *ourPeer) post(w work) {
	switch span := p.memory.Span(w.offset, w.length); w.op {
	case cq.OpFetchAdd:
		succeed(p.t, p.rc.FetchAdd(0, span, w.remote, w.operand, qp.Signalled))
	case cq.OpCompareSwap:
		succeed(p.t, p.rc.CompareSwap(0, span, w.remote, w.operand, w.swap, qp.Signalled))
	default:
		succeed(p.t, p.rc.Post(&qp.Request{Op: w.op, Flags: qp.Signalled, Spans: []hca.Span{span}, Remote: w.remote, Immediate: uint32(w.operand)}))
	}
	p.rc.Ring()
}

func (p *ourPeer) wait() outcome {
	ctx, cancel := context.WithTimeout(p.t.Context(), peerLimit)
	defer cancel()
	done, err := p.rc.CQ().Wait(ctx)
	succeed(p.t, err)
	immediate, _ := done.Immediate()
	return outcome{done.Op(), done.Bytes, immediate}
}

// stockPeer is testdata/verbspeer.c, in a guest.
type stockPeer struct {
	t       *testing.T
	conn    net.Conn
	answers *bufio.Reader
	remote  hca.Remote
	posted  []cq.Op
}

// verbs gives each op its ibv_wr_opcode and its ibv_wc_opcode.
var verbs = map[cq.Op]struct{ request, completion int }{
	cq.OpWrite: {0, 1}, cq.OpWriteImmediate: {1, 1}, cq.OpSend: {2, 0}, cq.OpSendImmediate: {3, 0},
	cq.OpRead: {4, 2}, cq.OpCompareSwap: {5, 3}, cq.OpFetchAdd: {6, 4},
}

const verbsReceived, verbsReceivedWrite = 128, 129

func (p *stockPeer) say(data []byte, words ...any) {
	succeed(p.t, p.conn.SetDeadline(time.Now().Add(peerLimit)))
	_, err := p.conn.Write(append(fmt.Appendln(nil, words...), data...))
	succeed(p.t, err)
}

func (p *stockPeer) hear(into ...any) {
	_, err := fmt.Fscanln(p.answers, into...)
	succeed(p.t, err)
}

func (p *stockPeer) do(data []byte, words ...any) {
	p.say(data, words...)
	p.hear(new(string))
}

func (p *stockPeer) put(offset int, data []byte) { p.do(data, "put", offset, len(data)) }
func (p *stockPeer) recv(offset, length int)     { p.do(nil, "recv", offset, length) }
func (p *stockPeer) old(offset int) uint64       { return binary.NativeEndian.Uint64(p.get(offset, 8)) }
func (p *stockPeer) region() hca.Remote          { return p.remote }

func (p *stockPeer) get(offset, length int) []byte {
	p.say(nil, "get", offset, length)
	data := make([]byte, length)
	_, err := io.ReadFull(p.answers, data)
	succeed(p.t, err)
	return data
}

func (p *stockPeer) post(w work) {
	p.posted = append(p.posted, w.op)
	p.do(nil, "post", w.offset, w.length, verbs[w.op].request, uint64(w.remote.Address), uint32(w.remote.Key), w.operand, w.swap)
}

func (p *stockPeer) wait() (o outcome) {
	var status, opcode int
	p.say(nil, "wait")
	p.hear(&status, &opcode, &o.bytes, &o.immediate)
	switch {
	case status != 0:
		p.t.Fatalf("the stock side completed with ibv_wc_status %d", status)
	case opcode == verbsReceivedWrite:
		o.op = cq.OpRecvWrite
	case opcode == verbsReceived && o.immediate != 0:
		o.op = cq.OpRecvImmediate
	case opcode == verbsReceived:
		o.op = cq.OpRecv
	case len(p.posted) > 0 && opcode == verbs[p.posted[0]].completion:
		o, p.posted = outcome{op: p.posted[0]}, p.posted[1:]
	default:
		p.t.Fatalf("the stock side completed ibv_wc_opcode %d of %v", opcode, p.posted)
	}
	return o
}

// connectPeers joins a new queue pair on our port to one at an address of the guest's.
func connectPeers(t *testing.T, ours *port.Port, guest *rig.Guest, theirs qp.Address) (*ourPeer, *stockPeer) {
	t.Helper()
	rig.Need(t, "libibverbs-dev", "ibverbs-providers")
	rig.BuildC(t, "test/testdata/verbspeer.c", "-libverbs")
	tcpPort := guest.FreePort(t)
	process := guest.Start(t, fmt.Sprint("verbspeer ", tcpPort, " ", theirs.IP))
	process.Await(t, "listening")
	conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", rig.Tunnel(t, rig.Host(t), guest.Machine, tcpPort)))
	succeed(t, err)
	t.Cleanup(func() {
		if conn.Close(); !t.Failed() {
			process.Wait(t)
		}
	})
	succeed(t, conn.SetDeadline(time.Now().Add(peerLimit)))
	stock := &stockPeer{t: t, conn: conn, answers: bufio.NewReader(conn)}
	endpoint := qp.Endpoint{Address: theirs, Reads: 16}
	stock.hear(&endpoint.QPN, &endpoint.PSN, (*uint64)(&stock.remote.Address), (*uint32)(&stock.remote.Key))

	our := &ourPeer{t: t}
	our.memory, err = ours.Alloc(t.Context(), peerMemory, hca.RemoteRead|hca.RemoteWrite|hca.RemoteAtomic)
	succeed(t, err)
	our.rc, err = ours.NewRC(t.Context(), qp.Config{AckTimeout: 500 * time.Millisecond}) // a guest can be slow to answer
	succeed(t, err)
	own := our.rc.Endpoint()
	endpoint.MTU = own.MTU
	succeed(t, our.rc.Connect(t.Context(), endpoint))
	stock.do(nil, "connect", own.IP, own.QPN, own.PSN, own.MTU)
	return our, stock
}
