package main

import (
	"github.com/spf13/cobra"

	"github.com/mlx5/mlx5/pkg/vfio"
)

// completeDevice offers this machine's functions and the emulator's profiles.
func completeDevice(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
	names := []cobra.Completion{"emu", "emu:cx6dx", "emu:cx4lx", "emu:vf", "emu:ib"}
	functions, _ := vfio.Functions() // a shell has nowhere to show an error
	for _, f := range functions {
		names = append(names, cobra.CompletionWithDesc(string(f.Address), f.Model))
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
