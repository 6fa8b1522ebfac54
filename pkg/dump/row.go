package dump

import (
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

// A token is a word of a line.
type token struct {
	text   string
	digits string // if it is a number in hexadecimal
	gap    int    // the spaces before it
}

// A row is the hexadecimal part of a line.
type row struct {
	digits    string
	width     int // of its first group of digits
	prefix    int // tokens before it
	offset    uint64
	hasOffset bool
	last      bool // nothing follows it
}

// alone reports whether the line has nothing else.
func (r row) alone() bool { return r.prefix == 0 && r.last }

// fullRow is the digits of 16 bytes. Fewer, among other words, are more likely an address or a counter.
const fullRow = 32

var (
	joinedBytes = regexp.MustCompile(`\b[0-9a-f]{2}(?:[:-][0-9a-f]{2}){7,}\b`)
	clockTime   = regexp.MustCompile(`(?:\b|t)\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:[+-]\d\d:?\d\d)?`)
	spacing     = strings.NewReplacer(`\x`, " ", ", ", " ", ",", " ")
)

func isHex(s string) bool {
	for i := range len(s) {
		if c := s[i]; (c < '0' || c > '9') && (c < 'a' || c > 'f') {
			return false
		}
	}
	return s != ""
}

func tokenize(line string) (tokens []token) {
	if strings.Count(line, ":")+strings.Count(line, "-") >= 7 {
		line = joinedBytes.ReplaceAllStringFunc(line, strings.NewReplacer(":", " ", "-", " ").Replace)
	}
	if strings.Count(line, ":") >= 2 {
		line = clockTime.ReplaceAllString(line, "time")
	}
	for line = spacing.Replace(line); ; {
		rest := strings.TrimLeftFunc(line, unicode.IsSpace)
		gap, word := len([]rune(line[:len(line)-len(rest)])), rest
		if end := strings.IndexFunc(rest, unicode.IsSpace); end >= 0 {
			word = rest[:end]
		}
		if line = rest[len(word):]; word == "" {
			return tokens
		}
		// A number may be in quotes or brackets, and a prefix may lack its space.
		bare := strings.TrimRight(word, "\"'`]});\\")
		start := strings.LastIndexAny(bare, ":]>=\"'`[{(") + 1
		switch digits := strings.TrimPrefix(bare[start:], "0x"); {
		case bare == "":
		case !isHex(digits):
			tokens = append(tokens, token{text: word, gap: gap})
		case strings.Trim(bare[:start], "\"'`[{(") == "":
			tokens = append(tokens, token{word, digits, gap})
		default:
			tokens = append(tokens, token{text: bare[:start], gap: gap}, token{bare[start:], digits, 1})
		}
	}
}

// offsetAt reads a token as the offset of the groups after it.
func offsetAt(tokens []token, i int) (offset uint64, ok bool) {
	text, colon := strings.CutSuffix(tokens[i].text, ":")
	text = strings.TrimPrefix(text[strings.LastIndexAny(text, ":]>")+1:], "0x")
	switch next := len(tokens[i+1].digits); {
	case len(text) < 3 || !isHex(text), colon && next != 2 && next != 4:
		return 0, false
	case !colon && (next != 2 || len(text) < 4 || i > 0 && tokens[i-1].digits != ""):
		return 0, false
	}
	offset, err := strconv.ParseUint(text, 16, 64)
	return offset, err == nil
}

// columns returns the digits of a dump's row, without the text column, which stands further off than they do.
func columns(groups []token) string {
	var digits strings.Builder
	width := len(groups[0].digits)
	for i, t := range groups {
		halfWay := width == 2 && i%16 == 8
		apart := i > 0 && (t.gap > 3 || t.gap > groups[1].gap && !halfWay)
		if apart || len(t.digits) != width && len(t.digits) != 2 {
			break
		}
		if digits.WriteString(t.digits); len(t.digits) < width {
			break
		}
	}
	return digits.String()
}

// findRow picks the likeliest row of a line.
func findRow(tokens []token) (best row) {
	for i := range len(tokens) - 1 {
		if offset, ok := offsetAt(tokens, i); ok {
			if digits := columns(tokens[i+1:]); len(digits) > len(best.digits) {
				best = row{digits: digits, width: len(tokens[i+1].digits), prefix: i, offset: offset, hasOffset: true}
			}
			if len(best.digits) >= fullRow {
				break
			}
		}
	}
	if best.hasOffset {
		return best
	}
	whole := true
	for _, t := range tokens {
		whole = whole && t.digits != ""
	}
	var end int
	for start := 0; start < len(tokens); start = max(end, start+1) {
		var digits strings.Builder
		width := len(tokens[start].digits)
		for end = start; width > 0 && end < len(tokens) && (whole || len(tokens[end].digits) == width); end++ {
			digits.WriteString(tokens[end].digits)
		}
		if width > 0 && digits.Len() >= len(best.digits) {
			best = row{digits: digits.String(), width: width, prefix: start, last: end == len(tokens)}
		}
	}
	return best
}
