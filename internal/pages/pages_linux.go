package pages

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
)

func mmap(fd int, offset int64, at unsafe.Pointer, size, flags int) ([]byte, error) {
	p, err := unix.MmapPtr(fd, offset, at, uintptr(size), readWrite, flags)
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	return unsafe.Slice((*byte)(p), size), nil
}

// Map returns zeroed memory that children do not inherit, preferably on a NUMA
// node (-1 for any). The size is a multiple of the page size. A multiple of
// HugeSize gets reserved huge pages if there are any, and transparent ones otherwise.
func Map(size, node int) ([]byte, error) {
	if size%HugeSize != 0 {
		b, err := mmap(-1, 0, nil, size, anonymous)
		return place(b, node, err)
	}
	b, err := mmap(-1, 0, nil, size, anonymous|unix.MAP_HUGETLB|unix.MAP_HUGE_2MB)
	if b, err = place(b, node, err); err == nil {
		// A container's limit on them shows only when they are touched. Kernels before 5.14 cannot say.
		if !errors.Is(unix.Madvise(b, unix.MADV_POPULATE_WRITE), unix.EFAULT) {
			return b, nil
		}
		if err := Unmap(b); err != nil {
			return nil, err
		}
	}
	b, err = mapAligned(size)
	return place(b, node, err)
}

// place finishes a new mapping, unless making it failed.
func place(b []byte, node int, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	if err := unix.Madvise(b, unix.MADV_DONTFORK); err != nil {
		return nil, errors.Join(err, Unmap(b))
	}
	if node >= 0 {
		mask := make([]uint, node/bits.UintSize+1)
		mask[node/bits.UintSize] = 1 << (node % bits.UintSize)
		// Containers often forbid this call, and the memory works on any node.
		_, _, _ = unix.Syscall6(unix.SYS_MBIND, Address(b), uintptr(len(b)), unix.MPOL_PREFERRED,
			uintptr(unsafe.Pointer(&mask[0])), uintptr(len(mask)*bits.UintSize+1), 0)
	}
	return b, nil
}

func mapAligned(size int) ([]byte, error) {
	// Transparent huge pages need an aligned address, so map more and trim.
	wide, err := mmap(-1, 0, nil, size+HugeSize-os.Getpagesize(), anonymous)
	if err != nil {
		return nil, err
	}
	skip := int(RoundUp(Address(wide), HugeSize) - Address(wide))
	b := wide[skip : skip+size : skip+size]
	preferHuge(b)
	return b, errors.Join(Unmap(wide[:skip]), Unmap(wide[skip+size:]))
}

// preferHuge asks for transparent huge pages, which kernels built without them refuse.
func preferHuge(b []byte) { _ = unix.Madvise(b, unix.MADV_HUGEPAGE) }

// MapFile maps part of a file or device, shared.
func MapFile(fd int, offset int64, size int) ([]byte, error) {
	return mmap(fd, offset, nil, size, unix.MAP_SHARED)
}

// Retire replaces whole pages from Map or MapFile with zeros that cost nothing until touched.
func Retire(b []byte) error {
	_, err := mmap(-1, 0, unsafe.Pointer(unsafe.SliceData(b)), len(b), anonymous|unix.MAP_FIXED|unix.MAP_NORESERVE)
	return err
}

// Unmap releases whole pages from Map or MapFile.
func Unmap(b []byte) error {
	if len(b) == 0 {
		return nil
	}
	return unix.MunmapPtr(unsafe.Pointer(unsafe.SliceData(b)), uintptr(len(b)))
}
