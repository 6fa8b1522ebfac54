package main

/*
#include <valgrind/callgrind.h>
static void instrument(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_TOGGLE_COLLECT; }
static void dump(void) { CALLGRIND_DUMP_STATS; }
static void zero(void) { CALLGRIND_ZERO_STATS; }
*/
import "C"

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strconv"
)

// dumpVariable names the file after which Callgrind names its dumps.
const dumpVariable = "BENCH_CALLGRIND_DUMP"

// underCallgrind returns the command and environment that count a program's instructions. Few virtual machines have a counter.
func underCallgrind(dump string, program []string) (command, environment []string) {
	return append([]string{"valgrind", "-q", "--tool=callgrind", "--instr-atstart=no", "--collect-atstart=no", "--callgrind-out-file=" + dump}, program...),
		append(os.Environ(), dumpVariable+"="+dump, "GODEBUG=asyncpreemptoff=1", "GOGC=off", "GOMAXPROCS=1")
}

var (
	dumps   int
	counted float64
	summary = regexp.MustCompile(`(?m)^summary: (\d+)`)
)

// instructions is how many have run so far, without those of counting them.
func instructions() float64 {
	if dumps == 0 { // count on this thread alone, and stay on it
		runtime.LockOSThread()
		C.instrument()
	}
	C.dump()
	dumps++
	name := fmt.Sprint(os.Getenv(dumpVariable), ".", dumps)
	text, err := os.ReadFile(name)
	found := summary.FindSubmatch(text)
	if found == nil {
		panic(fmt.Sprint("no count in ", name, ": ", err))
	}
	n, _ := strconv.ParseFloat(string(found[1]), 64) // digits, by the pattern
	counted += n
	C.zero()
	return counted
}
