//go:build linux

package emu

import (
	"errors"
	"math"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/vfio"
)

func TestNames(t *testing.T) {
	for name, words := range map[string]string{
		"emu": "", "EMU:CX4LX, loss = 1% ,seed=0x10,mac=02:00:00:00:00:01": "", "emu:vf,lan=" + t.TempDir() + "/new": "",
		"emu:cx9": "cx4lx, cx6dx", "emu,colour=red": "lan, loss", "emu,loss=lots": "share", "emu,loss=2": "between 0 and 1",
		"emu,loss=NaN": "between", "emu,mac=ff:ff:ff:ff:ff:ff": "unicast", "emu,seed=-1": "whole number", "emu,lan=/dev/null": "joining",
	} {
		device, err := vfio.Open(must(vfio.ParseName(name)))
		if err == nil {
			err = device.Close()
		}
		if (err == nil) != (words == "") || err != nil && !strings.Contains(err.Error(), words) {
			t.Errorf("%s: got %v, want %q", name, err, words)
		}
	}
}

func TestMappings(t *testing.T) {
	const page = 64 << 10
	card := must(New(Config{PageSize: page, MemlockLimit: 2 * page}))
	memory := must(pages.Map(pages.HugeSize, -1))
	defer func() { must(0, pages.Unmap(memory)) }()
	if err := card.MapDMA(page, memory[:page], vfio.ReadOnly); err != nil {
		t.Fatal(err)
	}
	for iova, want := range map[vfio.IOVA]error{
		page: syscall.EEXIST, 3*page + 4096: syscall.EINVAL, 0xfee00000: syscall.EINVAL, 1 << 39: syscall.EINVAL, math.MaxUint64 - page + 1: syscall.EINVAL,
	} {
		if err := card.MapDMA(iova, memory[:page], vfio.ReadWrite); !errors.Is(err, want) {
			t.Errorf("IOVA %#x: got %v, want %v", iova, err, want)
		}
	}
	if _, ok := errors.AsType[*vfio.MemlockError](card.MapDMA(4*page, memory[:2*page], vfio.ReadWrite)); !ok {
		t.Error("the memlock limit did not hold")
	}
	if card.UnmapDMA(page, 2*page) == nil || card.Peek(page+1, page) != nil || &card.Peek(page+1, 1)[0] != &memory[1] {
		t.Error("a mapping has the wrong bounds")
	}
	if err := card.Close(); err == nil || !strings.Contains(err.Error(), "1 DMA mappings") {
		t.Errorf("Close gave %v", err)
	}
	if card.Close() != nil || card.ReadRegister(0) != math.MaxUint32 || !errors.Is(card.Reset(), os.ErrClosed) {
		t.Error("a closed card is not like one that has gone")
	}
}

func TestCloseNamesWhatWasLeft(t *testing.T) {
	err := open(t, manual).card.Close()
	for _, words := range []string{"1 of PD", "1 of mkey", "firmware pages", "DMA mappings"} {
		if err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("%v does not mention %q", err, words)
		}
	}
}

func TestRegisterViolations(t *testing.T) {
	d := powerOn(t, manual)
	for words, misuse := range map[string]func(){
		"read of the doorbell":   func() { d.card.ReadRegister(0x18) },
		"misaligned":             func() { d.card.ReadRegister(2) },
		"write of 8 bytes":       func() { d.card.writeBAR(0x10, make([]byte, 8)) },
		"before the high one":    func() { d.card.WriteRegister(0x14, 0x1000) },
		"every function":         func() { d.card.WriteRegister(0x14, 7<<8) },
		"no allocated UAR":       func() { d.card.WriteRegister(0x10040, 0) },
		"not handed to firmware": func() { d.card.WriteRegister(0x18, 1<<5) },
		"which is no register":   func() { d.card.WriteRegister(0x1010, 0) },
	} {
		misuse()
		d.wantViolation(words)
	}
	d.check(d.card.WriteConfig(4, []byte{2}))
	d.card.mu.Lock()
	d.card.cutOff = false // as if it had never been on: taking it away only halts the card
	d.card.mu.Unlock()
	d.submit(0, message(prm.CmdOpEnableHCA, nil), 16)
	d.wantViolation("bus mastering off")
	d.check(d.card.Reset())
	d.card.WriteRegister(0x18, 1)
	d.wantViolation("initializing")
}

