package shmem

import "sync/atomic"

// Lock is a lock among PEs, who get it in the order in which they ask. Allocate it with
// [New] or [Make]. A PE, and not a goroutine, holds it: a PE's goroutines must take turns at calling it.
type Lock struct {
	// It is Mellor-Crummey and Scott's queue, in which each PE waits on its own memory. PEs are numbered from 1.
	last          atomic.Uint64 // at the lock's home, the PE at the end of the queue
	next, granted uint32        // written by the PEs behind and ahead of this one
	held          bool
}

// Lock waits for the lock.
func (k *Lock) Lock(c *Context) error {
	start := c.now()
	_, err := k.acquire(c, swap)
	return c.observed(start, "Lock", noTarget, 0, err)
}

// TryLock takes the lock if it is free, and reports whether it did.
func (k *Lock) TryLock(c *Context) (bool, error) {
	start := c.now()
	held, err := k.acquire(c, compareSwap)
	return held, c.observed(start, "TryLock", noTarget, 0, err)
}

// Unlock waits as c.Quiet does, and then passes the lock on.
func (k *Lock) Unlock(c *Context) error {
	return c.observed(c.now(), "Unlock", noTarget, 0, k.release(c))
}

// home checks the lock's state, and returns the PE that keeps its queue. Locks are spread over all.
func (k *Lock) home(c *Context, held bool) (int, error) {
	offset, err := c.checkWords(addressOf(k), 8, sizeOf[Lock]()/8)
	if err == nil && k.held != held {
		err = ErrLockState
	}
	return int(uint64(offset) * 0x9e3779b97f4a7c15 >> 32 % uint64(c.pe.size)), err
}

func (k *Lock) acquire(c *Context, join changeKind) (bool, error) {
	home, err := k.home(c, false)
	if err != nil {
		return false, err
	}
	k.next, k.granted = 0, 0
	self := uint32(c.pe.rank + 1)
	ahead, err := c.fetch(addressOf(&k.last), change{kind: join, size: 8, value: uint64(self)}, home)
	if err != nil || ahead != 0 && join == compareSwap {
		return false, err
	}
	if ahead != 0 {
		if err := c.put(addressOf(&k.next), bytesAt(&self), int(ahead-1), blocking); err != nil {
			return false, err
		}
		if _, _, err := compare(c, &k.granted, NotEqual, 0, blocking); err != nil {
			return false, err
		}
	}
	k.held = true
	return true, nil
}

func (k *Lock) release(c *Context) error {
	home, err := k.home(c, true)
	if err != nil {
		return err
	}
	if err := c.quiet(); err != nil {
		return err
	}
	k.held = false
	self := uint32(c.pe.rank + 1)
	if load(&k.next) == 0 {
		last, err := c.fetch(addressOf(&k.last), change{kind: compareSwap, size: 8, compare: uint64(self)}, home)
		if err != nil || last == uint64(self) {
			return err
		}
	}
	behind, _, err := compare(c, &k.next, NotEqual, 0, blocking)
	if err != nil {
		return err
	}
	return c.put(addressOf(&k.granted), bytesAt(&self), int(behind-1), blocking)
}
