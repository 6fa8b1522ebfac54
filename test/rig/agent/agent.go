//go:build linux

// Package agent runs scripts and opens loopback connections on behalf of package
// rig, by net/rpc. The same service stands for a guest and for the host.
package agent

import (
	"errors"
	"io"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// Serve answers calls to [Agent] until conn ends.
func Serve(conn io.ReadWriteCloser) {
	server := rpc.NewServer()
	if err := server.Register(new(Agent)); err != nil {
		panic(err)
	}
	server.ServeConn(conn)
}

// Agent is the service.
type Agent struct {
	last    atomic.Int64
	objects sync.Map
}

// Handle names a process, listener or connection.
type Handle int64

func (a *Agent) add(object any) Handle {
	h := Handle(a.last.Add(1))
	a.objects.Store(h, object)
	return h
}

func get[T any](a *Agent, h Handle) T {
	object, _ := a.objects.Load(h)
	return object.(T)
}

type process struct {
	cmd    *exec.Cmd
	output *os.File // not a pipe, so that what a script leaves running cannot hold up its end
	offset int64
	ended  chan struct{}
}

// Script is a shell script and what to add to its environment.
type Script struct {
	Text, Dir   string
	Environment []string
}

// Start runs a script in a process group of its own.
func (a *Agent) Start(script Script, h *Handle) error {
	output, err := os.CreateTemp("", "output")
	if err != nil {
		return err
	}
	cmd := exec.Command("/usr/bin/dash", "-ec", script.Text)
	cmd.Dir, cmd.Env = script.Dir, append(os.Environ(), script.Environment...)
	cmd.Stdout, cmd.Stderr = output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := errors.Join(os.Remove(output.Name()), cmd.Start()); err != nil {
		return err
	}
	p := &process{cmd: cmd, output: output, ended: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // Poll reports the status
		close(p.ended)
	}()
	*h = a.add(p)
	return nil
}

// News is what a process did since the last Poll.
type News struct {
	Output []byte
	Ended  bool
	Status int // as a shell gives it: 128 plus the number of a fatal signal
}

// Poll waits for a process to print or end.
func (a *Agent) Poll(h Handle, news *News) (err error) {
	p := get[*process](a, h)
	for err == nil && len(news.Output) == 0 && !news.Ended {
		select {
		case <-p.ended:
			defer p.output.Close()
			status := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
			if news.Ended, news.Status = true, status.ExitStatus(); status.Signaled() {
				news.Status = 128 + int(status.Signal())
			}
		case <-time.After(50 * time.Millisecond):
		}
		news.Output, err = io.ReadAll(io.NewSectionReader(p.output, p.offset, 1<<40))
		p.offset += int64(len(news.Output))
	}
	return err
}

// Signal is a signal for a process and its children.
type Signal struct {
	Process Handle
	Signal  syscall.Signal
}

// Kill sends a signal, unless the process has ended.
func (a *Agent) Kill(s Signal, _ *bool) error {
	p := get[*process](a, s.Process)
	select {
	case <-p.ended:
	default:
		_ = syscall.Kill(-p.cmd.Process.Pid, s.Signal) // it may be ending right now
	}
	return nil
}

// Listener is a TCP listener on loopback.
type Listener struct {
	Handle Handle
	Port   int
}

func loopback(port int) *net.TCPAddr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: port} }

// Listen listens on a port, or on any free one for 0.
func (a *Agent) Listen(port int, l *Listener) error {
	listener, err := net.ListenTCP("tcp4", loopback(port))
	if err == nil {
		*l = Listener{a.add(listener), listener.Addr().(*net.TCPAddr).Port}
	}
	return err
}

// Accept waits for a connection.
func (a *Agent) Accept(listener Handle, h *Handle) error {
	conn, err := get[net.Listener](a, listener).Accept()
	*h = a.add(conn)
	return err
}

// Dial connects to a port on loopback.
func (a *Agent) Dial(port int, h *Handle) error {
	conn, err := net.DialTCP("tcp4", nil, loopback(port))
	*h = a.add(conn)
	return err
}

// Read waits for bytes from a connection.
func (a *Agent) Read(h Handle, data *[]byte) error {
	buffer := make([]byte, 32<<10)
	n, err := get[net.Conn](a, h).Read(buffer)
	*data = buffer[:n]
	return err
}

// Chunk is bytes for a connection. None means that no more will come.
type Chunk struct {
	Conn Handle
	Data []byte
}

// Write sends a chunk.
func (a *Agent) Write(c Chunk, _ *bool) error {
	conn := get[*net.TCPConn](a, c.Conn)
	if len(c.Data) == 0 {
		return conn.CloseWrite()
	}
	_, err := conn.Write(c.Data)
	return err
}

// Close closes a listener or a connection.
func (a *Agent) Close(h Handle, _ *bool) error { return get[io.Closer](a, h).Close() }
