package hca

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"

	"github.com/mlx5/mlx5/internal/prm"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// Info says which card a Device is.
type Info struct {
	Name     string `json:"name"`
	Emulated bool   `json:"emulated"`
	Model    string `json:"model"`
	DeviceID uint16 `json:"pci_device_id"`
	VF       bool   `json:"vf"`
	Firmware string `json:"firmware"`
	BoardID  string `json:"board_id"`  // as firmware gives it: escape it before printing
	NUMANode int    `json:"numa_node"` // -1 if unknown
}

// Info says which card this is.
func (d *Device) Info() Info { return d.info }

func (d *Device) identify(context.Context) error {
	var ids [4]byte
	if err := d.function.ReadConfig(0, ids[:]); err != nil {
		return err
	}
	vendor, device := binary.LittleEndian.Uint16(ids[:]), binary.LittleEndian.Uint16(ids[2:])
	if vendor == 0xffff { // what a read returns when nothing answers
		return &HealthError{Health{Gone: true, Severity: -1}}
	}
	model, vf := vfio.Model(vendor, device)
	if model == "" {
		return &UnsupportedError{Feature: fmt.Sprintf("PCI device %04x:%04x, which is no ConnectX-4 or later,", vendor, device)}
	}
	function := d.function.Info()
	d.info = Info{
		Name: function.Name, Emulated: function.Emulated, NUMANode: function.NUMANode,
		Model: model, DeviceID: device, VF: vf,
	}
	return nil
}

func (d *Device) readBoardID(ctx context.Context) error {
	out, err := d.exec(ctx, NewCommand(prm.CmdOpQueryAdapter, 0, prm.QueryAdapterIn.ByteSize), prm.QueryAdapterOut.ByteSize)
	if err != nil {
		return err
	}
	id := prm.QueryAdapterParamBlock.VsdContdPsid.Bytes(prm.QueryAdapterOut.QueryAdapterStruct.Bytes(out))
	id, _, _ = bytes.Cut(id, []byte{0})
	d.info.BoardID = string(id)
	return nil
}
