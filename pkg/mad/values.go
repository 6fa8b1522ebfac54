package mad

import (
	"fmt"
	"strings"
)

func nameOf[T ~uint8](v T, names ...string) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprintf("unknown(%d)", uint8(v))
}

// NodeType is the kind of a node.
type NodeType uint8

// Kinds of node.
const (
	NodeCA NodeType = iota + 1 // a channel adapter: a host's card
	NodeSwitch
	NodeRouter
)

func (t NodeType) String() string { return nameOf(t, "", "ca", "switch", "router") }

// MarshalText gives the name.
func (t NodeType) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// PortState is how far a subnet manager has brought a port.
type PortState uint8

// Port states. In a Set, 0 leaves the state as it is.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
)

func (s PortState) String() string { return nameOf(s, "", "Down", "Initialize", "Armed", "Active") }

// MarshalText gives the name.
func (s PortState) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// PhysicalState is the state of a port's link training.
type PhysicalState uint8

// LinkUp is the physical state of a port that can carry packets.
const LinkUp PhysicalState = 5

func (s PhysicalState) String() string {
	return nameOf(s, "", "Sleep", "Polling", "Disabled", "PortConfigurationTraining", "LinkUp", "LinkErrorRecovery", "PhyTest")
}

// MarshalText gives the name.
func (s PhysicalState) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// SMState is the role of a subnet manager.
type SMState uint8

func (s SMState) String() string { return nameOf(s, "NotActive", "Discovering", "Standby", "Master") }

// MarshalText gives the name.
func (s SMState) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// Width is a set of link widths.
type Width uint8

func (w Width) String() string {
	var names []string
	for bit, name := range []string{"1x", "4x", "8x", "12x", "2x"} {
		if w&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	if names == nil {
		return "??"
	}
	return strings.Join(names, ",")
}

// MarshalText gives the names.
func (w Width) MarshalText() ([]byte, error) { return []byte(w.String()), nil }

// Speed is the signalling rate of one lane.
type Speed uint8

// Lane speeds. The zero Speed is one that this package does not know.
const (
	SDR Speed = iota + 1
	DDR
	QDR
	FDR10
	FDR
	EDR
	HDR
	NDR
	XDR
)

func (s Speed) String() string {
	return nameOf(s, "???", "SDR", "DDR", "QDR", "FDR10", "FDR", "EDR", "HDR", "NDR", "XDR")
}

// MarshalText gives the name.
func (s Speed) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// Speed returns the active lane speed. Which fields are valid depends on the
// capabilities in base: the port itself, or port 0 of a switch. FDR10 reads as
// QDR; see [MellanoxPortInfo].
func (a *PortInfo) Speed(base *PortInfo) Speed {
	const hasExtended, hasMask2, hasExtended2 = 1 << 14, 1 << 15, 1 << 11
	extended := base.CapabilityMask&hasExtended != 0
	switch {
	case extended && base.CapabilityMask&hasMask2 != 0 && base.CapabilityMask2&hasExtended2 != 0 && a.LinkSpeedExt2Active != 0:
		return [4]Speed{1: XDR}[a.LinkSpeedExt2Active%4]
	case extended && a.LinkSpeedExtActive != 0:
		return [16]Speed{1: FDR, 2: EDR, 4: HDR, 8: NDR}[a.LinkSpeedExtActive%16]
	}
	return [16]Speed{1: SDR, 2: DDR, 4: QDR}[a.LinkSpeedActive%16]
}

// MTU is the code of a largest payload.
type MTU uint8

// Bytes returns 256 to 4096, or 0 for a code that is not defined.
func (m MTU) Bytes() int {
	if m < 1 || m > 5 {
		return 0
	}
	return 128 << m
}

func (m MTU) String() string { return fmt.Sprint(m.Bytes()) }

// MarshalJSON gives the number of bytes.
func (m MTU) MarshalJSON() ([]byte, error) { return []byte(m.String()), nil }

// Rate is the code of a path's data rate.
type Rate uint8

// Gbps returns the rate, or 0 for a code that is not defined (enum ib_rate in Linux).
func (r Rate) Gbps() float64 {
	rates := [...]float64{2: 2.5, 10, 30, 5, 20, 40, 60, 80, 120, 14, 56, 112, 168, 25, 100, 200, 300, 28, 50, 400, 600, 800, 1200}
	if int(r) >= len(rates) {
		return 0
	}
	return rates[r]
}

func (r Rate) String() string { return fmt.Sprint(r.Gbps(), " Gb/s") }

// MarshalJSON gives the number of gigabits a second.
func (r Rate) MarshalJSON() ([]byte, error) { return fmt.Append(nil, r.Gbps()), nil }

// Selector says how a query compares the value beside it.
type Selector uint8

// Selectors.
const (
	GreaterThan Selector = iota
	LessThan
	Exactly
	Best
)
