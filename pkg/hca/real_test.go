package hca

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/mlx5/mlx5/internal/carddata"
	"github.com/mlx5/mlx5/internal/prm"
)

// These tests hold the driver against what Linux and real cards said to each other.

type recordedCommand struct {
	Seq             int
	Command, Note   string
	InLen           int `json:"in_len"`
	OutLen          int `json:"out_len"`
	In, Out         carddata.Hex
	EntryPosted     carddata.Hex   `json:"entry_posted"`
	EntryDone       carddata.Hex   `json:"entry_done"`
	InMailboxTails  []carddata.Hex `json:"in_mailbox_tails"`
	OutMailboxTails []carddata.Hex `json:"out_mailbox_tails"`
}

func recordedCommands(t *testing.T, file string) []recordedCommand {
	t.Helper()
	var recorded struct{ Commands []recordedCommand }
	carddata.Load(t, file, &recorded)
	return recorded.Commands
}

func TestRealQueueEntriesAndMailboxes(t *testing.T) {
	for _, c := range recordedCommands(t, "cx4lx-boot-commands.json") {
		input, output, token := binary.BigEndian.Uint64(c.EntryPosted[8:]), binary.BigEndian.Uint64(c.EntryPosted[48:]), c.EntryPosted[60]
		entry := make([]byte, 64)
		if encodeEntry(entry, c.In.Padded(c.InLen), input, c.OutLen, output, token); !bytes.Equal(entry, c.EntryPosted) {
			t.Errorf("%d %s:\n   ours %x\nLinux's %x", c.Seq, c.Command, entry, []byte(c.EntryPosted))
		}
		out := prm.CmdQueueEntry.CommandOutputInlineData.Bytes(c.EntryDone)
		if err := decodeVerdict(c.EntryDone, out, &CommandError{}); err != nil || !bytes.HasPrefix(c.Out.Padded(headerSize), out) {
			t.Errorf("%d %s: the reply starts %x: %v", c.Seq, c.Command, out, err)
		}
		compareChain(t, input, c.InLen, token, c.InMailboxTails)
		compareChain(t, output, c.OutLen, token, c.OutMailboxTails)
	}
}

func compareChain(t *testing.T, address uint64, size int, token uint8, tails []carddata.Hex) {
	t.Helper()
	var boxes chain
	for _, tail := range tails {
		boxes, address = append(boxes, mailbox{make([]byte, 576), address}), binary.BigEndian.Uint64(tail)
	}
	if boxes.write(nil, token); len(tails) > 0 && len(tails) != mailboxesFor(size) {
		t.Errorf("%d bytes take %d mailboxes, not %d", size, len(tails), mailboxesFor(size))
	}
	for i, box := range boxes {
		if i == len(boxes)-1 {
			clear(tails[i][:8]) // Linux reuses longer chains, so its last link may lead on
		}
		if !bytes.Equal(box.bytes[560:], tails[i]) {
			t.Errorf("mailbox %d ends %x, and Linux's %x", i, box.bytes[560:], []byte(tails[i]))
		}
	}
}

func TestRealCapabilities(t *testing.T) {
	commands := recordedCommands(t, "cx4lx-boot-commands.json")
	block := func(seq int) []byte { return commands[seq].Out.Padded(commands[seq].OutLen)[headerSize:] }
	ours := chooseGeneral(block(7), block(6))
	if linux := commands[8].In.Padded(4112)[headerSize:]; os.Getpagesize() == 4096 && !bytes.Equal(carddata.Hex(ours).Padded(4096), linux) {
		t.Errorf("SET_HCA_CAP:\n   ours %x\nLinux's %x", ours, linux[:len(ours)])
	}
	if chooseAtomic(block(16), block(17)) != nil || chooseRoCE(block(18), block(19)) != nil {
		t.Error("capabilities that this card does not offer were asked for")
	}
	caps, err := decodeCapabilities(block(12), block(16), block(18))
	caps.general, caps.roce = nil, nil
	want := Capabilities{
		RoCE: true, RC: true, UD: true, Atomics: true, MaskedAtomics: true, MaxQPs: 1 << 17, MaxQueueDepth: 1 << 15, MaxSRQDepth: 1 << 15,
		MaxCQDepth: 1 << 22, MaxReads: 16, MaxAddresses: 256, TerminatorKey: 0x100,
	}
	if err != nil || fmt.Sprint(caps) != fmt.Sprint(want) {
		t.Errorf("got %+v, %v", caps, err)
	}
	if boot, init := prm.QueryPagesOut.NumPages.Int(commands[3].Out), prm.QueryPagesOut.NumPages.Int(commands[9].Out); boot != 6 || init != 12868 {
		t.Errorf("firmware wanted %d and %d pages", boot, init)
	}
}