func TestDeliveryErrors(t *testing.T) {
	d := enable(t, manual)
	for status, tamper := range map[byte]func(entry []byte){
		0x10: func(e []byte) { e[0] = 6 },
		0x07: func(e []byte) { be.PutUint32(e[4:], 4) },
		0x08: func(e []byte) { be.PutUint32(e[0x38:], 0) },
		0x05: func(e []byte) { be.PutUint64(e[8:], d.chains[0]+576) },
		0x04: func([]byte) { be.PutUint64(d.at(d.chains[1]+560, 8), 0) },
		0x03: func([]byte) { d.at(d.chains[1]+1024, 576)[571] = 2 },
		0x02: func([]byte) { d.at(d.chains[1], 576)[573]++ },
	} {
		d.tamper = tamper
		entry := d.submit(0, message(prm.CmdOpNop, make([]byte, 600)), 600)
		if d.collect(entry); entry[0x3f]>>1 != status {
			t.Errorf("delivery status %#x, want %#x", entry[0x3f]>>1, status)
		}
		d.wantViolation("slot 0")
	}
}

func TestOrderOfBringUp(t *testing.T) {
	d := powerOn(t, manual)
	d.wantRefusal("ENABLE_HCA must come first", prm.CmdOpQueryISSI, nil)
	d.wantRefusal("reserved", prm.CmdOpEnableHCA, []byte{15: 1})
	d.wantRefusal("bytes of input", prm.CmdOpEnableHCA, make([]byte, 8))
	d.do(prm.CmdOpEnableHCA, nil)
	d.wantRefusal("no such command", 0x7777, make([]byte, 16))
	d.wantRefusal("eth_net_offloads", prm.CmdOpQueryHCACap, build(16, prm.NopIn.OpMod, capEthernet<<1))
	d.do(prm.CmdOpSetISSI, build(16, prm.SetISSIIn.CurrentISSI, 1))
	current := d.generalCaps(1)
	d.wantRefusal("boot pages", prm.CmdOpSetHCACap, setCapsIn(capGeneral, current))
	d.givePages(d.queryPages(1))
	before := d.queryPages(2)
	d.do(prm.CmdOpSetHCACap, setCapsIn(capGeneral, set(current, prm.CmdHCACap.LogMaxQP, 16)))
	d.givePages(before)
	d.wantRefusal("pages are missing", prm.CmdOpInitHCA, make([]byte, 16))
	d.wantRefusal("needs INIT_HCA", prm.CmdOpAllocPD, nil)
	d.givePages(d.queryPages(2))
	d.do(prm.CmdOpInitHCA, make([]byte, 16))
	d.wantRefusal("INIT_HCA", prm.CmdOpSetHCACap, setCapsIn(capGeneral, current))
	d.wantRefusal("TEARDOWN_HCA", prm.CmdOpDisableHCA, nil)
	d.do(prm.CmdOpTeardownHCA, nil)
	d.do(prm.CmdOpDisableHCA, nil)
	d.wantViolation("firmware held")
}

func TestCapabilityChanges(t *testing.T) {
	d := enable(t, Config{Profile: "cx4lx"})
	for words, block := range map[string][]byte{
		"above its maximum": set(d.generalCaps(1), prm.CmdHCACap.LogMaxQP, 24),
		"read-only":         set(d.generalCaps(1), prm.CmdHCACap.ReservedAt229, 0),
		"cmdif_checksum":    d.generalCaps(0),
	} {
		d.wantRefusal(words, prm.CmdOpSetHCACap, setCapsIn(capGeneral, block))
	}
	d.wantRefusal("above its maximum", prm.CmdOpSetHCACap, setCapsIn(capAtomic, build(4096, prm.AtomicCaps.AtomicReq8bEndiannessMode, 1)))
}

func (d *driver) reclaim(n int) int {
	in := message(prm.CmdOpManagePages, build(16, prm.NopIn.OpMod, 2, prm.ManagePagesIn.InputNumEntries, n))
	return prm.ManagePagesOut.OutputNumEntries.Int(d.collect(d.submit(0, in, 16+8*n)))
}

func TestFirmwareOwnsItsPages(t *testing.T) {
	d := enable(t, manual)
	page := d.alloc(cardPage)
	d.wantRefusal("bad page", prm.CmdOpManagePages, givePagesIn(words(8, page, page)))
	d.wantViolation("twice")
	d.wantRefusal("bad page", prm.CmdOpManagePages, givePagesIn(words(8, page+8)[:8]))
	d.wantViolation("misaligned")
	d.do(prm.CmdOpManagePages, givePagesIn(pageList(page, 1)))
	clear(d.at(page, cardPage))
	d.reclaim(1)
	d.wantViolation("changed")
	d.check(d.card.UnmapDMA(base, memorySize))
	d.wantViolation("unmapped")
}

