package pmi

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync/atomic"
)

// Errors of [Inherit].
var (
	ErrNoLauncher    = errors.New("pmi: no launcher started this process")
	ErrOtherLauncher = errors.New("the launcher offers no PMI-1 socket: use mpiexec.hydra without -pmi-port, or srun --mpi=pmi2")
	ErrTaken         = errors.New("a process can join its launcher's job only once")
)

// inherited keeps the socket open until Finalize or the process's end. Hydra takes
// an early hang-up for a crash, and kills the job before anyone can say what went wrong.
var inherited atomic.Pointer[os.File]

var taken atomic.Bool

// Inherit connects to the launcher that started this process.
func Inherit(ctx context.Context) (*Client, error) {
	descriptor, place, err := readEnvironment(os.Getenv)
	if err != nil {
		return nil, err
	}
	if taken.Swap(true) {
		return nil, ErrTaken
	}
	socket, err := adopt(descriptor)
	if err != nil {
		return nil, fmt.Errorf("pmi: PMI_FD=%d: %w", descriptor, err)
	}
	inherited.Store(socket)
	return New(ctx, socket, place)
}

func readEnvironment(get func(string) string) (descriptor int, place Place, err error) {
	if get("PMI_FD") == "" {
		// Going on alone would run the program once for each process, and each would think itself the whole job.
		for _, name := range []string{"PMI_PORT", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"} {
			if cmp.Or(get(name), "1") != "1" {
				return 0, place, fmt.Errorf("%s is set, but %w", name, ErrOtherLauncher)
			}
		}
		return 0, place, ErrNoLauncher
	}
	number := func(name string) int {
		n, bad := strconv.ParseUint(get(name), 10, 31)
		if bad != nil {
			err = cmp.Or(err, fmt.Errorf("pmi: %s=%.40q is not a whole number", name, get(name)))
		}
		return int(n)
	}
	descriptor, place.Rank, place.Size = number("PMI_FD"), number("PMI_RANK"), number("PMI_SIZE")
	// Hydra's comes first: inside a Slurm allocation, Slurm's describes Hydra's own helper.
	for _, name := range []string{"MPI_LOCALRANKID", "SLURM_LOCALID"} {
		if get(name) != "" {
			place.LocalRank = number(name)
			break
		}
	}
	if err == nil && place.Rank >= place.Size {
		err = fmt.Errorf("pmi: PMI_RANK=%d is not below PMI_SIZE=%d", place.Rank, place.Size)
	}
	return descriptor, place, err
}
