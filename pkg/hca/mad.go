package hca

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/mlx5/mlx5/internal/prm"
)

// Attributes of subnet management, and what MAD_IFC may be told to overlook
// (mlx5_MAD_IFC and the mlx5_query_mad_ifc functions in Linux's infiniband/hw/mlx5/mad.c).
const (
	attributeGUIDInfo = 0x14
	attributePortInfo = 0x15
	attributePKeys    = 0x16

	checkKeys = 0
	skipKeys  = 1 | 2 // the M_Key and the B_Key
)

// ProcessMAD gives the card's own management agents a datagram, and replaces it
// with their answer. They check its keys as they would on the wire.
func (d *Device) ProcessMAD(ctx context.Context, mad *[256]byte) error {
	return d.processMAD(ctx, mad, checkKeys)
}

func (d *Device) processMAD(ctx context.Context, mad *[256]byte, keys uint16) error {
	in := NewCommand(prm.CmdOpMADIfc, keys, prm.MADIfcIn.ByteSize)
	prm.MADIfcIn.Port.Set(in, portNumber)
	copy(prm.MADIfcIn.MAD.Bytes(in), mad[:])
	out, err := d.exec(ctx, in, prm.MADIfcOut.ByteSize)
	if err == nil {
		copy(mad[:], prm.MADIfcOut.ResponseMADPacket.Bytes(out))
	}
	return err
}

// ownAttribute reads an attribute of our port for the driver itself, which needs no key.
func (d *Device) ownAttribute(ctx context.Context, attribute uint16, modifier int) ([]byte, error) {
	mad := [256]byte{1, 1, 1, 1} // version 1, subnet management, version 1, Get
	binary.BigEndian.PutUint16(mad[16:], attribute)
	binary.BigEndian.PutUint32(mad[20:], uint32(modifier))
	err := d.processMAD(ctx, &mad, skipKeys)
	if status := binary.BigEndian.Uint16(mad[4:]); err == nil && status != 0 {
		err = fmt.Errorf("the card refused attribute %#x with status %#x", attribute, status)
	}
	return mad[64:128], err
}

func (d *Device) agentStatus(ctx context.Context) (InfiniBandStatus, error) {
	info, err := d.ownAttribute(ctx, attributePortInfo, portNumber)
	return InfiniBandStatus{
		State: info[32] & 0xf, PhysicalState: info[33] >> 4,
		LID: binary.BigEndian.Uint16(info[16:]), LMC: info[34] & 7,
		ManagerLID: binary.BigEndian.Uint16(info[18:]), ManagerSL: info[36] & 0xf,
		MTU: packetSize(128 << (info[36] >> 4)), HasQP0: true,
	}, err
}

func (d *Device) agentTables(ctx context.Context, p *InfiniBandPort) error {
	info, err := d.ownAttribute(ctx, attributePortInfo, portNumber)
	if err != nil {
		return err
	}
	prefix, guids := info[8:], int(info[50])
	var block []byte
	for i := range guids {
		if i%8 == 0 {
			if block, err = d.ownAttribute(ctx, attributeGUIDInfo, i/8); err != nil {
				return err
			}
		}
		p.GIDs = append(p.GIDs, gidOf(prefix, block[i%8*8:]))
	}
	for i := range p.PKeys {
		if i%32 == 0 {
			if block, err = d.ownAttribute(ctx, attributePKeys, i/32); err != nil {
				return err
			}
		}
		p.PKeys[i] = binary.BigEndian.Uint16(block[i%32*2:])
	}
	return nil
}
