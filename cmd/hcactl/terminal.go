package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"text/tabwriter"

	"golang.org/x/term"
)

// rowFunc prints a name and its value, which it escapes.
type rowFunc func(name, format string, args ...any)

// printRows lines up the rows that fill prints.
func printRows(w io.Writer, fill func(row rowFunc)) {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	defer table.Flush()
	fill(func(name, format string, args ...any) {
		fmt.Fprintf(table, "%s\t%s\n", printable(name), printable(fmt.Sprintf(format, args...)))
	})
}

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// interruptible gives up on f when ctx ends, for reads from a terminal, which cannot be called off.
func interruptible[T any](ctx context.Context, f func() (T, error)) (none T, _ error) {
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = f()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
}
