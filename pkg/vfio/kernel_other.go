//go:build !linux

package vfio

import (
	"errors"
	"fmt"
)

var errNotLinux = fmt.Errorf("VFIO needs Linux: %w", errors.ErrUnsupported)

func (system) openFunction(Address, string) (Device, error) { return nil, errNotLinux }

type runningKernel struct{}

func (runningKernel) write(string, string) error            { return errNotLinux }
func (runningKernel) loadModule(string) error               { return errNotLinux }
func (runningKernel) mayOpen(string) error                  { return errNotLinux }
func (runningKernel) networkUses(string) ([]string, error)  { return nil, errNotLinux }
func (runningKernel) rdmaUsers(string) ([]string, error)    { return nil, errNotLinux }
func (runningKernel) inSwitchdevMode(Address) (bool, error) { return false, errNotLinux }
