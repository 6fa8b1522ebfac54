//go:build linux

package test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mlx5/mlx5/test/rig"
)

// isolated wraps a script so that it has no network but loopback, and leaves no process behind.
// The second address makes a second host for Hydra, and without it Slurm's getaddrinfo finds no IPv4.
func isolated(script string) string {
	unshare := "timeout -s KILL 240 unshare --net --uts --pid --fork --kill-child --mount-proc"
	if os.Geteuid() != 0 {
		unshare += " --map-root-user"
	}
	return fmt.Sprintf("%s sh -e <<'END'\nip link set lo up\nip addr add 127.0.0.2/8 dev lo\nexport MLX5_DEVICE=emu,lan=$PWD/lan\n{\n%s\n} </dev/null\nEND", unshare, script)
}

var shmemExamples = map[string]string{
	"counter": "uint64: 4 PEs counted to 8000: ok",
	"gups":    "4 PEs made 65536 updates",
	"sort":    "4 PEs sorted 400000 keys: ok",
}

// TestShmem runs package shmem's programs under other people's launchers, and beside Open MPI's OpenSHMEM.
func TestShmem(t *testing.T) {
	rig.Need(t, "mpich", "slurm-wlm", "munge", "openmpi-bin", "libopenmpi-dev", "iproute2")
	for name := range shmemExamples {
		rig.Build(t, "examples/"+name)
	}
	// Ours go first, or "sort" would be the system's.
	t.Setenv("PATH", filepath.Dir(rig.Build(t, "test/shmemsequence"))+":"+os.Getenv("PATH"))
	t.Run("hydra", shmemUnderHydra)
	t.Run("slurm", shmemUnderSlurm)
	t.Run("openmpi", shmemBesideOpenMPI)
}

func shmemUnderHydra(t *testing.T) {
	host := rig.Host(t)
	for name, want := range shmemExamples {
		start := time.Now()
		rig.Contains(t, host.Run(t, isolated("mpiexec.hydra -n 4 "+name)), want)
		t.Logf("%s took %v", name, time.Since(start).Round(time.Millisecond))
	}

	// Two pretend hosts have two functions each. Every PE must take the one at its local rank.
	const devices = "emu:cx4lx,lan=$PWD/lan,emu:cx6dx,lan=$PWD/lan"
	twoHosts := "MLX5_DEVICE=" + devices + " mpiexec.hydra -launcher fork -iface lo -hosts "
	rig.Contains(t, host.Run(t, isolated(twoHosts+"127.0.0.1:2,127.0.0.2:2 gups -updates 500")), "on emu:cx4lx: ok")
	rig.Contains(t, host.Fail(t, isolated(twoHosts+"127.0.0.1:3 -disable-auto-cleanup gups")), "at least 3 PEs but 2 devices", "PE 2 has failed")
}

func shmemUnderSlurm(t *testing.T) {
	if os.Geteuid() != 0 && os.Getenv("CI") == "" {
		t.Skip("Slurm's daemons need root")
	}
	// Without -K, Slurm lets the other PEs live on, and they must say which one has died.
	output := rig.Host(t).Run(t, isolated("sh "+filepath.Join(rig.Root(), "test/testdata/slurm.sh")+` sh -ec '
		for example in counter gups sort; do srun --mpi=pmi2 -K -n 4 $example; done
		srun -n 2 counter || echo "status $?"
		srun --mpi=pmi2 -l -n 4 shmemsequence 1 log 2 || true'`))
	for _, want := range shmemExamples {
		rig.Contains(t, output, want)
	}
	rig.Contains(t, output, "use mpiexec.hydra without -pmi-port, or srun --mpi=pmi2", "status 1",
		"0: PE 2 has failed", "1: PE 2 has failed", "3: PE 2 has failed")
}

func shmemBesideOpenMPI(t *testing.T) {
	host := rig.Host(t)
	host.Run(t, "oshcc -O2 -Wall -Werror -o twin "+filepath.Join(rig.Root(), "test/testdata/shmem_sequence.c"))
	// With its memory patcher, every Open MPI process crashes at exit.
	const oshrun = "oshrun --allow-run-as-root --oversubscribe --mca memory ^patcher --mca oob_tcp_if_include lo --mca btl self,vader -x UCX_TLS=sm,self"
	const pes, seed, steps = 5, 4, 400 // with this seed, every operation comes up
	host.Run(t, isolated(fmt.Sprintf("%s -n %d ./twin %d theirs", oshrun, pes, seed)))
	host.Run(t, isolated(fmt.Sprintf("mpiexec.hydra -n %d shmemsequence %d ours", pes, seed)))
	digests := func(log string, rank int) []string {
		text, err := os.ReadFile(filepath.Join(host.Dir, fmt.Sprint(log, ".", rank)))
		if err != nil {
			t.Fatal(err)
		}
		return slices.Collect(strings.Lines(string(text)))
	}
	for rank := range pes {
		ours, theirs := digests("ours", rank), digests("theirs", rank)
		if len(ours) != steps || len(theirs) != steps {
			t.Fatalf("PE %d did not make %d steps", rank, steps)
		}
		for i, line := range ours {
			if line != theirs[i] {
				t.Errorf("PE %d has %q, and under Open MPI %q", rank, line, theirs[i])
				break
			}
		}
	}
}
