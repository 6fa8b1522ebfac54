package main

import (
	"bytes"
	"fmt"
	"html"
	"slices"
)

// drawChart has a bar for each headline row: how many times less it costs than libmlx5's fastest mode.
func drawChart(results []result) []byte {
	const width, left, top, pitch, perUnit = 720, 190, 36, 20, 80
	rows := slices.DeleteFunc(slices.Clone(results), func(r result) bool { return !r.Headline })
	bottom := top + pitch*len(rows)
	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12">`+"\n", width, bottom+28)
	fmt.Fprintf(&svg, `<rect width="100%%" height="100%%" fill="white"/>
<text x="%d" y="20" font-weight="bold">CPU time of libmlx5's fastest mode, divided by ours</text>`+"\n", left)
	for unit := range 7 {
		fmt.Fprintf(&svg, `<path d="M%d %d V%d" stroke="#ccc"/><text x="%[1]d" y="%[4]d" text-anchor="middle">%d</text>`+"\n",
			left+unit*perUnit, top-4, bottom, bottom+16, unit)
	}
	for i, r := range rows {
		ratio, y := r.Cost[libmlx5Best]/r.Cost[ours], top+pitch*i
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text>`, left-8, y+11, html.EscapeString(r.Name))
		fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%.0f" height="14" fill="#2b6cb0"/>`, left, y, ratio*perUnit)
		fmt.Fprintf(&svg, `<text x="%.0f" y="%d">%.1f</text>`+"\n", left+ratio*perUnit+6, y+11, ratio)
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}
