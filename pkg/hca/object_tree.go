package hca

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
)

// objectTree records which objects a device has, and which use which.
type objectTree struct {
	mu      sync.Mutex
	all     map[*Object]struct{}
	kinds   map[string]int
	serial  uint64
	closing bool
}

func (t *objectTree) add(o *Object) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closing {
		return ErrClosed
	}
	for _, used := range o.spec.Uses {
		if used.device != o.device {
			return fmt.Errorf("its %s: %w", used.spec.Kind, ErrOtherDevice)
		}
		if used.closing {
			return fmt.Errorf("its %s is %w", used.spec.Kind, ErrClosed)
		}
	}
	for _, used := range o.spec.Uses {
		if used.users == nil {
			used.users = map[*Object]struct{}{}
		}
		used.users[o] = struct{}{}
	}
	if t.all == nil {
		t.all, t.kinds = map[*Object]struct{}{}, map[string]int{}
	}
	t.kinds[o.spec.Kind]++
	t.serial++
	o.serial, t.all[o] = t.serial, struct{}{}
	return nil
}

// shut refuses o any new users, and returns those it has.
func (t *objectTree) shut(o *Object) []*Object {
	t.mu.Lock()
	defer t.mu.Unlock()
	o.closing = true
	return slices.Collect(maps.Keys(o.users))
}

func (t *objectTree) remove(o *Object) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if _, added := t.all[o]; added {
		delete(t.all, o)
		if t.kinds[o.spec.Kind]--; t.kinds[o.spec.Kind] == 0 {
			delete(t.kinds, o.spec.Kind)
		}
		for _, used := range o.spec.Uses {
			delete(used.users, o)
		}
	}
}

// list returns the application's objects or the driver's own, newest first.
func (t *objectTree) list(core bool) []*Object {
	t.mu.Lock()
	defer t.mu.Unlock()
	list := slices.DeleteFunc(slices.Collect(maps.Keys(t.all)), func(o *Object) bool { return o.spec.core != core })
	slices.SortFunc(list, func(a, b *Object) int { return cmp.Compare(b.serial, a.serial) })
	return list
}

func (t *objectTree) closeUsers() error {
	t.mu.Lock()
	t.closing = true
	t.mu.Unlock()
	return closeAll(t.list(false))
}

func (t *objectTree) closeCore() (err error) {
	for _, o := range t.list(true) {
		err = errors.Join(err, o.Close())
	}
	return err
}

// stopAll tells every object that the card has failed. One that is still being
// made may be the very caller, so it is told when that has ended.
func (t *objectTree) stopAll(cause error) {
	for _, o := range t.list(false) {
		select {
		case <-o.made:
			o.stopped(cause)
		default:
			go func() {
				<-o.made
				o.stopped(cause)
			}()
		}
	}
}

func (t *objectTree) count() map[string]int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.kinds)
}
