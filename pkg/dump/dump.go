// Package dump explains what people paste from logs and terminals: error completions,
// firmware's health reports and packets.
//
// Log prefixes, offsets, text columns, letter case, colour, line ends and a byte order
// mark do not matter. What is too short or could be read in two ways is an [*Error].
package dump

import (
	"fmt"
	"io"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxSize is the most input that is read, in bytes.
const MaxSize = 16 << 20

// Error says why some input cannot be explained.
type Error struct {
	Line    int // where the trouble starts, from 1; 0 if it is the input as a whole
	Problem string
}

func (e *Error) Error() string {
	if e.Line == 0 {
		return e.Problem
	}
	return fmt.Sprintf("line %d: %s", e.Line, e.Problem)
}

func problem(line int, format string, args ...any) error {
	return &Error{line, fmt.Sprintf(format, args...)}
}

var (
	colour   = regexp.MustCompile(`\x1b\[[0-9;]*[a-zA-Z]`)
	lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")
	// escapedEnds are line ends as JSON and rsyslog write them inside one record, and where libmlx5 had one.
	escapedEnds = strings.NewReplacer(`\r\n`, "\n", `\n`, "\n", "#012", "\n", "with error:", "\n")
)

// readLines returns the input's lines in lower case.
func readLines(r io.Reader) ([]string, error) {
	raw, err := io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), MaxSize+1))
	if err != nil {
		return nil, err
	}
	if len(raw) > MaxSize {
		return nil, problem(0, "the input is longer than %d MiB: cut out the part that matters", MaxSize>>20)
	}
	text := lineEnds.Replace(strings.ToLower(colour.ReplaceAllString(string(raw), "")))
	switch trimmed := strings.TrimSpace(text); {
	case trimmed == "":
		return nil, problem(0, "the input is empty")
	case !strings.Contains(trimmed, "\n"):
		text = escapedEnds.Replace(text)
	}
	return strings.Split(text, "\n"), nil
}
