//go:build linux

package vfio

import (
	"structs"
	"unsafe"

	"golang.org/x/sys/unix"
)

// All of this file follows include/uapi/linux/vfio.h. Each structure starts with
// its own size, and has its 64-bit fields aligned for 32-bit hosts too.

// request is _IO(';', 100+n).
type request uintptr

// POWER and MIPS set a bit for "no direction". BLKRRPART is an _IO request that x/sys has for each.
const noDirection = unix.BLKRRPART &^ 0xffff

const (
	getAPIVersion request = noDirection | ';'<<8 | (100 + iota)
	checkExtension
	setIOMMU
	getGroupStatus
	setContainer
	_
	getDeviceFD
	_
	getRegionInfo
	getIRQInfo
	setIRQs
	resetDevice
	getIOMMUInfo
	mapDMA
	unmapDMA
)

const (
	apiVersion     = 0
	type1v2IOMMU   = 3
	noIOMMU        = 8
	groupViable    = 1
	regionBAR0     = 0
	regionConfig   = 7
	regionMappable = 4
	irqMSIX        = 2
	irqSetEventfds = 1<<2 | 1<<5 // DATA_EVENTFD and ACTION_TRIGGER
	dmaRead        = 1
	dmaWrite       = 2
)

type groupStatus struct {
	_           structs.HostLayout
	size, flags uint32
}

type regionInfo struct {
	_                     structs.HostLayout
	size, flags, index, _ uint32
	length, offset        uint64
}

type irqInfo struct {
	_                         structs.HostLayout
	size, flags, index, count uint32
}

type dmaMap struct {
	_                     structs.HostLayout
	size, flags           uint32
	address, iova, length uint64
}

type dmaUnmap struct {
	_            structs.HostLayout
	size, flags  uint32
	iova, length uint64
}

func ioctlValue(fd int, r request, value uintptr) (int, error) {
	return result(unix.Syscall(unix.SYS_IOCTL, uintptr(fd), uintptr(r), value))
}

// ioctl passes a pointer, which may be to the first element of a slice.
func ioctl[T any](fd int, r request, argument *T) (int, error) {
	return result(unix.Syscall(unix.SYS_IOCTL, uintptr(fd), uintptr(r), uintptr(unsafe.Pointer(argument))))
}

// ioctlStruct fills in the structure's size first.
func ioctlStruct[T groupStatus | regionInfo | irqInfo | dmaMap | dmaUnmap](fd int, r request, argument *T) error {
	*(*uint32)(unsafe.Pointer(argument)) = uint32(unsafe.Sizeof(*argument))
	_, err := ioctl(fd, r, argument)
	return err
}

func result(value, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return -1, errno
	}
	return int(value), nil
}

func word(b []byte, offset int) *uint32 { return (*uint32)(unsafe.Pointer(&b[offset : offset+4][0])) }
