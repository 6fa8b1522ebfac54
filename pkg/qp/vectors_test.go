package qp

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"unsafe"

	"github.com/mlx5/mlx5/internal/be"
	"github.com/mlx5/mlx5/internal/carddata"
	"github.com/mlx5/mlx5/internal/inflight"
	"github.com/mlx5/mlx5/internal/mmio"
	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/uar"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// vector is what stock libmlx5 wrote for some requests. The file's "fields" explain each part.
type vector struct {
	Name  string
	Queue struct {
		Type            string
		QPN             uint32
		Slots           int
		SlotBytes       int    `json:"slot_bytes"`
		ProducerIndex   uint32 `json:"producer_index"`
		MinInlineHeader int    `json:"min_inline_header"`
	}
	Requests       []vectorRequest
	DoorbellRecord carddata.Hex `json:"doorbell_record"`
	Doorbell       carddata.Hex
}

type vectorRequest struct {
	Op                 string
	Flags              []string
	Immediate          uint32
	InvalidateRkey     hca.RemoteKey `json:"invalidate_rkey"`
	RemoteAddr         hexNumber     `json:"remote_addr"`
	Rkey               hca.RemoteKey
	Compare, Swap, Add hexNumber
	RemoteQPN          uint32 `json:"remote_qpn"`
	QKey               uint32
	Address            struct {
		Link         string
		SL           uint8
		DLID         uint16
		SrcPathBits  uint8 `json:"src_path_bits"`
		DMAC, DGID   carddata.Hex
		SGIDIndex    uint8  `json:"sgid_index"`
		FlowLabel    uint32 `json:"flow_label"`
		HopLimit     uint8  `json:"hop_limit"`
		TrafficClass uint8  `json:"traffic_class"`
	}
	SGEs []struct {
		Length, LKey uint32
		Addr         hexNumber
		Data         carddata.Hex
		FirstBytes   carddata.Hex `json:"first_bytes"`
	}
	RingOffset int `json:"ring_offset"`
	WQE        carddata.Hex
	Unwritten  [][2]int
}

type hexNumber uint64

func (n *hexNumber) UnmarshalText(text []byte) error {
	v, err := strconv.ParseUint(string(text), 0, 64)
	*n = hexNumber(v)
	return err
}

const vectorTag hca.Tag = 1000

// forgeSpan makes a span of memory that exists only in a vector.
func forgeSpan(address uint64, length, key uint32) hca.Span {
	if length == 0 {
		return hca.Span{}
	}
	words := [3]uint64{be.Pair(be.Swap32(length), be.Swap32(key)), be.Swap64(address), uint64(vectorTag)}
	return *(*hca.Span)(unsafe.Pointer(&words))
}

func (r *vectorRequest) request() *Request {
	ops := map[string]cq.Op{
		"send": cq.OpSend, "send_imm": cq.OpSendImmediate, "send_invalidate": cq.OpSendInvalidate, "write": cq.OpWrite,
		"write_imm": cq.OpWriteImmediate, "read": cq.OpRead, "compare_swap": cq.OpCompareSwap, "fetch_add": cq.OpFetchAdd,
	}
	request := &Request{
		Op: ops[r.Op], Immediate: r.Immediate, Invalidate: r.InvalidateRkey,
		Remote: hca.Remote{Address: hca.RemoteAddress(r.RemoteAddr), Key: r.Rkey},
	}
	for _, flag := range r.Flags {
		request.Flags |= map[string]Flags{"signalled": Signalled, "solicited": Solicited, "fence": Fence}[flag]
	}
	for _, sge := range r.SGEs {
		if sge.Addr == 0 {
			request.Inline = append(request.Inline, sge.Data...)
		} else {
			request.Spans = append(request.Spans, forgeSpan(uint64(sge.Addr), sge.Length, sge.LKey))
		}
	}
	return request
}

// stage is a queue's memory, with no card behind it.
type stage struct {
	ring, record, registers []byte
	page                    *uar.Page
}

func (s *stage) openSends(q *sendQueue, v *vector) {
	q.flight, q.tag = &inflight.Queue{}, vectorTag
	q.sends.Init(s.ring, v.Queue.Slots-inflight.MaxBlocks)
	q.sends.Doorbell.Bind(s.page, mmio.Word32(s.record, 0))
	q.sends.Rewind(v.Queue.QPN, v.Queue.ProducerIndex)
	q.gate.open(vectorTag)
}

// replayers post a vector's requests, by the type of its queue. With direct they use
// the call made for each request, and otherwise the general one.
var replayers = map[string]func(v *vector, s *stage, direct bool) error{"rc": replayRC, "ud": replayUD, "rc_recv": replayReceives}

