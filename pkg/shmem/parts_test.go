package shmem

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/mlx5/mlx5/pkg/vfio"
)

func TestAllocator(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const lines = 64
		a, used := newAllocator(lines*alignment), []byte(strings.Repeat(".", lines))
		mark := func(offset, size int, with string) {
			copy(used[offset/alignment:], strings.Repeat(with, size/alignment))
		}
		t.Repeat(map[string]func(*rapid.T){
			"take": func(t *rapid.T) {
				size := rapid.IntRange(1, 20*alignment).Draw(t, "size")
				want := strings.Index(string(used), strings.Repeat(".", aligned(size)/alignment))
				if offset, ok := a.take(size); ok != (want >= 0) || ok && offset != want*alignment {
					t.Fatalf("got %d, %v in %s", offset, ok, used)
				} else if ok {
					mark(offset, aligned(size), "#")
				}
			},
			"give": func(t *rapid.T) {
				if len(a.taken) > 0 {
					offset := rapid.SampledFrom(slices.Sorted(maps.Keys(a.taken))).Draw(t, "offset")
					mark(offset, a.taken[offset], ".")
					a.give(offset)
				}
			},
		})
	})
}

func TestMailboxLayout(t *testing.T) {
	var m mailbox
	if base := addressOf(&m); addressOf(&m.taken)-base != takenOffset || addressOf(&m.slots)-base != slotsOffset ||
		sizeOf[mailbox]() != mailboxSize || sizeOf[notice]() != noticeSize {
		t.Error("the offsets that senders use are not those of the struct")
	}
}

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int{
		"4096": 4096, "20m": 20 << 20, "1.5G": 3 << 29, ".5k": 512, "3.1M": 3250586, "64 MiB": 64 << 20, "2kB": 2048,
		"": 0, "0": 0, "-1": 0, "1e3": 0, "M": 0, "1,5G": 0, "99999T": 0,
	} {
		if got, ok := parseSize(text); got != want || ok != (want != 0) {
			t.Errorf("%q gave %d, %v", text, got, ok)
		}
	}
}

func TestDeviceByLocalRank(t *testing.T) {
	t.Setenv(vfio.DeviceVariable, "")
	for list, want := range map[string]string{
		"":                       "",
		"vlan=5":                 "vlan=5",
		"emu,lan=/a":             "emu,lan=/a",
		"3b:00.2, 3B:00.3,":      "0000:3b:00.3",
		"3b:00.2\r\n3b:00.3\r\n": "0000:3b:00.3",
		"vlan=5,3b:00.2,addr=192.0.2.1/24,3b:00.3,addr=192.0.2.2/24": "0000:3b:00.3,addr=192.0.2.2/24,vlan=5",
	} {
		text, err := pickDevice(splitDevices(list), 1)
		if name, bad := vfio.ParseName(text); err != nil || bad != nil || name.String() != want {
			t.Errorf("%q gave %q, %v, %v", list, text, err, bad)
		}
	}
	if name, err := pickDevice(splitDevices("3b:00.2,3b:00.3"), 2); err == nil {
		t.Errorf("a third PE got %q", name)
	}
}

func FuzzParsers(f *testing.F) {
	f.Add("1.5G")
	f.Add("fe8000000000000000000000000000010200000000010000c350")
	f.Add(string(secret("another").seal(newGreeting(hello, 0, 0))))
	f.Fuzz(func(t *testing.T, text string) {
		if size, ok := parseSize(text); ok && (size < 1 || size > maxHeapSize) {
			t.Errorf("the size %d", size)
		}
		if address, err := parseAddress(text); err == nil && formatAddress(address) != strings.ToLower(text) {
			t.Errorf("the address %v", address)
		}
		if secret("ours").open([]byte(text), new(greeting)) == nil || len(splitDevices(text)) == 0 {
			t.Error("a greeting without the secret, or no device")
		}
	})
}
