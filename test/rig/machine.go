//go:build linux

package rig

import (
	"cmp"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/mlx5/mlx5/test/rig/agent"
)

// DefaultLimit is how long a machine may be in use. It only has to end a hang, so it
// leaves room for a host that is many times slower than usual.
// RIG_LIMIT, such as "40s", replaces it.
var DefaultLimit = func() time.Duration {
	limit, _ := time.ParseDuration(os.Getenv("RIG_LIMIT"))
	return cmp.Or(limit, 5*time.Minute)
}()

var verbose = os.Getenv("RIG_VERBOSE") != ""

// Machine runs shell scripts: it is the host or a guest. The shell is dash with -e,
// and a script's output is its standard output and standard error together.
type Machine struct {
	// Dir is where scripts start. The test can read and write it under the same path.
	Dir string

	name        string
	environment []string
	deadline    time.Time
	agent       *rpc.Client
}

// Host returns the machine that the test itself runs on.
func Host(tb testing.TB) *Machine {
	tb.Helper()
	near, far := net.Pipe()
	go agent.Serve(far)
	tb.Cleanup(func() { near.Close() })
	environment := []string{"PATH=" + os.Getenv("PATH") + ":/usr/sbin:" + binDir(tb)}
	return &Machine{TempDir(tb), "host", environment, time.Now().Add(DefaultLimit), rpc.NewClient(near)}
}

// call gives up shortly after the deadline, when only clean-up is left to do.
func (m *Machine) call(method string, argument, result any) error {
	select {
	case call := <-m.agent.Go("Agent."+method, argument, result, nil).Done:
		return call.Error
	case <-time.After(max(time.Until(m.deadline), 5*time.Second)):
		return fmt.Errorf("the %s does not answer", m.name)
	}
}

// Run runs a script and returns its output. Failure ends the test.
func (m *Machine) Run(tb testing.TB, script string) string {
	tb.Helper()
	return m.Start(tb, script).Wait(tb)
}

// Try runs a script and returns its output and exit status.
func (m *Machine) Try(tb testing.TB, script string) (output string, status int) {
	tb.Helper()
	return m.Start(tb, script).Result(tb)
}

// Fail runs a script that must fail, and returns its output.
func (m *Machine) Fail(tb testing.TB, script string) string {
	tb.Helper()
	output, status := m.Try(tb, script)
	if status == 0 {
		tb.Fatalf("%s: succeeded, but should have failed: %s", m.name, script)
	}
	return output
}

// Until repeats a command until it succeeds.
func (m *Machine) Until(tb testing.TB, command string) {
	tb.Helper()
	m.Run(tb, "until "+command+"; do sleep 0.1; done")
}

// AwaitPort waits until something listens on a TCP port, without connecting to it.
func (m *Machine) AwaitPort(tb testing.TB, port int) {
	tb.Helper()
	m.Until(tb, fmt.Sprintf("grep -qsE ':%04X 0+:0000 0A' /proc/net/tcp /proc/net/tcp6", port))
}

// Process is a running script.
type Process struct {
	machine *Machine
	handle  agent.Handle
	script  string
	changed chan struct{}
	ended   chan struct{}
	status  int   // valid once ended
	lost    error // likewise

	mu     sync.Mutex
	output strings.Builder
}

// Start starts a script, which is killed if it outlives the test.
func (m *Machine) Start(tb testing.TB, script string) *Process {
	tb.Helper()
	p := &Process{machine: m, script: script, changed: make(chan struct{}, 1), ended: make(chan struct{})}
	if err := m.call("Start", agent.Script{Text: script, Dir: m.Dir, Environment: m.environment}, &p.handle); err != nil {
		tb.Fatalf("%s: cannot start %s: %v", m.name, script, err)
	}
	p.echo("$ " + script + "\n")
	go p.follow()
	transcriptOf(tb).add(p)
	tb.Cleanup(func() {
		select {
		case <-p.ended:
		default:
			p.Signal(syscall.SIGKILL)
			select {
			case <-p.ended:
			case <-time.After(10 * time.Second): // stuck in the guest's kernel
			}
		}
	})
	return p
}

func (p *Process) echo(text string) {
	if verbose {
		for line := range strings.Lines(text) {
			fmt.Printf("%s %s %d| %s\n", time.Now().Format("04:05.0"), p.machine.name, p.handle, strings.TrimSuffix(line, "\n"))
		}
	}
}

func (p *Process) follow() {
	defer close(p.ended)
	for {
		var news agent.News
		p.lost = p.machine.agent.Call("Agent.Poll", p.handle, &news)
		p.echo(string(news.Output))
		p.mu.Lock()
		p.output.Write(news.Output)
		p.mu.Unlock()
		if p.status = news.Status; news.Ended || p.lost != nil {
			return
		}
		select {
		case p.changed <- struct{}{}:
		default:
		}
	}
}

// Output returns what the script has printed so far.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// Signal sends a signal to the script and its children.
func (p *Process) Signal(signal syscall.Signal) {
	_ = p.machine.call("Kill", agent.Signal{Process: p.handle, Signal: signal}, new(bool)) // Result reports a lost machine
}

// Await waits until the script has printed text, and returns its output so far.
func (p *Process) Await(tb testing.TB, text string) string {
	tb.Helper()
	for !strings.Contains(p.Output(), text) {
		select {
		case <-p.changed:
		case <-p.ended:
			if !strings.Contains(p.Output(), text) {
				tb.Fatalf("%s: ended without printing %q: %s", p.machine.name, text, p.script)
			}
		case <-time.After(time.Until(p.machine.deadline)):
			tb.Fatalf("%s: out of time waiting for %q from: %s", p.machine.name, text, p.script)
		}
	}
	return p.Output()
}

// Result waits for the script to end, and returns its output and exit status.
func (p *Process) Result(tb testing.TB) (output string, status int) {
	tb.Helper()
	select {
	case <-p.ended:
	case <-time.After(max(time.Until(p.machine.deadline), time.Second)):
		tb.Fatalf("%s: out of time waiting for: %s", p.machine.name, p.script)
	}
	if p.lost != nil {
		tb.Fatalf("%s: stopped (%v) during: %s", p.machine.name, p.lost, p.script)
	}
	return p.Output(), p.status
}

// Wait waits for the script to succeed, and returns its output.
func (p *Process) Wait(tb testing.TB) string {
	tb.Helper()
	output, status := p.Result(tb)
	if status != 0 {
		tb.Fatalf("%s: exit status %d from: %s", p.machine.name, status, p.script)
	}
	return output
}

// Contains fails the test unless text holds each of the parts.
func Contains(tb testing.TB, text string, parts ...string) {
	tb.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			tb.Errorf("%q is missing from:\n%s", part, tail(text))
		}
	}
}
