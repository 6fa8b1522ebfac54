//go:build !linux

package pages

import "errors"

// Map is unsupported here.
func Map(_, _ int) ([]byte, error) { return nil, errors.ErrUnsupported }

// MapFile is unsupported here.
func MapFile(int, int64, int) ([]byte, error) { return nil, errors.ErrUnsupported }

// Retire is unsupported here.
func Retire([]byte) error { return errors.ErrUnsupported }

// Unmap is unsupported here.
func Unmap([]byte) error { return errors.ErrUnsupported }

func preferHuge([]byte) {}