func replayRC(v *vector, s *stage, direct bool) error {
	q := &RC{}
	q.caps = &hca.Capabilities{Atomics: true}
	s.openSends(&q.sendQueue, v)
	q.atomics.shut() // which sends atomics the long way round
	if direct {
		q.atomics.open(vectorTag)
	}
	defer q.Ring()
	for _, given := range v.Requests {
		var err error
		switch r := given.request(); {
		case r.Op == cq.OpFetchAdd:
			err = q.FetchAdd(0, r.Spans[0], r.Remote, uint64(given.Add), r.Flags)
		case r.Op == cq.OpCompareSwap:
			err = q.CompareSwap(0, r.Spans[0], r.Remote, uint64(given.Compare), uint64(given.Swap), r.Flags)
		case direct:
			err = postDirectly(q, r)
		default:
			err = q.Post(r)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func postDirectly(q *RC, r *Request) error {
	switch spans := len(r.Spans); {
	case r.Op == cq.OpSend && spans == 0:
		return q.SendInline(r.ID, r.Inline, r.Flags)
	case r.Op == cq.OpWrite && spans == 0:
		return q.WriteInline(r.ID, r.Inline, r.Remote, r.Flags)
	case r.Op == cq.OpSend && spans == 1:
		return q.Send(r.ID, r.Spans[0], r.Flags)
	case r.Op == cq.OpWrite && spans == 1:
		return q.Write(r.ID, r.Spans[0], r.Remote, r.Flags)
	case r.Op == cq.OpRead && spans == 1:
		return q.Read(r.ID, r.Spans[0], r.Remote, r.Flags)
	case r.Op == cq.OpSend:
		return q.SendList(r.ID, r.Spans, r.Flags)
	case r.Op == cq.OpWrite:
		return q.WriteList(r.ID, r.Spans, r.Remote, r.Flags)
	case r.Op == cq.OpRead:
		return q.ReadList(r.ID, r.Spans, r.Remote, r.Flags)
	}
	return q.Post(r)
}

func replayUD(v *vector, s *stage, direct bool) error {
	q := &UD{}
	s.openSends(&q.sendQueue, v)
	defer q.Ring()
	for _, given := range v.Requests {
		a, r := given.Address, given.request()
		q.caps = &hca.Capabilities{InfiniBand: a.Link == "infiniband"}
		peer := Endpoint{Address: Address{LID: a.DLID}, QPN: given.RemoteQPN, QKey: given.QKey, MTU: maxMTU}
		peer.IP, _ = netip.AddrFromSlice(a.DGID)
		copy(peer.MAC[:], a.DMAC)
		var err error
		r.To, err = q.DestinationPath(peer, Path{
			To: peer.Address, SourceIndex: a.SGIDIndex, SourceBits: a.SrcPathBits, MTU: maxMTU, HopLimit: a.HopLimit, FlowLabel: a.FlowLabel,
			Class: TrafficClass{DSCP: a.TrafficClass >> 2, ECN: ECN(a.TrafficClass & 3), Priority: a.SL},
		})
		if err != nil {
			return err
		}
		r.To.mtu = hca.MaxMessage // libmlx5 leaves it to the card to refuse a long datagram
		if direct && r.Op == cq.OpSend && len(r.Spans) == 1 {
			err = q.Send(0, r.Spans[0], r.To, r.Flags)
		} else {
			err = q.Post(r)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func replayReceives(v *vector, s *stage, direct bool) error {
	q := &RC{}
	q.setUp(&inflight.Queue{}, vectorTag, v.Queue.SlotBytes/inflight.SegmentSize, 0x100)
	q.receives.Init(s.ring, v.Queue.SlotBytes, v.Queue.Slots, false)
	q.record, q.receives.Posted, q.receives.Done = mmio.Word32(s.record, 0), v.Queue.ProducerIndex, v.Queue.ProducerIndex
	q.openReceives()
	defer q.RingRecv()
	for _, given := range v.Requests {
		var err error
		if spans := given.request().Spans; direct && len(spans) == 1 {
			err = q.Recv(0, spans[0])
		} else {
			err = q.RecvList(0, spans)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// TestVectors replays testdata/libmlx5-wqe-vectors.json, or the file named in MLX5_WQE_VECTORS.
func TestVectors(t *testing.T) {
	text, err := os.ReadFile(cmp.Or(os.Getenv("MLX5_WQE_VECTORS"), "../../testdata/libmlx5-wqe-vectors.json"))
	if err != nil {
		t.Fatal(err)
	}
	var file struct{ Vectors []vector }
	if err := json.Unmarshal(text, &file); err != nil || len(file.Vectors) == 0 {
		t.Fatal("no vectors: ", err)
	}
	registers, err := pages.Map(os.Getpagesize(), -1)
	if err != nil {
		t.Fatal(err)
	}
	page := uar.New(1, vfio.NewWindow(registers), 0)
	for i, v := range file.Vectors {
		t.Run(fmt.Sprint(i, "_", strings.ReplaceAll(v.Name, ",", "")), func(t *testing.T) {
			replay := replayers[v.Queue.Type]
			if replay == nil {
				t.Skipf("no queue of type %s", v.Queue.Type)
			}
			for _, direct := range []bool{false, true} {
				// A ring full of ones shows up any byte that we fail to write.
				s := &stage{bytes.Repeat([]byte{0xff}, v.Queue.Slots*v.Queue.SlotBytes), make([]byte, 4), registers, page}
				clear(registers)
				if err := replay(&v, s, direct); err != nil {
					t.Fatal(err)
				}
				s.compare(t, &v)
			}
		})
	}
}

func (s *stage) compare(t *testing.T, v *vector) {
	t.Helper()
	for i, r := range v.Requests {
		got := append(bytes.Clone(s.ring[r.RingOffset:]), s.ring...)[:len(r.WQE)]
		for _, gap := range r.Unwritten {
			clear(got[gap[0]:gap[1]])
		}
		if !bytes.Equal(got, r.WQE) {
			t.Errorf("request %d:\n     ours %x\nlibmlx5's %x", i, got, []byte(r.WQE))
		}
	}
	if !bytes.Equal(s.record, v.DoorbellRecord) {
		t.Errorf("the doorbell record is %x, and libmlx5's %x", s.record, []byte(v.DoorbellRecord))
	}
	want := make([]byte, len(s.registers))
	if copy(want[0x800:], v.Doorbell); !bytes.Equal(s.registers, want) {
		t.Errorf("the UAR holds %x at 0x800, and libmlx5's only %x", s.registers[0x800:0x808], []byte(v.Doorbell))
	}
}
