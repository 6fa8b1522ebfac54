package vfio

import "errors"

func (System) openFunction(Address, string) (Device, error) { return nil, errors.ErrUnsupported }
