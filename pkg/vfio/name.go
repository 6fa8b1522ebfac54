package vfio

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// DeviceVariable is the environment variable that names the default device.
const DeviceVariable = "MLX5_DEVICE"

const emulatorKind = "emu"

// Address is a PCI address as the kernel spells it, such as "0000:3b:00.2".
type Address string

// Domains beyond four digits exist behind Intel's VMD.
var addressPattern = regexp.MustCompile(`^(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([01]?[0-9a-f])\.([0-7])$`)

// ParseAddress reads a PCI address, with or without its domain, in either letter case.
func ParseAddress(text string) (Address, error) {
	match := addressPattern.FindStringSubmatch(strings.ToLower(trim(text)))
	if match == nil {
		return "", &NameError{text, "a PCI address looks like 0000:3b:00.2 or 3b:00.2"}
	}
	var n [4]uint64
	for i, digits := range match[1:] {
		n[i], _ = strconv.ParseUint("0"+digits, 16, 32) // the pattern bounds it
	}
	return Address(fmt.Sprintf("%04x:%02x:%02x.%x", n[0], n[1], n[2], n[3])), nil
}

// Name says which device to open, and how. The zero Name stands for the only
// function that is bound to vfio-pci or allocated to the pod.
type Name struct {
	Kind     string            // "" for a PCI function, "emu" for the emulator
	Model    string            // the emulator's profile; "" for its default
	Address  Address           // "" to have one chosen
	Settings map[string]string // by lower-case key
}

// ParseName reads "[DEVICE][,KEY=VALUE]...", where DEVICE is a PCI address or
// "emu[:PROFILE]". Without a DEVICE, the variable MLX5_DEVICE supplies it and any
// settings that text leaves out. Spaces around the parts do not matter, nor does
// letter case outside values. Settings is never nil.
func ParseName(text string) (Name, error) {
	name, err := parseName(text)
	if err != nil || name.Kind != "" || name.Address != "" {
		return name, err
	}
	fallback, err := parseName(os.Getenv(DeviceVariable))
	if err != nil {
		return Name{}, fmt.Errorf("%s: %w", DeviceVariable, err)
	}
	maps.Copy(fallback.Settings, name.Settings)
	return fallback, nil
}

func parseName(text string) (Name, error) {
	name := Name{Settings: map[string]string{}}
	for i, part := range strings.Split(text, ",") {
		key, value, isSetting := strings.Cut(part, "=")
		key, value = strings.ToLower(trim(key)), trim(value)
		var problem string
		switch {
		case isSetting:
			problem = name.set(key, value)
		case key == "": // a stray comma
		case i == 0:
			problem = name.setDevice(key)
		default:
			problem = fmt.Sprintf("%q is not KEY=VALUE, and only the first part can name a device", key)
		}
		if problem != "" {
			return Name{}, &NameError{text, problem}
		}
	}
	return name, nil
}

var wordPattern = regexp.MustCompile(`^[a-z0-9_-]+$`)

func (n *Name) set(key, value string) (problem string) {
	switch {
	case !wordPattern.MatchString(key):
		return fmt.Sprintf("%q is not the name of a setting; commas go between the device and each KEY=VALUE", key)
	case value == "":
		return key + " has no value"
	case n.Settings[key] != "":
		return key + " is given twice"
	}
	n.Settings[key] = value
	return ""
}

func (n *Name) setDevice(text string) (problem string) {
	kind, model, hasModel := strings.Cut(text, ":")
	if trim(kind) == emulatorKind {
		n.Kind, n.Model = emulatorKind, trim(model)
		if hasModel && !wordPattern.MatchString(n.Model) {
			return "a profile must follow the colon, as in emu:cx6dx"
		}
		return ""
	}
	var err error
	if n.Address, err = ParseAddress(text); err != nil {
		return "a device is a PCI address such as 0000:3b:00.2, or emu[:PROFILE]; `hcactl list` shows the addresses"
	}
	return ""
}

// trim also drops the byte-order mark that some editors put in a file.
func trim(s string) string {
	return strings.TrimFunc(s, func(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' })
}

// String spells n for [ParseName].
func (n Name) String() string {
	var parts []string
	switch {
	case n.Model != "":
		parts = append(parts, n.Kind+":"+n.Model)
	case n.Kind != "":
		parts = append(parts, n.Kind)
	case n.Address != "":
		parts = append(parts, string(n.Address))
	}
	for _, key := range slices.Sorted(maps.Keys(n.Settings)) {
		parts = append(parts, key+"="+n.Settings[key])
	}
	return strings.Join(parts, ",")
}

// CheckSettings returns a [SettingError] if n has a setting other than the known ones.
func (n Name) CheckSettings(known ...string) error {
	for _, key := range slices.Sorted(maps.Keys(n.Settings)) {
		if !slices.Contains(known, key) {
			return &SettingError{key, "no such setting; docs/setup.md lists the network's, and this device's own are: " + strings.Join(known, ", ")}
		}
	}
	return nil
}
