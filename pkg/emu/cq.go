package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

// A completion is struct mlx5_cqe64 of Linux's include/linux/mlx5/device.h.
type completion [64]byte

const (
	cqeWQEID      = 2
	cqeHash       = 12
	cqeHashType   = 16
	cqeChecksum   = 20
	cqeRemoteQP   = 24 // below flags
	cqeChecks     = 28
	cqeHeaderType = 29
	cqeVLAN       = 30
	cqeUserIndex  = 32
	cqeImmediate  = 36
	cqeByteCount  = 44
	cqeTimestamp  = 48
	cqeVendor     = 54 // of an error
	cqeSyndrome   = 55
	cqeQueue      = 56 // below the WQE's opcode
	cqeCounter    = 60
	cqeSignature  = 62
	cqeOwner      = 63

	cqeSolicited  = 1 << 1
	cqeScatter32  = 1 << 2
	cqeScatter64  = 2 << 2
	cqeCompressed = 3 << 2

	noUserIndex = mask24
)

// A failure is the syndrome of an error completion over its vendor syndrome.
type failure uint16

// The vendor syndromes are those that cards have been seen to give.
const (
	failLocalLength     failure = prm.CQESyndromeLocalLengthErr<<8 | 0xd7
	failInlineHeader    failure = prm.CQESyndromeLocalLengthErr<<8 | 0x68
	failLocalOperation  failure = prm.CQESyndromeLocalQPOpErr<<8 | 0x61
	failLocalProtection failure = prm.CQESyndromeLocalProtErr<<8 | 0x52
	failReceiveKey      failure = prm.CQESyndromeLocalProtErr<<8 | 0x30
	failFlushed         failure = prm.CQESyndromeWrFlushErr<<8 | 0xf9
	failMemoryOperation failure = prm.CQESyndromeMwBindErr<<8 | 0x78
	failBadResponse     failure = prm.CQESyndromeBadRespErr << 8
	failInvalidRequest  failure = prm.CQESyndromeRemoteInvalReqErr<<8 | 0x8a
	failRemoteAccess    failure = prm.CQESyndromeRemoteAccessErr<<8 | 0x88
	failRemoteOperation failure = prm.CQESyndromeRemoteOpErr<<8 | 0x89
	failRetries         failure = prm.CQESyndromeTransportRetryExcErr<<8 | 0x81
	failRNRRetries      failure = prm.CQESyndromeRNRRetryExcErr<<8 | 0x87
)

func (e *completion) name(opcode byte, queue, userIndex uint32, counter uint16) {
	be.PutUint32(e[cqeUserIndex:], userIndex)
	be.PutUint32(e[cqeQueue:], uint32(e[cqeQueue])<<24|queue)
	be.PutUint16(e[cqeCounter:], counter)
	e[cqeOwner] |= opcode << 4
}

func (e *completion) failed() bool { return e[cqeOwner]>>4 >= prm.CQEReqErr }

func (e *completion) setFailure(f failure) { e[cqeSyndrome], e[cqeVendor] = byte(f>>8), byte(f) }

// The word that arms a CQ: mlx5_cq_arm in Linux's include/linux/mlx5/cq.h.
const (
	armSequenceShift = 28
	armSolicited     = 1 << 24
)

type completionQueue struct {
	object
	ring
	context       []byte
	uar           *uar
	eq            *eventQueue
	logSize       uint64
	entrySize     uint64
	ignoreOverrun bool
	indexRecord   record
	armRecord     record

	produced, consumed uint32
	afterSolicited     uint32 // produced, as of the last solicited completion
	broken             bool
	run                run

	armed         bool
	armWord       uint32
	firedSequence uint32
}

func init() {
	register(prm.CmdOpCreateCQ, prm.CreateCQIn.Layout, prm.CreateCQOut.Layout, (*Card).createCQ)
	register(prm.CmdOpDestroyCQ, prm.DestroyCQIn.Layout, prm.DestroyCQOut.Layout, (*Card).destroyCQ)
	register(prm.CmdOpQueryCQ, prm.QueryCQIn.Layout, prm.QueryCQOut.Layout, (*Card).queryCQ)
	register(prm.CmdOpModifyCQ, prm.ModifyCQIn.Layout, prm.ModifyCQOut.Layout, (*Card).modifyCQ)
}

