package vfiouser

import (
	"math"
	"slices"
	"sort"

	"golang.org/x/sys/unix"
)

// addressSpace is the client's DMA mappings. Behind a guest's IOMMU there are
// thousands, each sent with a new descriptor of one file, so a file is mapped once.
type addressSpace struct {
	function Function
	windows  []window // ascending and disjoint
	files    map[fileKey]*file
}

type fileKey struct {
	device, inode uint64
	size          int64
	writable      bool
}

type file struct {
	key     fileKey
	memory  []byte
	windows int
}

type window struct {
	iova   uint64
	memory []byte
	file   *file
}

func (w window) last() uint64 { return w.iova + uint64(len(w.memory)) - 1 }

// mapFile replaces whatever was at those addresses.
func (a *addressSpace) mapFile(fd int, offset, iova, size uint64, writable bool) unix.Errno {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil || stat.Size > math.MaxInt || offset > uint64(stat.Size) || size > uint64(stat.Size)-offset {
		return unix.EINVAL
	}
	a.unmap(iova, iova+size-1)
	key := fileKey{uint64(stat.Dev), stat.Ino, stat.Size, writable} //nolint:unconvert // Dev is narrower on some architectures
	f := a.files[key]
	if f == nil {
		protection := unix.PROT_READ
		if writable {
			protection |= unix.PROT_WRITE
		}
		memory, err := unix.Mmap(fd, 0, int(stat.Size), protection, unix.MAP_SHARED)
		if err != nil {
			return unix.ENOMEM
		}
		f = &file{key: key, memory: memory}
		a.files[key] = f
	}
	a.windows = slices.Insert(a.windows, a.firstReaching(iova), a.open(iova, f.memory[offset:offset+size], f))
	return 0
}

func (a *addressSpace) open(iova uint64, memory []byte, f *file) window {
	f.windows++
	a.function.MapDMA(iova, slices.Clip(memory), f.key.writable)
	return window{iova, memory, f}
}

func (a *addressSpace) firstReaching(iova uint64) int {
	return sort.Search(len(a.windows), func(i int) bool { return a.windows[i].last() >= iova })
}

// unmap takes any range, both ends included, whether or not it lines up with windows.
func (a *addressSpace) unmap(first, last uint64) {
	start := a.firstReaching(first)
	end := start
	var remains []window
	for ; end < len(a.windows) && a.windows[end].iova <= last; end++ {
		w := a.windows[end]
		a.function.UnmapDMA(w.iova, len(w.memory))
		if w.iova < first {
			remains = append(remains, a.open(w.iova, w.memory[:first-w.iova], w.file))
		}
		if w.last() > last {
			remains = append(remains, a.open(last+1, w.memory[last+1-w.iova:], w.file))
		}
		if w.file.windows--; w.file.windows == 0 {
			delete(a.files, w.file.key)
			_ = unix.Munmap(w.file.memory) // fails only for memory that Mmap did not return
		}
	}
	a.windows = slices.Replace(a.windows, start, end, remains...)
}
