package shmem

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/mlx5/mlx5/pkg/hca"
	"github.com/mlx5/mlx5/pkg/port"
)

// Defaults and limits of a [Config].
const (
	DefaultHeapSize   = 64 << 20
	DefaultTimeout    = 8 * time.Second
	DefaultQueueDepth = 112 // with the slack that a send ring needs, 8 KiB
	MaxPEs            = 1 << rankBits

	// StartTimeout is how long Init waits for the other PEs, unless its context has a deadline.
	StartTimeout = 5 * time.Minute

	// HeapSizeVariable is the environment variable that OpenSHMEM defines for the heap's size, such as "1.5G".
	HeapSizeVariable = "SHMEM_SYMMETRIC_SIZE"

	rankBits = 20
)

// Config holds a PE's options. The zero value joins the job of the launcher that started
// the process, and without a launcher makes a job of one PE.
type Config struct {
	// Device names the card as for [port.Open]; the default is MLX5_DEVICE. It may list
	// several, as in "3b:00.2,3b:00.3", of which each PE on a host takes the one at its local rank.
	Device string
	// Port, if set, is used in place of Device, and is left open.
	Port *port.Port

	// HeapSize is the bytes in the symmetric heap, which must be the same on every PE.
	// The default is SHMEM_SYMMETRIC_SIZE, or else [DefaultHeapSize].
	HeapSize int
	// Timeout is the longest that a PE's card can be silent before the PE counts as dead. A
	// card may give up on it after a quarter of that, and repeats a lost packet after a 32nd.
	Timeout time.Duration
	// QueueDepth is how many requests a context may have in flight to one PE.
	QueueDepth int
	// Observer, if set, is told of each call as it returns, in the goroutine that made it.
	Observer func(Call)

	// Goroutines, if not 0, has [Config.Run] start that many PEs in this process, on one card.
	Goroutines int

	// Store, if set, takes the place of a launcher. The three numbers below go with it.
	Store Store
	// Rank numbers this PE among Size in the job, and LocalRank among those on its host.
	Rank, Size, LocalRank int
}

// Store is where the PEs of one job, and no others, find each other. Whoever can read it can join
// the job. Keys and values are at most 256 characters of visible ASCII. Calls may overlap.
type Store interface {
	// Put adds an entry. No key is put twice.
	Put(ctx context.Context, key, value string) error
	// Barrier returns once every PE has called it as often as this one.
	Barrier(ctx context.Context) error
	// Get returns an entry that some PE put before a Barrier.
	Get(ctx context.Context, key string) (string, error)
}

func (c Config) withDefaults() (Config, error) {
	if text := strings.TrimSpace(os.Getenv(HeapSizeVariable)); c.HeapSize == 0 && text != "" {
		var ok bool
		if c.HeapSize, ok = parseSize(text); !ok {
			return c, fmt.Errorf("%s=%.40q is not a size that this host can have, such as 512M or 1.5G", HeapSizeVariable, text)
		}
	}
	c.HeapSize, c.Timeout = cmp.Or(c.HeapSize, DefaultHeapSize), cmp.Or(c.Timeout, DefaultTimeout)
	c.QueueDepth = cmp.Or(c.QueueDepth, DefaultQueueDepth)
	return c, errors.Join(
		hca.CheckLimit("HeapSize", c.HeapSize, 1, maxHeapSize),
		hca.CheckLimit("Timeout, in nanoseconds,", c.Timeout, time.Millisecond, time.Hour),
		hca.CheckLimit("QueueDepth", c.QueueDepth, leastDepth, 16384),
		hca.CheckLimit("Goroutines", c.Goroutines, 0, MaxPEs))
}

const maxHeapSize = hca.MaxRegion - 1<<20 // the rest is for what follows the heap in its region

var sizePattern = regexp.MustCompile(`^([0-9]+\.?[0-9]*|\.[0-9]+) *(?:([kmgt])i?)?b?$`)

// parseSize reads a number with an optional suffix for a power of 1,024.
func parseSize(text string) (size int, ok bool) {
	match := sizePattern.FindStringSubmatch(strings.ToLower(text))
	if match == nil {
		return 0, false
	}
	number, err := strconv.ParseFloat(match[1], 64)
	if match[2] != "" {
		number = math.Ldexp(number, 10+10*strings.Index("kmgt", match[2]))
	}
	if err != nil || number == 0 || number > maxHeapSize {
		return 0, false
	}
	return int(math.Ceil(number)), true
}
