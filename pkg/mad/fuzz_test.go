package mad

import (
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"unicode/utf8"
)

// FuzzAgent feeds datagrams to an agent that has handlers, a request in flight and a transfer going out.
func FuzzAgent(f *testing.F) {
	for _, m := range []Message{
		{Class: ClassSubnetAdmin, Method: MethodGetTableResp, Attribute: 0x11, RecordSize: 112},
		{Class: ClassVendorFirst, Method: MethodSet, Segmented: true},
		{Class: ClassSubnet, Method: MethodGet, Addr: Addr{Route: Here().Via(1)}},
	} {
		var d Datagram
		m.Addr.LID = 2
		if _, err := m.encode(&d); err != nil {
			f.Fatal(err)
		}
		t := newTransfer(&d, make([]byte, 224))
		first, last, ack := t.segment(1), t.segment(2), d.answerRMPP(rmppHeader{kind: rmppAck, segment: 1, length: 9})
		f.Add(slices.Concat(d.MAD[:], first.MAD[:], last.MAD[:], ack.MAD[:]))
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		synctest.Test(t, func(t *testing.T) {
			near, _ := cable()
			a := NewAgent(near, NewTIDAllocator(Counter32, 0))
			defer a.Close()
			for _, class := range []Class{ClassVendorFirst, ClassSubnetDirected} {
				if _, err := a.Handle(class, func(m *Message) { _ = a.Send(context.Background(), echo(m)) }); err != nil {
					t.Fatal(err)
				}
			}
			go func() { _, _ = Records(context.Background(), NewClient(a, Options{}), new(NodeRecord), 0) }()
			for chunk := range slices.Chunk(stream, Size) {
				d := Datagram{Addr: Addr{LID: 2, QP: 1}}
				copy(d.MAD[:], chunk)
				synctest.Wait()
				near.inbox <- d
				in, out := d.MAD, d.MAD
				in.Arrive(1)
				out.Depart(1)
			}
			synctest.Wait()
			if err := a.Err(); err != nil {
				t.Fatal(err)
			}
		})
	})
}

func FuzzText(f *testing.F) {
	for _, seed := range []string{"0,1,17", " 0, 255", "0,0", "0X0002:C903", "a\"\\\x1b[2J\u009b\u202e\xff\U000e0001"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if route, err := ParseRoute(text); err == nil {
			if again, err := ParseRoute(route.String()); err != nil || again != route || route.Hops() > MaxHops {
				t.Errorf("route %v became %v, %v", route, again, err)
			}
		}
		var guid, again GUID
		if guid.UnmarshalText([]byte(text)) == nil && (again.UnmarshalText([]byte(guid.String())) != nil || again != guid) {
			t.Errorf("GUID %v became %v", guid, again)
		}
		encoded, err := json.Marshal(NodeDescription(text))
		var decoded string
		if err != nil || json.Unmarshal(encoded, &decoded) != nil || utf8.ValidString(text) && decoded != text {
			t.Errorf("%q became %s, %v", text, encoded, err)
		}
		if printed := string(encoded) + NodeDescription(text).String(); strings.ContainsFunc(printed, func(r rune) bool { return !strconv.IsPrint(r) }) {
			t.Errorf("%q is not printable", printed)
		}
	})
}
