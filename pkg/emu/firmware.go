package emu

import (
	"cmp"
	"encoding/binary"
	"slices"
	"time"

	"github.com/mlx5/mlx5/internal/prm"
)

// A phase is how far bring-up has come.
type phase int

const (
	disabled phase = iota
	enabled
	running
	tornDown
	tearingDownFast
)

// firmware is the state that a reset forgets.
type firmware struct {
	readyAt          time.Duration // when the initializing bit clears
	commandQueue     uint64
	queueHighWritten bool
	queueSet         bool
	interfaceState   uint32
	busySlots        uint32
	pending          []*command

	phase     phase
	issi      uint64
	caps      map[int][]byte   // the current ones, by type
	hostOrder binary.ByteOrder // of the targets of atomics
	pages     pagePool
	abandoned []string // what TEARDOWN_HCA found alive

	ailments
	resources // all that TEARDOWN_HCA forgets
}

type resources struct {
	live     map[string]int
	uars     table[*uar]
	eqs      table[*eventQueue]
	cqs      table[*completionQueue]
	pds      table[*object]
	mkeys    table[*memoryKey]
	qps      table[*queuePair]
	rmps     table[*sharedQueue]
	counters table[*counterSet]
	port     port
	ethernet

	gsi, smi    *queuePair
	subscribed  []*eventQueue
	senders     map[uint32]*sendQueue // by the number in their doorbells
	polled      []*uar                // those with a window
	runnable    []*task
	flushing    []*flusher
	timed       []*queuePair
	nextTimeout time.Duration
	midMessage  bool // the last packet received was one of more to come, so no doorbell is due
}

func init() {
	// Older drivers end INIT_HCA before sw_owner_id.
	shortInit := prm.InitHCAIn.Layout
	shortInit.ByteSize = prm.InitHCAIn.SwOwnerID.Offset / 8

	register(prm.CmdOpEnableHCA, prm.EnableHCAIn.Layout, prm.EnableHCAOut.Layout, (*Card).enable)
	register(prm.CmdOpDisableHCA, prm.DisableHCAIn.Layout, prm.DisableHCAOut.Layout, (*Card).disable)
	register(prm.CmdOpQueryISSI, prm.QueryISSIIn.Layout, prm.QueryISSIOut.Layout, (*Card).queryISSI)
	register(prm.CmdOpSetISSI, prm.SetISSIIn.Layout, prm.SetISSIOut.Layout, (*Card).setISSI)
	register(prm.CmdOpInitHCA, shortInit, prm.InitHCAOut.Layout, (*Card).initHCA)
	register(prm.CmdOpTeardownHCA, prm.TeardownHCAIn.Layout, prm.TeardownHCAOut.Layout, (*Card).teardown)
	register(prm.CmdOpQueryAdapter, prm.QueryAdapterIn.Layout, prm.QueryAdapterOut.Layout, (*Card).queryAdapter)
	register(prm.CmdOpNop, prm.NopIn.Layout, prm.NopOut.Layout, func(*Card, *command) error { return nil })
	register(prm.CmdOpSetDriverVersion, prm.SetDriverVersionIn.Layout, prm.SetDriverVersionOut.Layout, func(c *Card, _ *command) error {
		return c.offers(prm.CmdHCACap.DriverVersion)
	})
	register(prm.CmdOpAllocPD, prm.AllocPDIn.Layout, prm.AllocPDOut.Layout, func(c *Card, cmd *command) error {
		return c.pds.create(c, cmd, prm.AllocPDOut.PD, &object{})
	})
	register(prm.CmdOpDeallocPD, prm.DeallocPDIn.Layout, prm.DeallocPDOut.Layout, func(c *Card, cmd *command) error {
		return c.pds.destroy(c, cmd, prm.DeallocPDIn.PD)
	})
}

func (c *Card) powerOn() {
	c.firmware = firmware{readyAt: c.now + bootTime, hostOrder: binary.BigEndian, pages: pagePool{held: map[uint64]uint64{}}}
	if c.profile.virtual { // the PF's driver has told the card
		c.hostOrder = binary.NativeEndian
	}
	c.caps = c.capabilities(false)
	c.dropResources()
}

func (c *Card) dropResources() {
	// Like a card, run out of QPs a little early, and number them above their limit.
	const qpsHeldBack, firstQP = 209, 0x122
	general := &prm.CmdHCACap
	qps := c.limit(general.LogMaxQP)
	c.resources = resources{
		live: map[string]int{}, senders: map[uint32]*sendQueue{}, nextTimeout: never, port: newPort(c), ethernet: newEthernet(c),
		uars:     newTable[*uar]("UAR", firstUARPage, uint32(c.profile.barSize/c.uarStride()-1), mask24),
		eqs:      newTable[*eventQueue]("EQ", 0x10, 0xff, c.limit(general.LogMaxEQ)),
		cqs:      newTable[*completionQueue]("CQ", 0x40d, mask24, c.limit(general.LogMaxCQ)),
		pds:      newTable[*object]("PD", 0x11, mask24, c.limit(general.LogMaxPD)),
		mkeys:    newTable[*memoryKey]("mkey", 0x1802, mask24, c.limit(general.LogMaxMkey)),
		qps:      newTable[*queuePair]("QP", uint32(max(qps, 1<<16)+firstQP), mask24-1, qps-min(qpsHeldBack, qps/8)),
		rmps:     newTable[*sharedQueue]("RMP", 0x101, mask24-1, c.limit(general.LogMaxRMP)),
		counters: newTable[*counterSet]("counter set", 1, 0xff, int(c.capability(general.MaxQPCnt))),
	}
	c.uars.dense = true
}

