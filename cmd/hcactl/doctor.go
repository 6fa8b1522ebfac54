package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/vfio"
)

func init() { commands = append(commands, newDoctor) }

func newDoctor(a *app) *cobra.Command {
	c := &cobra.Command{
		Use:   "doctor [ADDRESS|INTERFACE]",
		Short: "Say what stands between this user and a card, and how to fix it",
		Long: "Checks the IOMMU, modules, group, permissions, locked-memory limit, huge pages and PCIe link,\n" +
			"and changes nothing. Run it as the user that the application will run as.",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: completeFunctions,
		RunE: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 && a.device != "" {
				return usagef("name the function once, with or without --device")
			}
			target := strings.Join(args, "") + a.device
			// What is no device name may still be an interface.
			if name, err := vfio.ParseName(target); err == nil && name.Kind != "" {
				return usagef("the emulator needs no set-up: name a PCI function, or leave out --device and unset %s", vfio.DeviceVariable)
			} else if err == nil {
				target = string(name.Address)
			} else if target == "" {
				return blameName(err)
			}
			return a.doctor(target)
		},
	}
	c.Flags().StringVarP(&a.device, "device", "d", "", "the function to check (default $"+vfio.DeviceVariable+", or those bound to vfio-pci, or all)")
	return c
}

func (a *app) doctor(target string) error {
	findings, err := vfio.Diagnose(target)
	if err != nil {
		return err
	}
	ok := !slices.ContainsFunc(findings, func(f vfio.Finding) bool { return f.Severity == vfio.Problem })
	report := struct {
		OK       bool           `json:"ok"`
		Findings []vfio.Finding `json:"checks"`
	}{ok, findings}
	err = a.report(report, func(w io.Writer) {
		var heading vfio.Address
		for _, f := range findings {
			if f.Address != heading {
				heading = f.Address
				fmt.Fprintf(w, "\n%s\n", heading)
			}
			fmt.Fprintf(w, "%-8s %-14s %s\n", strings.ToUpper(string(f.Severity)), f.Check, printable(f.Detail))
			if f.Remedy != "" {
				fmt.Fprintf(w, "%23s Fix: %s\n", "", printable(f.Remedy))
			}
		}
	})
	if !ok {
		return errors.Join(err, errors.New("not ready: each problem above has its fix"))
	}
	return err
}
