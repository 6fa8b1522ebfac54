package hca

import (
	"context"
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/prm"
)

// Domain is a protection domain. A queue pair, and so its peer, can reach only the
// regions of its own domain. Keys can be guessed, so give peers that must be kept
// apart a domain each.
type Domain struct {
	device *Device
	object *Object
	tag    Tag
}

// Tag tells the spans of one domain from those of every other in the process, and from unusable ones.
type Tag uint64

var lastTag atomic.Uint64

// NewDomain makes a protection domain.
func (d *Device) NewDomain(ctx context.Context) (*Domain, error) {
	object, err := d.Create(ctx, ObjectSpec{
		Kind:    "protection domain",
		Create:  NewCommand(prm.CmdOpAllocPD, 0, prm.AllocPDIn.ByteSize),
		Destroy: prm.CmdOpDeallocPD,
	})
	if err != nil {
		return nil, err
	}
	return &Domain{d, object, lastFaultTag + Tag(lastTag.Add(1))}, nil
}

// Device returns the card that the domain is on.
func (p *Domain) Device() *Device { return p.device }

// Object is for those who build queues in the domain.
func (p *Domain) Object() *Object { return p.object }

// Tag is for those who build queues in the domain: it is what [Span.Segment] must return.
func (p *Domain) Tag() Tag { return p.tag }

// Close closes the domain's queues and regions, and then the domain.
func (p *Domain) Close() error { return p.object.Close() }
