//go:build linux

package rig

import (
	"fmt"
	"strings"
	"sync"
	"testing"
)

// transcript is the scripts that one test started, to be shown if it fails.
type transcript struct {
	mu        sync.Mutex
	processes []*Process
}

var transcripts sync.Map // by testing.TB

func transcriptOf(tb testing.TB) *transcript {
	tb.Helper()
	found, known := transcripts.LoadOrStore(tb, new(transcript))
	script := found.(*transcript)
	if !known {
		tb.Cleanup(func() {
			transcripts.Delete(tb)
			if tb.Failed() && !verbose {
				script.print(tb)
			}
		})
	}
	return script
}

func (s *transcript) add(p *Process) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.processes = append(s.processes, p)
}

func (s *transcript) print(tb testing.TB) {
	tb.Helper()
	for _, p := range s.processes {
		fmt.Fprintf(tb.Output(), "%s$ %.400s\n%s", p.machine.name, p.script, tail(p.Output()))
	}
}

// tail returns the last lines of text, indented.
func tail(text string) string {
	const most = 80
	if text = strings.TrimSpace(text); text == "" {
		return ""
	}
	lines := strings.Split(text, "\n")
	if len(lines) > most {
		lines = append([]string{fmt.Sprintf("[%d lines left out]", len(lines)-most)}, lines[len(lines)-most:]...)
	}
	return "    " + strings.Join(lines, "\n    ") + "\n"
}
