package vfio

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"

	"golang.org/x/sys/unix"

	"github.com/mlx5/mlx5/internal/pages"
)

// openFunction uses the group and container interface, the only one that a pod is given.
func (s system) openFunction(a Address, token string) (Device, error) {
	for _, check := range []func(Address) error{s.checkModel, s.checkIOMMU, s.checkDriver} {
		if err := check(a); err != nil {
			return nil, err
		}
	}
	d := &kernelDevice{container: -1, group: -1, device: -1, info: Info{Name: string(a), NUMANode: s.number(a.dir(), "numa_node")}}
	err := s.joinGroup(d, a)
	if err == nil {
		err = d.setIOMMU(a)
	}
	if err == nil {
		err = d.openDevice(a, token)
	}
	if err == nil {
		return d, nil
	}
	_ = d.Close() // the first error is the one that matters
	if _, explained := errors.AsType[SetupError](err); !explained {
		err = fmt.Errorf("opening %s: %w", a, err)
	}
	return nil, err
}

func (s system) openNode(a Address, path string) (int, error) {
	fd, err := unix.Open(s.path(path), unix.O_RDWR|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.EBUSY) {
		return -1, &BusyError{a, s.holders()[path]}
	}
	return fd, nodeError(path, err)
}

func (s system) joinGroup(d *kernelDevice, a Address) (err error) {
	if d.container, err = s.openNode(a, containerNode); err != nil {
		return err
	}
	if version, err := ioctlValue(d.container, getAPIVersion, 0); err != nil || version != apiVersion {
		return errors.Join(fmt.Errorf("%s does not speak version %d of VFIO", containerNode, apiVersion), err)
	}
	if d.group, err = s.openNode(a, groupNode(s.group(a))); err != nil {
		return err
	}
	var status groupStatus
	if err := ioctlStruct(d.group, getGroupStatus, &status); err != nil {
		return os.NewSyscallError("VFIO_GROUP_GET_STATUS", err)
	}
	if status.flags&groupViable == 0 {
		return &GroupError{a, s.group(a), s.heldNeighbours(a)}
	}
	_, err = ioctl(d.group, setContainer, new(int32(d.container)))
	return os.NewSyscallError("VFIO_GROUP_SET_CONTAINER", err)
}

func (d *kernelDevice) setIOMMU(a Address) error {
	// With a group attached, the container offers only what suits that group. Asking
	// is the one way to tell in a pod, where a no-IOMMU node has an ordinary name.
	if offered, _ := ioctlValue(d.container, checkExtension, type1v2IOMMU); offered <= 0 {
		if bypassed, _ := ioctlValue(d.container, checkExtension, noIOMMU); bypassed > 0 {
			return &IOMMUError{a, IOMMUBypassed}
		}
		return &IOMMUError{a, IOMMUNotType1}
	}
	switch _, err := ioctlValue(d.container, setIOMMU, type1v2IOMMU); {
	case errors.Is(err, unix.EPERM):
		return &IOMMUError{a, IOMMUNoRemapping}
	case err != nil:
		return os.NewSyscallError("VFIO_SET_IOMMU", err)
	}
	// The kernel answers a short buffer with the size it needs.
	var info []byte
	for size := uint32(iommuInfoSize); int(size) > len(info); size = binary.NativeEndian.Uint32(info) {
		info = make([]byte, size)
		binary.NativeEndian.PutUint32(info, size)
		if _, err := ioctl(d.container, getIOMMUInfo, &info[0]); err != nil {
			return os.NewSyscallError("VFIO_IOMMU_GET_INFO", err)
		}
	}
	var err error
	d.info.PageSize, d.info.Ranges, err = parseIOMMUInfo(info)
	return err
}

func (d *kernelDevice) openDevice(a Address, token string) (err error) {
	name := string(a)
	if token != "" {
		name += " vf_token=" + token
	}
	switch d.device, err = ioctl(d.group, getDeviceFD, &[]byte(name + "\x00")[0]); {
	case errors.Is(err, unix.EACCES):
		return &TokenError{a, false}
	case errors.Is(err, unix.EINVAL) && token != "":
		return &TokenError{a, true}
	case err != nil:
		return os.NewSyscallError("VFIO_GROUP_GET_DEVICE_FD", err)
	}

	d.bar.index, d.config.index = regionBAR0, regionConfig
	irqs := irqInfo{index: irqMSIX}
	if err := errors.Join(
		ioctlStruct(d.device, getRegionInfo, &d.bar),
		ioctlStruct(d.device, getRegionInfo, &d.config),
		ioctlStruct(d.device, getIRQInfo, &irqs),
	); err != nil {
		return fmt.Errorf("asking for regions and interrupts: %w", err)
	}
	if d.bar.flags&regionMappable == 0 {
		return errors.New("the kernel does not let BAR0 be mapped: see dmesg for an unassigned or shared BAR")
	}
	d.info.BARSize, d.info.Vectors = int(min(d.bar.length, math.MaxInt/2+1)), int(irqs.count)
	if err := d.stopDMA(); err != nil {
		return err
	}
	d.registers, err = pages.MapFile(d.device, int64(d.bar.offset), d.info.BARSize)
	return err
}
