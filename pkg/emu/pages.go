package emu

import (
	"cmp"

	"github.com/mlx5/mlx5/internal/prm"
)

const (
	bootPages = 6
	initPages = 12868 // at ISSI 1 with 2^17 QPs, on a ConnectX-4 Lx
	// A card's needs grow with log_max_qp, which makes a driver ask after setting it.
	pagesPerLogQP = 64

	// Firmware wants more pages for every so many QPs, and asks in two overlapping requests.
	qpsPerGrant   = 512
	pagesPerGrant = 24

	maxReturned = 8192 // by one MANAGE_PAGES

	// Touching every page would make opening a card slow, so only some are scribbled on.
	scribbledPages = 3
)

// pagePool is the host memory lent to firmware.
type pagePool struct {
	held    map[uint64]uint64 // from IOVA to the scribble at its start, or 0
	order   []uint64
	grants  int // asked for at run time
	awaited int // pages asked for and not yet given
	stalled []*command
	starved bool // the driver has said that it has no pages
}

func init() {
	register(prm.CmdOpQueryPages, prm.QueryPagesIn.Layout, prm.QueryPagesOut.Layout, (*Card).queryPages)
	register(prm.CmdOpManagePages, prm.ManagePagesIn.Layout, prm.ManagePagesOut.Layout, (*Card).managePages)
}

func (p *pagePool) heldWithin(first, last uint64) (uint64, bool) {
	if (last-first)/cardPage < uint64(len(p.order)) {
		for i := range (last-first)/cardPage + 1 {
			if _, held := p.held[first+i*cardPage]; held {
				return first + i*cardPage, true
			}
		}
		return 0, false
	}
	for _, page := range p.order {
		if first <= page && page <= last {
			return page, true
		}
	}
	return 0, false
}

// bootPages is 0 for a VF, whose pages come from the PF's driver.
func (c *Card) bootPages() int {
	if c.profile.virtual {
		return 0
	}
	return bootPages
}

func (c *Card) initPages() int {
	if c.profile.virtual {
		return 0
	}
	return initPages + (int(c.capability(prm.CmdHCACap.LogMaxQP))-17)*pagesPerLogQP
}

func (c *Card) queryPages(cmd *command) error {
	var count int
	switch held := len(c.pages.held); cmd.opMod {
	case prm.QueryPagesInOpModBootPages:
		count = max(0, c.bootPages()-held)
	case prm.QueryPagesInOpModInitPages:
		count = c.initPages() - max(0, held-c.bootPages())
		if c.profile.virtual && c.config.Seed%2 == 1 { // as a ConnectX-7 has been seen to
			count = -1
		}
	case prm.QueryPagesInOpModRegularPages:
		count = c.bootPages() + c.initPages() + c.pages.grants*pagesPerGrant - held
	default:
		return refuse(badParameter, "no such kind of pages")
	}
	prm.QueryPagesOut.NumPages.Set(cmd.out, uint64(uint32(count)))
	return within(prm.QueryPagesIn.FunctionID, cmd.in, 0, 0)
}

func (c *Card) managePages(cmd *command) error {
	count := prm.ManagePagesIn.InputNumEntries.Int(cmd.in)
	if err := cmp.Or(within(prm.ManagePagesIn.FunctionID, cmd.in, 0, 0), need(count >= 0, "a negative count of pages")); err != nil {
		return err
	}
	p := &c.pages
	switch cmd.opMod {
	case prm.ManagePagesInOpModAllocationFail:
		p.awaited, p.starved = 0, true
	case prm.ManagePagesInOpModAllocationSuccess:
		if err := c.takePages(prm.ManagePagesIn.PAS.Bytes(cmd.in), count); err != nil {
			return err
		}
		p.awaited = max(0, p.awaited-count)
	case prm.ManagePagesInOpModHCAReturnPages:
		return c.returnPages(cmd, count)
	default:
		return refuse(badParameter, "no such way to manage pages")
	}
	if p.awaited == 0 {
		c.pending, p.stalled = append(c.pending, p.stalled...), nil
	}
	return nil
}

func (c *Card) takePages(list []byte, count int) error {
	if count == 0 || len(list)/8 < count {
		return refuse(badInputLength, "%d pages in a list of %d", count, len(list)/8)
	}
	p := &c.pages
	before := len(p.order)
	for i := range count {
		page := be.Uint64(list[8*i:])
		if _, twice := p.held[page]; twice || page%cardPage != 0 || c.iommu.find(page, true) == nil {
			c.violate("firmware page %#x is misaligned, not mapped for writing, or given twice", page)
			for _, page := range p.order[before:] {
				delete(p.held, page)
			}
			p.order = p.order[:before]
			return refuse(badParameter, "bad page %#x", page)
		}
		p.held[page], p.order = 0, append(p.order, page)
	}
	for i := range scribbledPages {
		page, scribble := p.order[before+i*(count-1)/(scribbledPages-1)], c.random.Uint64()|1
		p.held[page] = scribble
		c.dma(page, be.AppendUint64(nil, scribble), toHost, "firmware page")
	}
	return nil
}

func (c *Card) returnPages(cmd *command, count int) error {
	p, list := &c.pages, prm.ManagePagesOut.PAS.Bytes(cmd.out)
	if len(list)/8 < count {
		return refuse(badOutputLength, "room for %d of %d pages", len(list)/8, count)
	}
	spare := len(p.order)
	if c.phase == running {
		spare -= c.bootPages() + c.initPages() + p.grants*pagesPerGrant
	}
	if count > 1 { // firmware may return fewer than asked
		count -= c.random.IntN(2)
	}
	count = max(0, min(count, spare, maxReturned))
	for i, page := range p.order[len(p.order)-count:] {
		var found [8]byte
		if scribble := p.held[page]; scribble != 0 && c.dma(page, found[:], fromHost, "firmware page") && be.Uint64(found[:]) != scribble {
			c.violate("page %#x was changed while firmware held it", page)
		}
		delete(p.held, page)
		be.PutUint64(list[8*i:], page)
	}
	p.order = p.order[:len(p.order)-count]
	prm.ManagePagesOut.OutputNumEntries.Set(cmd.out, uint64(count))
	return nil
}

func (c *Card) requestPages(count int) {
	var e event
	be.PutUint32(e[eventData+4:], uint32(count))
	c.raise(prm.EventTypePageRequest, &e)
}

// reservePages stalls the creation of a QP until firmware has the pages for it. A driver
// that has not subscribed to page requests is spared.
func (c *Card) reservePages(cmd *command) error {
	p := &c.pages
	switch {
	case c.profile.virtual || c.subscriber(prm.EventTypePageRequest) == nil:
		return nil
	case p.awaited > 0:
		return errStalled
	case p.starved:
		p.starved = false
		p.grants = min(p.grants, (len(p.held)-c.bootPages()-c.initPages())/pagesPerGrant)
		if cmd.waitedForPages {
			return refuse(noResources, "the driver had no pages to give")
		}
	}
	if len(c.qps.items) < p.grants*qpsPerGrant {
		return nil
	}
	p.grants++
	p.awaited = pagesPerGrant
	c.requestPages(pagesPerGrant / 3)
	c.requestPages(pagesPerGrant - pagesPerGrant/3)
	return errStalled
}

// releasePages offers pages back after a QP has gone.
func (c *Card) releasePages() {
	if p := &c.pages; p.awaited == 0 && p.grants > 1 && len(c.qps.items) < (p.grants-1)*qpsPerGrant-qpsPerGrant/2 {
		p.grants--
		c.requestPages(-pagesPerGrant)
	}
}
