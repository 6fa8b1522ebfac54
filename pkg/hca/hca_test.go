package hca_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"
	"pgregory.net/rapid"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/vfio"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func openCard(tb testing.TB, card emu.Config, config hca.Config) (*hca.Device, *emu.Card) {
	tb.Helper()
	c, err := emu.New(card)
	pt.Check(tb, err)
	d, err := hca.Open(tb.Context(), c, config)
	pt.Check(tb, err)
	tb.Cleanup(func() { pt.Check(tb, d.Close()) })
	return d, c
}

func newDomain(tb testing.TB, d *hca.Device) *hca.Domain {
	tb.Helper()
	domain, err := d.NewDomain(tb.Context())
	pt.Check(tb, err)
	return domain
}

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func TestOpenAndCloseLeaveNothing(t *testing.T) {
	for _, profile := range []string{"cx6dx", "cx4lx", "vf"} {
		for seed := range uint64(2) {
			d, card := openCard(t, emu.Config{Profile: profile, Seed: seed}, hca.Config{})
			if vf := profile == "vf"; d.Info().VF != vf || !d.MAC().Unicast() || vf && d.MAC()[0]&2 == 0 {
				t.Errorf("%s is %+v with the address %v", profile, d.Info(), d.MAC())
			}
			if _, err := newDomain(t, d).Alloc(t.Context(), 3<<20, hca.RemoteRead); err != nil {
				t.Fatal(err)
			}
			if ours, its := d.Usage(), card.Stats(); ours.FirmwarePages != its.FirmwarePages || ours.Mappings != its.Mappings || uint64(ours.PinnedBytes) != its.MappedBytes {
				t.Errorf("we count %+v, and the card %+v", ours, its)
			}
			pt.Check(t, d.Close())
			if u := d.Usage(); len(u.Objects)+u.Mappings+u.FirmwarePages != 0 || u.PinnedBytes != 0 {
				t.Errorf("%s still holds %+v", profile, u)
			}
			if _, err := d.NewDomain(t.Context()); !errors.Is(err, hca.ErrClosed) || !errors.Is(d.Err(), os.ErrClosed) {
				t.Errorf("after closing: %v, %v", err, d.Err())
			}
		}
	}
}

func TestTraceShowsLinuxsOrder(t *testing.T) {
	var trace bytes.Buffer
	d, _ := openCard(t, emu.Config{Profile: "cx4lx"}, hca.Config{Trace: &trace})
	_, refused := d.Exec(t.Context(), hca.NewCommand(0x7777, 5, 16), 16)
	pt.Check(t, d.Close())
	var names []string
	for line := range strings.Lines(trace.String()) {
		var r hca.TraceRecord
		pt.Check(t, json.Unmarshal([]byte(line), &r))
		if names = append(names, r.Command); (r.Error != "") != (r.Command == "command 0x7777") || r.Error != "" && r.Error != refused.Error() {
			t.Errorf("recorded: %+v", r)
		}
	}
	got := strings.Join(slices.Compact(names), " ")
	const start = "ENABLE_HCA QUERY_ISSI SET_ISSI QUERY_PAGES MANAGE_PAGES ACCESS_REG QUERY_HCA_CAP SET_HCA_CAP QUERY_HCA_CAP " +
		"QUERY_PAGES MANAGE_PAGES INIT_HCA QUERY_HCA_CAP QUERY_ADAPTER ALLOC_UAR CREATE_EQ "
	if !strings.HasPrefix(got, start) || !strings.HasSuffix(got, "DESTROY_EQ DEALLOC_UAR TEARDOWN_HCA MANAGE_PAGES DISABLE_HCA") {
		t.Error(got)
	}
	if e, _ := errors.AsType[*hca.CommandError](refused); e == nil || e.Opcode != 0x7777 || e.Modifier != 5 || e.Status != prm.CmdStatBadOpErr {
		t.Errorf("an unknown command: %v", refused)
	}
}

// More commands than there are slots, which the card finishes in any order, each get their own reply.
func TestConcurrentCommands(t *testing.T) {
	d, card := openCard(t, emu.Config{Profile: "vf", CommandLatency: time.Millisecond}, hca.Config{})
	var group errgroup.Group
	for range 100 {
		group.Go(func() error {
			block, err := d.QueryCapabilities(t.Context(), prm.CapGeneral, true)
			if err == nil && !bytes.Equal(block, d.Capabilities().General()) {
				return errors.New("a reply differs")
			}
			return err
		})
	}
	pt.Check(t, group.Wait())
	if len(card.Violations()) > 0 {
		t.Error(card.Violations())
	}
}

