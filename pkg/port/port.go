// Package port opens a card as a member of its network. It is where most programs start.
//
// A device is named by its PCI address, as in "3b:00.2", or is "emu" for the emulated
// card, which a program must import. An empty name means the one in MLX5_DEVICE, or
// else the only function that is ready. Settings follow after commas: see [Config].
//
// Every call is safe from any goroutine.
package port

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/mlx5/mlx5/pkg/cq"
	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/qp"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// Port is an open card with its addresses, and one protection domain for programs that need no more.
type Port struct {
	device *hca.Device
	domain *hca.Domain
	config Config
	ethernet
	management management

	close func() error
}

// Open opens a device by name. Connecting waits for the link. Open does so only briefly, and
// only with an addr, which it refuses with a [*ConflictError] if another host has it.
func Open(ctx context.Context, name string) (*Port, error) { return Config{}.Open(ctx, name) }

// Open opens a device by name. Settings in the name replace those in c.
func (c Config) Open(ctx context.Context, name string) (*Port, error) {
	parsed, err := vfio.ParseName(name)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(c.take(parsed), c.check()); err != nil {
		return nil, err
	}
	function, err := vfio.Open(parsed)
	if err != nil {
		return nil, err
	}
	return c.Attach(ctx, function)
}

// Attach is Open for a function that is open already, such as an emu.Card. It takes
// the function over, and closes it on failure.
func (c Config) Attach(ctx context.Context, function vfio.Device) (*Port, error) {
	if err := c.check(); err != nil {
		return nil, errors.Join(err, function.Close())
	}
	device, err := hca.Open(ctx, function, c.Card)
	if err != nil {
		return nil, err
	}
	p := &Port{device: device, config: c}
	p.close = sync.OnceValue(p.shutDown)
	// Closing in good order would wait for whichever command the caller has given up on.
	keep := context.AfterFunc(ctx, func() { device.Abort(context.Cause(ctx)) })
	defer keep()
	if err = p.start(ctx); err == nil && !keep() {
		err = context.Cause(ctx)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("setting up the port of %s: %w", device.Info().Name, err), p.Close())
	}
	return p, nil
}

func (p *Port) start(ctx context.Context) (err error) {
	if p.domain, err = p.device.NewDomain(ctx); err != nil {
		return err
	}
	if p.device.Capabilities().InfiniBand {
		return p.startInfiniBand(ctx)
	}
	return p.startEthernet(ctx)
}

func (p *Port) shutDown() error {
	defer p.workers.Wait()
	return errors.Join(p.management.close(), p.device.Close())
}

// Close closes everything made on the port, and releases the card. Owners' polling
// flushes what was in flight. It is safe twice, and from any goroutine.
func (p *Port) Close() error { return p.close() }

// Device returns the card.
func (p *Port) Device() *hca.Device { return p.device }

// Domain returns the protection domain in which the port makes regions and queues, unless they name another.
func (p *Port) Domain() *hca.Domain { return p.domain }

// Config returns the settings in force.
func (p *Port) Config() Config { return p.config }

// Alloc returns new registered memory: see [hca.Domain.Alloc].
func (p *Port) Alloc(ctx context.Context, size int, access hca.Access) (*hca.Region, error) {
	return p.domain.Alloc(ctx, size, access)
}

// Register registers the caller's memory: see [hca.Domain.Register].
func (p *Port) Register(ctx context.Context, memory []byte, access hca.Access) (*hca.Region, error) {
	return p.domain.Register(ctx, memory, access)
}

// NewCQ makes a completion queue for several work queues to share.
func (p *Port) NewCQ(ctx context.Context, config cq.Config) (*cq.Queue, error) {
	return cq.New(ctx, p.device, config)
}

// NewRC makes a queue pair for a reliable connection.
func (p *Port) NewRC(ctx context.Context, config qp.Config) (*qp.RC, error) {
	if err := p.awaitLID(ctx); err != nil {
		return nil, err
	}
	return qp.NewRC(ctx, p.complete(config))
}

// NewUD makes a queue pair for datagrams.
func (p *Port) NewUD(ctx context.Context, config qp.Config) (*qp.UD, error) {
	if err := p.awaitLID(ctx); err != nil {
		return nil, err
	}
	return qp.NewUD(ctx, p.complete(config))
}

// NewSRQ makes a shared receive queue.
func (p *Port) NewSRQ(ctx context.Context, config qp.SRQConfig) (*qp.SRQ, error) {
	config.Domain = cmp.Or(config.Domain, p.domain)
	return qp.NewSRQ(ctx, config)
}

func (p *Port) complete(config qp.Config) qp.Config {
	config.Domain = cmp.Or(config.Domain, p.domain)
	if config.Network == nil {
		config.Network = p
	}
	return config
}
