package stress

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/mlx5/mlx5/internal/porttest"
	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/emu"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
	"github.com/mlx5/mlx5/pkg/qp"
)

// life opens a card, makes and uses one of everything, closes it all, and returns every error on the way.
// It calls furnished between the calls that take ctx and those that close.
func life(ctx context.Context, card *emu.Card, timeout time.Duration, furnished func()) error {
	p, err := port.Config{Card: hca.Config{CommandTimeout: timeout}}.Attach(ctx, card.Lend())
	if err != nil {
		return err
	}
	made, err := furnish(ctx, p)
	furnished()
	errs := []error{err}
	for _, c := range slices.Backward(made) {
		errs = append(errs, c.Close())
	}
	errs = append(errs, p.Device().Err(), p.Close())
	if u := p.Device().Usage(); len(u.Objects) > 0 || u.Mappings != 0 || u.PinnedBytes != 0 || u.FirmwarePages != 0 {
		errs = append(errs, fmt.Errorf("%w: %+v", errLeak, u))
	}
	return errors.Join(errs...)
}

var errLeak = errors.New("the driver still holds something")

func furnish(ctx context.Context, p *port.Port) (made []io.Closer, err error) {
	var (
		shared *cq.Queue
		pool   *qp.SRQ
		a, b   *qp.RC
		ud     *qp.UD
	)
	keep := func(c io.Closer, err error) error {
		if err == nil {
			made = append(made, c)
		}
		return err
	}
	for _, step := range []func() error{
		func() error { return keep(p.Device().NewDomain(ctx)) },
		func() error { return keep(p.Alloc(ctx, 100, hca.RemoteWrite)) },
		func() error { return keep(p.Register(ctx, make([]byte, 100), hca.Local)) },
		func() error { shared, err = p.NewCQ(ctx, cq.Config{}); return keep(shared, err) },
		func() error { pool, err = p.NewSRQ(ctx, qp.SRQConfig{CQ: shared}); return keep(pool, err) },
		func() error { a, err = p.NewRC(ctx, qp.Config{}); return keep(a, err) },
		func() error { b, err = p.NewRC(ctx, qp.Config{CQ: shared, SRQ: pool}); return keep(b, err) },
		func() error { ud, err = p.NewUD(ctx, qp.Config{CQ: shared}); return keep(ud, err) },
		func() error { return a.Connect(ctx, b.Endpoint()) },
		func() error { return b.Connect(ctx, a.Endpoint()) },
		func() error { _, err := a.Reset(ctx); return err },
		func() error { _, err := ud.Reset(ctx); return err },
	} {
		if err := step(); err != nil {
			return made, err
		}
	}
	return made, nil
}

// turn names a command so that others which run beside it do not change the name.
type turn struct {
	name     string
	modifier uint16
	nth      int
	optional bool
}

// onEachTurn has f decide the fate of a card's commands.
func onEachTurn(card *emu.Card, f func(turn) emu.CommandFault) {
	seen := map[turn]int{}
	card.InterceptCommands(func(c emu.Command) emu.CommandFault {
		kind := turn{name: c.Name, modifier: binary.BigEndian.Uint16(c.In[6:])}
		seen[kind]++
		return f(turn{kind.name, kind.modifier, seen[kind], optional(c)})
	})
}

// optional reports whether the command raises the port, sets its MTU or turns RoCE off, which the driver goes on without.
func optional(c emu.Command) bool {
	switch c.Name {
	case "ACCESS_REG":
		id := prm.AccessRegisterIn.RegisterID.Get(c.In)
		return id == prm.RegPaos || id == prm.RegPmtu
	case "MODIFY_NIC_VPORT_CONTEXT":
		return prm.ModifyNICVportFieldSelect.RoCEEn.Bool(prm.ModifyNICVportContextIn.FieldSelect.Bytes(c.In)) &&
			!prm.NICVportContext.RoCEEn.Bool(c.In[prm.ModifyNICVportContextIn.NICVportContext.Offset/8:])
	}
	return false
}

