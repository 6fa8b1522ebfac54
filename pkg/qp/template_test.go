package qp_test

import (
	"bytes"
	"errors"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"testing"

	"pgregory.net/rapid"

	pt "github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// Batches of every shape and size, across the rings' ends and into a full queue, move the right bytes.
//
//nolint:gocognit // one scenario, with a branch for each kind of request
func TestTemplatesAndBatchReceives(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	shared, err := p.NewCQ(t.Context(), cq.Config{})
	pt.Check(t, err)
	srq, err := p.NewSRQ(t.Context(), qp.SRQConfig{CQ: shared, Depth: 127})
	pt.Check(t, err)
	const stride, most = 128, 100
	from, to := pt.Alloc(t, p, stride*most, hca.RemoteRead), pt.Alloc(t, p, stride*most, hca.RemoteWrite)
	noise(5, from.Bytes())
	var senders, receivers [2]*qp.RC
	for i, config := range []qp.Config{{}, {SRQ: srq}} {
		senders[i], receivers[i] = pt.RC(t, p, qp.Config{SendDepth: 48}), pt.RC(t, p, config)
		pt.Connect(t, senders[i], receivers[i])
	}
	type receiver interface {
		RecvBatch(*hca.Region, int, []qp.Buffer) (int, error)
		RingRecv()
	}

	rapid.Check(t, func(rt *rapid.T) {
		side, inline := rapid.IntRange(0, 1).Draw(rt, "side"), rapid.Bool().Draw(rt, "inline")
		op := rapid.SampledFrom([]cq.Op{cq.OpSend, cq.OpWrite, cq.OpRead}).Draw(rt, "op")
		length := rapid.OneOf(rapid.IntRange(0, 100), rapid.SampledFrom([]int{8, 64})).Draw(rt, "length")
		q, batch := senders[side], make([]qp.Transfer, rapid.IntRange(1, most).Draw(rt, "requests"))
		template, err := q.NewTemplate(op, from, length, to.Remote())
		if op == cq.OpRead {
			template, err = q.NewTemplate(op, to, length, from.Remote())
		} else if inline {
			template, err = q.NewInlineTemplate(op, from.Bytes(), length, to.Remote())
		}
		pt.Check(t, err)

		clear(to.Bytes())
		want, buffers := make([]byte, stride*most), make([]qp.Buffer, len(batch))
		for i := range batch {
			source, target := (most-1-i)*stride+1, i*stride+3
			batch[i], buffers[i] = qp.Transfer{ID: uint64(i), Local: source, Remote: target}, qp.Buffer{ID: uint64(i), Offset: target}
			if op == cq.OpRead {
				batch[i].Local, batch[i].Remote = target, source
			}
			copy(want[target:], from.Bytes()[source:][:length])
		}
		if r := []receiver{receivers[0], srq}[side]; op == cq.OpSend {
			if n, err := r.RecvBatch(to, length, buffers); n != len(buffers) {
				rt.Fatal(n, err)
			}
			r.RingRecv()
		}
		for rest := batch; len(rest) > 0; {
			n, err := template.Post(rest, qp.Signalled)
			if n == 0 || n < len(rest) && !errors.Is(err, qp.ErrFull) {
				rt.Fatal(n, err)
			}
			q.Ring()
			card.Step()
			pt.Await(t, q.CQ(), rest[n-1].ID)
			rest = rest[n:]
		}
		if op == cq.OpSend {
			done := make([]cq.Completion, most+1)
			n, err := receivers[side].RecvCQ().Poll(done)
			for i, d := range done[:n] {
				if d.ID != uint64(i) || int(d.Bytes) != length || d.Op() != cq.OpRecv || d.Queue() != receivers[side].Number() {
					rt.Fatalf("completion %d is %+v", i, d)
				}
			}
			if n != len(batch) {
				rt.Fatal(n, err)
			}
		}
		if !bytes.Equal(to.Bytes(), want) {
			rt.Fatal("the data differs")
		}
	})
}

func TestBatchesStopAtTheFirstFault(t *testing.T) {
	p, card := pt.Open(t, emu.Config{Manual: true}, port.Config{})
	a, b := pt.Pair(t, p, qp.Config{RecvDepth: 4})
	r, brief := pt.Alloc(t, p, 64, hca.RemoteWrite), pt.Alloc(t, p, 64, hca.Local)
	spans, err1 := a.NewTemplate(cq.OpWrite, r, 8, r.Remote())
	inline, err2 := a.NewInlineTemplate(cq.OpWrite, r.Bytes(), 8, r.Remote())
	stale, err3 := a.NewTemplate(cq.OpWrite, brief, 8, r.Remote())
	pt.Check(t, errors.Join(err1, err2, err3, brief.Close()))
	expect := func(wantN int, want error) func(int, error) {
		return func(n int, err error) {
			t.Helper()
			if n != wantN || !errors.Is(err, want) {
				t.Errorf("got %d and %v, want %d and %v", n, err, wantN, want)
			}
		}
	}
	for _, bad := range []int{57, -1} {
		expect(1, hca.ErrOutOfRange)(spans.Post([]qp.Transfer{{Local: 56}, {Local: bad}, {}}, qp.Signalled))
		expect(1, hca.ErrOutOfRange)(inline.Post([]qp.Transfer{{Local: 56}, {Local: bad}, {}}, qp.Signalled))
		expect(1, hca.ErrOutOfRange)(b.RecvBatch(r, 8, []qp.Buffer{{Offset: 56}, {Offset: bad}}))
	}
	expect(0, hca.ErrStaleSpan)(stale.Post(make([]qp.Transfer, 2), 0))
	expect(0, hca.ErrOutOfRange)(b.RecvBatch(r, 65, make([]qp.Buffer, 1)))
	expect(2, qp.ErrFull)(b.RecvBatch(r, 8, make([]qp.Buffer, 3)))
	expect(0, nil)(spans.Post(nil, qp.Signalled))
	expect(1, nil)(spans.Post([]qp.Transfer{{ID: 7}}, qp.Signalled))
	a.Ring()
	card.Step()
	pt.Await(t, a.CQ(), 7)
	pt.Check(t, a.Close())
	expect(0, hca.ErrClosed)(spans.Post(make([]qp.Transfer, 1), 0))

	for want, err := range map[error]error{
		hca.ErrOutOfRange:   second(b.NewTemplate(cq.OpSend, r, 65, hca.Remote{})),
		qp.ErrBadRequest:    second(b.NewInlineTemplate(cq.OpRead, r.Bytes(), 8, r.Remote())),
		qp.ErrInlineTooLong: second(b.NewInlineTemplate(cq.OpSend, make([]byte, 1000), 1000, hca.Remote{})),
	} {
		if !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func second[T any](_ T, err error) error { return err }

// TestHotPathsAreInlined fails if a compiler stops inlining the posts and the poll, which would cost speed only.
func TestHotPathsAreInlined(t *testing.T) {
	if runtime.GOARCH != "amd64" || testing.Short() {
		t.Skip("it builds and reads code for amd64")
	}
	archive := filepath.Join(t.TempDir(), "laps.a")
	if out, err := exec.Command("go", "build", "-o", archive, "../../internal/laps").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	const laps = `laps\.(write8|writePage|fetchAdd|compareSwap|maskedAdd|send64|sendRandom|gather|datagram|pageBatches|emptyPoll)$`
	code, err := exec.Command("go", "tool", "objdump", "-s", laps, archive).Output()
	if err != nil || bytes.Count(code, []byte("TEXT ")) != 11 {
		t.Fatal("not all laps were disassembled: ", err)
	}
	allowed := regexp.MustCompile(`uar\.ring|\.post(Span|Inline|Atomic|Transfers|Words|Lines|Sends|Short|InParts)|nextRare|memmove|panic|morestack`)
	for _, line := range regexp.MustCompile(`(CALL|XCHG|LOCK).*`).FindAll(code, -1) {
		if !allowed.Match(line) {
			t.Errorf("on a hot path: %s", line)
		}
	}
}
