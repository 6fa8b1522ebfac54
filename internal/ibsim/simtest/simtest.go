// Package simtest runs ibsim, OpenSM and the stock InfiniBand tools for tests and
// benchmarks. They talk over abstract unix sockets whose names are new each time.
package simtest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/mlx5/mlx5/internal/ibsim"
)

// Packages are the Debian packages that this needs.
const Packages = "ibsim-utils libumad2sim0 opensm infiniband-diags"

// Simulator is a running ibsim.
type Simulator struct {
	Name string // its IBSIM_SOCKNAME

	dir      string
	console  io.WriteCloser
	children []*exec.Cmd
}

// Start runs ibsim on a topology, and returns when it takes clients.
func Start(ctx context.Context, t *Topology) (_ *Simulator, err error) {
	s := &Simulator{Name: fmt.Sprint("simtest", rand.Uint64())}
	if s.dir, err = os.MkdirTemp("", "ibsim"); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(fmt.Errorf("starting ibsim (Debian: %s): %w", Packages, err), s.Close())
		}
	}()
	file := filepath.Join(s.dir, "fabric.net")
	if err := os.WriteFile(file, []byte(t.String()), 0o600); err != nil {
		return nil, err
	}
	cmd := exec.Command("ibsim", append(t.sizes(), "-s", file)...)
	cmd.Env = s.Environment("")
	if s.console, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if err := s.background(cmd, "ibsim.log"); err != nil {
		return nil, err
	}
	return s, await(ctx, func() bool {
		c, err := ibsim.Dial(s.Name, "")
		return err == nil && c.Close() == nil
	})
}

// Environment is that of a program that attaches to the simulator at a node.
func (s *Simulator) Environment(node string) []string {
	// With IBSIM_SERVER_NAME the stock tools would use UDP.
	env := slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "IBSIM_") })
	return append(env, "IBSIM_SOCKNAME="+s.Name, "SIM_HOST="+node, "OSM_TMP_DIR="+s.dir, "OSM_CACHE_DIR="+s.dir)
}

// Tool returns the command that runs a stock tool at a node.
func (s *Simulator) Tool(ctx context.Context, node string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "ibsim-run", args...)
	cmd.Env, cmd.Dir = s.Environment(node), s.dir
	return cmd
}

// StartOpenSM runs a subnet manager at a node, and returns when the subnet is up.
func (s *Simulator) StartOpenSM(ctx context.Context, node string, options ...string) error {
	args := append([]string{"opensm", "-F", os.DevNull, "-d2", "-s", "0", "-f", filepath.Join(s.dir, "opensm.log")}, options...)
	if err := s.background(s.Tool(context.Background(), node, args...), "opensm.out"); err != nil {
		return err
	}
	return await(ctx, func() bool { return strings.Contains(s.read("opensm.log"), "SUBNET UP") })
}

// Console gives ibsim a command, such as `Unlink "h1"`, and waits for its next prompt.
func (s *Simulator) Console(ctx context.Context, command string) error {
	prompts := func() int { return strings.Count(s.read("ibsim.log"), "sim> ") }
	before := prompts()
	if _, err := fmt.Fprintln(s.console, command); err != nil {
		return err
	}
	return await(ctx, func() bool { return prompts() > before })
}

// Close ends the processes.
func (s *Simulator) Close() error {
	for _, cmd := range slices.Backward(s.children) {
		_ = cmd.Process.Kill() // it may have ended
		_ = cmd.Wait()         // which reports the signal
	}
	s.children = nil
	return os.RemoveAll(s.dir)
}

func (s *Simulator) background(cmd *exec.Cmd, log string) error {
	out, err := os.Create(filepath.Join(s.dir, log))
	if err != nil {
		return err
	}
	defer out.Close()
	cmd.Stdout, cmd.Stderr = out, out
	if err := cmd.Start(); err != nil {
		return err
	}
	s.children = append(s.children, cmd)
	return nil
}

func (s *Simulator) read(log string) string {
	text, _ := os.ReadFile(filepath.Join(s.dir, log)) // it may not be there yet
	return string(text)
}

func await(ctx context.Context, ready func() bool) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for !ready() {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(20 * time.Millisecond):
		}
	}
	return nil
}