func TestRealRefusals(t *testing.T) {
	created := recordedCommands(t, "cx4-create-qp.json")
	if number := prm.AllocPDOut.PD.Get(created[0].Out); number != 0x40122 {
		t.Errorf("the queue pair's number is %#x", number)
	}
	err := decodeVerdict(make([]byte, 64), created[1].Out, &CommandError{Opcode: prm.CmdOpCreateQP})
	if want := "CREATE_QP (op_mod 0) failed: no such resource, or none left (status 0x5, syndrome 0x65b500): the card has no more queue pairs"; !Refused(err) ||
		!strings.HasPrefix(err.Error(), want) {
		t.Errorf("got %v", err)
	}
	var recorded struct {
		Syndromes []struct {
			Status   Status
			Syndrome string
		}
	}
	carddata.Load(t, "command-syndromes.json", &recorded)
	for _, s := range recorded.Syndromes {
		if _, known := statuses[s.Status]; !known || knownSyndromes[number(t, s.Syndrome)] == "" {
			t.Errorf("status %d with syndrome %s has no words", s.Status, s.Syndrome)
		}
	}
}

func number(t *testing.T, text string) uint32 {
	t.Helper()
	n, err := strconv.ParseUint(text, 0, 32)
	if err != nil {
		t.Fatal(err)
	}
	return uint32(n)
}

func TestRealHealthReports(t *testing.T) {
	var recorded struct {
		Buffers []struct {
			AssertVar           []string `json:"assert_var"`
			AssertExitPtr       string   `json:"assert_exit_ptr"`
			AssertCallra        string   `json:"assert_callra"`
			RawFWVer            string   `json:"raw_fw_ver"`
			HWID                string   `json:"hw_id"`
			ExtSynd             string   `json:"ext_synd"`
			IriscIndex          uint8    `json:"irisc_index"`
			Synd, RFR, Severity uint8
			Time                uint32
			Meaning             string
		}
	}
	carddata.Load(t, "health-buffers.json", &recorded)
	for _, r := range recorded.Buffers {
		want := Health{
			Syndrome: HealthSyndrome(r.Synd), ExtendedSyndrome: uint16(number(t, r.ExtSynd)), Severity: -1, Processor: r.IriscIndex, Time: r.Time,
			ExitAddress: number(t, r.AssertExitPtr), ReturnAddress: number(t, r.AssertCallra), FirmwareWord: number(t, r.RawFWVer), HardwareID: number(t, r.HWID),
		}
		for i, text := range r.AssertVar {
			want.Asserts[i] = number(t, text)
		}
		var flags uint8
		if r.Severity != 0 {
			flags, want.Severity = r.RFR<<7|1<<3|r.Severity, int(r.Severity)
		}
		// Laid out by struct health_buffer, which the driver's generated offsets do not come from.
		buffer, _ := binary.Append(nil, binary.BigEndian, want.Asserts)
		buffer, _ = binary.Append(buffer, binary.BigEndian,
			[]uint32{0, 0, want.ExitAddress, want.ReturnAddress, 0, want.Time, want.FirmwareWord, want.HardwareID})
		buffer = binary.BigEndian.AppendUint16(append(buffer, flags, 0, 0, 0, r.IriscIndex, r.Synd), want.ExtendedSyndrome)
		if got := decodeHealth(buffer); got != want || got.Fatal() || !strings.HasPrefix(r.Meaning, got.Syndrome.String()) {
			t.Errorf("got %+v, want %+v (%s)", got, want, r.Meaning)
		}
	}
	if gone := decodeHealth(bytes.Repeat([]byte{0xff}, 64)); !gone.Gone || !gone.Fatal() {
		t.Errorf("all ones read as %+v", gone)
	}
}

func TestFirmwareAtISSI0IsRefusedByName(t *testing.T) {
	var recorded struct {
		Fields []struct {
			Name    string
			Current uint64
		}
	}
	carddata.Load(t, "cx4lx-issi0-caps.json", &recorded)
	general := prm.CmdHCACap.New()
	for _, f := range prm.Fields(prm.CmdHCACap) {
		for _, r := range recorded.Fields {
			if r.Name == f.Name {
				f.Set(general, r.Current)
			}
		}
	}
	if _, err := decodeCapabilities(general, prm.AtomicCaps.New(), prm.RoCECap.New()); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v", err)
	}
}
