package pmi

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
)

// launcher answers each expected line with the one that follows it in script.
func launcher(t *testing.T, script ...string) *Client {
	t.Helper()
	script = append([]string{
		"cmd=init pmi_version=1 pmi_subversion=1", "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0",
		"cmd=get_my_kvsname", "cmd=my_kvsname kvsname=job",
	}, script...)
	near, far := net.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer far.Close()
		for lines := bufio.NewScanner(far); lines.Scan() && len(script) > 0; script = script[2:] {
			if lines.Text() != script[0] {
				t.Errorf("got %q, want %q", lines.Text(), script[0])
			}
			if script[1] != "" {
				fmt.Fprintln(far, script[1])
			}
		}
	}()
	t.Cleanup(func() { near.Close(); <-done })
	c, err := New(t.Context(), near, Place{})
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func TestExchange(t *testing.T) {
	ctx := t.Context()
	c := launcher(t,
		"cmd=put kvsname=job key=k value=v", "cmd=put_result rc=0 msg=success",
		"cmd=barrier_in", "cmd=barrier_out",
		"cmd=get kvsname=job key=k", "cmd=get_result rc=0 msg=success value=v",
		"cmd=get kvsname=job key=hydra", "cmd=get_result rc=-1 msg=key_hydra_not_found value=unknown",
		"cmd=get kvsname=job key=slurm", "cmd=get_result rc=1",
		"cmd=finalize", "cmd=finalize_ack")
	if err := errors.Join(c.Put(ctx, "k", "v"), c.Barrier(ctx)); err != nil {
		t.Fatal(err)
	}
	if value, err := c.Get(ctx, "k"); value != "v" || err != nil {
		t.Errorf("got %q, %v", value, err)
	}
	for _, key := range []string{"hydra", "slurm"} {
		if value, err := c.Get(ctx, key); !errors.As(err, new(*AnswerError)) {
			t.Errorf("a missing key gave %q, %v", value, err)
		}
	}
	for _, value := range []string{"", "a b", "a=b", "a\ncmd=abort", "é", strings.Repeat("x", MaxValue+1)} {
		if err := c.Put(ctx, "k", value); !errors.Is(err, ErrEntry) {
			t.Errorf("putting %.20q: %v", value, err)
		}
	}
	if err := c.Finalize(ctx); err != nil {
		t.Error(err)
	}
}

func TestSilenceAndHangUp(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	c := launcher(t, "cmd=barrier_in", "")
	go cancel()
	if err := c.Barrier(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled barrier: %v", err)
	}
	if err := launcher(t).Put(t.Context(), "k", "secret"); !errors.Is(err, io.ErrUnexpectedEOF) || strings.Contains(err.Error(), "secret") {
		t.Errorf("after a hang-up: %v", err)
	}
}

func TestEnvironment(t *testing.T) {
	for settings, want := range map[string]string{
		"PMI_FD=6 PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 SLURM_LOCALID=0": "6 {3 4 1} <nil>",
		"PMI_FD=6 PMI_RANK=3 PMI_SIZE=4 SLURM_LOCALID=2":                   "6 {3 4 2} <nil>",
		"PMI_FD=6 PMI_RANK=4 PMI_SIZE=4":                                   "not below",
		"PMI_FD=6 PMI_SIZE=4":                                              `PMI_RANK=""`,
		"":                                                                 "no launcher",
		"SLURM_STEP_NUM_TASKS=1":                                           "no launcher",
		"SLURM_STEP_NUM_TASKS=4":                                           "--mpi=pmi2",
		"OMPI_COMM_WORLD_SIZE=2":                                           "mpiexec.hydra",
	} {
		got := fmt.Sprintln(readEnvironment(func(name string) string {
			_, rest, _ := strings.Cut(settings, name+"=")
			value, _, _ := strings.Cut(rest, " ")
			return value
		}))
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", settings, got, want)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("cmd=get_result rc=0 value=v")
	f.Add("cmd=get_result  value= =x rc")
	f.Fuzz(func(t *testing.T, line string) {
		if value, ok := parse(line, "get_result", "value"); ok && (value == "" || !strings.Contains(line, "value="+value)) {
			t.Errorf("%q gave %q", line, value)
		}
	})
}
