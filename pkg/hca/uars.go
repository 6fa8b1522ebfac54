package hca

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/uar"
)

// queueUARs is how many UARs the queues share. A doorbell is one store, so sharing
// needs no lock, and a VF has few. They stay with the device until it closes, so a
// late doorbell never lands in a page that another driver has.
const queueUARs = 16

// uarPool allocates UARs as they are first needed. The first are the event queues', one each.
type uarPool struct {
	next  atomic.Uint32
	pages [vectors + queueUARs]struct {
		sync.Mutex
		*uar.Page
	}
}

// UAR returns a doorbell page for a new queue.
func (d *Device) UAR(ctx context.Context) (*uar.Page, error) {
	i := int((d.uars.next.Add(1) - 1) % queueUARs)
	page, err := d.uars.at(ctx, d, vectors+i)
	// Each takes a host page of the BAR, so a small BAR runs out if those are 64 KiB.
	if e, ok := errors.AsType[*CommandError](err); ok && i > 0 && (e.Status == prm.CmdStatLimErr || e.Status == prm.CmdStatNoResErr) {
		return d.uars.at(ctx, d, vectors)
	}
	return page, err
}

func (p *uarPool) at(ctx context.Context, d *Device, i int) (*uar.Page, error) {
	held := &p.pages[i]
	held.Lock()
	defer held.Unlock()
	if held.Page != nil {
		return held.Page, nil
	}
	var page *uar.Page
	_, err := d.Create(ctx, ObjectSpec{
		Kind:   "doorbell page",
		Create: NewCommand(prm.CmdOpAllocUAR, 0, prm.AllocUARIn.ByteSize),
		Start: func(_ context.Context, o *Object) (err error) {
			page, err = d.mapUAR(o.Number())
			return err
		},
		Destroy: prm.CmdOpDeallocUAR,
		core:    true,
	})
	if err != nil {
		return nil, err
	}
	held.Page = page
	return page, nil
}

// mapUAR finds a UAR as uar2pfn does in Linux's mlx5/core/uar.c.
func (d *Device) mapUAR(number uint32) (*uar.Page, error) {
	stride := uint64(uar.Size)
	if !prm.CmdHCACap.UAR4k.Bool(d.caps.general) {
		stride <<= prm.CmdHCACap.LogUARPageSz.Get(d.caps.general)
	}
	if uint64(number)*stride+uar.Size > uint64(d.function.Info().BARSize) {
		return nil, fmt.Errorf("firmware gave UAR %#x, which lies outside the BAR", number)
	}
	offset, hostPage := int(uint64(number)*stride), os.Getpagesize()
	window, err := d.function.MapBAR(offset-offset%hostPage, hostPage)
	if err != nil {
		return nil, err
	}
	return uar.New(number, window, offset%hostPage), nil
}
