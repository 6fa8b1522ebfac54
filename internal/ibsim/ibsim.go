// Package ibsim attaches to a running ibsim, the InfiniBand fabric simulator, as
// one of its nodes. The protocol is that of include/ibsim.h in ibsim 0.10 to 0.12,
// built for a 64-bit host.
package ibsim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"time"
)

var (
	be   = binary.BigEndian
	host = binary.NativeEndian
)

// Control requests. A reply of kind 0 is a refusal.
const (
	controlConnect    = 1
	controlDisconnect = 2
	controlNodeInfo   = 7
	controlPortInfo   = 8
	controlPKeys      = 10

	controlMagic   = 0xdeadbeef
	controlTimeout = 10 * time.Second
	nodeNameSize   = 32
)

var errRefused = errors.New("refused")

// Conn is an attachment to one node.
type Conn struct {
	data  *dataSocket
	close func() error

	mu      sync.Mutex // one control request at a time
	control *net.UnixConn
	slot    uint32
}

// Dial attaches to the simulator whose IBSIM_SOCKNAME is name. node is a node's
// id or description; if it is empty, the simulator takes its first node.
func Dial(name, node string) (_ *Conn, err error) {
	if len(node) >= nodeNameSize {
		return nil, fmt.Errorf("ibsim: the node name %q is longer than %d bytes", node, nodeNameSize-1)
	}
	// The names are abstract, and their final NUL counts.
	address := func(role string, id ...any) *net.UnixAddr {
		return &net.UnixAddr{Net: "unixgram", Name: "@" + name + ":" + role + fmt.Sprint(id...) + "\x00"}
	}
	c, id := new(Conn), rand.Uint32N(1<<31-1)+1
	if c.control, err = net.DialUnix("unixgram", address("ctl", id), address("ctl")); err != nil {
		return nil, fmt.Errorf("ibsim: no simulator runs with IBSIM_SOCKNAME=%q: %w", name, errors.Unwrap(err))
	}
	// The simulator exits if this socket is missing when it is told of it.
	if c.data, err = listen(address("in", id)); err != nil {
		return nil, errors.Join(err, c.control.Close())
	}
	hello := make([]byte, 12+nodeNameSize) // id, QP, is-SM, node
	host.PutUint32(hello, id)
	copy(hello[12:], node)
	reply, err := c.ask(controlConnect, hello)
	if errors.Is(err, errRefused) {
		err = fmt.Errorf("ibsim: the simulator has no node %q (see SIM_HOST), or ten clients already", node)
	}
	if err != nil {
		return nil, errors.Join(err, c.control.Close(), c.data.Close())
	}
	c.slot = host.Uint32(reply[:])
	c.close = sync.OnceValue(func() error {
		_, _ = c.ask(controlDisconnect, nil) // frees the slot, if the simulator is still there
		return errors.Join(c.control.Close(), c.data.Close())
	})
	if err := c.data.connect(address("out", c.slot)); err != nil {
		return nil, errors.Join(fmt.Errorf("ibsim: %w", err), c.Close())
	}
	return c, nil
}

// Close detaches, and ends a Receive that is waiting.
func (c *Conn) Close() error { return c.close() }

func (c *Conn) ask(kind uint32, argument []byte) (reply [64]byte, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var m [80]byte
	for i, v := range []uint32{controlMagic, c.slot, kind, uint32(len(argument))} {
		host.PutUint32(m[4*i:], v)
	}
	copy(m[16:], argument)
	if err = c.control.SetDeadline(time.Now().Add(controlTimeout)); err == nil {
		_, err = c.control.Write(m[:])
	}
	if err == nil {
		_, err = io.ReadFull(c.control, m[:])
	}
	if err == nil && host.Uint32(m[8:]) != kind {
		err = errRefused
	}
	if err != nil {
		return reply, fmt.Errorf("ibsim: control request %d: %w", kind, err)
	}
	return [64]byte(m[16:]), nil
}

// NodeInfo returns the attribute of that name for our node.
func (c *Conn) NodeInfo() ([64]byte, error) { return c.ask(controlNodeInfo, nil) }

// PortInfo returns the attribute of that name for our port.
func (c *Conn) PortInfo() ([64]byte, error) { return c.ask(controlPortInfo, []byte{0}) }

// PKeys returns the first block of our port's partition table.
func (c *Conn) PKeys() ([64]byte, error) { return c.ask(controlPKeys, nil) }
