package hca

import (
	"errors"
	"sync/atomic"

	"github.com/mlx5/mlx5/internal/pages"
	"github.com/mlx5/mlx5/pkg/vfio"
)

// pageSize is the card's page, whatever the host's.
const pageSize = 4096

// mapper makes memory reachable by the card, and keeps count.
type mapper struct {
	function vfio.Device
	iovas    *vfio.Allocator
	unit     uint64 // the IOMMU's page
	node     int

	mappings, pinned atomic.Int64
}

func newMapper(function vfio.Device) *mapper {
	info := function.Info()
	return &mapper{function: function, iovas: vfio.NewAllocator(info.Ranges), unit: uint64(info.PageSize), node: info.NUMANode}
}

// mapping is memory that the card can reach, contiguous from iova on.
type mapping struct {
	bytes []byte
	iova  vfio.IOVA

	reserved     vfio.IOVA
	reservedSize uint64
	pinned       int64
}

// add maps memory. Large memory lies as far into a huge page for the card as it
// does for us, so that the IOMMU can use huge pages too.
func (m *mapper) add(memory []byte) (mapping, error) {
	align := m.unit
	if len(memory) >= pages.HugeSize {
		align = max(align, pages.HugeSize)
	}
	offset := uint64(pages.Address(memory)) % align
	size := pages.RoundUp(offset+uint64(len(memory)), m.unit)
	reserved, err := m.iovas.Alloc(size, align)
	if err != nil {
		return mapping{}, err
	}
	added := mapping{memory, reserved + vfio.IOVA(offset), reserved, size, int64(size - offset&^(m.unit-1))}
	if err := m.function.MapDMA(added.iova, memory, vfio.ReadWrite); err != nil {
		m.iovas.Free(reserved, size)
		return mapping{}, err
	}
	m.mappings.Add(1)
	m.pinned.Add(added.pinned)
	return added, nil
}

// allocate maps new, zeroed memory on the card's NUMA node. The size is a multiple of m.unit.
func (m *mapper) allocate(size int) (mapping, error) {
	memory, err := pages.Map(size, m.node)
	if err != nil {
		return mapping{}, err
	}
	added, err := m.add(memory)
	if err != nil {
		return mapping{}, errors.Join(err, pages.Unmap(memory))
	}
	return added, nil
}

// remove ends the card's access. If it fails, the addresses are not used again.
func (m *mapper) remove(old mapping) error {
	if err := m.function.UnmapDMA(old.iova, len(old.bytes)); err != nil {
		return err
	}
	m.iovas.Free(old.reserved, old.reservedSize)
	m.mappings.Add(-1)
	m.pinned.Add(-old.pinned)
	return nil
}

func (m *mapper) usage() (mappings int, pinned int64) { return int(m.mappings.Load()), m.pinned.Load() }
