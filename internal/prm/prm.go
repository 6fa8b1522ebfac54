// Package prm holds the layouts and constants of the firmware interface.
//
// They are generated from the headers under include/linux/mlx5 in Debian's
// linux-headers-6.12.*-common. To use a field or an enumerator, name it in Go
// code anywhere in the repository and run go generate here: the generator emits
// exactly the names that it finds. The field log_page_size of struct
// mlx5_ifc_qpc_bits is prm.QPC.LogPageSize, and MLX5_CMD_OP_CREATE_QP is
// prm.CmdOpCreateQP.
package prm

//go:generate go run ./gen

import (
	"fmt"
	"reflect"
)

// Field is a run of bits in a big-endian firmware structure.
type Field struct {
	Name   string // as the header spells it
	Offset int    // in bits, from the top bit of the first byte
	Width  int    // in bits; 0 for a list that runs to the end of the message
	Stride int    // bits per element, if the field is an array
}

// Get reads a field of at most 64 bits.
func (f Field) Get(b []byte) uint64 {
	var v uint64
	for at, end := f.Offset, f.Offset+f.Width; at < end; {
		n := min(8-at%8, end-at)
		v = v<<n | uint64(b[at/8]>>(8-at%8-n))&(1<<n-1)
		at += n
	}
	return v
}

// Set writes a field of at most 64 bits. It panics if v does not fit, since
// firmware would take the truncated value for a valid one.
func (f Field) Set(b []byte, v uint64) {
	if v>>f.Width != 0 {
		panic(fmt.Sprintf("prm: %#x does not fit the %d bits of %s", v, f.Width, f.Name))
	}
	for end := f.Offset + f.Width; end > f.Offset; {
		last := end - 1
		n, shift := min(last%8+1, end-f.Offset), 7-last%8
		mask := byte(1<<n-1) << shift
		b[last/8] = b[last/8]&^mask | byte(v)<<shift&mask
		v >>= n
		end -= n
	}
}

// Uint32 reads a field of at most 32 bits.
func (f Field) Uint32(b []byte) uint32 { return uint32(f.Get(b)) }

// Int reads a field of at most 31 bits, or a signed one of 32.
func (f Field) Int(b []byte) int { return int(int32(f.Get(b))) }

// Bool reports whether the field is not zero.
func (f Field) Bool(b []byte) bool { return f.Get(b) != 0 }

// SetBool writes 1 or 0.
func (f Field) SetBool(b []byte, on bool) {
	var v uint64
	if on {
		v = 1
	}
	f.Set(b, v)
}

// Bytes returns the part of b that a byte-aligned field covers, such as a nested structure.
func (f Field) Bytes(b []byte) []byte {
	if f.Width == 0 {
		return b[f.Offset/8:]
	}
	return b[f.Offset/8 : (f.Offset+f.Width)/8]
}

// At returns element i of an array.
func (f Field) At(i int) Field {
	return Field{Name: f.Name, Offset: f.Offset + i*f.Stride, Width: f.Stride}
}

// Layout describes a whole structure.
type Layout struct {
	CName    string // the header's name, without mlx5_ifc_ and _bits
	ByteSize int    // without any list at the end

	// ReservedBits lists what the header leaves unnamed in a command's input,
	// nested structures included and unions left out.
	ReservedBits []Field
}

// New returns a zeroed structure.
func (l Layout) New() []byte { return make([]byte, l.ByteSize) }

// NewList returns a zeroed structure with room for n elements of the list at its end.
func (l Layout) NewList(list Field, n int) []byte {
	return make([]byte, max(l.ByteSize, list.At(n).Offset/8))
}

// Fields lists the generated fields of a layout variable such as QPC.
func Fields(layout any) []Field {
	var fields []Field
	for _, member := range reflect.ValueOf(layout).Fields() {
		if f, ok := reflect.TypeAssert[Field](member); ok {
			fields = append(fields, f)
		}
	}
	return fields
}

// CommandName returns the name of an opcode, such as CREATE_QP.
func CommandName(opcode uint16) string {
	if name, ok := commandNames[opcode]; ok {
		return name
	}
	return fmt.Sprintf("command %#x", opcode)
}