func TestLockedMemoryLimit(t *testing.T) {
	card, err := emu.New(emu.Config{MemlockLimit: 8 << 20})
	pt.Check(t, err)
	if _, err = hca.Open(t.Context(), card, hca.Config{}); !is[*vfio.MemlockError](err) || card.Stats().Mappings != 0 || card.Violations() != nil {
		t.Errorf("got %v, with %+v and %v", err, card.Stats(), card.Violations())
	}

	d, _ := openCard(t, emu.Config{Profile: "vf", MemlockLimit: 32 << 20}, hca.Config{})
	domain, before := newDomain(t, d), d.Usage()
	_, err1 := domain.Alloc(t.Context(), 64<<20, hca.Local)
	_, err2 := domain.Register(t.Context(), make([]byte, 64<<20), hca.Local)
	if !is[*vfio.MemlockError](err1) || !is[*vfio.MemlockError](err2) || d.Usage().PinnedBytes != before.PinnedBytes {
		t.Errorf("got %v and %v, with %+v", err1, err2, d.Usage())
	}
}

func TestRegions(t *testing.T) {
	d, _ := openCard(t, emu.Config{Profile: "vf"}, hca.Config{})
	domain := newDomain(t, d)
	_, empty := domain.Alloc(t.Context(), 0, hca.Local)
	_, negative := domain.Alloc(t.Context(), -1, hca.Local)
	_, none := domain.Register(t.Context(), nil, hca.Local)
	_, strange := domain.Alloc(t.Context(), 1, 0x80)
	for _, err := range []error{empty, negative, none, strange} {
		if !is[*hca.LimitError](err) {
			t.Errorf("got %v", err)
		}
	}

	r, err := domain.Alloc(t.Context(), 100, hca.Local)
	pt.Check(t, err)
	held := r.Bytes()
	if len(held) != 100 || cap(held) != 100 || slices.Max(held) != 0 {
		t.Errorf("new memory has length %d, capacity %d and bytes %v", len(held), cap(held), held)
	}
	rapid.Check(t, func(t *rapid.T) {
		near := rapid.OneOf(rapid.IntRange(-2, 102), rapid.Int())
		offset, length := near.Draw(t, "offset"), near.Draw(t, "length")
		inside := offset >= 0 && length >= 0 && offset <= 100 && length <= 100-offset
		if s := r.Span(offset, length); inside && (s.Check(domain.Tag()) != nil || s.Len() != length) || !inside && !errors.Is(s.Check(domain.Tag()), hca.ErrOutOfRange) {
			t.Fatal(s.Len(), s.Check(domain.Tag()))
		}
	})

	held[0] = 1
	pt.Check(t, domain.Close())
	pt.Check(t, r.Close())
	next, err := newDomain(t, d).Alloc(t.Context(), 100, hca.Local)
	pt.Check(t, err)
	if held[1] = 2; held[0] != 0 || next.Bytes()[1] != 0 {
		t.Error("a closed region kept its pages, or shares them with a new one")
	}
	if _, err := domain.Alloc(t.Context(), 1, hca.Local); !errors.Is(err, hca.ErrClosed) {
		t.Errorf("a region in a closed domain: %v", err)
	}
}

func TestAddressesAndMTU(t *testing.T) {
	d, _ := openCard(t, emu.Config{}, hca.Config{})
	var last *hca.Address
	for i := range d.Capabilities().MaxAddresses {
		a, err := d.AddAddress(t.Context(), netip.AddrFrom4([4]byte{192, 0, 2, byte(i)}), uint16(i))
		if pt.Check(t, err); int(a.Index) != i {
			t.Fatalf("address %d has the index %d", i, a.Index)
		}
		last = a
	}
	ip := netip.MustParseAddr("2001:db8::1")
	if _, err := d.AddAddress(t.Context(), ip, 0); !is[*hca.LimitError](err) {
		t.Errorf("one address too many: %v", err)
	}
	pt.Check(t, errors.Join(last.Close(), last.Close()))
	if a, err := d.AddAddress(t.Context(), ip, 0); err != nil || a.Index != last.Index {
		t.Errorf("a freed entry: %v, %v", a, err)
	}
	if _, err := d.AddAddress(t.Context(), netip.MustParseAddr("224.0.0.1"), 0); !is[*hca.FormatError](err) {
		t.Errorf("a multicast address: %v", err)
	}
	pt.Check(t, d.SetMTU(t.Context(), 9000))
	for _, mtu := range []int{0, 575, 20000} {
		if err := d.SetMTU(t.Context(), mtu); !is[*hca.LimitError](err) || d.MTU() != 9000 {
			t.Errorf("an MTU of %d: %v", mtu, err)
		}
	}
}

func FuzzRemote(f *testing.F) {
	f.Add([]byte(" 4000C1A0F000/17fe42\r\n"))
	f.Add([]byte("twelve bytes"))
	f.Fuzz(func(t *testing.T, data []byte) {
		var r, fromText, fromBinary hca.Remote
		if err := r.UnmarshalText(data); err != nil && r.UnmarshalBinary(data) != nil {
			return
		}
		text, _ := r.MarshalText()
		binary, _ := r.MarshalBinary()
		if errors.Join(fromText.UnmarshalText(text), fromBinary.UnmarshalBinary(binary)) != nil || fromText != r || fromBinary != r {
			t.Fatal(r, fromText, fromBinary)
		}
	})
}
