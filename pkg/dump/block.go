package dump

import (
	"encoding/hex"
	"io"
	"regexp"
	"strconv"
	"strings"
)

// A block is rows that belong together.
type block struct {
	line    int    // the first
	heading string // the line before it
	bytes   []byte

	digits   []byte
	previous row
	end      uint64 // the offset at which its next row must be
}

// blockReader joins rows into blocks. Other lines may stand between the rows of one.
type blockReader struct {
	blocks   []*block
	adjacent bool // the last line that was not blank added to the last block
	elided   bool // it was the star by which hexdump and od stand for repeated rows
	budget   int  // digits that repetition may still add
}

var (
	// repeated is how rsyslog shortens equal lines, of which a completion has several.
	repeated = regexp.MustCompile(`message repeated (\d{1,3}) times: \[`)
	// swappedWords starts the output of hexdump and od -x, whose byte order is the host's.
	swappedWords = regexp.MustCompile(`^0000000( [0-9a-f]{4}){8}\s*$`)
	mistyped     = regexp.MustCompile(`[0-9a-f]{7}([g-wyz])[0-9a-f]{7}`)
)

// readBlocks finds the hexadecimal dumps in the input.
func readBlocks(input io.Reader) ([]*block, error) {
	lines, err := readLines(input)
	if err != nil {
		return nil, err
	}
	r := blockReader{budget: MaxSize}
	for i, line := range lines {
		if swappedWords.MatchString(line) {
			return nil, problem(i+1, "hexdump and od print words in the host's byte order: use hexdump -C or xxd")
		}
		times := 1
		if strings.Contains(line, "repeated") {
			if m := repeated.FindStringSubmatch(line); m != nil {
				times, _ = strconv.Atoi(m[1]) // it is digits
			}
		}
		switch tokens := tokenize(line); {
		case len(tokens) == 0:
		case len(tokens) == 1 && tokens[0].text == "*":
			r.elided = true
		default:
			next, count := findRow(tokens), len(r.blocks)
			if r.adjacent = r.add(next, i+1); r.adjacent && !next.hasOffset {
				r.repeat(r.blocks[len(r.blocks)-1], times-1)
			}
			if len(r.blocks) > count && i > 0 {
				r.blocks[count].heading = lines[i-1]
			}
			r.elided = false
		}
	}
	return r.finish(lines)
}

func (r *blockReader) repeat(b *block, times int) {
	for ; times > 0 && r.budget > 0; times-- {
		b.append(b.previous)
		r.budget -= len(b.previous.digits)
	}
}

func (b *block) append(next row) {
	b.digits, b.previous = append(b.digits, next.digits...), next
	b.end += uint64(len(next.digits) / 2)
}

// add reports whether a row was part of a dump.
func (r *blockReader) add(next row, line int) bool {
	if next.digits == "" {
		return false
	}
	if len(r.blocks) > 0 {
		b := r.blocks[len(r.blocks)-1]
		if b.previous.hasOffset && r.adjacent && r.catchUp(b, next) {
			return true
		}
		if r.continues(b, next) {
			b.append(next)
			return true
		}
	}
	if !next.alone() && len(next.digits) < fullRow && (!next.hasOffset || len(next.digits) < fullRow/2) {
		return false
	}
	b := &block{line: line, end: next.offset}
	b.append(next)
	r.blocks = append(r.blocks, b)
	return true
}

// catchUp puts back the rows that a star stands for. It reports whether next is only the offset that ends a dump.
func (r *blockReader) catchUp(b *block, next row) (final bool) {
	offset := next.offset
	if !next.hasOffset {
		var err error
		if offset, err = strconv.ParseUint(next.digits, 16, 64); err != nil || !next.alone() {
			return false
		}
	}
	if r.elided && offset > b.end {
		r.repeat(b, int(min((offset-b.end)/uint64(len(b.previous.digits)/2), MaxSize)))
	}
	return !next.hasOffset && offset == b.end
}

func (r *blockReader) continues(b *block, next row) bool {
	switch previous := b.previous; {
	case next.hasOffset || previous.hasOffset:
		return next.hasOffset && previous.hasOffset && next.offset == b.end
	case len(next.digits) >= fullRow && len(previous.digits) >= fullRow && next.width == previous.width:
		return true
	default: // bare digits wrap anywhere, and a last row may be short
		return r.adjacent && next.last && next.prefix == previous.prefix && (next.alone() || next.width == previous.width)
	}
}

// finish drops the stray numbers of a log, unless they are all there is.
func (r *blockReader) finish(lines []string) (blocks []*block, err error) {
	for _, b := range r.blocks {
		if len(b.digits) >= fullRow {
			blocks = append(blocks, b)
		}
	}
	if blocks == nil {
		blocks = r.blocks
	}
	for _, b := range blocks {
		if b.bytes, err = hex.AppendDecode(nil, b.digits); err != nil {
			return nil, problem(b.line, "the dump has %d hexadecimal digits, so one is missing or extra", len(b.digits))
		}
	}
	if blocks != nil {
		return blocks, nil
	}
	for i, line := range lines {
		if m := mistyped.FindStringSubmatch(line); m != nil {
			return nil, problem(i+1, "%q is not a hexadecimal digit", m[1])
		}
	}
	return nil, problem(0, "the input has no dump in hexadecimal")
}
