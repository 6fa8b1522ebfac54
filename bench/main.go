// Command bench measures the CPU cost of the data path beside libmlx5's. Start it with
// bench/run; docs/performance.md has the method.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"time"

	"github.com/mlx5/mlx5/bench/verbs"
)

// A source makes those of its rows whose names are wanted. Each file of rows adds one to sources.
type source func(ctx context.Context, wanted func(name string) bool) ([]*row, error)

var sources []source

var (
	asJSON    = flag.Bool("json", false, "report in JSON")
	only      = flag.String("rows", "", "measure only the rows whose names match `REGEXP`")
	processes = flag.Int("processes", 5, "how many processes to take the median of")
	perRow    = flag.Duration("time", 120*time.Millisecond, "how long each process spends on each row")
	chart     = flag.String("chart", "", "also draw the headline rows in `FILE`, as SVG")
	counting  = flag.Bool("instructions", false, "count instructions, under Callgrind, in place of nanoseconds")
	child     = flag.Bool("child", false, "measure in this process alone, and print the rows in JSON")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	run := measureInChildren
	if *child {
		run = measureHere
	}
	if err := run(context.Background()); err != nil {
		log.Fatal("bench: ", err)
	}
}

func measureHere(ctx context.Context) error {
	defer verbs.Close()
	wanted, err := regexp.Compile("(?i)" + *only)
	if err != nil {
		return err
	}
	var results []result
	for _, makeRows := range sources {
		rows, err := makeRows(ctx, wanted.MatchString)
		if err != nil {
			return err
		}
		for _, r := range rows {
			measured, err := r.measure(*perRow)
			if err != nil {
				return fmt.Errorf("%s: %w", r.name, err)
			}
			results = append(results, measured)
		}
	}
	return json.NewEncoder(os.Stdout).Encode(results)
}

// measureInChildren uses several processes because where a process's memory happens to lie can slow a row throughout.
func measureInChildren(ctx context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	program, environment := append([]string{self, "-child"}, os.Args[1:]...), os.Environ()
	if *counting {
		dir, err := os.MkdirTemp("", "callgrind")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		*processes = 1
		program, environment = underCallgrind(filepath.Join(dir, "dump"), program)
	}
	var runs [][]result
	for i := range max(1, *processes) {
		fmt.Fprintf(os.Stderr, "process %d of %d\r", i+1, *processes)
		command := exec.CommandContext(ctx, program[0], program[1:]...)
		command.Env, command.Stderr = environment, os.Stderr
		out, err := command.Output()
		if err != nil {
			return err
		}
		var results []result
		if err := json.Unmarshal(out, &results); err != nil {
			return err
		}
		runs = append(runs, results)
	}
	if len(runs[0]) == 0 {
		return fmt.Errorf("no row matches %q", *only)
	}
	results := medians(runs)
	if *chart != "" {
		if err := os.WriteFile(*chart, drawChart(results), 0o644); err != nil {
			return err
		}
	}
	return report(os.Stdout, results)
}