func (c *Card) checkRecord(iova uint64) error {
	return need(iova%4 == 0 && len(c.iommu.find(iova, false)) >= 4, "the doorbell record at %#x is misaligned or not mapped", iova)
}

func (c *Card) createCQ(cmd *command) error {
	context := prm.CreateCQIn.CQContext.Bytes(cmd.in)
	records := prm.CQC.DbrAddr.Get(context)
	cq := &completionQueue{
		context: context, logSize: prm.CQC.LogCQSize.Get(context), entrySize: 64 << prm.CQC.CQESz.Get(context),
		ignoreOverrun: prm.CQC.Oi.Bool(context), indexRecord: record{iova: records}, armRecord: record{iova: records + 4},
		armWord: ^uint32(0), firedSequence: 3,
	}
	var noUAR, noEQ, badRing error
	cq.uar, noUAR = c.uars.get(prm.CQC.UARPage.Uint32(context))
	cq.eq, noEQ = c.eqs.get(prm.CQC.CEQNOrApuElement.Uint32(context))
	cq.ring, badRing = c.newRing("CQ", prm.CreateCQIn.PAS.Bytes(cmd.in),
		prm.CQC.LogPageSize.Get(context), prm.CQC.PageOffset.Get(context), cq.entrySize<<cq.logSize)
	err := cmp.Or(noUAR, noEQ, within(prm.CQC.CQESz, context, 0, 1), within(prm.CQC.Cc, context, 0, 0),
		within(prm.CQC.LogCQSize, context, 0, c.capability(prm.CmdHCACap.LogMaxCQSz)), c.checkCompression(context), c.checkRecord(records), badRing)
	if err != nil {
		return err
	}
	if err := c.cqs.create(c, cmd, prm.CreateCQOut.CQN, cq, cq.eq.base()); err != nil {
		return err
	}
	cq.uar.cqs.add(cq)
	return nil
}

func (c *Card) destroyCQ(cmd *command) error {
	cq, err := c.cqs.remove(c, prm.DestroyCQIn.CQN.Uint32(cmd.in))
	if err == nil {
		cq.uar.cqs.remove(cq)
	}
	return err
}

func (c *Card) queryCQ(cmd *command) error {
	cq, err := c.cqs.get(prm.QueryCQIn.CQN.Uint32(cmd.in))
	if err != nil {
		return err
	}
	context := prm.QueryCQOut.CQContext.Bytes(cmd.out)
	copy(context, cq.context)
	prm.CQC.ProducerCounter.Set(context, uint64(cq.produced&mask24))
	prm.CQC.ConsumerCounter.Set(context, uint64(cq.consumed&mask24))
	return nil
}

// modifyCQ accepts moderation, which only lets a card delay events, and refuses to resize.
func (c *Card) modifyCQ(cmd *command) error {
	_, err := c.cqs.get(prm.ModifyCQIn.CQN.Uint32(cmd.in))
	return cmp.Or(err, need(cmd.opMod == 0, "the card does not offer cq_resize"))
}

// hasRoom reports whether n more entries fit, going by the index that the driver has published.
func (c *Card) hasRoom(cq *completionQueue, n uint32) bool {
	fits := func() bool { return (cq.produced-cq.consumed)&mask24+n <= 1<<cq.logSize }
	if !cq.ignoreOverrun && !fits() {
		cq.consumed, _ = c.load(&cq.indexRecord)
		c.iommu.fence()
	}
	return cq.ignoreOverrun || fits()
}

func (cq *completionQueue) slot(index uint32) uint64 {
	return cq.at(uint64(index&(1<<cq.logSize-1)) * cq.entrySize)
}

