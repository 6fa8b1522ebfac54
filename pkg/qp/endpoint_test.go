package qp_test

import (
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
)

func roundTrip(t interface{ Fatal(...any) }, e qp.Endpoint) {
	text, err1 := e.MarshalText()
	binary, err2 := e.MarshalBinary()
	var fromText, fromTyped, fromBinary qp.Endpoint
	typed := "\ufeff " + strings.ReplaceAll(strings.ToUpper(string(text)), ",", " , ") + "\r\n"
	err3, err4, err5 := fromText.UnmarshalText(text), fromTyped.UnmarshalText([]byte(typed)), fromBinary.UnmarshalBinary(binary)
	if fromText != e || fromTyped != e || fromBinary != e {
		t.Fatal(e, " came back as ", fromText, fromTyped, fromBinary, err1, err2, err3, err4, err5)
	}
}

func TestEndpointRoundTrips(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		ip := rapid.SampledFrom([]string{"192.0.2.7", "fe80::1", "2001:db8::ff"}).Draw(t, "ip")
		roundTrip(t, qp.Endpoint{
			Address: qp.Address{IP: netip.MustParseAddr(ip), MAC: rapid.Make[hca.MAC]().Draw(t, "mac"), LID: rapid.Uint16().Draw(t, "lid")},
			QPN:     rapid.Uint32Max(1<<24-1).Draw(t, "qpn"), PSN: rapid.Uint32Max(1<<24-1).Draw(t, "psn"), QKey: rapid.Uint32().Draw(t, "qkey"),
			MTU: 256 << rapid.IntRange(0, 4).Draw(t, "mtu"), Reads: rapid.IntRange(0, 255).Draw(t, "reads"),
		})
	})
}

func TestMalformedEndpoints(t *testing.T) {
	for text, want := range map[string]string{
		"":                                    `cannot read ""`,
		"qpn=1,mtu=1024":                      "no address",
		"lid=1,mtu=1024":                      "no qpn",
		"lid=1,qpn=1,mtu=1500":                "1500 is not",
		"lid=1,qpn=16777216,mtu=1024":         `"qpn=16777216"`,
		"lid=1,qpn=1,qpn=2,mtu=1024":          `"qpn=2"`,
		"ip=192.0.2.256,qpn=1,mtu=1024":       `"ip=192.0.2.256"`,
		"lid=1,qpn=1,mtu=1024,colour=\x1b[0m": `"colour=\x1b[0m"`,
	} {
		if err := new(qp.Endpoint).UnmarshalText([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", text, err, want)
		}
	}
}

func FuzzEndpoint(f *testing.F) {
	valid := qp.Endpoint{Address: qp.Address{IP: netip.MustParseAddr("192.0.2.7"), LID: 3}, QPN: 9, PSN: 8, MTU: 1024, Reads: 16}
	binary, _ := valid.MarshalBinary()
	f.Add(binary)
	f.Add([]byte(valid.String()))
	f.Fuzz(func(t *testing.T, data []byte) {
		var e qp.Endpoint
		if e.UnmarshalText(data) == nil || e.UnmarshalBinary(data) == nil {
			roundTrip(t, e)
		}
	})
}
