package vfio

import (
	"encoding/binary"
	"errors"
	"math/bits"
)

const iommuInfoSize = 24

var errIOMMUInfo = errors.New("the kernel's description of the IOMMU is malformed")

// parseIOMMUInfo reads linux/vfio.h's vfio_iommu_type1_info and the capabilities behind it.
func parseIOMMUInfo(info []byte) (pageSize int, ranges []Range, err error) {
	const hasCapabilities, rangeCapability, headerSize = 2, 1, 8
	host := binary.NativeEndian
	if len(info) < iommuInfoSize {
		return 0, nil, errIOMMUInfo
	}
	shift := bits.TrailingZeros64(host.Uint64(info[8:]))
	if shift > 30 {
		return 0, nil, errIOMMUInfo
	}
	var at uint64
	if host.Uint32(info[4:])&hasCapabilities != 0 {
		at = uint64(host.Uint32(info[16:]))
	}
	for previous := uint64(0); at != 0; previous, at = at, uint64(host.Uint32(info[at+4:])) {
		if at <= previous || at+headerSize > uint64(len(info)) {
			return 0, nil, errIOMMUInfo
		}
		if host.Uint16(info[at:]) != rangeCapability {
			continue
		}
		body := info[at+headerSize:]
		if len(body) < 8 || uint64(host.Uint32(body)) > uint64(len(body)-8)/16 {
			return 0, nil, errIOMMUInfo
		}
		for i := range int(host.Uint32(body)) {
			ranges = append(ranges, Range{IOVA(host.Uint64(body[8+16*i:])), IOVA(host.Uint64(body[16+16*i:]))})
		}
		return 1 << shift, ranges, nil
	}
	// Kernels before 5.4 do not say. Any IOMMU has 39 bits, less x86's interrupt window.
	return 1 << shift, []Range{{0x10000, 0xfedfffff}, {0xfef00000, 1<<39 - 1}}, nil
}
