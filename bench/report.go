package main

import (
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
)

var columns = []role{ours, libmlx5, libmlx5Best, throughCgo, floor}

func report(w io.Writer, results []result) error {
	if *asJSON {
		return reportJSON(w, results)
	}
	unit := "Nanoseconds of CPU"
	if *counting {
		unit = "Instructions"
	}
	fmt.Fprintf(w, "%s per operation. The card's work is left out, and no physical card is involved.\n\n", unit)
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\tours\tlibmlx5\tfastest\tcgo\tfloor\tfastest/ours\tallocs\t")
	for _, r := range results {
		fmt.Fprint(table, r.Name)
		for _, role := range columns {
			fmt.Fprint(table, "\t", figure(r.Cost[role], "%.1f"))
		}
		notes := []string{r.Best}
		for _, role := range slices.Sorted(maps.Keys(r.Cost)) {
			if !slices.Contains(columns, role) {
				notes = append(notes, fmt.Sprintf("%s %.1f", strings.TrimSuffix(string(role), "_ns"), r.Cost[role]))
			}
		}
		fmt.Fprintf(table, "\t%s\t%g\t%s\n", figure(r.Cost[libmlx5Best]/r.Cost[ours], "%.1fx"), r.Allocs, strings.TrimSpace(strings.Join(notes, " ")))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	fmt.Fprintln(w)
	summarize(w, "libmlx5's fastest mode", results, libmlx5Best, func(result) bool { return true })
	summarize(w, "cgo, single operations", results, throughCgo, func(r result) bool { return r.Batch == 1 })
	summarize(w, "cgo, batches", results, throughCgo, func(r result) bool { return r.Batch > 1 })
	return nil
}

func figure(v float64, format string) string {
	if v == 0 {
		return "-"
	}
	return fmt.Sprintf(format, v)
}

func summarize(w io.Writer, title string, results []result, against role, include func(result) bool) {
	var ratios []float64
	var logSum float64
	for _, r := range results {
		if cost, ok := r.Cost[against]; ok && r.Headline && include(r) {
			ratios = append(ratios, cost/r.Cost[ours])
			logSum += math.Log(cost / r.Cost[ours])
		}
	}
	if len(ratios) > 0 {
		fmt.Fprintf(w, "Against %s: %.2f times less as the geometric mean of %d headline rows, and %.2f in the worst.\n",
			title, math.Exp(logSum/float64(len(ratios))), len(ratios), slices.Min(ratios))
	}
}

func reportJSON(w io.Writer, results []result) error {
	var rows []map[string]any
	for _, r := range results {
		fields := map[string]any{"name": r.Name, "batch": r.Batch, "allocs": r.Allocs}
		for role, cost := range r.Cost {
			key := string(role)
			if *counting {
				key = strings.TrimSuffix(key, "_ns") + "_instructions"
			}
			fields[key] = math.Round(cost*1000) / 1000
		}
		rows = append(rows, fields)
	}
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(map[string]any{"rows": rows})
}