// complete writes an entry, with any data that is scattered into it.
func (c *Card) complete(cq *completionQueue, e *completion, scattered []byte) {
	if len(cq.run.entries) > 0 {
		c.endRun(cq)
	}
	if cq.broken {
		return
	}
	if !c.hasRoom(cq, 1) {
		c.violate("%v overran: its consumer index is %d after %d completions", cq.base(), cq.consumed&mask24, cq.produced)
		c.breakCQ(cq, prm.CQErrorSyndromeCQOverrun)
		return
	}
	c.writeEntry(cq, e, scattered, 1)
}

// writeEntry hands over an entry that stands for so many slots.
func (c *Card) writeEntry(cq *completionQueue, e *completion, scattered []byte, slots uint32) {
	var whole [2 * len(completion{})]byte
	entry := whole[len(e):]
	switch {
	case len(scattered) > 32:
		e[cqeOwner] |= cqeScatter64
		entry = whole[:]
		copy(entry, scattered)
	case len(scattered) > 0:
		e[cqeOwner] |= cqeScatter32
		copy(e[:], scattered)
	}
	c.stamp(cq, e)
	copy(whole[len(e):], e[:])
	if !c.publish(cq.slot(cq.produced)+cq.entrySize-uint64(len(entry)), entry, "CQ") {
		c.breakCQ(cq, prm.CQErrorSyndromeCQAccessViolationError)
		return
	}
	cq.produced += slots
	if e.failed() || e[cqeOwner]&cqeSolicited != 0 && e[cqeOwner]>>4 != prm.CQEReq {
		cq.afterSolicited = cq.produced
	}
	c.fireIfDue(cq)
}

func (c *Card) stamp(cq *completionQueue, e *completion) {
	junk := c.random.Uint32()
	if e.failed() || e[cqeOwner]>>4 == prm.CQEReq {
		e[cqeOwner] |= byte(junk>>8) & cqeSolicited
	}
	if !e.failed() {
		be.PutUint64(e[cqeTimestamp:], c.ticks())
	}
	e[cqeSignature] = byte(junk)
	e[cqeOwner] |= byte(cq.produced >> cq.logSize & 1)
}

func (c *Card) breakCQ(cq *completionQueue, syndrome byte) {
	cq.broken = true
	var e event
	be.PutUint32(e[eventData:], cq.number)
	e[eventData+11] = syndrome
	c.raise(prm.EventTypeCQError, &e)
}

// ringCQ arms a CQ, unless the sequence number is the one that it last fired for.
func (c *Card) ringCQ(u *uar, doorbell [8]byte) {
	word, cq := be.Uint32(doorbell[:]), c.cqs.items[be.Uint32(doorbell[4:])&mask24]
	if cq == nil {
		return
	}
	if cq.uar != u {
		c.violate("%v was armed through UAR %#x instead of %#x", cq.base(), u.number, cq.uar.number)
		return
	}
	recorded, _ := c.glance(&cq.armRecord)
	if c.config.Manual && recorded != word {
		c.violate("%v was armed with %#08x while its record held %#08x", cq.base(), word, recorded)
	}
	if len(u.views) > 0 { // the record cannot be torn or out of date, and a polled store can
		word = recorded
	}
	if word>>armSequenceShift&3 != cq.firedSequence {
		c.arm(cq, word)
	}
}

// noticeArming finds in the record an arming whose doorbell was overwritten.
func (c *Card) noticeArming(cq *completionQueue) {
	word, ok := c.glance(&cq.armRecord)
	if ok && word != cq.armWord && word>>armSequenceShift&3 == (cq.firedSequence+1)&3 {
		c.arm(cq, word)
	}
}

func (c *Card) arm(cq *completionQueue, word uint32) {
	cq.armed, cq.armWord = true, word
	c.fireIfDue(cq)
}

func (c *Card) fireIfDue(cq *completionQueue) {
	if !cq.armed {
		return
	}
	unread := (cq.produced - cq.armWord) & mask24
	if unread == 0 || cq.armWord&armSolicited != 0 && cq.produced-cq.afterSolicited >= unread {
		return
	}
	cq.armed, cq.firedSequence = false, cq.armWord>>armSequenceShift&3
	var e event
	be.PutUint32(e[eventObject:], cq.number)
	c.postEvent(cq.eq, prm.EventTypeComp, &e)
}
