//go:build !linux

package emu

import (
	"errors"
	"os"
)

func newEventFile() (*os.File, error) { return nil, errors.ErrUnsupported }
