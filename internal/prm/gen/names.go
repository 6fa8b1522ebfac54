package main

import (
	"fmt"
	"go/ast"
	"go/constant"
	"go/parser"
	"go/token"
	"io/fs"
	"iter"
	"path/filepath"
	"slices"
	"strings"
)

// What prm.go declares, as opposed to what is generated.
var (
	handWritten   = []string{"Field", "Fields", "Layout", "CommandName"}
	layoutMembers = []string{"Layout", "CName", "ByteSize", "ReservedBits", "New", "NewList"}
)

var initialisms = strings.Fields(`bf cq cqc cqe cqn dscp ecn eq eqc eqe eqn fw gid guid hca hw ib id ip issi l2 l3 l4
	lid mac mad mtt mtu nic pas pci pd psn qp qpc qpn rc rdma rmp rmpc rmpn rnr rq rqc rqn rqt rqtc rqtn rss sq sqc
	sqn srq tcp tir tirc tirn tis tisc tisn uar uc ud udp uid umr vlan wq wqe`)

// goName turns log_max_qp into LogMaxQP, and MLX5_CMD_OP_2RST_QP into CmdOp2rstQP.
func goName(cName string) string {
	var name strings.Builder
	for word := range strings.FieldsFuncSeq(strings.ToLower(strings.TrimPrefix(cName, "MLX5_")), func(r rune) bool { return r == '_' }) {
		switch {
		case word == "roce":
			name.WriteString("RoCE")
		case slices.Contains(initialisms, word):
			name.WriteString(strings.ToUpper(word))
		default:
			name.WriteString(strings.ToUpper(word[:1]) + word[1:])
		}
	}
	return name.String()
}

// unknown reports a name that the headers lack, with its right spelling if only the case is off.
func unknown(use, name string, cNames ...iter.Seq[string]) error {
	for _, list := range cNames {
		for cName := range list {
			if strings.EqualFold(goName(cName), name) {
				return fmt.Errorf("%s: spell it %s", use, goName(cName))
			}
		}
	}
	return fmt.Errorf("%s: not in the headers", use)
}

func hex(v constant.Value) string { return fmt.Sprintf("%#x", constant.Val(v)) }

// uses maps each X of prm.X to the set of every Y in prm.X.Y.
type uses map[string]map[string]bool

func findUses(root string) (uses, error) {
	used := uses{}
	err := filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(path) != ".go" {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			if selector, ok := node.(*ast.SelectorExpr); ok {
				used.note(selector)
			}
		}
		return nil
	})
	return used, err
}

func (u uses) note(selector *ast.SelectorExpr) {
	inner, nested := selector.X.(*ast.SelectorExpr)
	if !nested {
		inner = selector
	}
	name := inner.Sel.Name
	if pkg, ok := inner.X.(*ast.Ident); !ok || pkg.Name != "prm" || slices.Contains(handWritten, name) {
		return
	}
	if u[name] == nil {
		u[name] = map[string]bool{}
	}
	if nested {
		u[name][selector.Sel.Name] = true
	}
}
