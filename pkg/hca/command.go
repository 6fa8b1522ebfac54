package hca

import (
	"context"
	"errors"
	"fmt"

	"github.com/mlx5/mlx5/internal/prm"
)

const (
	// headerSize is the part of a command or reply that travels in the queue entry itself.
	headerSize = 16
	// MaxCommandSize bounds a command and its reply, in bytes.
	MaxCommandSize = 16 << 20
)

// NewCommand returns size bytes of input for [Device.Exec], zero but for the opcode and its modifier.
func NewCommand(opcode, modifier uint16, size int) []byte {
	in := make([]byte, max(size, headerSize))
	prm.CmdIn.Opcode.Set(in, uint64(opcode))
	prm.CmdIn.OpMod.Set(in, uint64(modifier))
	return in
}

// Exec runs a raw firmware command and returns the first replySize bytes of its
// reply. It is for experts: firmware obeys, so a command can undo what the driver
// relies on. Layouts are in Linux's include/linux/mlx5/mlx5_ifc.h.
//
// If ctx ends first, firmware may still carry the command out.
func (d *Device) Exec(ctx context.Context, in []byte, replySize int) ([]byte, error) {
	err := errors.Join(CheckLimit("the size of a command", len(in), headerSize, MaxCommandSize),
		CheckLimit("the size of a reply", replySize, headerSize, MaxCommandSize))
	if err != nil {
		return nil, err
	}
	return d.commands.run(ctx, in, replySize, true)
}

// exec is Exec for the driver's own commands, which go on while the card is closing.
func (d *Device) exec(ctx context.Context, in []byte, replySize int) ([]byte, error) {
	return d.commands.run(ctx, in, replySize, false)
}

// ReadRegister reads one of the card's access registers, for experts. The query
// is the whole register with its index fields filled in.
func (d *Device) ReadRegister(ctx context.Context, id uint16, query []byte) ([]byte, error) {
	return d.accessRegister(ctx, prm.AccessRegisterInOpModRead, id, query)
}

// WriteRegister writes one of the card's access registers, for experts, and returns what the card made of it.
func (d *Device) WriteRegister(ctx context.Context, id uint16, value []byte) ([]byte, error) {
	return d.accessRegister(ctx, prm.AccessRegisterInOpModWrite, id, value)
}

func (d *Device) accessRegister(ctx context.Context, direction, id uint16, data []byte) ([]byte, error) {
	in := append(NewCommand(prm.CmdOpAccessReg, direction, prm.AccessRegisterIn.ByteSize), data...)
	prm.AccessRegisterIn.RegisterID.Set(in, uint64(id))
	out, err := d.Exec(ctx, in, prm.AccessRegisterOut.ByteSize+len(data))
	if err != nil {
		return nil, fmt.Errorf("register %#04x: %w", id, err)
	}
	return prm.AccessRegisterOut.RegisterData.Bytes(out), nil
}
