package hca

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/internal/prm"
)

const (
	pagesPerBlock = pages.HugeSize / pageSize
	// maxPagesAtOnce is the most that fit one command.
	maxPagesAtOnce = (MaxCommandSize - headerSize) / 8
	// These two are as in Linux's mlx5/core/pagealloc.c and lib/tout.c.
	maxReclaimAtOnce = 50000
	reclaimPatience  = 5 * time.Second
)

// firmwarePages lends firmware the host memory in which it keeps its objects.
// Commands may stall until pages arrive, so nothing here waits on other commands.
type firmwarePages struct {
	device *Device

	mu       sync.Mutex
	blocks   map[uint64]*pageBlock // by IOVA
	lent     int
	requests []pageRequest

	requested chan struct{}
	stop      chan struct{}
	server    sync.WaitGroup
}

type pageBlock struct {
	mapping
	isLent [pagesPerBlock]bool
	lent   int
}

// pageRequest asks for pages, or with a negative count offers some back.
type pageRequest struct {
	function uint16
	count    int
}

func newFirmwarePages(d *Device) *firmwarePages {
	return &firmwarePages{device: d, blocks: map[uint64]*pageBlock{}, requested: make(chan struct{}, 1), stop: make(chan struct{})}
}

func (p *firmwarePages) count() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lent
}

// giveStartup lends what firmware wants for one stage of bring-up, which may be nothing.
func (p *firmwarePages) giveStartup(ctx context.Context, stage uint16) error {
	out, err := p.device.exec(ctx, NewCommand(prm.CmdOpQueryPages, stage, prm.QueryPagesIn.ByteSize), prm.QueryPagesOut.ByteSize)
	if err != nil {
		return err
	}
	if r := (pageRequest{uint16(prm.QueryPagesOut.FunctionID.Get(out)), prm.QueryPagesOut.NumPages.Int(out)}); r.count > 0 {
		return p.give(ctx, r)
	}
	return nil
}

// request queues what an event asks for.
func (p *firmwarePages) request(r pageRequest) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.requests = append(p.requests, r)
	wake(p.requested)
}

// serve answers requests until the card closes or fails.
func (p *firmwarePages) serve() {
	for {
		select {
		case <-p.requested:
		case <-p.stop:
			return
		case <-p.device.Done():
			return
		}
		p.mu.Lock()
		requests := p.requests
		p.requests = nil
		p.mu.Unlock()
		for _, r := range requests {
			if err := p.answer(context.Background(), r); err != nil {
				// Firmware carries on, and fails whichever command needed the pages.
				p.device.log.Warn("firmware's request for pages was not met", "pages", r.count, "cause", err)
			}
		}
	}
}

func (p *firmwarePages) stopServing() {
	close(p.stop)
	p.server.Wait()
}

func (p *firmwarePages) answer(ctx context.Context, r pageRequest) error {
	if r.count < 0 {
		_, err := p.reclaim(ctx, pageRequest{r.function, -max(r.count, -maxReclaimAtOnce)})
		return err
	}
	if r.count == 0 {
		return nil
	}
	err := p.give(ctx, r)
	if err != nil && !Refused(err) {
		_, told := p.device.exec(ctx, managePages(prm.ManagePagesInOpModAllocationFail, pageRequest{r.function, 0}, 0), headerSize)
		return errors.Join(err, told)
	}
	return err
}

func managePages(modifier uint16, r pageRequest, listed int) []byte {
	in := NewCommand(prm.CmdOpManagePages, modifier, prm.ManagePagesIn.PAS.At(listed).Offset/8)
	prm.ManagePagesIn.FunctionID.Set(in, uint64(r.function))
	prm.ManagePagesIn.InputNumEntries.Set(in, uint64(r.count))
	return in
}

