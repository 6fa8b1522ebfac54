//go:build linux

package rig

import (
	"sync"
	"testing"

	"github.com/mlx5/mlx5/test/rig/agent"
)

// Tunnel returns a port on from's 127.0.0.1 that leads to a port on to's 127.0.0.1.
// It carries the TCP side channels of programs like ibv_rc_pingpong. A connection is
// accepted even if nothing listens at the far end yet, so use [Machine.AwaitPort] first.
func Tunnel(tb testing.TB, from, to *Machine, port int) int {
	tb.Helper()
	var listener agent.Listener
	check(tb, from.call("Listen", 0, &listener))
	tb.Cleanup(func() { from.close(listener.Handle) })
	go func() {
		for {
			var near agent.Handle
			if from.call("Accept", listener.Handle, &near) != nil {
				return
			}
			go splice(from, to, near, port)
		}
	}()
	return listener.Port
}

func splice(from, to *Machine, near agent.Handle, port int) {
	defer from.close(near)
	var far agent.Handle
	if to.call("Dial", port, &far) != nil {
		return
	}
	defer to.close(far)
	var forward sync.WaitGroup
	forward.Go(func() { pump(from, to, near, far) })
	pump(to, from, far, near)
	forward.Wait()
}

func pump(from, to *Machine, source, sink agent.Handle) {
	for {
		var data []byte
		ended := from.agent.Call("Agent.Read", source, &data) != nil
		if to.call("Write", agent.Chunk{Conn: sink, Data: data}, new(bool)) != nil || ended {
			return
		}
	}
}

func (m *Machine) close(h agent.Handle) { _ = m.call("Close", h, new(bool)) }

// FreePort returns a TCP port that nothing on the machine listens on at the moment.
func (m *Machine) FreePort(tb testing.TB) int {
	tb.Helper()
	var listener agent.Listener
	check(tb, m.call("Listen", 0, &listener))
	m.close(listener.Handle)
	return listener.Port
}
