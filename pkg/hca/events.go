package hca

import (
	"context"
	"encoding/binary"
	"fmt"
	"sync"

	"github.com/mlx5/mlx5/internal/prm"
)

// MaxCQs is the most completion queues a device may have. Each can have one event
// waiting, and the queue of those events must never overrun.
const MaxCQs = eventQueueSize - 2*eventsPerUpdate

// vectors is how many interrupts, and event queues, we use.
const vectors = 2

// events hands what the card reports to whoever it concerns.
type events struct {
	async, completions *eventQueue
	watchers           sync.Map // Subject to func(Event)
}

// Subject is something that the card reports on.
type Subject struct {
	Kind   SubjectKind
	Number uint32
}

// SubjectKind tells apart objects that may have the same number.
type SubjectKind uint8

// The kinds of Subject. The port's number is 0.
const (
	SubjectCQ SubjectKind = iota
	SubjectQP
	SubjectRQ
	SubjectSQ
	SubjectSRQ
	SubjectPort
)

// Event is one report from the card. Type is one of Linux's MLX5_EVENT_TYPE_*.
type Event struct{ Type, Subtype uint8 }

// EventError is a queue's failure that the card reported apart from any request.
type EventError struct{ Event }

func (e *EventError) Error() string { return fmt.Sprintf("%s (event %#x)", failures[e.Type], e.Type) }

var failures = map[uint8]string{
	prm.EventTypeCQError:         "the completion queue overran or could not be written",
	prm.EventTypeWQCatasError:    "the card could not run the work queue",
	prm.EventTypeWQInvalReqError: "the peer sent an invalid request",
	prm.EventTypeWQAccessError:   "the peer asked for memory that its key does not give it",
	prm.EventTypeSRQCatasError:   "the card could not run the shared receive queue",
}

// Err returns an [*EventError] if the event is a failure, and otherwise nil.
func (e Event) Err() error {
	if _, failed := failures[e.Type]; failed {
		return &EventError{e}
	}
	return nil
}

// Watch has f called with each event about a subject, until stop is called. A subject
// has one watcher. All events wait while f runs, so it must not block or run commands.
func (d *Device) Watch(s Subject, f func(Event)) (stop func()) {
	d.FlushEvents() // firmware reuses numbers, and these concern the last holder of this one
	watcher := &f
	d.events.watchers.Store(s, watcher)
	return func() { d.events.watchers.CompareAndDelete(s, watcher) }
}

// FlushEvents returns once every event that the card has written, completions aside, has
// reached its watcher. A command's reply can overtake them, because it is also polled for.
func (d *Device) FlushEvents() { d.events.async.catchUp(d.dispatch) }

// CompletionEvents is the number of the event queue that completion queues must name.
func (d *Device) CompletionEvents() uint32 { return d.events.completions.number }

// startEvents makes one queue for completions and one for all else. Linux splits the
// second in three, so that its handlers do not hold each other up; ours only hand over.
func (d *Device) startEvents(ctx context.Context) (err error) {
	if offered := d.function.Info().Vectors; offered < vectors {
		return &UnsupportedError{Feature: fmt.Sprintf("a function with %d MSI-X vectors", offered)}
	}
	interrupts, err := d.function.Interrupts(vectors)
	if err != nil {
		return err
	}
	var mask uint64
	for _, kind := range []int{prm.EventTypeCmd, prm.EventTypePageRequest, prm.EventTypePortChange, prm.EventTypeSRQLastWQE} {
		mask |= 1 << kind
	}
	for kind := range failures {
		mask |= 1 << kind
	}
	d.events = &events{}
	d.pages.server.Go(d.pages.serve)
	if d.events.async, err = d.newEventQueue(ctx, 0, interrupts[0], mask); err != nil {
		return err
	}
	d.events.completions, err = d.newEventQueue(ctx, 1, interrupts[1], 0)
	return err
}

// stop ends the reading of events. It is safe twice, and before they have started.
func (e *events) stop() {
	if e != nil {
		e.completions.stop()
		e.async.stop()
	}
}

// dispatch handles one entry. The layouts are those of union ev_data in Linux's include/linux/mlx5/device.h.
func (d *Device) dispatch(entry []byte) {
	event := Event{uint8(prm.EQE.EventType.Get(entry)), uint8(prm.EQE.EventSubType.Get(entry))}
	data := prm.EQE.EventData.Bytes(entry)
	word := func(i int) uint32 { return binary.BigEndian.Uint32(data[4*i:]) }
	subject := Subject{SubjectCQ, word(6) & 0xffffff}
	switch event.Type {
	case prm.EventTypeCmd:
		d.commands.notify(word(0))
		return
	case prm.EventTypePageRequest:
		d.pages.request(pageRequest{uint16(word(0)), int(int32(word(1)))})
		return
	case prm.EventTypePortChange:
		d.log.Info("the port has changed", "device", d.info.Name, "subtype", event.Subtype)
		d.link.changed()
		subject = Subject{SubjectPort, 0}
	case prm.EventTypeComp:
	case prm.EventTypeCQError:
		subject.Number = word(0) & 0xffffff
	case prm.EventTypeSRQCatasError:
		subject.Kind = SubjectSRQ
	case prm.EventTypeSRQLastWQE, prm.EventTypeWQCatasError, prm.EventTypeWQInvalReqError, prm.EventTypeWQAccessError:
		kinds := map[uint32]SubjectKind{prm.EventQueueTypeQP: SubjectQP, prm.EventQueueTypeRQ: SubjectRQ, prm.EventQueueTypeSQ: SubjectSQ}
		var known bool
		if subject.Kind, known = kinds[word(5)>>24]; !known {
			return
		}
	default:
		return
	}
	if watcher, ok := d.events.watchers.Load(subject); ok {
		(*watcher.(*func(Event)))(event)
	}
}