// beforeInit lists the commands that need no INIT_HCA.
var beforeInit = []uint16{
	prm.CmdOpDisableHCA, prm.CmdOpQueryISSI, prm.CmdOpSetISSI, prm.CmdOpQueryPages, prm.CmdOpManagePages, prm.CmdOpQueryHCACap,
	prm.CmdOpSetHCACap, prm.CmdOpAccessReg, prm.CmdOpInitHCA, prm.CmdOpQueryAdapter, prm.CmdOpNop,
}

func (c *Card) checkPhase(opcode uint16) error {
	switch {
	case opcode == prm.CmdOpEnableHCA:
	case c.phase == disabled:
		return refuse(badSystemState, "ENABLE_HCA must come first")
	case c.phase != running && !slices.Contains(beforeInit, opcode):
		return refuse(badSystemState, "this needs INIT_HCA, and no TEARDOWN_HCA since")
	}
	return nil
}

func (c *Card) inPhase(want phase, problem string) error {
	if c.phase != want {
		return refuse(badSystemState, "%s", problem)
	}
	return nil
}

func (c *Card) enable(cmd *command) error {
	if err := cmp.Or(within(prm.EnableHCAIn.FunctionID, cmd.in, 0, 0), c.inPhase(disabled, "the function is already enabled")); err != nil {
		return err
	}
	c.phase, c.pristine = enabled, false
	return nil
}

func (c *Card) disable(*command) error {
	if c.phase == running {
		return refuse(badSystemState, "TEARDOWN_HCA must come first")
	}
	if n := len(c.pages.held); n > 0 {
		c.violate("DISABLE_HCA while firmware held %d pages", n)
	}
	c.phase, c.issi, c.caps = disabled, 0, c.capabilities(false)
	return nil
}

func (c *Card) queryISSI(cmd *command) error {
	prm.QueryISSIOut.CurrentISSI.Set(cmd.out, c.issi)
	prm.QueryISSIOut.SupportedISSIDw0.Set(cmd.out, 1<<1)
	return nil
}

func (c *Card) setISSI(cmd *command) error {
	if err := cmp.Or(within(prm.SetISSIIn.CurrentISSI, cmd.in, 1, 1), c.inPhase(enabled, "SET_ISSI after INIT_HCA")); err != nil {
		return err
	}
	c.issi = 1
	return nil
}

func (c *Card) initHCA(cmd *command) error {
	if err := c.inPhase(enabled, "INIT_HCA was already done"); err != nil {
		return err
	}
	if missing := c.bootPages() + c.initPages() - len(c.pages.held); missing > 0 {
		return refuse(noResources, "%d boot and init pages are missing", missing)
	}
	if owner := cmd.in[prm.InitHCAIn.SwOwnerID.Offset/8:]; !isZero(owner) {
		if err := c.offers(prm.CmdHCACap.SwOwnerID); err != nil {
			return err
		}
	}
	c.phase = running
	port := c.port
	c.dropResources() // the limits are now settled
	c.port = port
	c.raiseLink()
	return nil
}

func isZero(b []byte) bool { return !slices.ContainsFunc(b, func(v byte) bool { return v != 0 }) }

func (c *Card) teardown(cmd *command) error {
	switch prm.TeardownHCAIn.Profile.Get(cmd.in) {
	case prm.TeardownHCAInProfileGracefulClose:
		for _, left := range c.describeObjects() {
			c.abandoned = append(c.abandoned, left+" at TEARDOWN_HCA")
		}
		c.phase = tornDown
		c.dropResources()
	case prm.TeardownHCAInProfilePrepareFastTeardown:
		if err := c.offers(prm.CmdHCACap.FastTeardown); err != nil {
			return err
		}
		c.phase = tearingDownFast
	default:
		return refuse(badParameter, "no such teardown profile")
	}
	return nil
}

func (c *Card) queryAdapter(cmd *command) error {
	block := prm.QueryAdapterOut.QueryAdapterStruct.Bytes(cmd.out)
	prm.QueryAdapterParamBlock.IeeeVendorID.Set(block, 0x0002c9)
	prm.QueryAdapterParamBlock.VsdVendorID.Set(block, 0x15b3)
	copy(prm.QueryAdapterParamBlock.VsdContdPsid.Bytes(block), "EMULATED")
	return nil
}
