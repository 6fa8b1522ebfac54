package mad

import (
	"bytes"
	"cmp"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func TestSegmentsCrossBothWays(t *testing.T) {
	for seed, size := range []int{0, 1, 215, 216, 217, 432, 216 * 33, 216*33 + 1, 50_000, MaxUnsolicited} {
		synctest.Test(t, func(t *testing.T) {
			p := newPair(t, Options{Attempts: 20})
			percent := 3
			if size == MaxUnsolicited {
				percent = 0
			}
			p.near.fault, p.remote.fault = unreliable(uint64(seed), percent), unreliable(uint64(seed)+100, percent)
			served := 0
			p.serve(t, ClassVendorFirst, func(m *Message) *Message { served++; return echo(m) })
			request := question(ClassVendorFirst)
			request.Data, request.Segmented, request.OUI = make([]byte, size), true, 0x0002c9
			_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(request.Data)
			m, err := p.Do(t.Context(), request)
			if err != nil || !bytes.Equal(m.Data, request.Data) || m.OUI != request.OUI {
				t.Fatalf("%d bytes: %v", size, err)
			}
			time.Sleep(time.Minute)
			if synctest.Wait(); served != 1 || len(p.server.outbound) != 0 {
				t.Errorf("%d bytes: served %d times, %d transfers left", size, served, len(p.server.outbound))
			}
		})
	}
}

func (p *pair) serveNodes(t *testing.T, count int) (want []NodeRecord) {
	t.Helper()
	var table []byte
	for i := range count {
		want = append(want, NodeRecord{LID(i), NodeInfo{GUID: GUID(i) << 40}, "node"})
		table = append(append(table, Marshal(&want[i])...), 0, 0, 0, 0)
	}
	p.serve(t, ClassSubnetAdmin, func(m *Message) *Message {
		r := m.Response(0, table)
		r.RecordSize = 112
		return r
	})
	return want
}

func TestTables(t *testing.T) {
	for _, count := range []int{0, 1, 2, 25, 49151} {
		synctest.Test(t, func(t *testing.T) {
			p := newPair(t, Options{})
			want := p.serveNodes(t, count)
			if got, err := Records(t.Context(), p.Client, new(NodeRecord), 0); err != nil || !slices.Equal(got, want) {
				t.Errorf("%d records of %d: %v", len(got), count, err)
			}
		})
	}
}

func TestAStalledTableIsAskedForAgain(t *testing.T) {
	for _, senderAborts := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			p := newPair(t, Options{})
			var first TID
			p.remote.fault = func(d Datagram) []Datagram {
				first = cmp.Or(first, d.MAD.tid())
				if h := d.MAD.rmpp(); d.MAD.tid() == first && (h.segment == 3 || h.kind == rmppAbort && !senderAborts) {
					return nil
				}
				return []Datagram{d}
			}
			want := p.serveNodes(t, 20)
			if got, err := Records(t.Context(), p.Client, new(NodeRecord), 0); err != nil || !slices.Equal(got, want) {
				t.Errorf("%d records: %v", len(got), err)
			}
		})
	}
}

func TestBadTablesAreRefused(t *testing.T) {
	word := func(at int, v uint32) func(*MAD) { return func(m *MAD) { be.PutUint32(m[at:], v) } }
	for name, c := range map[string]struct {
		segment uint32
		spoil   func(*MAD)
		want    error
	}{
		"huge promise":    {1, word(offRMPPLength, 1<<31), ErrTooLarge},
		"short promise":   {1, word(offRMPPLength, 300), ErrMalformed},
		"long promise":    {1, word(offRMPPLength, 30000), ErrMalformed},
		"long last":       {6, word(offRMPPLength, 221), ErrMalformed},
		"short last":      {6, word(offRMPPLength, 19), ErrMalformed},
		"second first":    {2, func(m *MAD) { m[offRMPPFlags] |= rmppFirst }, ErrMalformed},
		"version":         {2, func(m *MAD) { m[offRMPPVersion] = 2 }, ErrMalformed},
		"tiny records":    {1, word(offRecordSize, 1<<16), ErrMalformed},
		"no record size":  {1, word(offRecordSize, 0), ErrMalformed},
		"partial record":  {1, word(offRecordSize, 15<<16), ErrMalformed},
		"not RMPP":        {1, word(offRMPPVersion, 0), ErrMalformed},
		"other attribute": {1, word(offAttribute, 0), ErrMalformed},
		"aborted":         {3, func(m *MAD) { m[offRMPPKind], m[offRMPPStatus] = rmppAbort, 127 }, ErrAborted},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := newPair(t, Options{})
			p.remote.fault = func(d Datagram) []Datagram {
				if d.MAD.rmpp().segment == c.segment {
					c.spoil(&d.MAD)
				}
				return []Datagram{d}
			}
			p.serveNodes(t, 10)
			if got, err := Records(t.Context(), p.Client, new(NodeRecord), 0); !errors.Is(err, c.want) {
				t.Errorf("%s: %d records, %v", name, len(got), err)
			}
		})
	}
}

func TestUnsolicitedTransfersAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPair(t, Options{})
		p.serve(t, ClassVendorFirst, echo)
		request := question(ClassVendorFirst)
		request.Data = make([]byte, MaxUnsolicited+1)
		p.near.fault = func(d Datagram) []Datagram { // a sender that does not say how much is coming
			if d.MAD.rmpp().flags&rmppFirst != 0 {
				be.PutUint32(d.MAD[offRMPPLength:], 0)
			}
			return []Datagram{d}
		}
		if _, err := p.Do(t.Context(), request); !errors.Is(err, ErrAborted) {
			t.Errorf("past the limit: %v", err)
		}

		var headers Datagram
		for tid := range TID(1000) { // beginnings without ends
			request.TID = tid
			if _, err := request.encode(&headers); err != nil {
				t.Fatal(err)
			}
			_ = p.near.Send(t.Context(), []Datagram{newTransfer(&headers, request.Data[:500]).segment(1)})
		}
		if synctest.Wait(); len(p.server.inbound) != maxAssembling {
			t.Errorf("%d transfers are held", len(p.server.inbound))
		}
		time.Sleep(inboundIdle + 1)
		request.Data = request.Data[:500]
		for range 2 * maxRemembered {
			if _, err := p.Do(t.Context(), request); err != nil {
				t.Fatalf("after the flood: %v", err)
			}
		}
		if synctest.Wait(); len(p.server.inbound) > maxRemembered {
			t.Errorf("%d transfers are remembered", len(p.server.inbound))
		}
	})
}