// trial is one life of a card in which one command goes wrong.
type trial struct {
	profile string
	turn
}

var errNotReached = errors.New("the command did not come up")

// run returns the life's errors. It returns trouble for a leak, a violation, or a card that does not open again.
func (tr trial) run(ctx context.Context, timeout time.Duration, fault func(closing bool) emu.CommandFault) (outcome, trouble error) {
	card, err := emu.New(emu.Config{Profile: tr.profile})
	if err != nil {
		return nil, err
	}
	var reached, closing atomic.Bool
	onEachTurn(card, func(now turn) emu.CommandFault {
		if now != tr.turn {
			return emu.CommandFault{}
		}
		reached.Store(true)
		return fault(closing.Load())
	})
	outcome = life(ctx, card, timeout, func() {
		if closing.Store(true); ctx.Err() != nil {
			card.ResumeCommands()
		}
	})
	card.InterceptCommands(nil)
	if errors.Is(outcome, errLeak) || strings.Contains(fmt.Sprint(outcome), "emu: ") {
		trouble = outcome
	}
	p, err := port.Config{}.Attach(context.WithoutCancel(ctx), card.Lend())
	if err == nil {
		err = p.Close()
	}
	if trouble = errors.Join(trouble, err, card.Close()); trouble == nil && !reached.Load() {
		trouble = errNotReached
	}
	return outcome, trouble
}

// mayBeRefused reports whether the driver goes on without a command, as Linux does.
func (tr trial) mayBeRefused() bool {
	switch tr.name {
	case "SET_DRIVER_VERSION", "MODIFY_VPORT_STATE", "SET_L2_TABLE_ENTRY", "DELETE_L2_TABLE_ENTRY":
		return true
	case "MODIFY_NIC_VPORT_CONTEXT":
		return tr.optional || tr.nth == 2 || tr.nth == 1 && tr.profile != "vf" // the MTU, and a permanent address
	}
	return tr.optional
}

// lendsOnRequest reports whether the command answers firmware's event, so that its failure shows in the command that waits.
func (tr trial) lendsOnRequest() bool {
	return tr.name == "MANAGE_PAGES" && tr.modifier == 1 && tr.nth > 2
}

func (tr trial) refuse(ctx context.Context) error {
	outcome, trouble := tr.run(ctx, 0, func(bool) emu.CommandFault { return emu.CommandFault{Status: 0x01, Syndrome: 0xfa17ed} })
	switch text := fmt.Sprint(outcome); {
	case trouble != nil:
		return trouble
	case tr.mayBeRefused():
		return outcome
	case tr.lendsOnRequest() && (outcome == nil || hca.Refused(outcome)):
	case !errors.As(outcome, new(*hca.CommandError)) || !strings.Contains(text, fmt.Sprintf("%s (op_mod %d) failed: internal error (status 0x1, syndrome 0xfa17ed)", tr.name, tr.modifier)):
		return fmt.Errorf("the errors do not tell of the refusal: %s", text)
	}
	return nil
}

// stall tries longer timeouts if a busy machine makes another command miss a short one.
func (tr trial) stall(ctx context.Context) (err error) {
	for timeout := 250 * time.Millisecond; timeout < 20*time.Second; timeout *= 4 {
		start := time.Now()
		outcome, trouble := tr.run(ctx, timeout, func(bool) emu.CommandFault { return emu.CommandFault{Stall: true} })
		named := strings.Contains(fmt.Sprint(outcome), fmt.Sprintf("%s (op_mod %d): no status or syndrome", tr.name, tr.modifier))
		switch {
		case time.Since(start) > timeout+porttest.Patience/2:
			return fmt.Errorf("a timeout of %v took %v", timeout, time.Since(start))
		case errors.Is(trouble, errNotReached) && outcome != nil:
		case trouble != nil:
			return trouble
		case errors.Is(outcome, hca.ErrTimeout) && (named || tr.lendsOnRequest()):
			return nil
		}
		err = fmt.Errorf("the errors do not tell of the stall: %v", fmt.Sprint(outcome))
	}
	return err
}

