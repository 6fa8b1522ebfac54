// Command hcactl sets up, tests and measures ConnectX cards.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	_ "github.com/mlx5/mlx5/pkg/emu" // for --device emu
)

// Exit statuses.
const (
	exitFine = iota
	exitFailed
	exitUsage
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once
	os.Exit(run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
}

// commands holds the constructor of each subcommand, added by the file that defines it.
var commands []func(*app) *cobra.Command

// usageError is a mistake on the command line that cobra does not find itself.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	a := &app{stdin: stdin, stdout: stdout, stderr: stderr}
	root := &cobra.Command{
		Use:           "hcactl",
		Short:         "Set up, test and measure ConnectX cards",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		root.Version = build.Main.Version
	}
	root.PersistentFlags().BoolVar(&a.json, "json", false, "report in JSON")
	for _, newCommand := range commands {
		root.AddCommand(newCommand(a))
	}
	var started bool // whatever fails before a command starts is the command line's fault
	prepare(root, &started)
	root.SetArgs(args)
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)

	command, err := root.ExecuteContextC(ctx)
	if err == nil {
		return exitFine
	}
	message := strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n\t", "\n  ") // cobra indents its suggestions
	fmt.Fprintln(stderr, "hcactl:", printableLines(message))
	if _, wrong := errors.AsType[usageError](err); wrong || !started {
		fmt.Fprintf(stderr, "See '%s --help'.\n", command.CommandPath())
		return exitUsage
	}
	return exitFailed
}

// prepare has each command note that it has started, and each group refuse an unknown subcommand.
func prepare(c *cobra.Command, started *bool) {
	if runE := c.RunE; runE != nil {
		if c.Args != nil {
			c.Args = withUsage(c.Args)
		}
		c.RunE = func(c *cobra.Command, args []string) error {
			*started = true
			return runE(c, args)
		}
	} else if c.HasParent() {
		c.Args = cobra.NoArgs
		c.RunE = func(c *cobra.Command, _ []string) error { return usagef("%s needs a subcommand", c.Name()) }
	}
	for _, sub := range c.Commands() {
		prepare(sub, started)
	}
}

// withUsage has check say what a command takes, where cobra only counts arguments.
func withUsage(check cobra.PositionalArgs) cobra.PositionalArgs {
	return func(c *cobra.Command, args []string) error {
		switch {
		case check(c, args) == nil:
			return nil
		case len(args) == 0:
			return usagef("an argument is missing; the usage is %s", c.UseLine())
		case c.Flag("device") != nil && check(c, nil) == nil && check(c, args[:1]) != nil:
			return usagef("%s takes no argument such as %q; a card is named with --device", c.Name(), args[0])
		}
		return usagef("too many arguments in %q; the usage is %s", strings.Join(args, " "), c.UseLine())
	}
}
