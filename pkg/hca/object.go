package hca

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/mlx5/mlx5/internal/prm"
)

// ObjectSpec describes something for firmware to hold: a queue, a key, a table.
type ObjectSpec struct {
	Kind string    // for errors and [Usage], such as "queue pair"
	Uses []*Object // each closes this object before it closes itself

	// Buffers lists the sizes of the rings and records that the object needs.
	Buffers []int
	// Create is the command that makes the object. Prepare, if set, returns it instead.
	Create  []byte
	Prepare func(buffers []*Buffer) ([]byte, error)
	// Start, if set, runs once firmware has made the object. If it fails, the object is closed.
	Start func(ctx context.Context, o *Object) error
	// Stop, if set, runs before firmware destroys the object, if Start ran.
	Stop func(ctx context.Context) error
	// Destroy is the opcode that destroys the object, given only its number.
	// DestroyWith, if set, returns the whole command instead.
	Destroy     uint16
	DestroyWith func(number uint32) []byte

	// Stopped, if set, runs once, as soon as the card no longer touches the object:
	// because it was destroyed or never made, or because the card failed.
	Stopped func(cause error)
	// Release, if set, runs last in Close.
	Release func() error

	core   bool // the driver's own, which outlives the application's
	memory bool // a region, which outlives the queues that are closed along with it
}

// Object is the life of something that firmware holds. It settles the order of
// closing, and what happens when the card fails. Queues and regions are built on it.
type Object struct {
	device  *Device
	spec    ObjectSpec
	serial  uint64
	number  uint32
	buffers []*Buffer

	made     chan struct{} // closed when creation has ended, well or not
	err      error         // of creation
	exists   bool          // in firmware
	stopOnce sync.Once
	close    func() error

	// Guarded by the tree's mu.
	users   map[*Object]struct{}
	closing bool
}

// Create makes an object in firmware. On an error, spec's Stopped and Release run all the same.
func (d *Device) Create(ctx context.Context, spec ObjectSpec) (*Object, error) {
	o := &Object{device: d, spec: spec, made: make(chan struct{})}
	o.close = sync.OnceValue(o.destroy)
	if o.err = cmp.Or(context.Cause(ctx), d.objects.add(o)); o.err != nil {
		close(o.made)
	} else {
		// Firmware cannot be called off, so creation runs to its end and is undone if nobody waits.
		go func() {
			defer close(o.made)
			o.err = o.create(context.WithoutCancel(ctx))
		}()
	}
	select {
	case <-o.made:
		if o.err == nil {
			return o, nil
		}
		return nil, errors.Join(fmt.Errorf("creating the %s: %w", spec.Kind, o.err), o.Close())
	case <-ctx.Done():
		go func() { _ = o.Close() }() // a failure here fails the device, which reports it
		return nil, fmt.Errorf("creating the %s: %w", spec.Kind, context.Cause(ctx))
	}
}

func (o *Object) create(ctx context.Context) (err error) {
	if err := o.device.Err(); err != nil {
		return err
	}
	for _, size := range o.spec.Buffers {
		b, err := o.device.buffers.get(size)
		if err != nil {
			return err
		}
		o.buffers = append(o.buffers, b)
	}
	in := o.spec.Create
	if o.spec.Prepare != nil {
		if in, err = o.spec.Prepare(o.buffers); err != nil {
			return err
		}
	}
	out, err := o.device.exec(ctx, in, headerSize)
	if err != nil {
		return err
	}
	// Every command that makes an object answers with its number in the same place.
	o.number, o.exists = prm.AllocPDOut.PD.Uint32(out), true
	if o.spec.Start != nil {
		return o.spec.Start(ctx, o)
	}
	return nil
}

// Number is what firmware calls the object.
func (o *Object) Number() uint32 { return o.number }

// Close closes the objects that use o, and then o. It is safe twice, and from any goroutine.
func (o *Object) Close() error { return o.close() }

func (o *Object) destroy() error {
	d := o.device
	errs := []error{closeAll(d.objects.shut(o))}
	<-o.made
	if o.exists && d.Err() == nil {
		// If firmware keeps the object, the card may still write to its memory. Only a reset stops that.
		if err := o.destroyInFirmware(context.Background()); err != nil {
			err = fatalError{fmt.Errorf("closing %s %#x: %w", o.spec.Kind, o.number, err)}
			d.fail(err)
			errs = append(errs, err)
		}
	}
	o.stopped(cmp.Or(d.Err(), ErrClosed))
	if o.spec.Release != nil {
		errs = append(errs, o.spec.Release())
	}
	for _, b := range o.buffers {
		b.free()
	}
	d.objects.remove(o)
	return errors.Join(errs...)
}

func (o *Object) destroyInFirmware(ctx context.Context) error {
	if o.spec.Stop != nil {
		if err := o.spec.Stop(ctx); err != nil {
			return err
		}
	}
	in := NewCommand(o.spec.Destroy, 0, headerSize)
	prm.DeallocPDIn.PD.Set(in, uint64(o.number)) // the same place in every such command
	if o.spec.DestroyWith != nil {
		in = o.spec.DestroyWith(o.number)
	}
	_, err := o.device.exec(ctx, in, headerSize)
	return err
}

func (o *Object) stopped(cause error) {
	if o.spec.Stopped != nil {
		o.stopOnce.Do(func() { o.spec.Stopped(cause) })
	}
}

// closeAll closes objects side by side, and returns the first error. Those that use others still go first.
// Regions go last, since closing a queue copies short messages to them.
func closeAll(objects []*Object) (err error) {
	for _, memory := range []bool{false, true} {
		var group errgroup.Group
		group.SetLimit(maxSlots)
		for _, o := range objects {
			if o.spec.memory == memory {
				group.Go(o.Close)
			}
		}
		err = cmp.Or(err, group.Wait())
	}
	return err
}
