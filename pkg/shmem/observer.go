package shmem

import "time"

// Call describes a call that has returned, for [Config.Observer].
type Call struct {
	Name     string // of the function or method, such as "AtomicInc" or "Barrier"
	PE       int    // that made it
	Target   int    // the PE that it addressed, or a broadcast's root in its team; else -1
	Bytes    int    // of the caller's data
	Start    time.Time
	Duration time.Duration
	Err      error
}

const noTarget = -1

// now reads the clock only for an observer. It is the first argument of observed, so that it is evaluated before the work.
func (c *Context) now() time.Duration {
	if c.observer == nil {
		return 0
	}
	return time.Since(c.pe.born)
}

// observed tells any observer of a call, and returns its error.
func (c *Context) observed(start time.Duration, name string, target, bytes int, err error) error {
	if c.observer != nil {
		c.report(start, name, target, bytes, err)
	}
	return err
}

func (c *Context) report(start time.Duration, name string, target, bytes int, err error) {
	c.observer(Call{name, c.pe.rank, target, bytes, c.pe.born.Add(start), time.Since(c.pe.born) - start, err})
}
