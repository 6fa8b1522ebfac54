package hca

import (
	"context"
	"errors"
	"fmt"

	"github.com/mlx5/mlx5/internal/prm"
)

// tearDown follows mlx5_function_teardown in Linux's mlx5/core/main.c. If any
// step fails, the function is reset instead, before any memory goes.
func (d *Device) tearDown() error {
	wasUp := d.Err() == nil
	err := d.objects.closeUsers()
	if err == nil && d.Err() == nil {
		err = d.shutDown(context.Background())
	}
	if err != nil {
		d.fail(err)
	}
	d.failOnce.Do(func() { d.end(ErrClosed) })
	if cause := d.Err(); wasUp && !errors.Is(cause, ErrClosed) {
		err = cause
	}

	d.events.stop()
	d.workers.Wait()
	if d.commands != nil {
		d.commands.release()
	}
	err = errors.Join(err, d.objects.closeCore(), d.pages.release(), d.buffers.release(), d.function.Close())
	if err != nil {
		return fmt.Errorf("closing %s: %w", d.function.Info().Name, err)
	}
	return nil
}

func (d *Device) shutDown(ctx context.Context) error {
	if err := d.stopLink(ctx); err != nil {
		return err
	}
	// Linux lets no other command run while the queue of command events goes.
	d.commands.shut()
	d.events.stop()
	d.pages.stopServing()
	if err := d.objects.closeCore(); err != nil {
		return err
	}
	in := NewCommand(prm.CmdOpTeardownHCA, 0, prm.TeardownHCAIn.ByteSize)
	if _, err := d.exec(ctx, in, prm.TeardownHCAOut.ByteSize); err != nil {
		return err
	}
	if err := d.pages.reclaimAll(ctx); err != nil {
		return err
	}
	d.health.quiet.Store(true) // a disabled function looks like a failed one
	if _, err := d.exec(ctx, NewCommand(prm.CmdOpDisableHCA, 0, prm.DisableHCAIn.ByteSize), prm.DisableHCAOut.ByteSize); err != nil {
		return err
	}
	return d.setBusMaster(false)
}