// abandon has the caller give up on a command, and return, before firmware carries it out after all.
func (tr trial) abandon(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	start := time.Now()
	outcome, trouble := tr.run(ctx, porttest.Patience, func(closing bool) emu.CommandFault {
		cancel()
		return emu.CommandFault{Stall: !closing, Delay: 10 * time.Millisecond}
	})
	if time.Since(start) >= porttest.Patience {
		return fmt.Errorf("the caller waited for the command: %w", outcome)
	}
	if trouble == nil && outcome != nil && (!errors.Is(outcome, context.Canceled) || hca.Refused(outcome)) {
		return outcome
	}
	return trouble
}

func TestEachCommandGoesWrong(t *testing.T) {
	known := map[turn]bool{}
	for _, profile := range porttest.Sized([]string{"cx6dx"}, []string{"cx6dx", "ib"}, []string{"cx6dx", "cx4lx", "vf", "ib"}) {
		var turns []turn
		card := newCard(t, emu.Config{Profile: profile})
		onEachTurn(card, func(now turn) emu.CommandFault {
			// The other profiles add few commands, but for hundreds that read an InfiniBand port's tables.
			if profile == "cx6dx" || now.nth == 1 && !known[now] || porttest.Long() && profile != "ib" {
				known[now], turns = true, append(turns, now)
			}
			return emu.CommandFault{}
		})
		porttest.Check(t, life(t.Context(), card, 0, func() {}))
		card.InterceptCommands(nil)

		var (
			group  errgroup.Group
			missed atomic.Int32
		)
		group.SetLimit(8) // they mostly wait
		for i, at := range turns {
			if testing.Short() && i%16 != 5 {
				continue
			}
			tr := trial{profile, at}
			for how, try := range map[string]func(context.Context) error{"refused": tr.refuse, "stalled": tr.stall, "abandoned": tr.abandon} {
				group.Go(func() error {
					if err := try(t.Context()); errors.Is(err, errNotReached) {
						missed.Add(1) // how often the link is asked for depends on time
					} else if err != nil {
						t.Errorf("%+v %s: %v", tr, how, err)
					}
					return nil
				})
			}
		}
		porttest.Check(t, group.Wait())
		t.Logf("%s: %d commands, each refused, stalled and abandoned; in %d trials it did not come up", profile, len(turns), missed.Load())
		if profile == "cx6dx" && int(missed.Load()) > len(turns)/4 {
			t.Error("too many commands were not tried")
		}
	}
}

// A caller's deadline holds even while firmware takes its time, and what firmware then makes is undone.
func TestLateAnswer(t *testing.T) {
	card := newCard(t, emu.Config{})
	p := attach(t, card)
	porttest.Check(t, porttest.RC(t, p, qp.Config{}).Close())
	before := card.Stats().Objects
	for _, name := range []string{"CREATE_CQ", "CREATE_QP", "RST2INIT_QP"} {
		ctx, cancel := context.WithCancel(t.Context())
		card.InterceptCommands(func(c emu.Command) emu.CommandFault {
			if c.Name == name {
				cancel()
			}
			return emu.CommandFault{Stall: c.Name == name}
		})
		if _, err := p.NewRC(ctx, qp.Config{}); !errors.Is(err, context.Canceled) {
			t.Fatalf("with %s stalled: %v", name, err)
		}
		card.InterceptCommands(nil)
		card.ResumeCommands()
		eventually(t, "the abandoned queues are closed", func() bool {
			held := p.Device().Usage().Objects
			now := card.Stats().Objects
			return now["QP"] == before["QP"] && now["CQ"] == before["CQ"] && held["completion queue"] == before["CQ"]
		})
	}
	porttest.Check(t, p.Device().Err())
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > porttest.Patience {
			t.Fatal("waited in vain until ", what)
		}
	}
}
