//go:build linux

package test

import (
	"cmp"
	"encoding/json"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pt "github.com/mlx5/mlx5/internal/porttest"
)

type importerFunc func(path string) (*types.Package, error)

func (f importerFunc) Import(path string) (*types.Package, error) { return f(path) }

// checkTypes finds the errors that compiling the module for another system would, in a
// small part of the time, since it makes no code for the libraries.
func checkTypes(t *testing.T, system string) {
	t.Helper()
	positions, checked := token.NewFileSet(), map[string]*types.Package{}
	listing := inRoot(t, []string{"GOOS=" + system}, "go", "list", "-deps", "-json=ImportPath,Dir,GoFiles,ImportMap,DepOnly", "./...")
	for packages := json.NewDecoder(strings.NewReader(listing)); packages.More(); { // each after those it imports
		var p struct {
			ImportPath, Dir string
			GoFiles         []string
			ImportMap       map[string]string
			DepOnly         bool
		}
		pt.Check(t, packages.Decode(&p))
		if p.ImportPath == "unsafe" {
			checked[p.ImportPath] = types.Unsafe
			continue
		}
		var files []*ast.File
		for _, name := range p.GoFiles {
			file, err := parser.ParseFile(positions, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
			pt.Check(t, err)
			files = append(files, file)
		}
		config := types.Config{IgnoreFuncBodies: p.DepOnly, Importer: importerFunc(func(path string) (*types.Package, error) {
			return checked[cmp.Or(p.ImportMap[path], path)], nil
		})}
		var err error
		checked[p.ImportPath], err = config.Check(p.ImportPath, positions, files, nil)
		pt.Check(t, err)
	}
}

// checkUnsupported cannot run another system's program. So it builds, for this one, the files that the other is given.
func checkUnsupported(t *testing.T, system string) {
	t.Helper()
	files := func(system string) []string {
		const format = `{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}`
		return strings.Split(inRoot(t, []string{"GOOS=" + system}, "go", "list", "-f", format, "./pkg/...", "./internal/..."), "\n")
	}
	dir, ours, theirs, replace := t.TempDir(), files("linux"), files(system), map[string]string{}
	write := func(path string, data []byte, err error) {
		if err == nil {
			err = os.WriteFile(path, data, 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, file := range ours {
		if !slices.Contains(theirs, file) {
			replace[file] = ""
		}
	}
	for _, file := range theirs {
		if !slices.Contains(ours, file) {
			source, err := os.ReadFile(file)
			replace[file] = filepath.Join(dir, strings.ReplaceAll(file, "/", "_"))
			write(replace[file], []byte(strings.Replace(string(source), "//go:build", "//", 1)), err)
		}
	}
	overlay, err := json.Marshal(map[string]any{"Replace": replace})
	write(filepath.Join(dir, "overlay"), overlay, err)
	output := inRoot(t, nil, "go", "run", "-overlay", filepath.Join(dir, "overlay"), "test/testdata/unsupported.go")
	if strings.Count(output, "unsupported: true") != 2 {
		t.Error(output)
	}
}
