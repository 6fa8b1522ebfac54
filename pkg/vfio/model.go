package vfio

import "strings"

// Model names the card that has these PCI ids, and says whether they are a virtual
// function's. The name is empty unless it is a ConnectX-4 or later.
func Model(vendor, device uint16) (name string, vf bool) {
	if vendor != mellanox {
		return "", false
	}
	name = models[int(device)]
	return name, strings.HasSuffix(name, " VF")
}
