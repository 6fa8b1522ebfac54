package emu

import (
	"fmt"
	"maps"
	"slices"
)

const mask24 = 1<<24 - 1

// An object is something that a command creates.
type object struct {
	kind   string
	number uint32
	users  int
	uses   []*object
}

func (o *object) base() *object  { return o }
func (o *object) String() string { return fmt.Sprintf("%s %#x", o.kind, o.number) }

// use keeps others from being destroyed before o.
func (o *object) use(others ...*object) {
	for _, other := range others {
		other.users++
		o.uses = append(o.uses, other)
	}
}

func (o *object) release() {
	for _, other := range o.uses {
		other.users--
	}
	o.uses = nil
}

// A table holds the objects of one kind.
type table[T interface{ base() *object }] struct {
	kind        string
	items       map[uint32]T
	first, last uint32 // of the numbers
	limit       int
	dense       bool
	next        uint32
}

func newTable[T interface{ base() *object }](kind string, first, last uint32, limit int) table[T] {
	return table[T]{kind: kind, items: map[uint32]T{}, first: first, last: last, next: first, limit: min(limit, int(last-first+1))}
}

// Syndromes that real firmware has been seen to give.
const (
	syndromeQPLimit  = 0x65b500
	syndromeNoSuchQP = 0x7ea02d
)

// add numbers an item. Numbers are sparse, and not reused before they wrap.
func (t *table[T]) add(c *Card, item T, uses ...*object) error {
	if len(t.items) >= t.limit {
		if t.kind == "QP" {
			return refuse(badResource, "no more QPs").with(syndromeQPLimit)
		}
		return refuse(limitExceeded, "no more than %d of %s", t.limit, t.kind)
	}
	for _, taken := t.items[t.next]; taken || t.next > t.last; _, taken = t.items[t.next] {
		if t.next++; t.next > t.last {
			t.next = t.first
		}
	}
	o := item.base()
	o.kind, o.number = t.kind, t.next
	o.use(uses...)
	t.items[o.number] = item
	c.live[t.kind]++
	if t.next++; !t.dense {
		t.next += c.random.Uint32N(3)
	}
	return nil
}

func (t *table[T]) get(number uint32) (T, error) {
	item, ok := t.items[number]
	if !ok {
		return item, refuse(badResource, "there is no %s %#x", t.kind, number)
	}
	return item, nil
}

func (t *table[T]) unused(number uint32) (T, error) {
	item, err := t.get(number)
	if err == nil && item.base().users > 0 {
		err = refuse(resourceBusy, "%v is in use by %d objects", item.base(), item.base().users)
	}
	return item, err
}

func (t *table[T]) remove(c *Card, number uint32) (T, error) {
	item, err := t.unused(number)
	if err != nil {
		return item, err
	}
	item.base().release()
	delete(t.items, number)
	if c.live[t.kind]--; c.live[t.kind] == 0 {
		delete(c.live, t.kind)
	}
	return item, nil
}

// create adds an item and puts its number in the reply.
func (t *table[T]) create(c *Card, cmd *command, number field, item T, uses ...*object) error {
	if err := t.add(c, item, uses...); err != nil {
		return err
	}
	number.Set(cmd.out, uint64(item.base().number))
	return nil
}

// destroy removes the item that a command names.
func (t *table[T]) destroy(c *Card, cmd *command, number field) error {
	_, err := t.remove(c, number.Uint32(cmd.in))
	return err
}

func (c *Card) describeObjects() (list []string) {
	for _, kind := range slices.Sorted(maps.Keys(c.live)) {
		list = append(list, fmt.Sprintf("%d of %s", c.live[kind], kind))
	}
	return list
}
