// Package pmi is a client of PMI-1, the protocol in which Hydra and Slurm give the
// processes of a job a key-value store: one line of "cmd=NAME KEY=VALUE...", and one
// in answer, over a socket that the process inherits. Flux's RFC 13 specifies it.
package pmi

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
)

// Limits of an entry. The launchers advertise values of 1,024 bytes, but Hydra cuts
// those short and Slurm counts the whole line against them.
const (
	MaxKey   = 63
	MaxValue = 512
)

// ErrEntry refuses a key or a value that a launcher would damage.
var ErrEntry = errors.New("pmi: a key or value is empty, too long, or holds other than visible ASCII without '='")

// AnswerError is a launcher's refusal of a command, or an answer that does not fit it.
type AnswerError struct{ Command, Answer string }

func (e *AnswerError) Error() string {
	return fmt.Sprintf("pmi: the launcher answered %s with %.200q", e.Command, e.Answer)
}

// Client is a connection to the launcher. It is safe from any goroutine.
type Client struct {
	Place

	socket  io.ReadWriteCloser
	answers *bufio.Scanner
	space   string        // the job's name for its store
	turn    chan struct{} // held from a command until its answer
}

// Place is where a process stands in its job.
type Place struct {
	Rank, Size int
	LocalRank  int // among the processes on its host
}

// New greets the launcher at the other end of socket.
func New(ctx context.Context, socket io.ReadWriteCloser, place Place) (*Client, error) {
	c := &Client{Place: place, socket: socket, answers: bufio.NewScanner(socket), turn: make(chan struct{}, 1)}
	if _, err := c.call(ctx, "init pmi_version=1 pmi_subversion=1", "response_to_init", ""); err != nil {
		return nil, err
	}
	var err error
	if c.space, err = c.call(ctx, "get_my_kvsname", "my_kvsname", "kvsname"); err != nil {
		return nil, err
	}
	return c, nil
}

// Put adds an entry, which Get finds after the next Barrier. A key can be put only once in a job.
func (c *Client) Put(ctx context.Context, key, value string) error {
	if !fits(key, MaxKey) || !fits(value, MaxValue) {
		return ErrEntry
	}
	_, err := c.call(ctx, fmt.Sprintf("put kvsname=%s key=%s value=%s", c.space, key, value), "put_result", "")
	return err
}

// Barrier returns once every process of the job has called it.
func (c *Client) Barrier(ctx context.Context) error {
	_, err := c.call(ctx, "barrier_in", "barrier_out", "")
	return err
}

// Get returns an entry's value. It does not wait for a missing one.
func (c *Client) Get(ctx context.Context, key string) (string, error) {
	if !fits(key, MaxKey) {
		return "", ErrEntry
	}
	return c.call(ctx, fmt.Sprintf("get kvsname=%s key=%s", c.space, key), "get_result", "value")
}

// Finalize tells the launcher that the process has ended its part well, and hangs up.
func (c *Client) Finalize(ctx context.Context) error {
	_, err := c.call(ctx, "finalize", "finalize_ack", "")
	return errors.Join(err, c.socket.Close())
}

func fits(text string, most int) bool {
	return text != "" && len(text) <= most && !strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' || r == '=' })
}

// call sends a command, and returns one field of the answer. A caller that gives up
// leaves the exchange running, so that its answer is not taken for the next one's.
func (c *Client) call(ctx context.Context, command, answer, field string) (string, error) {
	name, _, _ := strings.Cut(command, " ") // the rest may hold a secret
	select {
	case c.turn <- struct{}{}:
	case <-ctx.Done():
		return "", fmt.Errorf("pmi: %s: %w", name, context.Cause(ctx))
	}
	var line string
	done := make(chan error, 1)
	go func() {
		defer func() { <-c.turn }()
		_, err := io.WriteString(c.socket, "cmd="+command+"\n")
		if err == nil && !c.answers.Scan() {
			err = cmp.Or(c.answers.Err(), io.ErrUnexpectedEOF)
		}
		line = c.answers.Text()
		done <- err
	}()
	select {
	case err := <-done:
		if err != nil {
			return "", fmt.Errorf("pmi: the launcher did not answer %s: %w", name, err)
		}
	case <-ctx.Done():
		return "", fmt.Errorf("pmi: %s: %w", name, context.Cause(ctx))
	}
	value, ok := parse(line, answer, field)
	if !ok {
		return "", &AnswerError{name, line}
	}
	return value, nil
}

// parse returns a field of a line that is the expected answer and reports success, which may go unsaid.
func parse(line, answer, field string) (value string, ok bool) {
	fields := map[string]string{}
	for word := range strings.FieldsSeq(line) {
		if key, value, found := strings.Cut(word, "="); found && key != "" {
			fields[key] = value
		}
	}
	return fields[field], fields["cmd"] == answer && cmp.Or(fields["rc"], "0") == "0" && (field == "" || fields[field] != "")
}
