package vfio

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
)

var openers sync.Map // from Name.Kind to func(Name) (Device, error)

// Register tells [Open] how to open a kind of device. Package emu calls it when
// imported. The function must refuse settings it does not know: see [Name.CheckSettings].
func Register(kind string, open func(Name) (Device, error)) { openers.Store(kind, open) }

// Open takes a device for this process. A PCI function must be bound to vfio-pci.
// Its one setting is vf_token, which a VF needs if its PF is bound to vfio-pci too.
func Open(name Name) (Device, error) {
	if name.Kind == "" {
		return thisMachine.open(name)
	}
	open, ok := openers.Load(name.Kind)
	switch {
	case ok:
		return open.(func(Name) (Device, error))(name)
	case name.Kind == emulatorKind:
		return nil, ErrNoEmulator
	}
	return nil, &NameError{name.Kind, "no such kind of device"}
}

const tokenSetting = "vf_token"

var uuidPattern = regexp.MustCompile(`^[[:xdigit:]]{8}(-[[:xdigit:]]{4}){3}-[[:xdigit:]]{12}$`)

func (s system) open(name Name) (Device, error) {
	if err := name.CheckSettings(tokenSetting); err != nil {
		return nil, err
	}
	token := name.Settings[tokenSetting]
	if token != "" && !uuidPattern.MatchString(token) {
		return nil, &SettingError{tokenSetting, "must be a UUID, such as uuidgen prints"}
	}
	address, err := s.choose(name.Address, os.Environ())
	if err != nil {
		return nil, err
	}
	return s.openFunction(address, token)
}

// choose returns the address asked for, or else the only one this process can mean.
func (s system) choose(asked Address, environment []string) (Address, error) {
	if asked != "" {
		return ParseAddress(string(asked))
	}
	candidates, ready, err := s.candidates(environment)
	switch {
	case err != nil:
		return "", err
	case len(ready) == 1:
		return ready[0], nil
	case len(ready) > 1:
		return "", &AmbiguousError{ready}
	}
	return "", &NoDeviceError{candidates}
}

// candidates returns the ConnectX functions meant for this process, and those of them that vfio-pci has.
func (s system) candidates(environment []string) (all, ready []Address, err error) {
	// A pod sees every function of its host in sysfs, so an allocation overrides that view.
	if all = allocated(environment); len(all) == 0 {
		if all, err = s.addresses(); err != nil {
			return nil, nil, fmt.Errorf("looking for a card: %w", err)
		}
	}
	all = slices.DeleteFunc(all, func(a Address) bool { return s.model(a) == "" })
	return all, slices.DeleteFunc(slices.Clone(all), func(a Address) bool { return !isVFIO(s.driver(a)) }), nil
}

// allocated returns the functions that Kubernetes' SR-IOV device plugin gave this pod.
func allocated(environment []string) []Address {
	found := map[Address]bool{}
	for _, variable := range environment {
		key, value, _ := strings.Cut(variable, "=")
		if !strings.HasPrefix(key, "PCIDEVICE_") {
			continue
		}
		// The JSON in the _INFO twin of each variable parses as no address.
		for text := range strings.SplitSeq(value, ",") {
			if address, err := ParseAddress(text); err == nil {
				found[address] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(found))
}
