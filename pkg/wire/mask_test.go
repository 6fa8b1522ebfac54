package wire

import (
	"net/netip"
	"testing"
)

func TestICRCIgnoresWhatSwitchesChange(t *testing.T) {
	for _, address := range []string{"192.0.2.1", "2001:db8::1"} {
		var p RoCE
		p.Src, p.Dst = netip.MustParseAddr(address), netip.MustParseAddr(address)
		plain := p.Append(nil)
		p.TrafficClass, p.FlowLabel, p.HopLimit = 0x6a, 0x835f1, 64
		if marked := p.Append(nil); string(marked[len(marked)-ICRCSize:]) != string(plain[len(plain)-ICRCSize:]) {
			t.Errorf("%s: the ICRC depends on the traffic class, flow label or hop limit", address)
		}
	}
}
