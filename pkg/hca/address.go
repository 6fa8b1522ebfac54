package hca

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/mlx5/mlx5/internal/prm"
)

// MAC is an Ethernet address.
type MAC [6]byte

// Bits of a MAC's first byte.
const multicastBit, localBit = 1, 2

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// MarshalText implements [encoding.TextMarshaler].
func (m MAC) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (m *MAC) UnmarshalText(text []byte) error {
	parsed, err := net.ParseMAC(string(text))
	if err != nil || len(parsed) != len(m) {
		return &FormatError{"MAC address", fmt.Sprintf("%.60q", text)}
	}
	*m = MAC(parsed)
	return nil
}

// Unicast reports whether one station can have the address.
func (m MAC) Unicast() bool { return m != MAC{} && m[0]&multicastBit == 0 }

// macBytes returns the address inside a mac_address_layout.
func macBytes(layout []byte) []byte {
	return layout[prm.MACAddressLayout.MACAddr4732.Offset/8:][:len(MAC{})]
}

func macIn(layout []byte) MAC { return MAC(macBytes(layout)) }

// MAC is the Ethernet port's address. A VF that was given none has a random one.
func (d *Device) MAC() MAC {
	d.link.config.Lock()
	defer d.link.config.Unlock()
	return d.link.mac
}

// SetMAC gives the Ethernet port another address, which it must get before any IP address.
func (d *Device) SetMAC(ctx context.Context, mac MAC) error {
	if !mac.Unicast() {
		return &FormatError{"MAC address", mac.String() + " is not unicast"}
	}
	d.link.config.Lock()
	defer d.link.config.Unlock()
	if slices.ContainsFunc(d.link.addresses, func(a *Address) bool { return a != nil }) {
		return errors.New("the MAC address cannot change while the port has IP addresses")
	}
	err := d.ModifyVport(ctx, 1, func(selected, vport []byte) {
		prm.ModifyNICVportFieldSelect.AddressesList.Set(selected, 1)
		prm.NICVportContext.AllowedListType.Set(vport, prm.NvprtListTypeUC)
		prm.NICVportContext.AllowedListSize.Set(vport, 1)
		copy(macBytes(prm.NICVportContext.CurrentUCMACAddress.Bytes(vport)), mac[:])
	})
	if err == nil {
		err = d.enterL2Table(ctx, mac)
	}
	if err == nil {
		d.link.mac = mac
	}
	return err
}

// enterL2Table leads an address to a PF that manages the card's switch, and so fills its table
// itself. Like Linux (mlx5/core/lib/mpfs.c), it deletes an entry before setting it again. We use only the first.
func (d *Device) enterL2Table(ctx context.Context, mac MAC) error {
	if !prm.CmdHCACap.EswitchManager.Bool(d.caps.general) || !prm.CmdHCACap.LogMaxL2Table.Bool(d.caps.general) {
		return nil
	}
	if err := d.leaveL2Table(ctx); err != nil {
		return err
	}
	in := NewCommand(prm.CmdOpSetL2TableEntry, 0, prm.SetL2TableEntryIn.ByteSize)
	copy(macBytes(prm.SetL2TableEntryIn.MACAddress.Bytes(in)), mac[:])
	_, err := d.Exec(ctx, in, headerSize)
	d.link.inL2Table.Store(!Refused(err)) // after any other error, firmware may still carry it out
	return err
}

func (d *Device) leaveL2Table(ctx context.Context) error {
	if !d.link.inL2Table.Load() {
		return nil
	}
	_, err := d.exec(ctx, NewCommand(prm.CmdOpDeleteL2TableEntry, 0, prm.DeleteL2TableEntryIn.ByteSize), headerSize)
	err = d.optional("taking the MAC address out of the L2 table", err)
	d.link.inL2Table.Store(err != nil)
	return err
}

// MaxVLAN is the highest VLAN id.
const MaxVLAN = 4094

// Address is an entry in the card's table of RoCE addresses. The card sends from,
// and accepts RDMA for, only these.
type Address struct {
	IP    netip.Addr
	VLAN  uint16 // 0 for none
	Index uint8  // in the table

	device *Device
}

// AddAddress gives the port a RoCEv2 address, IPv4 or IPv6.
func (d *Device) AddAddress(ctx context.Context, ip netip.Addr, vlan uint16) (*Address, error) {
	ip = ip.Unmap().WithZone("")
	if !ip.IsGlobalUnicast() && !ip.IsLinkLocalUnicast() {
		return nil, &FormatError{"IP address", fmt.Sprintf("a port cannot have %v", ip)}
	}
	if err := CheckLimit("the VLAN id", vlan, 0, MaxVLAN); err != nil {
		return nil, err
	}
	family := uint64(prm.RoCEL3TypeIpv6)
	if ip.Is4() {
		family = prm.RoCEL3TypeIpv4
	}
	if !d.caps.RoCE || prm.RoCECap.L3Type.Get(d.caps.roce)>>(family+1)&1 == 0 {
		return nil, &UnsupportedError{Feature: fmt.Sprintf("RoCEv2 at %v on this function", ip)}
	}

	d.link.config.Lock()
	defer d.link.config.Unlock()
	index := slices.Index(d.link.addresses, nil)
	if index < 0 {
		index = len(d.link.addresses)
		if err := CheckLimit("the number of RoCE addresses", index+1, 1, d.caps.MaxAddresses); err != nil {
			return nil, err
		}
		d.link.addresses = append(d.link.addresses, nil)
	}
	a := &Address{ip, vlan, uint8(index), d}
	err := a.set(ctx, func(entry []byte) {
		gid := ip.As16()
		copy(prm.RoCEAddrLayout.SourceL3Address.Bytes(entry), gid[:])
		copy(entry[prm.RoCEAddrLayout.SourceMAC4732.Offset/8:], d.link.mac[:])
		prm.RoCEAddrLayout.VLANValid.SetBool(entry, vlan != 0)
		prm.RoCEAddrLayout.VLANID.Set(entry, uint64(vlan))
		prm.RoCEAddrLayout.RoCEL3Type.Set(entry, family)
	})
	if err != nil {
		return nil, err
	}
	d.link.addresses[index] = a
	return a, nil
}

func (a *Address) set(ctx context.Context, fill func(entry []byte)) error {
	in := NewCommand(prm.CmdOpSetRoCEAddress, 0, prm.SetRoCEAddressIn.ByteSize)
	prm.SetRoCEAddressIn.RoCEAddressIndex.Set(in, uint64(a.Index))
	if prm.CmdHCACap.NumVhcaPorts.Bool(a.device.caps.general) {
		prm.SetRoCEAddressIn.VhcaPortNum.Set(in, portNumber)
	}
	entry := prm.SetRoCEAddressIn.RoCEAddress.Bytes(in)
	prm.RoCEAddrLayout.RoCEVersion.Set(entry, prm.RoCEVersion2)
	fill(entry)
	_, err := a.device.Exec(ctx, in, headerSize)
	return err
}

// Close takes the address from the port. Connections that use it stop working.
func (a *Address) Close() error {
	link := &a.device.link
	link.config.Lock()
	defer link.config.Unlock()
	if link.addresses[a.Index] != a || a.device.Err() != nil {
		return nil
	}
	link.addresses[a.Index] = nil
	return a.set(context.Background(), func([]byte) {})
}
