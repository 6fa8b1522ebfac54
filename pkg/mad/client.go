package mad

import (
	"cmp"
	"context"
	"slices"
	"time"
)

const (
	defaultWindow   = 16
	defaultTimeout  = 250 * time.Millisecond
	defaultAttempts = 8

	// MaxWindow is the largest window of a client.
	MaxWindow = 256
)

// Options tune a [Client]. Zero and negative values mean the defaults.
type Options struct {
	// Window is how many requests may be in flight: 16 by default, and at most
	// MaxWindow. Switches drop the subnet management packets they cannot buffer.
	Window int
	// Timeout is how long to wait before asking again, 250 ms by default. The
	// subnet administrator, which is software, gets four times as long. The first
	// two repeats of any other Get come sooner, after a quarter and a half of it.
	Timeout time.Duration
	// Attempts is how often to ask before giving up, 8 by default.
	Attempts int
	// MKey and SMKey go into subnet management and administration requests that have no key.
	MKey, SMKey uint64
}

// Client runs transactions over an agent. It is safe from any goroutine, and all
// of them share its window. It needs no closing.
type Client struct {
	agent   *Agent
	options Options
	idle    chan *call
}

// NewClient returns a client. An agent may have several.
func NewClient(a *Agent, o Options) *Client {
	o.Window = min(cmp.Or(max(o.Window, 0), defaultWindow), MaxWindow)
	o.Timeout = cmp.Or(max(o.Timeout, 0), defaultTimeout)
	o.Attempts = cmp.Or(max(o.Attempts, 0), defaultAttempts)
	c := &Client{agent: a, options: o, idle: make(chan *call, o.Window)}
	for slot := range o.Window {
		c.idle <- &call{slot: slot}
	}
	return c
}

// Agent returns the agent under c.
func (c *Client) Agent() *Agent { return c.agent }

// Options returns the options in force.
func (c *Client) Options() Options { return c.options }

// Do sends a request and waits for its response. A response that reports a
// failure gives a [*RequestError] that wraps a [StatusError].
func (c *Client) Do(ctx context.Context, request *Message) (*Message, error) {
	var (
		response *Message
		failure  error
		asked    bool
	)
	err := Sweep(ctx, c, func(m *Message) (_ struct{}, ok bool) {
		*m, ok, asked = *request, !asked, true
		return
	}, func(_ struct{}, m *Message, err error) {
		if failure = err; err == nil {
			response = new(*m)
			response.Data = slices.Clone(m.Data)
		}
	})
	if err != nil {
		return nil, request.failed(err)
	}
	return response, failure
}

// Sweep runs many requests, as many at a time as the window allows.
//
// next fills in a request and returns a tag for it, or returns false if it has
// none just now; it is asked again after each response, so responses can lead to
// more requests. done gets each tag back once, with the response or a
// [*RequestError]. The response is valid until done returns, and the request's
// Data must not change until then. Both run on the caller's goroutine, and neither
// may use c.
//
// Sweep returns nil when nothing is in flight and next has nothing. It returns
// early only if ctx ends or the transport fails.
func Sweep[Tag any](ctx context.Context, c *Client, next func(request *Message) (Tag, bool), done func(tag Tag, response *Message, err error)) error {
	tags := make([]Tag, c.options.Window)
	s := sweep{
		Client:   c,
		finished: make(chan *call, c.options.Window),
		next: func(k *call) (ok bool) {
			tags[k.slot], ok = next(&k.request)
			return ok
		},
		done: func(k *call, response *Message, err error) { done(tags[k.slot], response, err) },
	}
	defer s.abandon()
	return s.run(ctx)
}