func TestCreationWaitsForPages(t *testing.T) {
	d := open(t, manual)
	requests := d.newEQ(4, 1<<prm.EventTypePageRequest)
	_, in := d.qpIn()
	for _, give := range []bool{false, true} {
		creation := d.submit(1, message(prm.CmdOpCreateQP, in), 16)
		counts := []int{int(be.Uint32(requests.next()[36:])), int(be.Uint32(requests.next()[36:]))}
		if d.do(prm.CmdOpNop, nil); lastByte(creation)&1 == 0 {
			t.Fatal("the command did not wait")
		}
		want := byte(0)
		if give {
			d.givePages(counts[0])
			d.givePages(counts[1])
		} else {
			d.do(prm.CmdOpManagePages, nil)
			want = prm.CmdStatNoResErr
		}
		if status := d.collect(creation)[0]; status != want {
			t.Errorf("status %#x, want %#x", status, want)
		}
	}
	if n := d.reclaim(100); n != 0 {
		t.Errorf("firmware gave back %d pages that it needs", n)
	}
}

func TestCommandsOverlap(t *testing.T) {
	d := open(t, manual)
	events := d.newEQ(6, 1<<prm.EventTypeCmd)
	const latency = 30 * time.Millisecond
	d.card.mu.Lock()
	d.card.config.CommandLatency = latency
	d.card.mu.Unlock()
	start := time.Now()
	for slot := range 32 {
		d.submit(slot, message(prm.CmdOpNop, nil), 16)
	}
	var done uint32
	for range 32 {
		done |= be.Uint32(events.wantEvent(prm.EventTypeCmd)[32:])
	}
	if done != math.MaxUint32 || time.Since(start) < latency {
		t.Errorf("slots %#x were done after %v", done, time.Since(start))
	}
}

func TestVirtualFunction(t *testing.T) {
	if d := open(t, Config{Profile: "vf", MAC: net.HardwareAddr{2, 0, 0, 0, 0, 7}}); d.mac[5] != 7 {
		t.Errorf("MAC %x", d.mac)
	}
	d := open(t, Config{Profile: "vf"})
	if d.mac != [6]byte{} || d.card.Stats().FirmwarePages != 0 {
		t.Errorf("MAC %x and %d pages", d.mac, d.card.Stats().FirmwarePages)
	}
	d.wantRefusal("VF", prm.CmdOpAccessReg, registerIn(prm.RegHostEndianness, 0, make([]byte, 16)))
	d.wantRefusal("eswitch_manager", prm.CmdOpSetL2TableEntry, nil)
	d.wantRefusal("not offered", prm.CmdOpAccessReg, registerIn(0x1234, 1, make([]byte, 16)))
	if mtu := prm.PmtuReg.OperMTU.Get(d.accessRegister(prm.RegPmtu, 0, build(16, prm.PmtuReg.LocalPort, 1, prm.PmtuReg.AdminMTU, 9000))); mtu != 1522 {
		t.Errorf("a VF set the port's MTU to %d", mtu)
	}
}

func TestLinkFollowsTheAdminState(t *testing.T) {
	d := open(t, manual)
	events := d.newEQ(4, 1<<prm.EventTypePortChange)
	for _, step := range [][2]byte{{prm.PortDown, prm.PortChangeSubtypeDown}, {prm.PortUp, prm.PortChangeSubtypeActive}} {
		d.accessRegister(prm.RegPaos, 0, build(16, prm.PaosReg.LocalPort, 1, prm.PaosReg.Ase, 1, prm.PaosReg.AdminStatus, int(step[0])))
		if e := events.wantEvent(prm.EventTypePortChange); e[3] != step[1] || e[40]>>4 != 1 {
			t.Errorf("event %x, want subtype %d of port 1", e, step[1])
		}
	}
}

func TestFastTeardown(t *testing.T) {
	d := open(t, manual)
	d.do(prm.CmdOpTeardownHCA, build(16, prm.TeardownHCAIn.Profile, 2))
	d.card.WriteRegister(0x14, uint32(d.queue)|1<<8)
	if s := d.card.Stats(); d.card.ReadRegister(0x14)>>8&7 != 1 || s.FirmwarePages != 0 || len(s.Objects) != 0 {
		t.Errorf("after a fast teardown: %+v", s)
	}
}
