package main

import (
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/vfio"
)

func init() { commands = append(commands, newBind, newUnbind) }

func newBind(a *app) *cobra.Command {
	var options vfio.BindOptions
	c := &cobra.Command{
		Use:   "bind ADDRESS|INTERFACE",
		Short: "Take a function from Linux and hand it to vfio-pci",
		Long: "Linux loses the function's interface and RDMA device until unbind or a reboot.\n" +
			"With --vfs it keeps the port, and only the VFs change hands.",
		Example:           "  sudo hcactl bind ens1f0 --vfs 1 --owner $USER\n  sudo hcactl bind 3b:00.1 --dry-run",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeFunctions,
		RunE: func(c *cobra.Command, args []string) error {
			if c.Flags().Changed("vfs") && options.VFs < 1 {
				return usagef("--vfs takes a count from 1; leave it out to bind the function itself")
			}
			change, err := vfio.Bind(args[0], options)
			report := changeReport{Change: change, DryRun: options.DryRun}
			for _, f := range change.Functions {
				report.Undo = append(report.Undo, "sudo hcactl unbind "+string(f))
			}
			report.Persist = "run the same command from a systemd unit, as docs/setup.md shows"
			if options.VFs == 0 && options.Owner == "" && len(change.Functions) == 1 {
				report.Persist = fmt.Sprintf("run `sudo driverctl set-override %s vfio-pci`", change.Functions[0])
			}
			return a.reportChange(report, "vfio-pci", err)
		},
	}
	c.Flags().BoolVarP(&options.DryRun, "dry-run", "n", false, "check, and show the steps, but change nothing")
	c.Flags().BoolVar(&options.Force, "force", false, "take the function although Linux is using it")
	c.Flags().StringVar(&options.Owner, "owner", "", "give the group's node in /dev/vfio to `USER[:GROUP]`")
	c.Flags().IntVar(&options.VFs, "vfs", 0, "leave the PF with Linux, and bind `N` VFs of it, creating them if it has none")
	return c
}

func newUnbind(a *app) *cobra.Command {
	var dryRun bool
	c := &cobra.Command{
		Use:               "unbind ADDRESS|INTERFACE",
		Short:             "Give a function back to Linux's mlx5_core",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeFunctions,
		RunE: func(_ *cobra.Command, args []string) error {
			change, err := vfio.Unbind(args[0], dryRun)
			report := changeReport{Change: change, DryRun: dryRun}
			for _, f := range change.Functions {
				report.Undo = append(report.Undo, "sudo hcactl bind "+string(f))
			}
			return a.reportChange(report, "mlx5_core", err)
		},
	}
	c.Flags().BoolVarP(&dryRun, "dry-run", "n", false, "check, and show the steps, but change nothing")
	return c
}

type changeReport struct {
	vfio.Change
	DryRun  bool     `json:"dry_run"`
	Undo    []string `json:"undo,omitempty"`
	Persist string   `json:"persist,omitempty"`
}

func (a *app) reportChange(r changeReport, driver string, failure error) error {
	printSteps := func(w io.Writer, heading string) {
		if len(r.Steps) > 0 {
			fmt.Fprintln(w, heading)
		}
		for _, step := range r.Steps {
			fmt.Fprintln(w, " ", printable(step))
		}
	}
	if failure != nil {
		if !r.DryRun {
			printSteps(a.stderr, "Ran, with what restores the old driver:")
		}
		if _, unknown := errors.AsType[*vfio.OwnerError](failure); unknown {
			return usageError{failure}
		}
		return failure
	}
	return a.report(r, func(w io.Writer) {
		heading, verb := "Ran:", "is"
		if r.DryRun {
			heading, verb = "Would run:", "would be"
		} else if len(r.Steps) == 0 {
			verb = "was already"
		}
		printSteps(w, heading)
		for _, f := range r.Functions {
			fmt.Fprintf(w, "%s %s bound to %s.\n", f, verb, driver)
		}
		for _, warning := range r.Warnings {
			fmt.Fprintln(w, "Warning:", printable(warning))
		}
		for _, command := range r.Undo {
			fmt.Fprintln(w, "To undo:", command)
		}
		if r.Persist != "" {
			fmt.Fprintf(w, "A reboot undoes it. To make it last, %s.\n", r.Persist)
		}
	})
}
