package vfio

import (
	"errors"
	"reflect"
	"testing"
)

func TestParseName(t *testing.T) {
	t.Setenv(DeviceVariable, "")
	for text, want := range map[string]string{
		"":                                  "",
		"3B:00.2":                           "0000:3b:00.2",
		"\ufeff 0000:3b:00.2\r\n":           "0000:3b:00.2",
		"10000:1:0.0,":                      "10000:01:00.0",
		" EMU : CX4lx , LAN = /tmp/My Lan ": "emu:cx4lx,lan=/tmp/My Lan",
		"vlan=100,addr=fe80::1/64":          "addr=fe80::1/64,vlan=100",
	} {
		if name, err := ParseName(text); err != nil || name.String() != want {
			t.Errorf("ParseName(%q) = %q, %v; want %q", text, name, err, want)
		}
	}
	for _, text := range []string{
		"eth0", "mlx5_0", "3b:00", "3b:20.0", "3b:00.8", "../3b:00.0", "emu:", "emu:a:b", "emu lan=x",
		"emu,lan", "emu,lan=", "emu,=x", "emu,mtu=1,MTU=2", "mtu=9000,3b:00.0", "3b:00.0,3b:00.1",
	} {
		name, err := ParseName(text)
		if _, ok := errors.AsType[*NameError](err); !ok {
			t.Errorf("ParseName(%q) = %q, %v", text, name, err)
		}
	}
}

func TestParseNameFallsBackToVariable(t *testing.T) {
	t.Setenv(DeviceVariable, "emu:vf,mtu=9000,vlan=1")
	for text, want := range map[string]string{
		" ":       "emu:vf,mtu=9000,vlan=1",
		"vlan=2":  "emu:vf,mtu=9000,vlan=2",
		"3b:00.0": "0000:3b:00.0",
	} {
		if name, err := ParseName(text); err != nil || name.String() != want {
			t.Errorf("ParseName(%q) = %q, %v; want %q", text, name, err, want)
		}
	}
}

func FuzzParseName(f *testing.F) {
	f.Add("3B:00.2, addr=192.0.2.7/24")
	f.Add("emu:ib,lan=a=b")
	f.Fuzz(func(t *testing.T, text string) {
		name, err := parseName(text)
		if err != nil {
			return
		}
		if again, err := parseName(name.String()); err != nil || !reflect.DeepEqual(name, again) {
			t.Errorf("%q became %#v, then %#v, %v", text, name, again, err)
		}
	})
}