func (p *firmwarePages) give(ctx context.Context, r pageRequest) error {
	if err := CheckLimit("the number of pages that firmware wants", r.count, 1, maxPagesAtOnce); err != nil {
		return err
	}
	addresses, err := p.take(r.count)
	if err != nil {
		return errors.Join(fmt.Errorf("lending firmware %d KiB: %w", r.count*(pageSize>>10), err), p.putBack(addresses))
	}
	in := managePages(prm.ManagePagesInOpModAllocationSuccess, r, r.count)
	for i, address := range addresses {
		prm.ManagePagesIn.PAS.At(i).Set(in, address)
	}
	if _, err = p.device.exec(ctx, in, headerSize); Refused(err) {
		return errors.Join(err, p.putBack(addresses))
	}
	return err // without an answer, the pages may be firmware's
}

// take marks n pages as lent. On an error it returns those it has marked.
func (p *firmwarePages) take(n int) ([]uint64, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	addresses := make([]uint64, 0, n)
	takeFrom := func(b *pageBlock) {
		for i := 0; b.lent < pagesPerBlock && len(addresses) < n; i++ {
			if !b.isLent[i] {
				b.isLent[i] = true
				b.lent++
				p.lent++
				addresses = append(addresses, uint64(b.iova)+uint64(i)*pageSize)
			}
		}
	}
	for _, b := range p.blocks {
		takeFrom(b)
	}
	for len(addresses) < n {
		memory, err := p.device.dma.allocate(pages.HugeSize)
		if err != nil {
			return addresses, err
		}
		b := &pageBlock{mapping: memory}
		p.blocks[uint64(b.iova)] = b
		takeFrom(b)
	}
	return addresses, nil
}

// putBack takes pages that firmware does not hold, and frees the blocks that this empties.
func (p *firmwarePages) putBack(addresses []uint64) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, address := range addresses {
		b, i := p.blocks[address&^(pages.HugeSize-1)], address%pages.HugeSize/pageSize
		if b == nil || !b.isLent[i] {
			err = fmt.Errorf("firmware returned the page at %#x, which it was not lent", address)
			continue
		}
		b.isLent[i] = false
		p.lent--
		if b.lent--; b.lent == 0 {
			err = errors.Join(err, p.free(b))
		}
	}
	return err
}

func (p *firmwarePages) free(b *pageBlock) error {
	delete(p.blocks, uint64(b.iova))
	p.lent -= b.lent
	return errors.Join(p.device.dma.remove(b.mapping), pages.Unmap(b.bytes))
}

// reclaim asks for pages back, and returns how many came.
func (p *firmwarePages) reclaim(ctx context.Context, r pageRequest) (int, error) {
	out, err := p.device.exec(ctx, managePages(prm.ManagePagesInOpModHCAReturnPages, r, 0), prm.ManagePagesOut.PAS.At(r.count).Offset/8)
	if err != nil {
		return 0, err
	}
	returned := prm.ManagePagesOut.OutputNumEntries.Int(out)
	if err := CheckLimit("the number of pages that firmware returned", returned, 0, r.count); err != nil {
		return 0, err
	}
	addresses := make([]uint64, returned)
	for i := range addresses {
		addresses[i] = prm.ManagePagesOut.PAS.At(i).Get(out)
	}
	return returned, p.putBack(addresses)
}

// reclaimAll takes every page back after TEARDOWN_HCA.
func (p *firmwarePages) reclaimAll(ctx context.Context) error {
	for progress := time.Now(); p.count() > 0; {
		returned, err := p.reclaim(ctx, pageRequest{0, min(p.count(), maxReclaimAtOnce)})
		switch {
		case err != nil:
			return err
		case returned > 0:
			progress = time.Now()
		case time.Since(progress) > min(reclaimPatience, p.device.commands.timeout):
			return fmt.Errorf("%w: it still holds %d pages", ErrTimeout, p.count())
		default:
			time.Sleep(10 * time.Millisecond)
		}
	}
	return nil
}

// release frees the pages that a failed card never returned. It has been reset.
func (p *firmwarePages) release() (err error) {
	p.server.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range p.blocks {
		err = errors.Join(err, p.free(b))
	}
	return err
}
