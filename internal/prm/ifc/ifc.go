// Package ifc reads the kernel's description of the firmware interface. In it
// one byte of a C structure stands for one bit of the card's.
package ifc

import (
	"errors"
	"fmt"
	"go/constant"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// Installed is where Debian's linux-headers-6.12.*-common puts the headers.
const Installed = "/usr/src/linux-headers-6.12.*-common/include/linux/mlx5"

// ErrNotInstalled reports that nothing matches [Installed].
var ErrNotInstalled = errors.New("ifc: no headers; install Debian's linux-headers-6.12.*-common")

// Struct is a structure or union. Sizes and offsets are in bits.
type Struct struct {
	Name    string
	CType   string // as C spells it
	Union   bool
	Bits    int
	Members []Member
}

// Member is a field of a Struct.
type Member struct {
	Name         string
	Offset, Bits int
	Stride       int     // bits per element of an array
	Type         *Struct // nil for plain bits
}

// Reserved reports whether the header gives the member no meaning.
func (m Member) Reserved() bool { return strings.HasPrefix(m.Name, "reserved") }

// Headers is what the headers define.
type Headers struct {
	Dir       string
	Structs   map[string]*Struct        // by name without mlx5_ifc_ and _bits
	Constants map[string]constant.Value // enumerators and simple macros, by full name
}

// Load reads the installed headers.
func Load() (*Headers, error) {
	dirs, _ := filepath.Glob(Installed) // the pattern is well formed
	if len(dirs) == 0 {
		return nil, ErrNotInstalled
	}
	dir := dirs[len(dirs)-1]
	var text strings.Builder
	for _, name := range []string{"mlx5_ifc_fpga.h", "mlx5_ifc.h", "device.h", "driver.h", "qp.h", "cq.h", "port.h", "vport.h", "doorbell.h"} {
		b, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			return nil, err
		}
		text.Write(b)
	}
	h, err := Parse(text.String())
	if err != nil {
		return nil, err
	}
	h.Dir = dir
	return h, nil
}

var (
	comment    = regexp.MustCompile(`(?s)/\*.*?\*/|//[^\n]*|\\\n`)
	flexArray  = regexp.MustCompile(`DECLARE_FLEX_ARRAY\(([^,]+),\s*(\w+)\)`)
	definition = regexp.MustCompile(`(?ms)^enum[\w\s]*\{(.*?)\}|^#define[ \t]+(\w+)[ \t]+([^\n]+)`)
	structure  = regexp.MustCompile(`(?ms)^(struct|union)\s+mlx5_ifc_(\w+)\s*\{(.*?)^\};`)
	cToken     = regexp.MustCompile(`\w+|\[[^\]]*\]|\S`)
	bitMacro   = regexp.MustCompile(`\bBIT(?:_ULL)?\(([^()]*)\)`)
	suffixed   = regexp.MustCompile(`(?i)\b(0x[0-9a-f]+|[0-9]+)u?l{0,2}\b`)
	identifier = regexp.MustCompile(`\b[A-Za-z_]\w*`)
)

// Parse reads the text of the headers, each after those it depends on.
func Parse(text string) (*Headers, error) {
	text = flexArray.ReplaceAllString(comment.ReplaceAllString(text, " "), "$1 $2[]")
	h := &Headers{Structs: map[string]*Struct{}, Constants: map[string]constant.Value{}}
	for _, m := range definition.FindAllStringSubmatch(text, -1) {
		if m[2] == "" {
			h.enumerate(m[1])
		} else if v, ok := h.evaluate(m[3]); ok {
			h.Constants[m[2]] = v
		}
	}
	for _, m := range structure.FindAllStringSubmatch(text, -1) {
		p := parser{h, cToken.FindAllString(m[3]+"}", -1)}
		s, err := p.body(m[1] == "union")
		if err != nil {
			return nil, fmt.Errorf("ifc: mlx5_ifc_%s: %w", m[2], err)
		}
		s.Name, s.CType = strings.TrimSuffix(m[2], "_bits"), m[1]+" mlx5_ifc_"+m[2]
		h.Structs[s.Name] = s
	}
	return h, nil
}

// enumerate records the enumerators whose values these headers determine.
func (h *Headers) enumerate(body string) {
	previous := "-1"
	for item := range strings.SplitSeq(body, ",") {
		name, expression, explicit := strings.Cut(item, "=")
		if name = strings.TrimSpace(name); name == "" {
			continue
		}
		if !explicit {
			expression = previous + " + 1"
		}
		if v, ok := h.evaluate(expression); ok {
			h.Constants[name] = v
		}
		previous = name
	}
}

// evaluate computes a C constant expression by reading it as Go.
func (h *Headers) evaluate(expression string) (constant.Value, bool) {
	expression = bitMacro.ReplaceAllString(expression, "(1 << ($1))")
	expression = suffixed.ReplaceAllString(expression, "$1")
	expression = identifier.ReplaceAllStringFunc(expression, func(name string) string {
		if v, ok := h.Constants[name]; ok {
			return "(" + v.ExactString() + ")"
		}
		return "?"
	})
	result, err := types.Eval(token.NewFileSet(), nil, token.NoPos, strings.Join(strings.Fields(expression), " "))
	return result.Value, err == nil && result.Value != nil && result.Value.Kind() == constant.Int
}
