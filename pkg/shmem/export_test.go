package shmem

import "github.com/mlx5/mlx5/pkg/rdma"

// Unmask has a context behave as if the cards lacked masked atomics.
func Unmask(c *Context) error {
	for pe := range c.links {
		l, err := c.linkTo(pe)
		if err != nil {
			return err
		}
		l.masked = false
	}
	return nil
}

// NewMemoryStore returns a Store for PEs that a test starts itself.
func NewMemoryStore(size int) Store { return newMemoryStore(size) }

// Address is where a PE listens.
func Address(p *PE) rdma.Addr { return p.listener.Addr() }

// Hello returns what a member of p's job sends to connect to a rank.
func Hello(p *PE, rank int) []byte { return p.directory.secret.seal(newGreeting(hello, rank, 0)) }
